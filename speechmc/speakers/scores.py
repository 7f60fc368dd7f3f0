"""The per-step scores that the first pass produces, and from which speakers are diarized and identified."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.dsp.steps import STEP_SECONDS
from speechmc.speakers.calibration import PooledScores

_EPSILON = 1e-6  # keeps the means of a cluster without speech finite


class StepScores(NamedTuple):
    """Every field is (batch, step, column), and zero in padding. A model that is not in use has no columns."""

    speech_probability: Tensor  # (substep,)
    overlap_probability: Tensor  # (1,): of two simultaneous speakers, given speech
    snr_db: Tensor  # (1,): of the block
    narrowband: Tensor  # (1,): one if the block has telephone bandwidth
    nonstationarity: Tensor  # (1,): the fraction of the sampler's speech power in the block that the refiner removed
    sampler_scores: Tensor  # (speaker,): `Inference.evidence`
    gmm_scores: Tensor  # (speaker + cohort,): GMM-UBM log-likelihood ratios
    embedding: Tensor  # (dimension,): from the bundled speaker network
    encoder_embedding: Tensor  # (dimension,): from a pretrained encoder

    @classmethod
    def unpack_columns(cls, packed: Tensor, column_counts: Sequence[int]) -> "StepScores":
        """Invert `pack_columns` for `packed` (batch, step, column), given the `column_counts` of the fields."""
        return cls(*packed.split(list(column_counts), 2))

    @property
    def speech_fraction(self) -> Tensor:
        """(batch, step): the expected fraction of each step that is speech."""
        return self.speech_probability.mean(2)

    @property
    def column_counts(self) -> tuple[int, ...]:
        return tuple(field.shape[2] for field in self)

    def pack_columns(self) -> Tensor:
        """Concatenate the fields into (batch, step, column), so that the scores of one block are one slice."""
        return torch.cat(self, 2)

    def pool_by_cluster(self, membership: Tensor) -> PooledScores:
        """Sum the scores, and average the conditions, over the steps of each cluster.

        Args:
            membership: (batch, step, cluster): the weight of each step in each cluster.
        """
        speech_weight = membership * self.speech_fraction[..., None]
        speech_steps = speech_weight.sum(1)[..., None]

        def average_over_speech(field: Tensor) -> Tensor:
            return speech_weight.mT @ field / (speech_steps + _EPSILON)

        return PooledScores(
            seconds=speech_steps * STEP_SECONDS,
            snr_db=average_over_speech(self.snr_db),
            narrowband=average_over_speech(self.narrowband),
            nonstationarity=average_over_speech(self.nonstationarity),
            sampler_scores=membership.mT @ self.sampler_scores,
            gmm_scores=membership.mT @ self.gmm_scores,
            embedding=membership.mT @ self.embedding,
            encoder_embedding=speech_weight.mT @ self.encoder_embedding,
        )


class RawScoreScale(NamedTuple):
    """The scale that a sampler without a posterior states for its own scores. See `Inference`."""

    open_set: bool
    saturation_seconds: float


class ScoreFormat(NamedTuple):
    """How packed `StepScores` are unpacked and turned into log odds."""

    column_counts: tuple[int, ...]
    raw_scale: RawScoreScale | None = None  # None if the bundled calibration applies
