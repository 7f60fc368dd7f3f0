"""The forward-backward algorithm over the state pairs of two independent chains, at two matrix products per frame."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.inference.acceleration import bind_step

# Floors, relative to the maximum or the sum, which leave some path with nonzero probability and avoid denormals.
_MIN_LOG_TRANSITION = -25
_MIN_LOG_LIKELIHOOD = -60
_MIN_MESSAGE = 1e-15

_STATE_AXES = (-2, -1)
_BACKWARD_CHUNK_FRAMES = 16  # per call of a replayed step; one frame is too few operations to repay its copies


class LatticeColumn(NamedTuple):
    """One frame of the lattice. Each chain has a separate set of states, so there are state * state particles."""

    transition_weights: Tensor  # (batch, 2, previous state, state): unnormalized, for each chain
    likelihood: Tensor  # (batch, state, state)
    filtered: Tensor  # (batch, state, state): the posterior conditioned on the frames up to this one


def step_forward(filtered: Tensor, log_transition: Tensor, log_likelihood: Tensor) -> tuple[LatticeColumn, Tensor]:
    """Advance the forward recursion by one frame.

    Args:
        filtered: (batch, previous state, previous state): the filtered posterior of the previous frame.
        log_transition: (batch, 2, previous state, state). If the states are a sample of a larger set, add their log
            importance weights: the evidence is then unbiased for that set.
        log_likelihood: (batch, state, state).

    Returns:
        The new column, and the increment (batch,) of the log evidence.
    """
    max_log_transition = log_transition.amax(_STATE_AXES, keepdim=True)
    max_log_likelihood = log_likelihood.amax(_STATE_AXES, keepdim=True)
    transition = (log_transition - max_log_transition).clamp_min_(_MIN_LOG_TRANSITION).exp_()
    likelihood = (log_likelihood - max_log_likelihood).clamp_min_(_MIN_LOG_LIKELIHOOD).exp_()
    joint = (transition[:, 0].mT @ filtered @ transition[:, 1]).mul_(likelihood)
    normalizer = joint.sum(_STATE_AXES, keepdim=True)
    log_evidence = (normalizer.log() + max_log_likelihood + max_log_transition.sum(1)).flatten()
    return LatticeColumn(transition, likelihood, joint.div_(normalizer).clamp_min_(_MIN_MESSAGE)), log_evidence


def smooth_lattice(columns: LatticeColumn, last_frame: Tensor) -> Tensor:
    """Return the smoothed posterior (batch, frame, state, state).

    Args:
        columns: The columns of all frames, stacked on axis 1.
        last_frame: (batch, 1): later frames are padding, and have no effect on the frames up to this one.
    """
    frame_count = columns.filtered.shape[1]
    chunk_count = math.ceil(frame_count / _BACKWARD_CHUNK_FRAMES)
    frames = torch.arange(chunk_count * _BACKWARD_CHUNK_FRAMES, 0, -1, device=last_frame.device)  # down to 1
    stored_frames = frames.clamp_max(frame_count - 1)
    inputs = (
        columns.transition_weights.transpose(0, 1).index_select(0, stored_frames),
        columns.likelihood.transpose(0, 1).index_select(0, stored_frames),
        frames[:, None] > last_frame[:, 0],
    )
    step = bind_step(run_backward_steps, call_count=chunk_count)
    message = columns.filtered.new_ones(columns.filtered[:, 0].shape)
    chunks = []
    for chunk_inputs in zip(*(field.split(_BACKWARD_CHUNK_FRAMES) for field in inputs)):
        chunks.append(step(message, *chunk_inputs))
        message = chunks[-1][-1]
    smoothed = torch.cat(chunks)[-frame_count:].flip(0).mul_(columns.filtered.transpose(0, 1)).transpose(0, 1)
    return smoothed.div_(smoothed.sum(_STATE_AXES, keepdim=True)).contiguous()


def run_backward_steps(message: Tensor, transition_weights: Tensor, likelihood: Tensor, is_padding: Tensor) -> Tensor:
    """Return the messages (frame, batch, state, state) from `step_backward` on each frame of the last three arguments.

    Their leading axis is the frame, in descending order.
    """
    messages = []
    for frame_inputs in zip(transition_weights.unbind(), likelihood.unbind(), is_padding.unbind()):
        message = step_backward(message, *frame_inputs)
        messages.append(message)
    return torch.stack(messages)


def step_backward(message: Tensor, transition_weights: Tensor, likelihood: Tensor, is_padding: Tensor) -> Tensor:
    """Return the backward message (batch, previous state, previous state) of the previous frame.

    Args:
        message: (batch, state, state): the backward message of this frame.
        transition_weights, likelihood: The fields of this frame's `LatticeColumn`.
        is_padding: (batch,): where true, the result is uniform.
    """
    message = _rescale_message(message * likelihood)
    message = _rescale_message(transition_weights[:, 0] @ message @ transition_weights[:, 1].mT)
    return message.masked_fill_(is_padding[:, None, None], 1)


def _rescale_message(message: Tensor) -> Tensor:
    return (message / message.amax(_STATE_AXES, keepdim=True)).clamp_min_(_MIN_MESSAGE)
