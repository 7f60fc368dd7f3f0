"""Tables of the approximate log joint density of every frame with every state.

The tables only guide the search and define proposals, so the chains correct for their error.
"""

import math

import torch
from torch import Tensor

from speechmc.gibbs.collapsed.model import Codebooks, Frames
from speechmc.inference.products import add_table_product

_BITS_PER_NAT = 1 / math.log(2)
# The bit pattern of a positive float32, read as an integer, is nearly linear in its logarithm.
_MANTISSA_RANGE = 2**23
_EXPONENT_BIAS = 127
_MEAN_LOG2_ERROR = 0.0573  # the mean of log2(1 + m) - m over mantissas m in [0, 1)
_BITS_AT_ONE = (_EXPONENT_BIAS - _MEAN_LOG2_ERROR) * _MANTISSA_RANGE
_LOG_PER_BIT = math.log(2) / _MANTISSA_RANGE
_MIN_WEIGHT = 1e-17  # prevents denormals


def compute_state_variances(
    codebooks: Codebooks, speaker_index: Tensor, response: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the variance and the prior of every state of the speakers in `speaker_index`.

    Args:
        codebooks: The codebooks of all speakers.
        speaker_index: (batch, hypothesis): rows of `codebooks`.
        response: (batch, hypothesis or 1, band): level * channel.
        noise: (batch, hypothesis or 1, band): the noise power.

    Returns:
        V (batch, hypothesis, state, band), and the log prior (batch, hypothesis, state) with equiprobable gains.
    """
    gain_count = len(codebooks.gains)
    codewords = codebooks.codewords.index_select(0, speaker_index.flatten()).unflatten(0, speaker_index.shape)
    scale = codebooks.gains[:, None] * response[..., None, :]
    variance = torch.addcmul(noise[..., None, None, :], codewords[..., None, :, :], scale[..., None, :])
    log_prior = codebooks.log_weight[speaker_index] - math.log(gain_count)
    return variance.flatten(-3, -2), log_prior.repeat(1, 1, gain_count)


def compute_log_joint(power: Tensor, shape: Tensor, variance: Tensor, log_prior: Tensor) -> Tensor:
    """Return the log prior plus the log-likelihood (batch, frame, state), by one matrix product.

    log V is approximated from the floating-point bits of V, which is five times faster and accurate to 0.03.

    Args:
        power: (batch, frame, band).
        shape: (batch, band).
        variance: (batch, state, band), in float32.
        log_prior: (batch, state).
    """
    bits = variance.view(torch.int32).float()
    log_determinant = (shape[:, None] @ bits.mT - _BITS_AT_ONE * shape.sum(-1)[:, None, None]) * _LOG_PER_BIT
    precision = torch.reciprocal(variance, out=bits)
    return add_table_product(log_prior[:, None] - log_determinant, power * -shape[:, None], precision.mT)


def score_states(frames: Frames, variance: Tensor, log_prior: Tensor) -> Tensor:
    """Return the log joint (batch, frame, hypothesis, state) for the results of `compute_state_variances`."""
    table = compute_log_joint(frames.power, frames.shape, variance.flatten(1, 2), log_prior.flatten(1))
    return table.unflatten(-1, log_prior.shape[1:])


def exponentiate_rows_(table: Tensor, min_weight: float = _MIN_WEIGHT) -> Tensor:
    """Convert the log weights in `table` (..., state), in place, to weights from `min_weight` to a maximum of one.

    Returns:
        (...): the maximum log weight of each row.
    """
    row_max = table.amax(-1, keepdim=True)
    torch.add(row_max * -_BITS_PER_NAT, table, alpha=_BITS_PER_NAT, out=table)
    table.clamp_min_(math.log2(min_weight)).exp2_()
    return row_max[..., 0]


def marginalize_rows_(table: Tensor) -> tuple[Tensor, Tensor]:
    """Apply `exponentiate_rows_` to `table` (..., state).

    Returns:
        The sum (...) of each row's new weights, and the log-sum-exp (...) of its original log weights.
    """
    row_max = exponentiate_rows_(table)
    row_sum = table.sum(-1)
    return row_sum, row_max + row_sum.log()
