"""The cases of the device benchmark, in order of importance."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class Mode(StrEnum):
    """How the hot steps run."""

    EAGER = "eager"
    REPLAYED = "replayed"
    COMPILED = "compiled"
    COMPILED_AND_REPLAYED = "compiled and replayed"
    AUTO = "auto"

    @property
    def compiles(self) -> bool:
        return self in (Mode.COMPILED, Mode.COMPILED_AND_REPLAYED)

    @property
    def replays(self) -> bool:
        return self in (Mode.REPLAYED, Mode.COMPILED_AND_REPLAYED)


@dataclass(frozen=True)
class Workload:
    """A method with fixed settings. Its sizes count 2 s files, except those of diarization, which count minutes."""

    method: str
    parameters: Mapping[str, int] = field(default_factory=dict)
    cpu_size: int = 8
    cuda_size: int = 256
    is_peer: bool = False

    @property
    def name(self) -> str:
        return " ".join([self.method, *(f"{name}={value}" for name, value in self.parameters.items())])

    def get_size(self, device: str) -> int:
        return self.cuda_size if device == "cuda" else self.cpu_size


class Case(NamedTuple):
    """One row of the results."""

    workload: Workload
    size: int
    device: str  # "cpu" or "cuda"
    mode: Mode = Mode.EAGER
    is_counted: bool = False  # count launches and memory traffic instead of timing


DIARIZATION = "diarization"
MIXED_LENGTHS = "evaluate mixed lengths"

# The workloads that run in every mode and at several sizes.
MAIN_WORKLOADS = (
    Workload("collapsed", cpu_size=64, cuda_size=1024),
    Workload("collapsed", {"chains": 64, "sweeps": 64}),
    Workload("adapted", {"particles": 1600}),
    Workload("paper filter", {"particles": 2048}, cpu_size=2, cuda_size=128),
    Workload("ar"),
    Workload("paper sampler", cuda_size=1024),
    Workload(DIARIZATION, cpu_size=4, cuda_size=60),
)
SWEEPS = (
    Workload("evaluate enhance", cpu_size=480, cuda_size=48_000),
    Workload("evaluate separate", cpu_size=48, cuda_size=2400),
)
# Each peer follows the workload that it is compared with. Conv-TasNet is compared with `adapted`.
COMPARISONS = (
    Workload("identify", cpu_size=64, cuda_size=1024),
    Workload("CAM++", cpu_size=32, cuda_size=1024, is_peer=True),
    Workload("Conv-TasNet", cpu_size=4, cuda_size=128, is_peer=True),
    Workload("AR draws", cpu_size=32, cuda_size=1024),
    Workload("JAX simulation smoother", cpu_size=32, cuda_size=1024, is_peer=True),
)
VARIANTS = (
    Workload("converged draws"),
    Workload("collapsed", {"chains": 4, "sweeps": 64}),
    Workload("collapsed", {"chains": 512, "sweeps": 64}, cpu_size=1, cuda_size=32),
    Workload("adapted", {"particles": 400}),
    Workload("adapted", {"particles": 16_384}, cpu_size=2, cuda_size=32),
    Workload("paper filter", {"particles": 512}, cpu_size=2, cuda_size=128),
    Workload("paper filter", {"particles": 16_384}, cpu_size=1, cuda_size=16),
    Workload("ar", {"chains": 16}, cpu_size=1, cuda_size=32),
    Workload("paper sampler", {"chains": 16}, cpu_size=1, cuda_size=128),
    Workload("ml", cpu_size=64, cuda_size=1024),
    Workload("enroll", cpu_size=24, cuda_size=240),
)
_MIXED_LENGTH_WORKLOAD = Workload(MIXED_LENGTHS, cpu_size=48, cuda_size=4800)
METHODS = tuple(
    dict.fromkeys(
        workload.method for workload in (*MAIN_WORKLOADS, *SWEEPS, *COMPARISONS, *VARIANTS, _MIXED_LENGTH_WORKLOAD)
    )
)
_SMALL_SIZES = (1, 16)
_COUNTED_SIZE = 4  # launches do not depend on it, and the traffic per second of audio barely does


def list_cases(*, has_gpu: bool) -> list[Case]:
    """Return the cases for a machine with or without a GPU, the most important first."""
    other_cases = _list_cuda_cases() if has_gpu else _list_counted_cases()
    return [*other_cases, *_list_cpu_cases()]


def _list_counted_cases() -> Iterator[Case]:
    for workload in MAIN_WORKLOADS:
        size = 1 if workload.method == DIARIZATION else _COUNTED_SIZE
        for mode in (Mode.EAGER, Mode.REPLAYED):
            yield Case(workload, size, "cpu", mode, is_counted=True)
    yield Case(_MIXED_LENGTH_WORKLOAD, _MIXED_LENGTH_WORKLOAD.cpu_size, "cpu", Mode.COMPILED_AND_REPLAYED, True)


def _list_cpu_cases() -> Iterator[Case]:
    for workload in (*MAIN_WORKLOADS, *COMPARISONS, *SWEEPS, *VARIANTS):
        yield Case(workload, workload.cpu_size, "cpu")
    for size in _SMALL_SIZES:
        yield from (Case(workload, size, "cpu") for workload in MAIN_WORKLOADS if size < workload.cpu_size)


def _list_cuda_cases() -> Iterator[Case]:
    for workload in MAIN_WORKLOADS:
        for mode in (Mode.EAGER, Mode.REPLAYED, Mode.COMPILED_AND_REPLAYED):
            yield Case(workload, workload.cuda_size, "cuda", mode)
    for workload in (SWEEPS[0], *COMPARISONS, *MAIN_WORKLOADS, _MIXED_LENGTH_WORKLOAD, *SWEEPS[1:]):
        yield Case(workload, workload.cuda_size, "cuda", Mode.EAGER if workload.is_peer else Mode.AUTO)
    for workload in VARIANTS:
        yield Case(workload, workload.cuda_size, "cuda", Mode.REPLAYED)
    for mode in (Mode.REPLAYED, Mode.EAGER):
        for size in _SMALL_SIZES:
            yield from (Case(workload, size, "cuda", mode) for workload in MAIN_WORKLOADS)
    for workload in VARIANTS:
        yield Case(workload, workload.cuda_size, "cuda", Mode.EAGER)
    for workload in MAIN_WORKLOADS:
        yield Case(workload, workload.cuda_size, "cuda", Mode.COMPILED)
