"""Scoring pairs of enrolled speakers for a two-speaker mixture.

Two speakers seldom dominate the same frequency region at the same time. Each region of each frame is therefore
assigned to one speaker of the pair, which makes the pair's likelihood a sum of the two speakers' likelihoods.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.dsp.bands import BAND_COUNT
from speechmc.gibbs.collapsed import state_scores
from speechmc.gibbs.collapsed.model import Codebooks, Frames, gather_hypotheses
from speechmc.gibbs.collapsed.speaker_models import SpeakerModels
from speechmc.inference.memory import index_fields, split_into_tiles

_REGIONS = (slice(0, 50), slice(50, BAND_COUNT))  # the bands below and above about 1.3 kHz
_MAX_CANDIDATES = 12  # speakers that are scored with their fine codebooks
_SPEAKER_POWER = 0.5  # each speaker's fraction of the mixture's power
_CEILING_MARGIN = 1.5  # the assumed log noise power is this far below its ceiling
_ROOT_ORDER = 8  # the likelihood is Gamma in this root of the power, which makes it robust to the other speaker
_BAND_WEIGHT = 0.4
_OUTLIER_PROBABILITY = 0.02  # that a region belongs to neither speaker


class PairScores(NamedTuple):
    """Log scores relative to the hypothesis that every region is an outlier."""

    speaker_index: Tensor  # (batch, candidate)
    single_scores: Tensor  # (batch, candidate)
    pair_scores: Tensor  # (batch, candidate, candidate)


def score_pairs(frames: Frames, models: SpeakerModels, speaker_count: int) -> PairScores:
    """Score the most probable of the `speaker_count` enrolled speakers in `models`, singly and in pairs."""
    speaker_index = torch.arange(speaker_count, device=frames.power.device).expand(len(frames.power), -1)
    if speaker_count > _MAX_CANDIDATES:
        single_scores = _compute_region_odds(frames, models.medium, speaker_index).log1p().sum(-1)
        speaker_index = gather_hypotheses(speaker_index, single_scores.topk(_MAX_CANDIDATES).indices)
    odds = _compute_region_odds(frames, models.fine, speaker_index)
    return PairScores(
        speaker_index=speaker_index,
        single_scores=odds.log1p().sum(-1),
        pair_scores=(odds[:, :, None] + odds[:, None]).log1p_().sum(-1),
    )


def _compute_region_odds(frames: Frames, codebooks: Codebooks, speaker_index: Tensor) -> Tensor:
    """Return each speaker's posterior (batch, candidate, region * frame), divided by the outlier probability."""
    batch_size, candidate_count = speaker_index.shape
    device = speaker_index.device
    log_evidence = frames.power.new_empty(batch_size, candidate_count, len(_REGIONS), frames.power.shape[1])
    for tile in split_into_tiles(batch_size, candidate_count * codebooks.variance_size, device):
        tile_frames = index_fields(frames, tile)
        noise = (tile_frames.log_noise_ceiling[:, None] - _CEILING_MARGIN).exp()
        response = torch.full_like(noise, _SPEAKER_POWER)
        shape = tile_frames.shape[:, None] * (_BAND_WEIGHT * _ROOT_ORDER)
        root_power = tile_frames.power ** (1 / _ROOT_ORDER) * shape * _ROOT_ORDER
        for candidates in split_into_tiles(candidate_count, codebooks.variance_size, device):
            variance, log_prior = state_scores.compute_state_variances(
                codebooks, speaker_index[tile, candidates], response, noise
            )
            log_variance = variance.flatten(1, 2).log_()
            root_precision = (log_variance / -_ROOT_ORDER).exp_()
            for region_index, bands in enumerate(_REGIONS):
                bias = log_prior.flatten(1)[:, None] - shape[..., bands] @ log_variance[..., bands].mT
                table = torch.baddbmm(bias, root_power[..., bands], root_precision[..., bands].mT, alpha=-1)
                _, region_log_evidence = state_scores.marginalize_rows_(table.unflatten(2, log_prior.shape[1:]))
                log_evidence[tile, candidates, region_index] = region_log_evidence.mT
    return (log_evidence.softmax(1) * frames.weight[:, None, None]).flatten(2) / _OUTLIER_PROBABILITY
