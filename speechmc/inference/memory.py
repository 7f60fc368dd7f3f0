"""Tiling of batched work to fit a CPU's cache or a GPU's memory, and operations on records of tensors."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from speechmc.inference.launches import get_active_counts

_CPU_TILE_ELEMENTS = 2**19  # float32 elements in one temporary
_CUDA_TILE_COUNT = 32  # temporaries that fit in the GPU's memory
_ALLOCATOR_WARMUP_BYTES = 31 * 2**20  # just under the maximum of glibc's dynamic mmap threshold
_CPU_MEMORY_BYTES = 2**32  # the nominal memory of a CPU, for budgets that are fractions of a device's memory
_EMULATED_MEMORY_BYTES = 80 * 10**9  # the memory of the GPU that `count_launches` stands for
_OUT_OF_MEMORY_MESSAGES = (
    "ALLOC_FAILED",
    "CUFFT_INTERNAL_ERROR",
    "CUBLAS_STATUS_NOT_INITIALIZED",
    "can't allocate memory",
    "out of memory",
)

Fields = TypeVar("Fields", bound=tuple[Any, ...])


def get_total_memory(device: torch.device) -> int:
    """Return the memory of `device` in bytes. Budgets use it, and not the free memory, so that seeded runs repeat."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return _EMULATED_MEMORY_BYTES if get_active_counts() else _CPU_MEMORY_BYTES


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed allocation, which some libraries raise as a plain `RuntimeError`."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(text in str(error) for text in _OUT_OF_MEMORY_MESSAGES)


def get_tile_size(device: torch.device) -> int:
    """Return the preferred number of float32 elements in a temporary on `device`."""
    if device.type == "cuda" or get_active_counts():
        return get_total_memory(device) // (torch.float32.itemsize * _CUDA_TILE_COUNT)
    if not torch.compiler.is_dynamo_compiling():
        _warm_up_allocator()
    return _CPU_TILE_ELEMENTS


@cache
def _warm_up_allocator() -> None:
    # glibc unmaps large blocks when they are freed, which costs page faults on the next allocation. Freeing one
    # block raises its mmap threshold to that size, so smaller temporaries are then reused.
    torch.empty(_ALLOCATOR_WARMUP_BYTES, dtype=torch.uint8)


def split_into_tiles(item_count: int, elements_per_item: int, device: torch.device) -> Iterator[slice]:
    """Return slices that cover `item_count` items, each with at least one item and otherwise within the tile size."""
    items_per_tile = max(1, get_tile_size(device) // elements_per_item)
    return (slice(start, start + items_per_tile) for start in range(0, item_count, items_per_tile))


def map_fields(function: Callable[..., Tensor], *records: Fields) -> Fields:
    """Apply `function` to the corresponding fields of `records`, which are named tuples of tensors and may nest."""
    fields = [
        map_fields(function, *values) if isinstance(values[0], tuple) else function(*values) for values in zip(*records)
    ]
    return type(records[0])(*fields)


def index_fields(record: Fields, index: slice | Tensor) -> Fields:
    """Apply `index` to the first axis of every field of `record`."""
    return map_fields(lambda field: field[index], record)


def concatenate_fields(records: list[Fields]) -> Fields:
    """Concatenate the corresponding fields of `records` along their first axis."""
    return map_fields(lambda *fields: torch.cat(fields), *records)
