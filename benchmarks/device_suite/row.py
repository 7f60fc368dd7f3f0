"""The result of one case."""

from dataclasses import dataclass
from enum import StrEnum

from device_suite.cases import Case


class Status(StrEnum):
    OK = "ok"
    UNAVAILABLE = "unavailable"  # a peer that is not installed, or cannot use the device
    FAILED = "failed"
    TIMED_OUT = "timed out"
    SKIPPED = "skipped"  # the time budget was spent


@dataclass(frozen=True)
class Row:
    """A case and its figures. Those that do not apply to it are None."""

    case: Case
    status: Status = Status.OK
    detail: str = ""  # the reason for a status other than `OK`, or for which a step ran eagerly
    speed: float | None = None  # in multiples of real time
    setup_seconds: float | None = None  # the first call's time minus the fastest; of a sweep, that of a minimal one
    peak_megabytes: float | None = None  # torch's allocations on a GPU, or the growth of the process on a CPU
    ess_per_second: float | None = None
    si_sdr_db: float | None = None
    launches: int | None = None  # per call
    traffic_megabytes: float | None = None  # per second of audio
    captures: int | None = None
    compilations: int | None = None
