"""Batched convergence diagnostics of Vehtari, Gelman, Simpson, Carpenter and Buerkner (2021).

If any chain of a quantity is constant or non-finite, its R-hat is infinite and its effective sample size is zero.
The published formulas would report identical constant chains as converged, or give NaN.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.inference.memory import split_into_tiles

MIN_DRAWS = 4
_MIN_AUTOCORRELATION_DRAWS = 10  # with fewer, Geyer's sequence is empty, and its ESS would not depend on the draws
_ELEMENTS_PER_DRAW = 4  # the largest temporary, in float32 elements


def compute_nested_rhat(draws: Tensor, superchain_count: int) -> Tensor:
    """Return the nested R-hat (...) of Margossian and others (2024), which suits many short chains.

    Args:
        draws: (..., chain, draw). The consecutive chains of each superchain must share their initial state.
        superchain_count: At least two, and a divisor of the number of chains.
    """
    grouped = draws.double().unflatten(-2, (superchain_count, -1))  # (..., superchain, chain, draw)
    chain_means = grouped.mean(-1)
    between_superchains = chain_means.mean(-1).var(-1)
    between_chains = chain_means.var(-1) if grouped.shape[-2] > 1 else 0.0
    within_chains = grouped.var(-1).mean(-1) if grouped.shape[-1] > 1 else 0.0
    within_superchains = torch.as_tensor(between_chains + within_chains).mean(-1)
    return (1 + between_superchains / within_superchains).sqrt().nan_to_num(math.inf, math.inf)


def compute_rhat_and_ess(draws: Tensor, superchain_count: int | None = None) -> tuple[Tensor, Tensor]:
    """Return R-hat and the bulk effective sample size, each (...), of `draws` (..., chain, draw).

    Integer draws are those of a discrete quantity. Its chains may rightly stay constant, and it has no folded R-hat.

    Args:
        draws: At least `MIN_DRAWS` per chain.
        superchain_count: If set, R-hat is the nested one of the rank-normalized draws, and otherwise the split one.
    """
    split_draws = _split_chains(draws.double())
    sorted_draws, order = split_draws.flatten(-2).sort(-1)
    normal_scores = _normalize_ranks(sorted_draws, order).view(split_draws.shape)
    total_draw_count = normal_scores.shape[-2] * normal_scores.shape[-1]
    if draws.shape[-1] >= _MIN_AUTOCORRELATION_DRAWS:
        autocorrelation_time = _integrate_autocorrelation(_estimate_autocorrelation(normal_scores))
    else:
        autocorrelation_time = _estimate_time_from_chain_means(normal_scores)
    ess = (total_draw_count / autocorrelation_time.clamp_min(1 / math.log10(total_draw_count))).nan_to_num(0)
    if superchain_count:
        rhat = compute_nested_rhat(torch.cat(normal_scores.chunk(2, -2), -1), superchain_count)
    elif draws.is_floating_point():
        rhat = torch.maximum(_compute_rhat(normal_scores), _compute_folded_rhat(split_draws, sorted_draws, order))
    else:
        rhat = _compute_rhat(normal_scores)
    rhat = rhat.nan_to_num(math.inf, math.inf)

    if not draws.is_floating_point():
        is_certain = _is_constant(split_draws)
        return rhat.masked_fill(is_certain, 1).float(), ess.masked_fill(is_certain, total_draw_count).float()
    # In a few draws, one of many chains may well reject every proposal.
    is_degenerate = ~draws.isfinite().flatten(-2).all(-1) if superchain_count else _has_degenerate_chain(draws)
    return rhat.masked_fill(is_degenerate, math.inf).to(draws.dtype), ess.masked_fill(is_degenerate, 0).to(draws.dtype)


def diagnose_quantity(draws: Tensor, superchain_count: int | None = None) -> Tensor:
    """Return (batch, 2): the largest R-hat and the smallest ESS over the components of a quantity.

    Args:
        draws: (batch, chain, draw, ...). A component of a vector that has one value in all draws is ignored: it is
            not sampled, as with the noise of a band that the recording lacks.
        superchain_count: See `compute_rhat_and_ess`.
    """
    components = draws.reshape(*draws.shape[:3], -1).movedim(3, 1)  # (batch, component, chain, draw)
    results = []
    for tile in split_into_tiles(len(draws), _ELEMENTS_PER_DRAW * components[0].numel(), draws.device):
        rhat, ess = compute_rhat_and_ess(components[tile], superchain_count)
        is_constant = _is_constant(components[tile])
        is_ignored = is_constant & ~is_constant.all(1, keepdim=True)
        worst = [rhat.masked_fill(is_ignored, 0).amax(1), ess.masked_fill(is_ignored, math.inf).amin(1)]
        results.append(torch.stack(worst, 1).float())
    return torch.cat(results)


def _compute_folded_rhat(split_draws: Tensor, sorted_draws: Tensor, order: Tensor) -> Tensor:
    middle = sorted_draws.shape[-1] // 2  # the count is even
    median = sorted_draws[..., middle - 1].lerp(sorted_draws[..., middle], 0.5)
    sorted_distances, distance_order = (sorted_draws - median[..., None]).abs_().sort(-1)
    return _compute_rhat(_normalize_ranks(sorted_distances, order.gather(-1, distance_order)).view(split_draws.shape))


def _is_constant(draws: Tensor) -> Tensor:
    return draws.amax((-2, -1)) == draws.amin((-2, -1))


def _estimate_autocorrelation(draws: Tensor) -> Tensor:
    """Return the multi-chain autocorrelation (..., lag) of `draws` (..., chain, draw)."""
    draw_count = draws.shape[-1]
    spectrum = torch.fft.rfft(draws - draws.mean(-1, keepdim=True), 2 * draw_count)
    power_spectrum = (spectrum.real.square() + spectrum.imag.square()).mean(-2)
    autocovariance = torch.fft.irfft(power_spectrum)[..., :draw_count] / draw_count
    within_chain_variance = autocovariance[..., :1] * draw_count / (draw_count - 1)
    pooled_variance = autocovariance[..., :1] + draws.mean(-1).var(-1, keepdim=True)
    autocorrelation = 1 - (within_chain_variance - autocovariance) / pooled_variance
    autocorrelation[..., 0] = 1
    return autocorrelation


def _integrate_autocorrelation(autocorrelation: Tensor) -> Tensor:
    """Return the integrated autocorrelation time (...), truncated by Geyer's initial monotone sequence."""
    pair_count = max(1, (autocorrelation.shape[-1] - 1) // 2)
    even_lags, odd_lags = autocorrelation[..., : 2 * pair_count].unflatten(-1, (pair_count, 2)).unbind(-1)
    pair_sums = even_lags + odd_lags
    initial_sequence_mask = (pair_sums > 0).cumprod(-1)
    initial_sequence_mask[..., -1] = 0
    truncation_index = initial_sequence_mask.sum(-1, keepdim=True)
    final_term = even_lags.gather(-1, truncation_index)
    final_term = torch.where(pair_sums.gather(-1, truncation_index) >= 0, final_term, final_term.clamp_min(0))
    monotone_sum = (pair_sums.cummin(-1).values * initial_sequence_mask).sum(-1)
    return 2 * monotone_sum + final_term[..., 0] - 1


def _estimate_time_from_chain_means(draws: Tensor) -> Tensor:
    """Return the autocorrelation time (...), at least one, that the variance of the means of the chains implies."""
    variance_of_means = draws.mean(-1).var(-1)
    pooled_variance = draws.var(-1, correction=0).mean(-1) + variance_of_means
    return (draws.shape[-1] * variance_of_means / pooled_variance).clamp_min(1)


def _has_degenerate_chain(draws: Tensor) -> Tensor:
    is_constant = draws.amax(-1) == draws.amin(-1)
    is_finite = draws.isfinite().all(-1)
    return (is_constant | ~is_finite).any(-1)


def _split_chains(draws: Tensor) -> Tensor:
    draw_count = draws.shape[-1]
    if draw_count < MIN_DRAWS:
        raise ValueError(f"diagnostics need at least {MIN_DRAWS} draws per chain, got {draw_count}")
    half_count = draw_count // 2
    return torch.cat([draws[..., :half_count], draws[..., -half_count:]], -2)


def _normalize_ranks(sorted_draws: Tensor, order: Tensor) -> Tensor:
    """Return the normal quantiles of the ranks, in the original order, for the results (..., draw) of a `sort`.

    Ties, as from rejections, get their mean rank.
    """
    draw_count = sorted_draws.shape[-1]
    index = torch.arange(draw_count, dtype=torch.int32, device=order.device)
    is_distinct = sorted_draws[..., 1:] != sorted_draws[..., :-1]
    first_tied_index = F.pad(is_distinct * index[1:], (1, 0)).cummax(-1).values
    last_tied_offset = F.pad(is_distinct.flip(-1) * index[1:], (1, 0)).cummax(-1).values.flip(-1)  # from the end
    half_step_index = first_tied_index - last_tied_offset + (draw_count - 1)
    ranks = torch.arange(2 * draw_count - 1, dtype=sorted_draws.dtype, device=order.device) / 2 + 1
    quantiles = torch.special.ndtri((ranks - 3 / 8) / (draw_count + 1 / 4))  # Blom's offsets
    sorted_scores = quantiles.index_select(0, half_step_index.flatten()).view(order.shape)
    return torch.empty_like(sorted_scores).scatter_(-1, order, sorted_scores)


def _compute_rhat(draws: Tensor) -> Tensor:
    draw_count = draws.shape[-1]
    variance_of_means = draws.mean(-1).var(-1)
    within_chain_variance = draws.var(-1).mean(-1)
    return ((draw_count - 1) / draw_count + variance_of_means / within_chain_variance).sqrt()
