"""The interface between a workload and its measurement."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Score(NamedTuple):
    """What one run of a job achieved."""

    audio_seconds: float
    si_sdr_db: float | None = None  # the mean over the first files, which are the same at every size
    ess: float | None = None  # the least ESS of each file's monitored quantities, summed over files


class Job(NamedTuple):
    """A workload with its inputs in memory."""

    run: Callable[[], Any]
    score_output: Callable[[Any], Score]  # not timed
    run_minimal: Callable[[], object] | None = None  # replaces the first call of a job that is too long to repeat


class UnavailablePeerError(Exception):
    """A peer is not installed, or cannot use the device."""
