"""Score fusion into calibrated log odds against an unknown speaker. scripts/fit_calibration.py fits the weights.

The log odds are linear in the scores, with weights that are linear in the conditions (speech duration, SNR and so on).
The sampler can therefore have more weight in strong stationary noise, and the GMM-UBM at high SNR.
"""

import json
from collections.abc import Set
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.data import CALIBRATION_PATH
from speechmc.speakers.encoder import Gallery
from speechmc.speakers.profiles import SpeakerProfiles, compute_cohort_mean

# The stages that `without` can disable, and the indices of their scores in `CalibrationFeatures.scores`.
OPTIONAL_SCORE_INDICES = {"cepstra": (2, 4, 5), "embedder": (3, 6, 7)}
COHORT_SCORE_INDICES = (2, 3, 5, 7, 9)  # these measure cohort similarity, and only correct the other scores

_SATURATION_SECONDS = 2.0  # more speech stops helping on this scale: an unknown speaker's resemblance persists
_ENROLLMENT_SATURATION_SECONDS = 10  # the same scale for the duration of the enrollment speech
_SNR_SCALE_DB = 20  # the SNR condition saturates on this scale
_COHORT_MEAN_OFFSET = 0.1  # a quarter of the typical cohort mean; keeps the normalizer positive
_SAMPLER_SCORE_SCALE = 10.0  # nats per second; above this, the sampler score is compressed


class PooledScores(NamedTuple):
    """The scores of each cluster, pooled over its steps. Every field starts with the axes (batch, cluster).

    A *model* axis holds the enrolled speakers followed by the cohort.
    """

    seconds: Tensor  # (1,): speech duration
    snr_db: Tensor  # (1,)
    narrowband: Tensor  # (1,): the fraction of the speech that is telephone-band
    nonstationarity: Tensor  # (1,): of the noise; it makes the sampler scores unreliable
    sampler_scores: Tensor  # (speaker,): summed
    gmm_scores: Tensor  # (model,): summed
    embedding: Tensor  # (dimension,): summed
    encoder_embedding: Tensor  # (dimension,): summed; empty without an encoder


class CalibrationFeatures(NamedTuple):
    """The two factors of the bilinear calibration model."""

    scores: Tensor  # (batch, cluster, speaker, score)
    conditions: Tensor  # (batch, cluster, speaker, condition)

    def apply_weights(self, weights: Tensor) -> Tensor:
        """Return log odds (batch, cluster, speaker) for `weights` (score, condition), which may omit last scores."""
        return torch.linalg.vecdot(self.scores[..., : len(weights)] @ weights, self.conditions)


def compute_calibration_features(
    pooled: PooledScores, profiles: SpeakerProfiles, gallery: Gallery | None
) -> CalibrationFeatures:
    """Compute the features of every pair of a cluster and an enrolled speaker.

    Args:
        pooled: The scores of the clusters.
        profiles: The enrolled speakers and the cohort.
        gallery: The pretrained encoder's centroids, which add two scores, or None without an encoder.
    """
    seconds = pooled.seconds + 1e-3
    ones = torch.ones_like(seconds)
    sampler_scores = (pooled.sampler_scores / seconds / _SAMPLER_SCORE_SCALE).asinh()
    scores = [ones, sampler_scores, *profiles.cohort_similarity.T]
    speaker_count = len(profiles.seconds)
    scores += _normalize_by_cohort(pooled.gmm_scores / seconds, speaker_count)
    scores += _normalize_by_cohort(F.normalize(pooled.embedding, dim=2) @ profiles.embedding.T, speaker_count)
    if gallery is not None:
        scores += _normalize_by_cohort(gallery.compute_scores(pooled.encoder_embedding), speaker_count)

    compressed_snr = (pooled.snr_db / _SNR_SCALE_DB).tanh()
    conditions = [
        ones,
        _SATURATION_SECONDS / (_SATURATION_SECONDS + seconds),
        compressed_snr,
        compressed_snr.square(),
        pooled.nonstationarity.sqrt(),
        pooled.narrowband.maximum(profiles.narrowband),
        ones / speaker_count**0.5,
        _ENROLLMENT_SATURATION_SECONDS / (_ENROLLMENT_SATURATION_SECONDS + profiles.seconds),
    ]
    return CalibrationFeatures(_stack_features(scores), _stack_features(conditions))


def _normalize_by_cohort(scores: Tensor, speaker_count: int) -> tuple[Tensor, Tensor]:
    """Return the enrolled speakers' normalized `scores` (..., speaker), and the cohort mean (..., 1).

    When speakers share a microphone or a text, the mean and the spread of all scores rise in proportion.
    """
    cohort_mean = compute_cohort_mean(scores)[..., None]
    normalized = (scores[..., :speaker_count] - cohort_mean) / (cohort_mean.clamp_min(0) + _COHORT_MEAN_OFFSET)
    return normalized, cohort_mean


def _stack_features(features: list[Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*features), 3)


@lru_cache(maxsize=8)
def load_weights(device: torch.device) -> dict[str, Tensor]:
    """Return the bundled weights (score, condition) of each variant, by name."""
    variants = json.loads(CALIBRATION_PATH.read_text())
    return {name: torch.tensor(weights, device=device) for name, weights in variants.items()}


def compute_log_odds(
    pooled: PooledScores, profiles: SpeakerProfiles, gallery: Gallery | None, without: Set[str] = frozenset()
) -> Tensor:
    """Return log-likelihood ratios (batch, cluster, speaker) against an unknown speaker.

    Args:
        pooled: The scores of the clusters.
        profiles: The enrolled speakers and the cohort.
        gallery: The pretrained encoder's centroids, or None without an encoder.
        without: The disabled stages. Those in `OPTIONAL_SCORE_INDICES` select other weights.
    """
    weights = load_weights(pooled.seconds.device)
    features = compute_calibration_features(pooled, profiles, gallery)
    log_odds = features.apply_weights(weights[get_variant_name(without)])
    if gallery is None:
        return log_odds
    return log_odds.lerp(features.apply_weights(weights["with_encoder"]), gallery.encoder_weight)


def get_variant_name(without: Set[str]) -> str:
    """Return the key of the weights that were fitted without an encoder and without the stages in `without`."""
    suffixes = [f"without_{stage}" for stage in OPTIONAL_SCORE_INDICES if stage in without]
    return "_".join(["alone", *suffixes])
