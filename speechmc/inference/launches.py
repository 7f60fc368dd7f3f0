"""Counts of operator calls and memory traffic, which estimate the cost of code on a GPU without one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd
_CPU_KEY = torch._C.DispatchKey.CPU
_ALLOCATING_OPERATORS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
# These read only the elements of their first argument that they return.
_GATHERING_OPERATORS = frozenset({"embedding", "gather", "index", "index_select", "take", "take_along_dim"})
_OVERWRITING_OPERATORS = frozenset({"_foreach_copy_", "copy_", "fill_", "zero_"})  # their first argument is not read


@dataclass
class LaunchCounts:
    """The work of a block of code. A launch is a call of an ATen operator that reads or writes tensor data."""

    launch_count: int = 0  # a replayed graph counts once
    byte_count: int = 0  # read and written, with no cache hits; includes the operators inside replayed graphs
    replay_count: int = 0
    capture_count: int = 0
    setup_launch_count: int = 0  # to profile, capture and check steps; not part of the other counts


_active_counts: ContextVar[LaunchCounts | None] = ContextVar("active_counts", default=None)


@contextmanager
def count_launches() -> Iterator[LaunchCounts]:
    """Count the work of this thread. Steps on the CPU are captured and replayed as on CUDA, by emulation."""
    counts = LaunchCounts()
    token = _active_counts.set(counts)
    try:
        with OperatorCounter(counts):
            yield counts
    finally:
        _active_counts.reset(token)


def get_active_counts() -> LaunchCounts | None:
    """Return the counts of the enclosing `count_launches`, if any."""
    return None if torch.compiler.is_dynamo_compiling() else _active_counts.get()


@contextmanager
def count_as_setup() -> Iterator[None]:
    """Attribute the work of the block to `setup_launch_count` of the enclosing `count_launches`, if any."""
    counts = get_active_counts() or LaunchCounts()
    launch_count = counts.launch_count
    byte_count = counts.byte_count
    replay_count = counts.replay_count
    try:
        yield
    finally:
        counts.setup_launch_count += counts.launch_count - launch_count
        counts.launch_count = launch_count
        counts.byte_count = byte_count
        counts.replay_count = replay_count


class OperatorCounter(TorchDispatchMode):
    """A context manager that adds the operator calls of this thread to `counts`."""

    def __init__(self, counts: LaunchCounts) -> None:
        super().__init__()
        self.counts = counts

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports Dynamo, which takes longer than many captures

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):  # in inference mode, operators such as `einsum` arrive undecomposed
            with self:
                return func._op_dk(_COMPOSITE_KEY, *args, **kwargs)
        result = func(*args, **kwargs)
        self.record_call(func, list_tensors((args, kwargs)), list_tensors(result))
        self._count_call(func, args, kwargs, result)
        return result

    def record_call(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Called for every primitive operator, for subclasses to override."""

    def _count_call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = operator.overloadpacket.__name__
        if operator.is_view or name == "_unsafe_view" or name in _ALLOCATING_OPERATORS:
            return
        inputs = list_tensors((args, {key: value for key, value in kwargs.items() if key != "out"}))
        outputs = list_tensors(result)
        if name in _OVERWRITING_OPERATORS:
            inputs = list_tensors(args[1:])
            outputs = list_tensors(args[0])
        byte_count = _count_bytes(outputs)
        if name in _GATHERING_OPERATORS:
            byte_count += min(_count_bytes(inputs[:1]), byte_count) + _count_bytes(inputs[1:])
        else:
            byte_count += _count_bytes(inputs)
        self.counts.launch_count += 1
        self.counts.byte_count += byte_count


def list_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors among the leaves of `tree`, which nests tuples, lists and dictionaries."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def emulate_capture(function: Callable[[], Any], counts: LaunchCounts) -> tuple[Callable[[], None], Any]:
    """Return a function that overwrites the outputs of `function` as a graph's replay would, and those outputs."""
    static_outputs = function()
    counts.capture_count += 1

    def replay_graph() -> None:
        launch_count = counts.launch_count
        outputs = function()
        byte_count = counts.byte_count
        for static_output, output in zip(list_tensors(static_outputs), list_tensors(outputs)):
            static_output.copy_(output)
        counts.byte_count = byte_count
        counts.launch_count = launch_count + 1
        counts.replay_count += 1

    return replay_graph, static_outputs


def _is_composite(operator: Any) -> bool:
    if operator.namespace != "aten":
        return False
    return operator.has_kernel_for_dispatch_key(_COMPOSITE_KEY) and not operator.has_kernel_for_dispatch_key(_CPU_KEY)


def _count_bytes(tensors: list[Tensor]) -> int:
    """Return the total size of `tensors`, in which a broadcast axis counts once."""
    byte_count = 0
    for tensor in tensors:
        element_count = torch.Size(size for size, stride in zip(tensor.shape, tensor.stride()) if stride).numel()
        byte_count += element_count * tensor.element_size()
    return byte_count
