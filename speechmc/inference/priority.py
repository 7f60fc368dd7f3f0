"""Priority sampling (Duffield, Lund and Thorup, 2007): weighted sampling without replacement, with unbiased sums.

It is the selection step of a discrete particle filter (Fearnhead and Clifford, 2003): every option of large weight is
kept exactly once, and the others are thinned and reweighted.
"""

from typing import NamedTuple

from torch import Tensor


class PrioritySample(NamedTuple):
    """The selected options, in order of decreasing priority. Both fields are (..., count)."""

    indices: Tensor
    log_inclusion: Tensor  # the log probability of the selection, given the priorities of all other options


def sample_by_priority(log_weight: Tensor, log_uniform: Tensor, count: int) -> PrioritySample:
    """Select the `count` options with the highest priority, which is the weight divided by a uniform number.

    For any values f of the options, the sum of f / exp(log_inclusion) over the sample is an unbiased estimate of the
    sum of f over all options. Its variance is low if the weights are roughly proportional to f. Selections can be
    nested: the second may depend on the result of the first, and their `log_inclusion` values add.

    Args:
        log_weight: (..., option): finite, and at any offset.
        log_uniform: (..., option): logarithms of independent uniforms. Zeros give the top `count`, unweighted.
        count: Less than the number of options.
    """
    log_priority, indices = (log_weight - log_uniform).topk(count + 1)
    log_threshold = log_priority[..., count:]
    indices = indices[..., :count]
    return PrioritySample(indices, log_weight.gather(-1, indices).sub_(log_threshold).clamp_max_(0))
