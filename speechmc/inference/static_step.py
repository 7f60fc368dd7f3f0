"""A step whose arguments are copied into fixed buffers, which is what a CUDA graph reads."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from speechmc.inference.graphs import GraphPool
from speechmc.inference.launches import LaunchCounts, OperatorCounter, list_tensors
from speechmc.inference.randomness import Randomness
from speechmc.inference.streams import RowRandomness

_TOLERANCE = 1e-3  # relative to each element, plus to the median magnitude of its tensor
_MIN_MATCHING_FRACTION = 0.95  # of each output; below 1 because rounding can change a rare accept-reject decision
_POISON_VALUE = 101  # representable in every dtype
# These return a value, or a tensor whose shape depends on values.
_SYNCHRONIZING_OPERATORS = frozenset(
    {"_linalg_check_errors", "_local_scalar_dense", "_unique2", "equal", "masked_select", "nonzero"}
)


class StepError(Exception):
    """A step cannot be compiled or captured, or the result of doing so differs from the eager result."""


class Arguments(NamedTuple):
    """Flattened arguments: tensors, `RowRandomness` objects, and hashable values."""

    leaves: list[Any]
    structure: TreeSpec

    @staticmethod
    def flatten(arguments: tuple[Any, ...]) -> "Arguments":
        """Flatten `arguments`, which may nest named tuples, tuples, lists and dictionaries."""
        return Arguments(*tree_flatten(arguments))

    def unflatten(self) -> tuple[Any, ...]:
        """Return the original arguments."""
        return tree_unflatten(self.leaves, self.structure)

    def get_signature(self) -> Hashable:
        """Return everything about the arguments but the values and the strides of their tensors."""
        return self.structure, tuple(map(_get_leaf_signature, self.leaves))

    def list_tensors(self) -> list[Tensor]:
        """Return the tensors, including the state of the random streams."""
        tensors = []
        for leaf in self.leaves:
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
            elif isinstance(leaf, RowRandomness):
                tensors += [leaf.keys, leaf.counters]
        return tensors

    def list_counters(self) -> list[Tensor]:
        """Return the positions of the random streams, the only tensors that a step may modify."""
        return [leaf.counters for leaf in self.leaves if isinstance(leaf, RowRandomness)]

    def has_generator(self) -> bool:
        """Return whether an argument draws from a `torch.Generator`, which can be neither traced nor copied."""
        return any(isinstance(leaf, Randomness) and not isinstance(leaf, RowRandomness) for leaf in self.leaves)

    def clone(self) -> "Arguments":
        """Return a copy with contiguous tensors."""
        return Arguments([_clone_leaf(leaf) for leaf in self.leaves], self.structure)


class StepProfile(NamedTuple):
    """The work of one eager call of a step."""

    launch_count: int
    byte_count: int
    buffer_bytes: int  # of its arguments, other than the constants, and of its outputs
    capture_obstacle: str | None  # why it cannot be captured, if that is evident


def profile_step(function: Callable[..., Any], constants: Arguments, arguments: Arguments) -> StepProfile:
    """Call `function` eagerly, without advancing its random streams, and return its work."""
    copied = arguments.clone()
    with _StepTracer() as tracer:
        outputs = function(*constants.unflatten(), *copied.unflatten())
    obstacle = tracer.capture_obstacle
    if len({tensor.device for tensor in constants.list_tensors() + arguments.list_tensors()}) > 1:
        obstacle = "its arguments are on several devices"
    buffer_bytes = sum(tensor.nbytes for tensor in copied.list_tensors() + list_tensors(outputs))
    return StepProfile(tracer.counts.launch_count, tracer.counts.byte_count, buffer_bytes, obstacle)


class StaticStep:
    """A step for one signature, with its input buffers. It is eager until it is compiled or captured.

    Args:
        function: The pure step.
        constants: Examples of its leading arguments, which are copied only when they are another object.
        arguments: Examples of its other arguments.

    Attributes:
        byte_count: The size of the input and output buffers.
    """

    def __init__(self, function: Callable[..., Any], constants: Arguments, arguments: Arguments) -> None:
        self._constants = constants.clone()
        self._arguments = arguments.clone()
        self._inputs = (*self._constants.unflatten(), *self._arguments.unflatten())
        self._input_tensors = self._arguments.list_tensors()
        self._binding: object = None
        self._run: Callable[[], Any] = partial(_call_densely, function, self._inputs)
        self._initial_counters = [counters.clone() for counters in self._arguments.list_counters()]
        with _StepTracer() as tracer:
            self._expected: list[Tensor] = self._run_example()
        # A graph holds only the addresses of the tensors that the step takes from a cache, which may evict them.
        self._external_tensors = tracer.external_tensors
        buffers = self._constants.list_tensors() + self._input_tensors + self._expected
        self.byte_count = sum(tensor.nbytes for tensor in buffers)

    def use_compiled(self, compiled: Callable[..., Any]) -> None:
        """Call `compiled` instead of the eager step from now on. Raise `StepError` if its result differs."""
        self._run = partial(_call_densely, compiled, self._inputs)
        self._check_example("compiled")

    def use_graph(self, pool: GraphPool, device: torch.device) -> None:
        """Capture the step in `pool`, and replay it from now on. Raise `StepError` if its result differs."""
        replay_graph, outputs = pool.capture_graph(self._run, device)
        input_addresses = {_get_address(tensor) for tensor in self._constants.list_tensors() + self._input_tensors}
        for output in list_tensors(outputs):  # otherwise an empty graph could pass with the memory of an earlier call
            if _get_address(output) not in input_addresses | self._external_tensors.keys():
                output.fill_(_POISON_VALUE)
        self._run = partial(_replay_graph, replay_graph, outputs)
        self._check_example("replayed")

    def release_example(self) -> None:
        """Free the eager result, after the last check."""
        self._expected = []

    def __call__(self, binding: object, constants: Arguments, arguments: Arguments) -> Any:
        """Return new tensors with the step's outputs. `constants` must be the same whenever `binding` is."""
        if binding is not self._binding:
            _copy_tensors(self._constants.list_tensors(), constants.list_tensors())
            self._binding = binding
        _copy_tensors(self._input_tensors, arguments.list_tensors())
        static_leaves, structure = tree_flatten(self._run())
        leaves = [torch.empty_like(leaf) if isinstance(leaf, Tensor) else leaf for leaf in static_leaves]
        destinations = [leaf for leaf in leaves if isinstance(leaf, Tensor)] + arguments.list_counters()
        sources = [leaf for leaf in static_leaves if isinstance(leaf, Tensor)] + self._arguments.list_counters()
        _copy_tensors(destinations, sources)
        return tree_unflatten(leaves, structure)

    def _run_example(self) -> list[Tensor]:
        """Return the outputs and the final stream positions for the example arguments."""
        counters = self._arguments.list_counters()
        _copy_tensors(counters, self._initial_counters)
        return [tensor.clone() for tensor in list_tensors(self._run()) + counters]

    def _check_example(self, mode: str) -> None:
        for index, (actual, expected) in enumerate(zip(self._run_example(), self._expected, strict=True)):
            if not _is_matching(actual, expected):
                raise StepError(f"output {index} of the {mode} step differs from that of the eager step")


