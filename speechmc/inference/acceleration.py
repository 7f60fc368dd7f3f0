"""Running pure steps compiled, or replayed as CUDA graphs, where that repays its set-up time.

    sweep = bind_step(Kernel.sweep, kernel, call_count=sweep_count)
    for _ in range(sweep_count):
        state, info = sweep(state, randomness)

Every decision follows from the shapes and the numbers of calls in one job, and none from a clock or from earlier jobs,
so a seed repeats a job.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from speechmc.errors import SetupError
from speechmc.inference import compilation
from speechmc.inference.graphs import GraphPool, can_capture
from speechmc.inference.launches import count_as_setup
from speechmc.inference.memory import get_total_memory, is_out_of_memory
from speechmc.inference.static_step import Arguments, StaticStep, StepError, StepProfile, profile_step

OutputT = TypeVar("OutputT")
Function = Callable[..., Any]

# Per step and job. Further signatures run without that option.
MAX_SETUP_COUNTS = {"compile": 8, "cuda_graph": 32}

_BUCKETS_PER_OCTAVE = 4  # so padding adds less than a quarter
_MAX_BUFFER_FRACTION = 1 / 8  # of the device's memory, for the input and output buffers of all steps of a job

# The cost model of `auto`. These are estimates for a fast GPU, and not measurements. A slower one gains more.
_LAUNCH_SECONDS = 6e-6  # of the host, per eager operator
_KERNEL_SECONDS = 2e-6  # of the device, per operator, in addition to its memory traffic
_BYTES_PER_SECOND = 2.5e12
_FUSION_SAVING = 0.5  # the fraction of a step's time that compilation saves
_COMPILE_SECONDS = 20.0
_COMPILE_SECONDS_PER_LAUNCH = 0.1
_CAPTURE_SECONDS = 0.01
_CAPTURE_CALL_COUNT = 12  # the eager calls that take as long as profiling, capturing and checking a step

_logger = logging.getLogger(__name__)
_active_accelerator: ContextVar["Accelerator | None"] = ContextVar("active_accelerator", default=None)


def bind_step(function: Callable[..., OutputT], *constants: Any, call_count: int) -> Callable[..., OutputT]:
    """Return the equivalent of `partial(function, *constants)`, which the active `Accelerator` may compile and replay.

    Args:
        function: A module-level function or an unbound method. It must not modify its arguments, synchronize with the
            host or draw from a `torch.Generator`. Its positional arguments and its result may nest named tuples,
            tuples, lists and dictionaries. Their leaves are tensors, or hashable values, each of which is a separate
            signature. An argument that is not a constant may also be a `RowRandomness`, which advances as usual.
        constants: Its leading arguments. They must not be modified while the result is in use.
        call_count: The expected number of calls of the result, or 1 if unknown. Further calls are counted as they come.
    """
    accelerator = None if torch.compiler.is_dynamo_compiling() else _active_accelerator.get()
    if accelerator is None or not accelerator.is_enabled:
        return partial(function, *constants)
    return _BoundStep(accelerator, function, constants, call_count)


def get_padded_size(size: int) -> int:
    """Return the length to which to pad an axis of `size`, so that the steps of a job have few shapes.

    A job uses two lengths per bucket: the first that it meets, and the bucket's own. One shape that recurs is therefore
    never padded, and neither is any shape if no step can be accelerated.
    """
    accelerator = _active_accelerator.get()
    if accelerator is None or not accelerator.is_enabled:
        return size
    bucket = round_up_to_bucket(size)
    first_size = accelerator._first_sizes.setdefault(bucket, size)
    return first_size if size <= first_size else bucket


def round_up_to_bucket(size: int) -> int:
    """Round `size` up to one of 1, 2, ..., 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, ..."""
    return size + -size % _get_bucket_spacing(size)


def round_down_to_bucket(size: int) -> int:
    """Return the largest result of `round_up_to_bucket` that does not exceed `size`."""
    return size - size % _get_bucket_spacing(size)


def _get_bucket_spacing(size: int) -> int:
    return max(1, 2 ** size.bit_length() // (2 * _BUCKETS_PER_OCTAVE))


@contextmanager
def use_accelerator(accelerator: "Accelerator | None") -> Iterator[None]:
    """Let `accelerator` run the steps that this thread binds. With None, as outside this context, they run eagerly."""
    token = _active_accelerator.set(accelerator)
    try:
        yield
    finally:
        _active_accelerator.reset(token)


class _StepKey(NamedTuple):
    function: Function
    signature: Hashable


class Accelerator:
    """Decides how the steps of one job run, and owns their CUDA graphs. One thread may use it at a time.

    If an option fails under `auto`, the step runs without it and a warning is logged. Under True, `SetupError` is
    raised instead, unless the cause is a lack of memory.

    Args:
        device: The device of the steps.
        compile: Whether to compile steps; `auto` does so on CUDA, once their calls repay it.
        cuda_graph: Whether to replay steps on CUDA; `auto` does so once their calls repay it.

    Attributes:
        setup_counts: By option, the number of compilations or captures of each step.
    """

    def __init__(self, device: torch.device, compile: bool | str = "auto", cuda_graph: bool | str = "auto") -> None:
        self.device = device
        self.setup_counts: dict[str, Counter[Function]] = {option: Counter() for option in MAX_SETUP_COUNTS}
        self._modes = {"compile": compile, "cuda_graph": cuda_graph}
        self._first_sizes: dict[int, int] = {}  # by bucket
        self._call_counts: Counter[_StepKey] = Counter()
        self._profiles: dict[_StepKey, StepProfile] = {}
        self._compiled_keys: set[_StepKey] = set()
        self._failures: set[tuple[str, Function | _StepKey]] = set()
        self._steps: dict[_StepKey, tuple[frozenset[str], StaticStep]] = {}
        self._pool = GraphPool()
        self._logged_messages: set[str] = set()

    @property
    def is_enabled(self) -> bool:
        """Whether any step may be compiled or replayed."""
        return any(map(self._is_available, self._modes))

    def release_memory(self) -> bool:
        """Destroy all graphs and buffers, which are created again when needed. Return whether there were any."""
        had_steps = bool(self._steps)
        self._steps = {}
        self._pool = GraphPool()
        return had_steps

    def disable(self, reason: str) -> None:
        """Run every step eagerly from now on, and log `reason`."""
        self._modes = dict.fromkeys(self._modes, False)
        self._log_once(logging.WARNING, f"all steps run eagerly: {reason}")

    def _is_available(self, option: str) -> bool:
        mode = self._modes[option]
        if option == "cuda_graph":
            return mode is not False and can_capture(self.device)
        return mode is True or (mode == "auto" and self.device.type == "cuda")

    def _prepare_step(self, key: _StepKey, constants: Arguments, arguments: Arguments) -> StaticStep | None:
        """Return the step for `key` with every option that applies to it now, or None if it is to run eagerly."""
        with use_accelerator(None), count_as_setup():
            while options := self._select_options(key, constants, arguments):
                if key in self._steps and self._steps[key][0] == options:
                    return self._steps[key][1]
                self._set_up_step(key, options, constants, arguments)
        return None

    def _select_options(self, key: _StepKey, constants: Arguments, arguments: Arguments) -> frozenset[str]:
        options = set(self._steps[key][0]) if key in self._steps else set()
        if key in self._compiled_keys and self._is_available("compile"):
            options.add("compile")
        for option in ("cuda_graph", "compile"):
            has_failed = (option, key) in self._failures or (option, key.function) in self._failures
            if option in options or has_failed or not self._is_available(option):
                continue
            if self._modes[option] == "auto" and not self._is_repaid(option, key, options, constants, arguments):
                self._log_fallback(logging.INFO, option, key, "its calls so far do not repay the set-up time")
                continue
            if self.setup_counts[option][key.function] >= MAX_SETUP_COUNTS[option]:
                reason = f"it has reached the limit of {MAX_SETUP_COUNTS[option]} signatures"
                self._log_fallback(logging.INFO, option, key, reason)
                continue
            options.add(option)
        return frozenset(options)

    def _is_repaid(
        self, option: str, key: _StepKey, options: set[str], constants: Arguments, arguments: Arguments
    ) -> bool:
        """Return whether the calls of `key` repay adding `option` to its `options`."""
        call_count = self._call_counts[key]
        if call_count <= _CAPTURE_CALL_COUNT:
            return False
        try:
            profile = self._get_profile(key, constants, arguments)
        except Exception as error:  # if the step itself is at fault, its eager call raises this again
            self._record_failure(option, key, error)
            return False
        return _is_setup_repaid(option, profile, call_count, is_replayed="cuda_graph" in options)

    def _get_profile(self, key: _StepKey, constants: Arguments, arguments: Arguments) -> StepProfile:
        if key not in self._profiles:
            self._profiles[key] = profile_step(key.function, constants, arguments)
        return self._profiles[key]

    def _set_up_step(self, key: _StepKey, options: frozenset[str], constants: Arguments, arguments: Arguments) -> None:
        """Store the step for `key` with `options`, or else record the failure of one of `options`."""
        self._steps.pop(key, None)
        buffer_bytes = sum(step.byte_count for _, step in self._steps.values())
        if buffer_bytes > _MAX_BUFFER_FRACTION * get_total_memory(self.device):
            self.release_memory()
        option = "cuda_graph" if "cuda_graph" in options else "compile"  # the one that a failure is attributed to
        try:
            if option == "cuda_graph" and (obstacle := self._get_profile(key, constants, arguments).capture_obstacle):
                raise StepError(obstacle)
            step = StaticStep(key.function, constants, arguments)
            if "compile" in options:
                option = "compile"
                self._compile_step(key, step)
            if "cuda_graph" in options:
                option = "cuda_graph"
                self._capture_step(key, step)
        except Exception as error:  # Dynamo, Inductor, Triton and CUDA have no common base class
            self._record_failure(option, key, error)
        else:
            step.release_example()
            self._steps[key] = (options, step)
            _logger.info("%s runs with %s", _get_name(key.function), " and ".join(sorted(options)))

    def _compile_step(self, key: _StepKey, step: StaticStep) -> None:
        if missing_tool := compilation.find_missing_compiler(self.device):
            raise StepError(f"{missing_tool} is not installed")
        if key not in self._compiled_keys:
            self.setup_counts["compile"][key.function] += 1
        step.use_compiled(compilation.compile_function(*key))
        self._compiled_keys.add(key)

    def _capture_step(self, key: _StepKey, step: StaticStep) -> None:
        self.setup_counts["cuda_graph"][key.function] += 1
        try:
            step.use_graph(self._pool, self.device)
        except BaseException:
            self.release_memory()
            raise

    def _record_failure(self, option: str, key: _StepKey, error: Exception) -> None:
        if option == "compile":
            self._compiled_keys.discard(key)
        if is_out_of_memory(error):  # smaller shapes may fit
            self.release_memory()
            self._failures.add((option, key))
            self._log_fallback(logging.WARNING, option, key, "its set-up ran out of memory")
            return
        cause = getattr(error, "inner_exception", error)  # Dynamo wraps the errors of a backend
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        if self._modes[option] is True:
            message = f"{option}=true failed for {_get_name(key.function)}: {reason}; set {option}=auto"
            raise SetupError(message) from error
        self._failures.add((option, key.function))
        self._log_fallback(logging.WARNING, option, key, reason)

    def _log_fallback(self, level: int, option: str, key: _StepKey, reason: str) -> None:
        self._log_once(level, f"{_get_name(key.function)} runs without {option}: {reason}")

    def _log_once(self, level: int, message: str) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            _logger.log(level, message)


@dataclass
class _CallRecord:
    """The calls of a `_BoundStep` with one signature."""

    key: _StepKey
    call_count: int = 0
    announced_count: int = 0  # the calls that the accelerator has been told to expect
    step: StaticStep | None = None
    pool: GraphPool | None = None  # the accelerator's, when `step` was prepared


class _BoundStep(Generic[OutputT]):
    """The result of `bind_step` under an enabled `Accelerator`."""

    def __init__(
        self, accelerator: Accelerator, function: Callable[..., OutputT], constants: tuple[Any, ...], call_count: int
    ) -> None:
        self._accelerator = accelerator
        self._function = function
        self._run_eagerly = partial(function, *constants)
        self._constants = Arguments.flatten(constants)
        self._expected_count = call_count
        self._binding = object()  # identifies the constants without keeping them alive
        self._records: dict[Hashable, _CallRecord] = {}

    def __call__(self, *arguments: Any) -> OutputT:
        flattened = Arguments.flatten(arguments)
        step = None if flattened.has_generator() else self._get_step(flattened)
        with use_accelerator(None):  # a step that this one calls is a part of it
            if step is None:
                return self._run_eagerly(*arguments)
            return step(self._binding, self._constants, flattened)

    def _get_step(self, arguments: Arguments) -> StaticStep | None:
        """Count this call, and return the step that runs it, or None if it is to run eagerly."""
        accelerator = self._accelerator
        signature = (arguments.get_signature(), torch.is_inference_mode_enabled(), torch.is_grad_enabled())
        record = self._records.get(signature)
        if record is None:
            record = _CallRecord(_StepKey(self._function, (self._constants.get_signature(), signature)))
            self._records[signature] = record
        record.call_count += 1
        if record.call_count > record.announced_count:
            # The expected count belongs to the first signature. Beyond it, expect as many calls again as so far.
            is_first_call = len(self._records) == record.call_count == 1
            new_count = max(1, self._expected_count if is_first_call else record.announced_count)
            record.announced_count += new_count
            accelerator._call_counts[record.key] += new_count
        elif record.pool is accelerator._pool:
            return record.step
        record.step = record.pool = None  # so that the accelerator can free them
        record.step = accelerator._prepare_step(record.key, self._constants, arguments)
        record.pool = accelerator._pool
        return record.step


def _is_setup_repaid(option: str, profile: StepProfile, call_count: int, *, is_replayed: bool) -> bool:
    """Return whether `option` saves more time in `call_count` calls than its set-up takes, by the cost model."""
    device_seconds = profile.launch_count * _KERNEL_SECONDS + profile.byte_count / _BYTES_PER_SECOND
    eager_seconds = max(profile.launch_count * _LAUNCH_SECONDS, device_seconds)
    copy_seconds = 2 * profile.buffer_bytes / _BYTES_PER_SECOND
    if option == "cuda_graph":
        saved_seconds = eager_seconds - device_seconds - copy_seconds
        setup_seconds = _CAPTURE_SECONDS + _CAPTURE_CALL_COUNT * eager_seconds
    else:
        saved_seconds = _FUSION_SAVING * (device_seconds if is_replayed else eager_seconds - copy_seconds)
        setup_seconds = _COMPILE_SECONDS + _COMPILE_SECONDS_PER_LAUNCH * profile.launch_count
    return call_count * saved_seconds > setup_seconds


def _get_name(function: Function) -> str:
    return getattr(function, "__qualname__", type(function).__name__)
