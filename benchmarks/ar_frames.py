"""The problem on which exact AR(16) source draws are timed: frames of 320 samples, each with its own coefficients."""

import numpy as np
import torch
from common import AMPLITUDE
from torch import Tensor

import speechmc
from speechmc.audio.stream import Samples
from speechmc.dsp.lpc import compute_lpc
from speechmc.gibbs.autoregressive.source import draw_source

ORDER = 16
FRAME_LENGTH = 320
INNOVATION_PRECISION = 30.0
NOISE_PRECISION = 10.0
_TRANSIENT_SAMPLES = 80  # after which a diffuse initial state and speechmc's flat prior give the same posterior
_MEAN_TOLERANCE = 0.02  # for audio of unit power


def split_into_frames(clips: list[Samples]) -> tuple[Tensor, Tensor]:
    """Return the frames (frame, sample) of `clips` at about unit power, and their coefficients (frame, order)."""
    samples = torch.from_numpy(np.concatenate(clips) / AMPLITUDE).double()
    frames = samples.unfold(0, FRAME_LENGTH, FRAME_LENGTH)
    return frames, compute_lpc(frames, ORDER)


def draw_with_speechmc(frames: Tensor, coefficients: Tensor, is_random: bool) -> Tensor:
    """Return a posterior draw (frame, sample) if `is_random`, or else the mean, computed as one float32 batch."""
    innovation_precision = torch.full((len(frames),), INNOVATION_PRECISION, device=frames.device)
    noise_precision = torch.full((len(frames),), NOISE_PRECISION, device=frames.device)
    randomness = speechmc.Randomness(0, frames.device) if is_random else None
    return draw_source(frames.float(), coefficients.float(), innovation_precision, noise_precision, randomness)


def check_posterior_mean(mean: Tensor, frames: Tensor, coefficients: Tensor) -> None:
    """Raise `AssertionError` unless a peer's `mean` (frame, sample) for `frames` and `coefficients` is speechmc's."""
    expected = draw_with_speechmc(frames, coefficients, is_random=False)
    steady = slice(_TRANSIENT_SAMPLES, None)
    torch.testing.assert_close(mean[:, steady].float(), expected[:, steady], atol=_MEAN_TOLERANCE, rtol=0)
