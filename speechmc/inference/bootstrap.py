"""The bootstrap particle filter with ancestor tracking, for any state-space model."""

import math
from collections.abc import Iterable
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from speechmc.inference.randomness import Randomness

Observation = TypeVar("Observation", contravariant=True)
_WEIGHT_RESOLUTION = 2.0**36  # resampling quantizes weights to integers, of which this is the maximum


class Propagation(NamedTuple):
    """Particles after one transition, with their unnormalized importance weights."""

    state: Tensor  # (batch, particle, field)
    log_transition: Tensor  # (batch, particle)
    log_weight: Tensor  # (batch, particle)


class StateSpaceModel(Protocol, Generic[Observation]):
    """The model that `run_filter` filters."""

    def propagate_particles(
        self, randomness: Randomness, previous: Tensor | None, observation: Observation
    ) -> Propagation:
        """Sample each particle's next state, and weight it by the likelihood of `observation`.

        Args:
            randomness: The source of random numbers.
            previous: (batch, particle, field): the resampled states, or None to sample the initial distribution.
            observation: The data of the current frame.
        """


class FilterState(NamedTuple):
    """The particles of one frame, before resampling."""

    state: Tensor  # (batch, particle, field)
    ancestor_indices: Tensor  # (batch, particle): indices into the previous frame's particles
    weight: Tensor  # (batch, particle): normalized; equation 10
    path_score: Tensor  # (batch, particle): the sum of log transitions and log weights along the ancestral path
    log_evidence: Tensor  # (batch,): of the observations up to this frame


class Ancestry(NamedTuple):
    """What the particles of a frame inherit from the previous frame."""

    ancestor_indices: Tensor  # (batch, particle)
    path_score: Tensor  # (batch, particle)
    log_evidence: Tensor  # (batch,)


def systematic_resample(weight: Tensor, offset: Tensor) -> Tensor:
    """Return ancestor indices (batch, particle) for `weight` (batch, particle) and a uniform `offset` (batch, 1).

    `offset` is in [0, 1). The cumulative sums are integers, so rounding cannot select a particle of zero weight.
    """
    batch_size, particle_count = weight.shape
    cumulative = (weight / weight.amax(-1, keepdim=True) * _WEIGHT_RESOLUTION).long().cumsum_(-1).double()
    cumulative_offspring = (cumulative / cumulative[:, -1:] * particle_count - offset).ceil_().long()
    index_increments = cumulative_offspring.new_zeros(batch_size, particle_count + 1)
    index_increments.scatter_add_(1, cumulative_offspring, torch.ones_like(cumulative_offspring))
    return index_increments[:, :particle_count].cumsum(-1)


def initialize_ancestry(template: Tensor) -> Ancestry:
    """Return the ancestry of the first frame, with the shape (batch, particle) and the dtype of `template`."""
    zeros = torch.zeros_like(template)
    return Ancestry(ancestor_indices=zeros.long(), path_score=zeros, log_evidence=zeros.new_zeros(len(zeros)))


def resample_particles(filter_state: FilterState, randomness: Randomness) -> tuple[Tensor, Ancestry]:
    """Return the states (batch, particle, field) of a systematic resample of `filter_state`, and their ancestry."""
    ancestor_indices = systematic_resample(filter_state.weight, randomness.uniform(len(filter_state.weight), 1))
    state = filter_state.state.gather(1, ancestor_indices[..., None].expand_as(filter_state.state))
    path_score = filter_state.path_score.gather(1, ancestor_indices)
    return state, Ancestry(ancestor_indices, path_score, filter_state.log_evidence)


def reweight_particles(ancestry: Ancestry, propagation: Propagation) -> FilterState:
    """Normalize the weights of `propagation`, and extend the path scores and the evidence of `ancestry`."""
    log_weight = propagation.log_weight
    max_log_weight = log_weight.amax(1, keepdim=True)
    weight = (log_weight - max_log_weight).exp_()
    total_weight = weight.sum(1, keepdim=True)
    log_total_weight = (max_log_weight + total_weight.log())[:, 0]
    return FilterState(
        state=propagation.state,
        ancestor_indices=ancestry.ancestor_indices,
        weight=weight.div_(total_weight),
        path_score=ancestry.path_score + propagation.log_transition + log_weight,
        log_evidence=ancestry.log_evidence + log_total_weight - math.log(weight.shape[1]),
    )


def step_filter(
    model: StateSpaceModel[Observation], randomness: Randomness, previous: FilterState | None, observation: Observation
) -> FilterState:
    """Resample, propagate and reweight the particles.

    Args:
        model: The transition and the likelihood.
        randomness: The source of random numbers.
        previous: The state at the previous frame, or None at the first frame.
        observation: The data of the current frame.
    """
    if previous is None:
        propagation = model.propagate_particles(randomness, None, observation)
        return reweight_particles(initialize_ancestry(propagation.log_weight), propagation)
    resampled, ancestry = resample_particles(previous, randomness)
    return reweight_particles(ancestry, model.propagate_particles(randomness, resampled, observation))


@torch.inference_mode()  # at batch size 1, operator dispatch takes half of the time
def run_filter(
    model: StateSpaceModel[Observation], randomness: Randomness, observations: Iterable[Observation]
) -> list[FilterState]:
    """Apply `step_filter` to each of `observations` in order, and return the state after each."""
    history: list[FilterState] = []
    filter_state = None
    for observation in observations:
        filter_state = step_filter(model, randomness, filter_state, observation)
        history.append(filter_state)
    return history


def trace_best_path(history: list[FilterState], last_frame: Tensor) -> Tensor:
    """Return the states (batch, frame, field) on the ancestral path with the highest score.

    Args:
        history: The output of `run_filter`.
        last_frame: (batch, 1): the frame in which each row's paths are compared. Later frames are padding.
    """
    best_indices = torch.stack([filter_state.path_score for filter_state in history]).argmax(2, keepdim=True)
    starts_path = torch.arange(len(history) - 1, device=last_frame.device)[:, None, None] == last_frame
    ancestor_indices = torch.stack([filter_state.ancestor_indices for filter_state in history])[1:]
    # Every particle of the first padding frame points to the best particle of the last frame.
    back_pointers = torch.where(starts_path, best_indices[:-1], ancestor_indices)
    reversed_indices = [best_indices[-1]]
    for frame_pointers in reversed(back_pointers.unbind()):
        reversed_indices.append(frame_pointers.gather(1, reversed_indices[-1]))
    path_indices = torch.stack(reversed_indices[::-1], 1)
    states = torch.stack([filter_state.state for filter_state in history], 1)
    return states.take_along_dim(path_indices[..., None], 2)[:, :, 0]


def compute_effective_particles(weight: Tensor) -> Tensor:
    """Return the effective sample size (...) of the normalized `weight` (..., particle)."""
    return 1 / weight.square().sum(-1)
