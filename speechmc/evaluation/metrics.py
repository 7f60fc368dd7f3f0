"""Metrics of an estimate against its reference. An undefined metric, as for a silent reference, is NaN."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE
from speechmc.errors import SetupError

LIMIT_DB = 100.0  # bounds every ratio, so that a perfect or a silent estimate does not make a mean infinite
_TAIL_PROBABILITY = 0.05  # on each side of the central 90% credible interval
# The pesq package overruns a fixed array after 50 utterances, each of which spans at least 0.38 s with its pause.
_MAX_PESQ_SAMPLES = 18 * RATE
_FRAME_SAMPLES = RATE // 50
_SPEECH_RANGE_DB = 40  # as in STOI


def snr(*, estimate: Tensor, reference: Tensor) -> Tensor:
    """Return the signal-to-noise ratio (...), in dB, of waveforms (..., sample)."""
    return _compute_ratio_db(reference, estimate - reference, reference)


def si_sdr(*, estimate: Tensor, reference: Tensor) -> Tensor:
    """Return the scale-invariant signal-to-distortion ratio (...), in dB, of waveforms (..., sample).

    It is defined by Le Roux, Wisdom, Erdogan and Hershey (2019).
    """
    inner_product = (estimate * reference).sum(-1, keepdim=True)
    target = reference * inner_product / reference.square().sum(-1, keepdim=True)
    return _compute_ratio_db(target, estimate - target, reference)


def score_draws(*, draws: Tensor, estimate: Tensor, reference: Tensor, valid: Tensor) -> dict[str, Tensor]:
    """Measure the calibration of posterior draws of a waveform.

    Args:
        draws: (batch, draw, sample).
        estimate: (batch, sample): the point estimate.
        reference: (batch, sample).
        valid: (batch, sample): false in the padding.

    Returns:
        Three tensors (batch,). `coverage` is the fraction of reference samples in the central 90% of the draws.
        `crps` is the mean continuous ranked probability score. `crps_ratio` divides that by the mean absolute error
        of `estimate`; calibrated Gaussian draws give 0.71.
    """
    draw_count = draws.shape[1]
    sorted_draws = draws.sort(1).values
    rank = _TAIL_PROBABILITY * (draw_count - 1)
    outer_rank = math.floor(rank)
    inner_rank = math.ceil(rank)
    low = sorted_draws[:, outer_rank].lerp(sorted_draws[:, inner_rank], rank % 1)
    high = sorted_draws[:, -1 - outer_rank].lerp(sorted_draws[:, -1 - inner_rank], rank % 1)
    # CRPS = E|X - y| - E|X - X'| / 2, where the second term is a weighted sum of the order statistics.
    ranks = torch.arange(draw_count, device=draws.device)
    rank_weights = (2 * ranks - draw_count + 1) / (draw_count * max(1, draw_count - 1))
    absolute_error = (draws - reference[:, None]).abs_().mean(1)
    total_crps = (absolute_error - rank_weights @ sorted_draws).mul_(valid).sum(1)
    is_covered = (low <= reference) & (reference <= high) & valid
    sample_counts = valid.sum(1)
    return {
        "coverage": is_covered.sum(1) / sample_counts,
        "crps": total_crps / sample_counts,
        "crps_ratio": total_crps / ((estimate - reference).abs_() * valid).sum(1),
    }


def pesq(*, estimate: Samples, reference: Samples) -> float:
    """Return the wide-band PESQ of waveforms (sample,) at 16 kHz.

    A recording longer than `_MAX_PESQ_SAMPLES` is scored in equal segments, weighted by their duration of speech.
    """
    try:
        from pesq import NoUtterancesError, PesqError
        from pesq import pesq as compute_pesq
    except ImportError as error:
        raise SetupError("pesq=true needs the package pesq: pip install pesq") from error
    if not reference.any():
        return math.nan
    segment_count = math.ceil(len(reference) / _MAX_PESQ_SAMPLES)
    segments = [np.array_split(signal, segment_count) for signal in (reference, estimate, _detect_speech(reference))]
    scores = []
    weights = []
    for reference_segment, estimate_segment, is_speech in zip(*segments):
        if not is_speech.any():
            continue
        try:
            scores.append(compute_pesq(RATE, reference_segment, estimate_segment, "wb"))
        except NoUtterancesError:
            continue
        except (PesqError, ValueError):
            return math.nan
        weights.append(is_speech.sum())
    return float(np.average(scores, weights=weights)) if scores else math.nan


def _detect_speech(waveform: Samples) -> NDArray[np.bool_]:
    """Return (sample,): whether the sample's frame is within `_SPEECH_RANGE_DB` of the loudest frame."""
    frame_energy = np.add.reduceat(np.square(waveform, dtype=np.float64), range(0, len(waveform), _FRAME_SAMPLES))
    is_speech = frame_energy > frame_energy.max() * 10 ** (-_SPEECH_RANGE_DB / 10)
    return is_speech.repeat(_FRAME_SAMPLES)[: len(waveform)]


def _compute_ratio_db(signal: Tensor, error: Tensor, reference: Tensor) -> Tensor:
    ratio_db = 10 * (signal.square().sum(-1) / error.square().sum(-1)).log10()
    bounded_db = ratio_db.nan_to_num(-LIMIT_DB).clamp(-LIMIT_DB, LIMIT_DB)
    return torch.where(reference.any(-1), bounded_db, math.nan)
