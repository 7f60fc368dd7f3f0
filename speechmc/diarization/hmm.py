"""The hidden Markov model of speaker turns, and exact sampling of its path.

With K clusters, the states are, in order: the initial state, before any speech; a pause after each cluster (K); each
cluster speaking alone (K); and each pair of clusters overlapping. The cluster that starts a turn, or starts to overlap,
is drawn from the mixture weights.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.inference.memory import split_into_tiles
from speechmc.inference.randomness import invert_cdf

SEGMENT_STEPS = 12  # the spacing of the steps on which a sweep conditions
# Transition probabilities per step of 0.24 s. They give turns of a few seconds, with most speaker changes in a pause.
_SPEECH_TO_PAUSE = 0.08
_SPEECH_TO_NEW_TURN = 0.02
_SPEECH_TO_OVERLAP = 0.04
_PAUSE_TO_SAME_SPEAKER = 0.2
_PAUSE_TO_NEW_TURN = 0.25
_OVERLAP_TO_SPEECH = 0.15  # for each of the two speakers
_MIN_LOG_LIKELIHOOD = -30  # relative to the best state of the step


class StateSpace(NamedTuple):
    """Tables with one row per state."""

    activity: Tensor  # (state, cluster): one for each cluster that is speaking or, in a pause, spoke last
    active_count: Tensor  # (state,): the number of simultaneous speakers
    fixed_transition: Tensor  # (state, state): the part of the transition matrix that is independent of the weights
    weighted_transition: Tensor  # (state, state, cluster): the coefficient of each mixture weight in that matrix

    def compute_transition(self, mixture_weights: Tensor) -> Tensor:
        """Return the transition matrix (..., state, state) for `mixture_weights` (..., cluster)."""
        weighted = mixture_weights @ self.weighted_transition.flatten(0, 1).T
        return self.fixed_transition + weighted.unflatten(-1, self.fixed_transition.shape)

    def encode_speech(self, cluster_index: Tensor) -> Tensor:
        """Return the state in which each cluster in `cluster_index` speaks alone."""
        return cluster_index + (1 + self.activity.shape[1])

    def encode_pause(self, cluster_index: Tensor) -> Tensor:
        """Return the state of a pause after each cluster in `cluster_index`."""
        return cluster_index + 1


@lru_cache(maxsize=16)
def get_state_space(cluster_count: int, device: torch.device) -> StateSpace:
    """Return the cached tables for `cluster_count` clusters on `device`."""
    pairs = [(first, second) for first in range(cluster_count) for second in range(first)]
    first_pause = 1
    first_speech = first_pause + cluster_count
    first_overlap = first_speech + cluster_count
    state_count = first_overlap + len(pairs)
    activity = torch.zeros(state_count, cluster_count)
    fixed = torch.zeros(state_count, state_count)
    weighted = torch.zeros(state_count, state_count, cluster_count)
    for cluster in range(cluster_count):
        pause = first_pause + cluster
        speech = first_speech + cluster
        activity[[pause, speech], cluster] = 1
        fixed[speech, pause] = _SPEECH_TO_PAUSE
        fixed[pause, speech] = _PAUSE_TO_SAME_SPEAKER
        weighted[:first_speech, speech, cluster] = _PAUSE_TO_NEW_TURN
        weighted[first_speech:first_overlap, speech, cluster] = _SPEECH_TO_NEW_TURN
        weighted[speech, speech, cluster] += _SPEECH_TO_OVERLAP  # a cluster that is drawn to overlap itself continues
    for overlap, (first, second) in enumerate(pairs, first_overlap):
        for cluster, other_cluster in ((first, second), (second, first)):
            activity[overlap, cluster] = 1
            fixed[overlap, first_speech + cluster] = _OVERLAP_TO_SPEECH
            weighted[first_speech + cluster, overlap, other_cluster] = _SPEECH_TO_OVERLAP
    self_transition = 1 - fixed.sum(1) - weighted[..., 0].sum(1)
    fixed += self_transition.diag()
    active_count = torch.tensor([0] * first_speech + [1] * cluster_count + [2] * len(pairs))
    return StateSpace(
        activity=activity.to(device),
        active_count=active_count.to(device),
        fixed_transition=fixed.to(device),
        weighted_transition=weighted.to(device),
    )


def sample_path(
    transition: Tensor,
    compute_emission: Callable[[slice], Tensor],
    path: Tensor,
    valid: Tensor,
    offset: int,
    uniform: Tensor,
) -> Tensor:
    """Resample `path` by forward filtering and backward sampling, conditional on every `SEGMENT_STEPS`-th state.

    The segments between the fixed steps are conditionally independent and are sampled in parallel, so the number of
    sequential operations does not depend on the length of the recording.

    Args:
        transition: (batch, chain, state, state).
        compute_emission: Returns the log-likelihoods (batch, chain, step, state) for a slice of the steps.
        path: (batch, chain, step): the current states.
        valid: (batch, step): false in padding, where no step is fixed.
        offset: The index of the first fixed step, below `SEGMENT_STEPS`.
        uniform: (batch, chain, step + SEGMENT_STEPS), since the last segment may extend past the last step.

    Returns:
        The new path (batch, chain, step).
    """
    batch_size, chain_count, step_count = path.shape
    state_count = transition.shape[-1]
    device = path.device
    left_padding = SEGMENT_STEPS - offset  # these steps precede the recording, and are fixed in the initial state
    segment_count = math.ceil((left_padding + step_count - 1) / SEGMENT_STEPS)
    padded_count = segment_count * SEGMENT_STEPS + 1
    padding = (left_padding, padded_count - left_padding - step_count)
    step_index = torch.arange(padded_count, device=device)
    is_boundary = F.pad(valid, padding) & (step_index % SEGMENT_STEPS == 0)
    is_fixed = is_boundary | (step_index < left_padding)
    path = F.pad(path, padding)
    uniform = F.pad(uniform, (left_padding, 0))

    new_path = path.clone()
    state_index = torch.arange(state_count, device=device)
    for tile in split_into_tiles(segment_count, batch_size * chain_count * SEGMENT_STEPS * state_count, device):
        start = tile.start * SEGMENT_STEPS
        stop = min(tile.stop, segment_count) * SEGMENT_STEPS + 1
        emission = compute_emission(slice(max(0, start - left_padding), stop - left_padding))
        emission = F.pad(emission, (0, 0, max(0, left_padding - start), max(0, stop - left_padding - step_count)))
        likelihood = (emission - emission.amax(3, keepdim=True)).clamp_min_(_MIN_LOG_LIKELIHOOD).exp_()
        current_one_hot = (path[..., start:stop, None] == state_index).to(likelihood.dtype)
        likelihood = torch.where(is_fixed[:, None, start:stop, None], current_one_hot, likelihood)
        new_path[..., start + 1 : stop] = _sample_segments(transition, likelihood, uniform[..., start:stop])
    return new_path[..., left_padding : left_padding + step_count]


def _sample_segments(transition: Tensor, likelihood: Tensor, uniform: Tensor) -> Tensor:
    """Sample all steps but the first of consecutive segments, which overlap in their boundary steps."""
    step_likelihoods = likelihood.unfold(2, SEGMENT_STEPS + 1, SEGMENT_STEPS).unbind(4)
    filtered = [step_likelihoods[0]]  # each is (batch, chain, segment, state)
    for step_likelihood in step_likelihoods[1:]:
        joint = (filtered[-1] @ transition).mul_(step_likelihood)
        filtered.append(joint.div_(joint.sum(3, keepdim=True) + 1e-30))

    incoming_transition = transition.mT.contiguous()
    quantiles = uniform.unfold(-1, SEGMENT_STEPS + 1, SEGMENT_STEPS).split(1, -1)
    reversed_states = [invert_cdf(filtered[-1].cumsum(3), quantiles[-1])]
    for step in range(SEGMENT_STEPS - 1, 0, -1):
        next_state = reversed_states[-1].expand_as(filtered[step])
        backward_weights = incoming_transition.gather(2, next_state).mul_(filtered[step])
        reversed_states.append(invert_cdf(backward_weights.cumsum_(3), quantiles[step]))
    return torch.cat(reversed_states[::-1], 3).flatten(2)


def sample_cluster_counts(
    state_space: StateSpace, mixture_weights: Tensor, path: Tensor, valid: Tensor, uniform: Tensor
) -> Tensor:
    """Sample how often (batch, chain, cluster) each cluster was drawn from the mixture weights along `path`.

    A cluster that continues or resumes may or may not have been drawn again. That indicator is sampled, as in the
    sticky HDP-HMM of Fox et al.

    Args:
        state_space: The tables of the model.
        mixture_weights: (batch, chain, cluster).
        path: (batch, chain, step).
        valid: (batch, step): false in padding.
        uniform: (batch, chain, step).
    """
    previous_state = F.pad(path, (1, -1))
    transition_index = previous_state * len(state_space.fixed_transition) + path
    coefficients, target_clusters = state_space.weighted_transition.flatten(0, 1).max(1)
    cluster_index = target_clusters[transition_index]
    weighted_probability = coefficients[transition_index] * mixture_weights.gather(2, cluster_index)
    total_probability = weighted_probability + state_space.fixed_transition.flatten()[transition_index]
    was_drawn = (uniform * total_probability < weighted_probability) & valid[:, None]
    return torch.zeros_like(mixture_weights).scatter_add_(2, cluster_index, was_drawn.to(mixture_weights.dtype))
