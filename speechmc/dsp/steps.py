"""Steps: the 0.24 s intervals at which speakers are scored."""

import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp.stft import RATE

STEP_SAMPLES = 3840  # a multiple of the hop of every analysis
STEP_SECONDS = STEP_SAMPLES / RATE
SUBSTEPS_PER_STEP = 5  # turn boundaries have a resolution of one substep, 48 ms
SUBSTEP_SAMPLES = STEP_SAMPLES // SUBSTEPS_PER_STEP
SUBSTEP_SECONDS = STEP_SECONDS / SUBSTEPS_PER_STEP


def group_by_step(values: Tensor, hop: int) -> Tensor:
    """Zero-pad `values` (batch, frame, column), with frames `hop` samples apart, to (batch, step, frame, column)."""
    frames_per_step = STEP_SAMPLES // hop
    padded = F.pad(values, (0, 0, 0, -values.shape[1] % frames_per_step))
    return padded.unflatten(1, (-1, frames_per_step))


def sum_per_step(values: Tensor, hop: int) -> Tensor:
    """Sum `values` (batch, frame, column), with frames `hop` samples apart, to (batch, step, column)."""
    return group_by_step(values, hop).sum(2)
