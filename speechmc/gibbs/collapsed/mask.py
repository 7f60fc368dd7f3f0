"""The Wiener mask, averaged over the posterior of each frame's state.

In this module a *frame* is an STFT frame, and a *group* is a frame of the model.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.gibbs.collapsed.frames import STFT_FRAMES_PER_GROUP
from speechmc.gibbs.collapsed.kernel import Kernel
from speechmc.gibbs.collapsed.spectra import FrameStates
from speechmc.inference.memory import index_fields, split_into_tiles

_STATES_PER_GROUP = 16  # the support to which each group's posterior is truncated
_CONTEXT_GROUPS = 3  # a frame's own group and the two adjacent ones
_SPEAKER_WINDOW_GROUPS = 13  # about 0.6 s: long enough to identify the speaker, and shorter than a turn
_GROUP_WEIGHT = 0.3  # discounts each group's log-likelihood, since groups overlap and are correlated
_MISSING_GROUP_PENALTY = 30  # nats; excludes the states of an adjacent group that has zero weight
_MIN_LOGIT = -40  # prevents denormals


def compute_posterior_mask(
    kernel: Kernel, group_log_likelihood: Tensor, power: Tensor, shape: Tensor, noise: Tensor
) -> Tensor:
    """Return E[speech power / V], as (batch, frame, band).

    Each frame averages over the most probable states of its group and of the two adjacent groups.

    Args:
        kernel: The kernel, which provides the proposal tables and the candidates' prior.
        group_log_likelihood: (batch, group, candidate): each group's log-likelihood under each speaker.
        power: (batch, frame, band).
        shape: (batch, band): the Gamma shape parameter at the mask's temperature.
        noise: (batch, band): the noise power.
    """
    batch_size, frame_count, band_count = power.shape
    group_count = group_log_likelihood.shape[1]
    states = _select_states(kernel, group_log_likelihood)
    padding = group_count * STFT_FRAMES_PER_GROUP - frame_count
    scaled_power = F.pad(power * -shape[:, None], (0, 0, 0, padding)).unflatten(1, (group_count, -1))

    spectra = kernel.proposal.spectra
    mask = torch.empty_like(scaled_power)
    elements_per_recording = _CONTEXT_GROUPS * _STATES_PER_GROUP * group_count * band_count
    for tile in split_into_tiles(batch_size, elements_per_recording, power.device):
        tile_states = index_fields(states, tile)
        tile_noise = noise[tile, None]
        tile_spectra = spectra._replace(scales=spectra.scales[tile])
        variance = tile_spectra.compute_variance(tile_states, torch.ones_like(tile_noise), tile_noise)
        log_determinant = (variance.log().flatten(1, 2) @ shape[tile, :, None]).view_as(tile_states.log_prior)
        bias = _concatenate_context((tile_states.log_prior - log_determinant).mT)
        precision = _concatenate_context(variance.reciprocal_().transpose(1, 2))
        logits = scaled_power[tile] @ precision.mT + bias[:, :, None]
        logits.sub_(logits.amax(3, keepdim=True)).clamp_min_(_MIN_LOGIT)
        mask[tile] = 1 - (logits.softmax(3) @ precision) * tile_noise[:, None]
    return mask.flatten(1, 2)[:, :frame_count].clamp_(0, 1)


def _select_states(kernel: Kernel, group_log_likelihood: Tensor) -> FrameStates:
    """Select each group's states under a local speaker posterior, so that each turn is masked with its speaker."""
    window_mean = F.avg_pool1d(group_log_likelihood.mT, _SPEAKER_WINDOW_GROUPS, 1, _SPEAKER_WINDOW_GROUPS // 2).mT
    window_log_likelihood = window_mean * (_SPEAKER_WINDOW_GROUPS * _GROUP_WEIGHT)
    speaker_posterior = (window_log_likelihood + kernel.candidate_log_prior[:, None]).softmax(2)
    source_prior = speaker_posterior @ kernel.source_prior
    states = kernel.proposal.select_top_states(source_prior, _STATES_PER_GROUP)
    penalty = _MISSING_GROUP_PENALTY * (1 - kernel.frames.weight[:, None])
    return states._replace(log_prior=states.log_prior - penalty)


def _concatenate_context(values: Tensor) -> Tensor:
    """Join each group's states with its neighbours': (batch, group, state, ...) to (batch, group, 3 * state, ...)."""
    group_count = values.shape[1]
    padded = torch.cat([values[:, :1], values, values[:, -1:]], 1)
    return torch.cat([padded[:, shift : shift + group_count] for shift in range(_CONTEXT_GROUPS)], 2)
