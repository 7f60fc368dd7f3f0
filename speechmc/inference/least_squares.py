"""Least-squares solvers for large batches of problems with few unknowns."""

import torch
from torch import Tensor

# Ridges, relative to the diagonal of the Gram matrix, which keep problems with collinear regressors solvable.
_RIDGE = 1e-5
_TWO_GAIN_RIDGE = 100 * _RIDGE
_DIAGONAL = 1 + _RIDGE  # of the Gram matrix of normalized regressors
_CYCLIC_INDICES = ((0, 1, 2), (1, 2, 0), (2, 0, 1))


def solve_normal_equations(vector: Tensor, matrix: Tensor) -> Tensor:
    """Solve `matrix` (..., n, n) @ x = `vector` (..., n), without a singularity check, which would synchronize."""
    return torch.linalg.solve_ex(matrix, vector[..., None]).result[..., 0]


def fit_two_gains(aa: Tensor, ab: Tensor, bb: Tensor, ay: Tensor, by: Tensor) -> tuple[Tensor, Tensor]:
    """Solve the non-negative least-squares problem with regressors a and b and target y.

    Args:
        aa, ab, bb, ay, by: The inner products of the named vectors. They are non-negative, and broadcast together.

    Returns:
        The gain of a, and an upper bound on the reduction in squared error from adding a to a fit of b alone.
        The bound is exact unless the gain of b is zero.
    """
    projection = ab / bb
    # The inner products of the component of a that is orthogonal to b, with y and with itself.
    residual_ay = torch.addcmul(ay, projection, by, value=-1).clamp_min_(0)
    residual_aa = torch.addcmul(aa * (1 + _TWO_GAIN_RIDGE), projection, ab, value=-1)
    gain = torch.minimum(residual_ay / residual_aa, ay / aa)
    error_reduction = residual_ay.mul_(2).addcmul_(gain, residual_aa, value=-1).mul_(gain)
    return gain, error_reduction


def fit_three_gains(gram: Tensor, target: Tensor) -> Tensor:
    """Return the x >= 0 (3, ...) that minimizes x' gram x - 2 x' target, for `gram` (3, 3, ...) and `target` (3, ...).

    Solves the problem for every active set, and selects the solution with the smallest violation of the
    Karush-Kuhn-Tucker conditions: no gain is negative, and increasing no gain reduces the objective.
    """
    scale = torch.stack([gram[i, i] for i in range(3)]).clamp_min(1e-30).rsqrt()
    scaled_target = target * scale
    correlation = [gram[j, k] * scale[j] * scale[k] for _, j, k in _CYCLIC_INDICES]
    candidates = _solve_active_sets(correlation, scaled_target)
    negative_gradient = [
        scaled_target[i] - candidates[:, i] - correlation[k] * candidates[:, j] - correlation[j] * candidates[:, k]
        for i, j, k in _CYCLIC_INDICES
    ]
    violation = torch.maximum(torch.stack(negative_gradient).amax(0), -candidates.amin(1))
    best_index = violation.min(0).indices
    return candidates.take_along_dim(best_index[None, None], 0)[0].clamp_min_(0) * scale


def _solve_active_sets(correlation: list[Tensor], target: Tensor) -> Tensor:
    """Return the gains (7, 3, ...) for each non-empty subset of three normalized regressors, by Cramer's rule.

    `correlation[i]` is the correlation between the two regressors other than i.
    """
    zero = torch.zeros_like(target[0])
    candidates = []
    numerators = []  # of the solution with all three regressors
    for i, j, k in _CYCLIC_INDICES:
        minor = _DIAGONAL**2 - correlation[i].square()
        single_gain = {i: target[i].clamp_min(0)}
        pair_gains = {
            j: (_DIAGONAL * target[j] - correlation[i] * target[k]) / minor,
            k: (_DIAGONAL * target[k] - correlation[i] * target[j]) / minor,
        }
        for gains in (single_gain, pair_gains):
            candidates.append(torch.stack([gains.get(index, zero) for index in range(3)]))
        cofactor_j = correlation[i] * correlation[j] - _DIAGONAL * correlation[k]
        cofactor_k = correlation[i] * correlation[k] - _DIAGONAL * correlation[j]
        numerators.append(minor * target[i] + cofactor_j * target[j] + cofactor_k * target[k])
    sum_of_squares = correlation[0].square() + correlation[1].square() + correlation[2].square()
    determinant = _DIAGONAL**3 + 2 * correlation[0] * correlation[1] * correlation[2] - _DIAGONAL * sum_of_squares
    candidates.append(torch.stack(numerators) / determinant.clamp_min(_RIDGE**2))
    return torch.stack(candidates)
