"""Selecting the two speakers of a recording that is overlapped throughout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from speechmc.batching.preprocessing import normalize_level
from speechmc.batching.transfers import collate_tensors
from speechmc.config.samplers import Collapsed
from speechmc.gibbs.collapsed.frames import analyse_audio
from speechmc.gibbs.collapsed.overlap import score_pairs
from speechmc.gibbs.collapsed.speaker_models import load_speaker_models
from speechmc.library import Library

# The scores add up frames as if they were independent. This counts one frame in 0.3 s, about a syllable.
_SCORE_TEMPERATURE = 20.0


def compute_pair_scores(library: Library, device: torch.device, mixtures: Sequence[Tensor]) -> list[Tensor]:
    """Return log scores (speaker, speaker) on the host, for each of `mixtures` (sample,) at 16 kHz.

    A pair that was not preselected gets the sum of the scores of its two speakers alone.
    """
    models = library.get_cached("pairs", device, lambda: load_speaker_models(library, Collapsed.codewords, device))
    audio, _ = normalize_level(collate_tensors(mixtures, device))
    speaker_count = len(library)
    frames = analyse_audio(audio, 1.0, models.noise_floor, group_size=1).frames
    candidates, single_scores, joint_scores = score_pairs(frames, models, speaker_count)

    speaker_scores = single_scores.new_zeros(len(audio), speaker_count).scatter_(1, candidates, single_scores)
    pair_scores = speaker_scores[:, :, None] + speaker_scores[:, None]
    flat_indices = (candidates[:, :, None] * speaker_count + candidates[:, None]).flatten(1)
    pair_scores.flatten(1).scatter_(1, flat_indices, joint_scores.flatten(1))
    return list(pair_scores.cpu().unbind())


def select_best_pair(pair_scores: Tensor, log_prior: Tensor) -> dict[int, float]:
    """Return the sorted indices of the best two speakers, each with the probability that it is one of the two.

    Args:
        pair_scores: (speaker, speaker), from `compute_pair_scores`.
        log_prior: (speaker,).
    """
    log_posterior = (pair_scores + log_prior[:, None] + log_prior).fill_diagonal_(-torch.inf)
    best_pair = sorted(divmod(int(log_posterior.argmax()), len(log_prior)))
    posterior = (log_posterior / _SCORE_TEMPERATURE).flatten().softmax(0).view_as(log_posterior)
    marginal = (posterior.sum(0) + posterior.sum(1)).clamp_max(1)
    return {index: float(marginal[index]) for index in best_pair}
