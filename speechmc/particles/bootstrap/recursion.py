"""The filter's recursion, divided into pure steps at the point where the number of distinct particles is known."""

from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.inference.acceleration import bind_step
from speechmc.inference.bootstrap import (
    Ancestry,
    FilterState,
    initialize_ancestry,
    resample_particles,
    reweight_particles,
)
from speechmc.inference.memory import map_fields
from speechmc.inference.randomness import Randomness
from speechmc.particles.bootstrap.model import Observation, Proposal, TwoSpeakerModel


class Prediction(NamedTuple):
    """The particles of a frame before they are weighted."""

    ancestry: Ancestry
    proposal: Proposal


def initialize_prediction(model: TwoSpeakerModel, observation: Observation, randomness: Randomness) -> Prediction:
    """Sample the particles of the first frame, whose data is `observation`."""
    proposal = model.sample_particles(randomness, model.make_initial_state(), observation)
    return Prediction(initialize_ancestry(proposal.log_transition), proposal)


def advance_filter(
    model: TwoSpeakerModel,
    prediction: Prediction,
    power: Tensor,
    next_observation: Observation,
    randomness: Randomness,
    capacity: int,
) -> tuple[FilterState, Prediction]:
    """Weight the particles of one frame, resample them, and sample those of the next frame.

    Args:
        model: The state-space model.
        prediction: The particles of this frame.
        power: Z: (batch, band), of this frame.
        next_observation: The data of the next frame.
        randomness: The source of random numbers.
        capacity: The size of the table of distinct particles; see `KeyGroups.read_capacity`.
    """
    filter_state = reweight_particles(prediction.ancestry, model.weight_particles(prediction.proposal, power, capacity))
    resampled, ancestry = resample_particles(filter_state, randomness)
    return filter_state, Prediction(ancestry, model.sample_particles(randomness, resampled, next_observation))


@torch.inference_mode()  # at batch size 1, operator dispatch takes half of the time
def filter_frames(model: TwoSpeakerModel, observations: Observation, randomness: Randomness) -> list[FilterState]:
    """Return the state after each frame of `observations`, whose fields have leading axes (batch, frame).

    The host reads one integer between steps: the number of distinct particles in the batch.
    """
    frame_major = map_fields(lambda field: field.transpose(0, 1).contiguous(), observations)
    frames = list(map(Observation, *(field.unbind() for field in frame_major)))
    advance = bind_step(advance_filter, model, call_count=1)  # the calls per capacity are unknown
    prediction = initialize_prediction(model, frames[0], randomness)
    history = []
    for observation, next_observation in zip(frames, frames[1:] + frames[-1:]):  # the last prediction is unused
        capacity = prediction.proposal.groups.read_capacity()
        filter_state, prediction = advance(prediction, observation.power, next_observation, randomness, capacity)
        history.append(filter_state)
    return history
