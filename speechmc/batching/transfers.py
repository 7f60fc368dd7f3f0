"""Collating padded batches, and copying them to and from a GPU through pinned memory, beside its computations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

HOST = torch.device("cpu")
_MIN_OVERLAPPED_BYTES = 2**20  # a smaller upload takes about as long as synchronizing two streams


class _Download(NamedTuple):
    completion: torch.cuda.Event
    staging: Tensor  # pinned
    destination: Tensor  # pageable, so that results that a caller keeps hold no pinned memory


_pending_downloads: ContextVar[list[_Download] | None] = ContextVar("pending_downloads", default=None)


def collate_tensors(tensors: Sequence[Tensor], device: torch.device, axis: int = -1) -> Tensor:
    """Stack `tensors` into one zero-padded batch.

    Args:
        tensors: Their shapes differ only along `axis`.
        device: The device of the batch.
        axis: The axis of each tensor that is padded to the maximum length.

    Returns:
        The batch (len(tensors), ...).
    """
    lengths = [tensor.shape[axis] for tensor in tensors]
    if min(lengths) == max(lengths):
        return _join_on_device(tensors, device, 0, stack=True)
    packed = _join_on_device(tensors, device, axis).movedim(axis, 0)  # (sum of lengths, ...)
    ends = move_to_device(torch.tensor(lengths), device).cumsum(0)
    starts = ends - ends.diff(prepend=ends[:1] * 0)
    indices = starts[:, None] + torch.arange(max(lengths), device=device)
    padding_index = len(packed)
    packed = torch.cat([packed, packed.new_zeros(1, *packed.shape[1:])])
    batch = packed[indices.where(indices < ends[:, None], padding_index)]  # (batch, length, ...)
    return batch.movedim(1, axis % packed.ndim + 1).contiguous()


def _join_on_device(tensors: Sequence[Tensor], device: torch.device, axis: int, *, stack: bool = False) -> Tensor:
    """Concatenate `tensors` along `axis`, or `stack` them on axis 0, and move the result to `device`."""
    join = torch.stack if stack else torch.cat
    if device.type != "cuda" or tensors[0].is_cuda:
        return move_to_device(join(list(tensors), axis), device)
    shape = list(tensors[0].shape)
    if stack:
        shape.insert(0, len(tensors))
    else:
        shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    staging = torch.empty(shape, dtype=tensors[0].dtype, device=HOST, pin_memory=True)
    return _upload_staged(join(list(tensors), axis, out=staging), device)


def move_to_device(batch: Tensor, device: torch.device) -> Tensor:
    """Copy a whole `batch` to `device` in one transfer. The host does not wait for an upload.

    It waits for a download, except inside `defer_downloads`.
    """
    if batch.is_cpu and device.type == "cuda":
        return _upload_staged(_allocate_staging(batch).copy_(batch), device)
    pending = _pending_downloads.get()
    if batch.is_cuda and device.type == "cpu" and pending is not None:
        _finish_downloads(pending)  # so that only one batch occupies pinned memory
        pending.append(_start_download(batch))
        return pending[-1].destination
    return batch.to(device)


@contextmanager
def defer_downloads() -> Iterator[None]:
    """Let the downloads of `move_to_device` overlap later work. Until the exit, slice their results but read none."""
    pending: list[_Download] = []
    token = _pending_downloads.set(pending)
    try:
        yield
        _finish_downloads(pending)
    finally:
        _pending_downloads.reset(token)


def _allocate_staging(tensor: Tensor) -> Tensor:
    """Return pinned memory for `tensor`. torch caches it, and reuses it only after the copies that involve it."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST, pin_memory=True)


@cache
def _get_copy_stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    """Return the stream of one `direction`. Its priority selects another pool than that of the capture streams."""
    return torch.cuda.Stream(device, priority=-1)


def _upload_staged(staging: Tensor, device: torch.device) -> Tensor:
    if staging.nbytes < _MIN_OVERLAPPED_BYTES:
        return staging.to(device, non_blocking=True)
    compute_stream = torch.cuda.current_stream(device)
    copy_stream = _get_copy_stream(device, "upload")
    with torch.cuda.stream(copy_stream):
        batch = staging.to(device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    batch.record_stream(compute_stream)  # otherwise the next upload could reuse its memory too early
    return batch


def _start_download(batch: Tensor) -> _Download:
    batch = batch.contiguous()
    staging = _allocate_staging(batch)
    copy_stream = _get_copy_stream(batch.device, "download")
    copy_stream.wait_stream(torch.cuda.current_stream(batch.device))
    with torch.cuda.stream(copy_stream):
        staging.copy_(batch, non_blocking=True)
    batch.record_stream(copy_stream)
    return _Download(copy_stream.record_event(), staging, torch.empty(batch.shape, dtype=batch.dtype, device=HOST))


@torch.inference_mode()  # a destination may be an inference tensor
def _finish_downloads(pending: list[_Download]) -> None:
    while pending:
        download = pending.pop()
        download.completion.synchronize()
        download.destination.copy_(download.staging)


def make_length_mask(lengths: Tensor, size: int) -> Tensor:
    """Return a mask (batch, size) that is true at the indices below `lengths` (batch,)."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]