class _StepTracer(OperatorCounter):
    """Also finds the operators that prevent a capture, and the tensors that the traced code did not create."""

    def __init__(self) -> None:
        super().__init__(LaunchCounts())
        self.capture_obstacle: str | None = None
        self.external_tensors: dict[int, Tensor] = {}  # by the address of their storage
        self._created_addresses: set[int] = set()

    def record_call(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name = operator.overloadpacket.__name__
        has_boolean_index = name == "index" and any(index.dtype == torch.bool for index in inputs[1:])
        if name in _SYNCHRONIZING_OPERATORS or has_boolean_index:
            self.capture_obstacle = f"{operator} synchronizes with the host"
        elif name == "lift_fresh" and outputs[0].ndim > 0:
            self.capture_obstacle = "it creates a tensor from a Python sequence"
        elif len({tensor.device for tensor in inputs + outputs if tensor.ndim > 0}) > 1:
            self.capture_obstacle = f"{operator} copies between devices"
        elif torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name:
            self.capture_obstacle = f"{operator} draws from a generator"
        for tensor in inputs:
            if _get_address(tensor) not in self._created_addresses:
                self.external_tensors[_get_address(tensor)] = tensor
        self._created_addresses.update(map(_get_address, outputs))


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _get_leaf_signature(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    if isinstance(leaf, RowRandomness):
        return RowRandomness, leaf.keys.shape, leaf.dtype, leaf.device
    return type(leaf).__name__, leaf


def _clone_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone(memory_format=torch.contiguous_format)
    return leaf.clone() if isinstance(leaf, RowRandomness) else leaf


def _call_densely(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    return tree_map_only(Tensor, Tensor.contiguous, function(*inputs))


def _replay_graph(replay_graph: Callable[[], None], outputs: Any) -> Any:
    replay_graph()
    return outputs


def _copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source to its destination, with one launch per dtype for all the contiguous ones."""
    groups: defaultdict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for destination, source in zip(destinations, sources, strict=True):
        if source.is_contiguous() and destination.is_contiguous():
            groups[source.dtype][0].append(destination)
            groups[source.dtype][1].append(source)
        else:
            destination.copy_(source)
    for group in groups.values():
        torch._foreach_copy_(*group)


def _is_matching(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not expected.numel():
        return True
    if expected.is_floating_point() or expected.is_complex():
        scale = expected.abs().nan_to_num(0, 0).float().median().item()
        matches = torch.isclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE * scale, equal_nan=True)
    else:
        matches = actual == expected
    return matches.sum().item() >= _MIN_MATCHING_FRACTION * matches.numel()
