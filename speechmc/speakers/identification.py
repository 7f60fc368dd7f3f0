"""From the pooled scores of a cluster to the log odds of each enrolled speaker."""

import math
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from speechmc.speakers import calibration
from speechmc.speakers.calibration import PooledScores
from speechmc.speakers.encoder import Gallery
from speechmc.speakers.profiles import SpeakerProfiles
from speechmc.speakers.scores import ScoreFormat


class SpeakerIdentifier(NamedTuple):
    """The models of the enrolled speakers, other than the sampler's own."""

    profiles: SpeakerProfiles | None  # None for an empty library, or a sampler that provides no posterior
    gallery: Gallery | None  # None without a pretrained encoder
    disabled_stages: frozenset[str]  # `Settings.without`

    def compute_log_odds(self, pooled: PooledScores, score_format: ScoreFormat) -> Tensor:
        """Return log-likelihood ratios (batch, cluster, speaker + 1) against an unknown speaker, who is last.

        The last column is minus infinity if the sampler's scores cannot be compared with an unknown speaker.
        """
        if pooled.sampler_scores.shape[2] == 0:
            return F.pad(pooled.sampler_scores, (0, 1))
        if scale := score_format.raw_scale:
            log_odds = pooled.sampler_scores / (1 + pooled.seconds / scale.saturation_seconds)
            return F.pad(log_odds, (0, 1), value=0.0 if scale.open_set else -math.inf)
        assert self.profiles is not None
        log_odds = calibration.compute_log_odds(pooled, self.profiles, self.gallery, self.disabled_stages)
        return F.pad(log_odds, (0, 1))
