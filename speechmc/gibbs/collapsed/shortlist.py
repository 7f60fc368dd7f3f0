"""Selecting the candidate speakers of the chains, by a cascade of larger codebooks on fewer speakers."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp.bands import get_speech_filterbank
from speechmc.gibbs.collapsed import search
from speechmc.gibbs.collapsed.model import LOG_POWER_PER_DB, Acoustics, Codebooks, Frames, Prior
from speechmc.gibbs.collapsed.speaker_models import SpeakerModels
from speechmc.inference.memory import map_fields

_SEARCH_LEVEL_STD = 10 * LOG_POWER_PER_DB  # the level's prior during the search
_LEVEL_OFFSET = -0.35 * LOG_POWER_PER_DB  # added to the measured level
_EXTRA_CANDIDATE_COUNT = 4  # the coarse stage retains this many more speakers than the shortlist holds
_COLD_START_ITERATIONS = 2
_WARM_START_ITERATIONS = 1
_LEVEL_WINDOW_FRAMES = 21  # about one second
_MIN_SPEECH_POWER = 0.02  # of a window, relative to the recording's mean power


class Shortlist(NamedTuple):
    """The candidates, and their EM estimates."""

    speaker_index: Tensor  # (batch, candidate): rows of `SpeakerModels`, with the generic speaker last
    channel_coefficients: Tensor  # (batch, candidate, term)
    em_estimate: Acoustics  # one hypothesis: the mean over the candidates


def select_candidates(
    frames: Frames,
    prior: Prior,
    models: SpeakerModels,
    log_prior: Tensor,
    candidate_count: int,
    warm_start: Acoustics | None = None,
) -> Shortlist:
    """Select the most probable enrolled speakers, and append the generic speaker.

    Args:
        frames: The observations.
        prior: The prior of the continuous parameters.
        models: The codebooks of all speakers.
        log_prior: (batch, speaker): the log prior of the enrolled speakers.
        candidate_count: The maximum number of candidates, including the generic speaker.
        warm_start: In a stream, the acoustics at the end of the previous chunk.
    """
    batch_size, speaker_count = log_prior.shape
    prior = prior._replace(level_std=_SEARCH_LEVEL_STD)
    pooled_estimate = _fit_pooled_codebook(frames, prior, models.pooled, warm_start)

    def match_level(speaker_index: Tensor, acoustics: Acoustics) -> Acoustics:
        return _match_measured_level(frames, prior, models.spectrum[speaker_index], acoustics)

    def select_top(speaker_index: Tensor, count: int, codebooks: Codebooks, acoustics: Acoustics) -> Tensor:
        log_score = search.score_candidates(frames, prior, codebooks, speaker_index, acoustics).sum(1)
        log_posterior = log_score + log_prior.gather(1, speaker_index)
        return speaker_index.gather(1, log_posterior.topk(count).indices)

    speaker_index = torch.arange(speaker_count, device=frames.weight.device).expand(batch_size, -1)
    coarse_count = candidate_count + _EXTRA_CANDIDATE_COUNT
    if speaker_count > coarse_count:
        speaker_index = select_top(speaker_index, coarse_count, models.coarse, pooled_estimate)
    if speaker_count >= candidate_count:
        acoustics = match_level(speaker_index, pooled_estimate)
        speaker_index = select_top(speaker_index, candidate_count - 1, models.medium, acoustics)
    speaker_index = F.pad(speaker_index, (0, 1), value=speaker_count)  # the generic speaker's row

    initial = match_level(speaker_index, pooled_estimate)
    estimates = search.run_em(frames, prior, models.coarse, speaker_index, initial, iteration_count=1)
    mean_estimate = map_fields(lambda field: field.mean(1, keepdim=True), estimates)
    matched = match_level(speaker_index, mean_estimate._replace(channel_coefficients=estimates.channel_coefficients))
    return Shortlist(speaker_index, matched.channel_coefficients, mean_estimate)


def _fit_pooled_codebook(frames: Frames, prior: Prior, pooled: Codebooks, warm_start: Acoustics | None) -> Acoustics:
    """Estimate one speaker-independent hypothesis."""
    row_index = frames.weight.new_zeros(len(frames.weight), 1, dtype=torch.long)
    if warm_start is not None:
        return search.run_em(frames, prior, pooled, row_index, warm_start, _WARM_START_ITERATIONS)
    initial = search.initialize_acoustics(frames, prior)
    return search.run_em(frames, prior, pooled, row_index, initial, _COLD_START_ITERATIONS)


def _match_measured_level(frames: Frames, prior: Prior, spectrum: Tensor, acoustics: Acoustics) -> Acoustics:
    """Set the level at which each `spectrum` (batch, hypothesis, band) has the recording's power above its noise.

    This identifies speakers better than the maximum-likelihood level, which a finite codebook makes erratic.
    """
    coefficients = acoustics.channel_coefficients
    bandwidth = get_speech_filterbank(spectrum.device).bandwidth_fraction * (frames.shape > 0)
    measured_power = _measure_speech_power(frames, acoustics.log_noise.exp(), bandwidth)
    model_power = ((spectrum * prior.compute_response(coefficients)) @ bandwidth[..., None])[..., 0].clamp_min(1e-6)
    level_step = (measured_power / model_power).log() + _LEVEL_OFFSET
    coefficient_step = F.pad(level_step[..., None], (0, coefficients.shape[-1] - 1))
    return acoustics._replace(channel_coefficients=coefficients + coefficient_step)


def _measure_speech_power(frames: Frames, noise: Tensor, bandwidth: Tensor) -> Tensor:
    """Return the mean power (batch, 1) above `noise` (batch, 1, band), with bands weighted by `bandwidth`.

    Each window is weighted by its power, so that pauses do not lower the mean.
    """
    frame_weight = frames.weight[:, None]
    excess_power = ((frames.power - noise) @ bandwidth[..., None]).mT * frame_weight
    padding = _LEVEL_WINDOW_FRAMES // 2
    padded = F.pad(torch.cat([excess_power, frame_weight], 1), (padding, padding))
    mean_excess, mean_weight = F.avg_pool1d(padded, _LEVEL_WINDOW_FRAMES, 1).unbind(1)
    window_power = (mean_excess / mean_weight.clamp_min(1e-3)).clamp_min(_MIN_SPEECH_POWER)
    window_weight = window_power * frames.weight + 1e-9
    return (window_weight * window_power).sum(1, keepdim=True) / window_weight.sum(1, keepdim=True)
