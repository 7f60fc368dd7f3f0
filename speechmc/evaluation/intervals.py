"""Estimates with 95% confidence intervals.

Repeats of one clip are not independent, so the clip is the sampling unit. All arrays have the shape (trial,), and
`clip_ids` labels each trial with its clip.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Labels = NDArray[np.intp]

_UPPER_QUANTILE = 0.975
_Z_SCORE = 1.959964  # the standard normal distribution's `_UPPER_QUANTILE`
_CALIBRATION_BIN_COUNT = 5
_RESAMPLE_COUNT = 400


class Estimate(NamedTuple):
    """A point estimate and the bounds of its confidence interval."""

    value: float
    low: float
    high: float


def estimate_proportion(values: Values, clip_ids: Labels) -> Estimate:
    """Return Wilson's interval for binary `values`. Each clip counts once, which is conservative with repeats."""
    proportion = float(values.mean())
    shrinkage = _Z_SCORE**2 / len(np.unique(clip_ids))
    centre = proportion + shrinkage / 2
    half_width = math.sqrt(shrinkage * (proportion * (1 - proportion) + shrinkage / 4))
    low = (centre - half_width) / (1 + shrinkage)
    high = (centre + half_width) / (1 + shrinkage)
    return Estimate(proportion, min(proportion, low), max(proportion, high))


def estimate_mean(values: Values, clip_ids: Labels, weights: Values | None = None) -> Estimate:
    """Return Student's interval with a cluster-robust variance. The bounds are NaN for a single clip.

    With `weights` the mean is a ratio of two totals, such as seconds of errors to seconds of speech, and the variance
    is that of its linearization.
    """
    if weights is None:
        weights = np.ones_like(values)
    mean = float(np.average(values, weights=weights))
    clip_indices = np.unique(clip_ids, return_inverse=True)[1]
    residual_sums = np.bincount(clip_indices, weights * (values - mean))
    clip_count = len(residual_sums)
    if clip_count < 2:
        return Estimate(mean, math.nan, math.nan)
    from scipy.special import stdtrit

    total_std = math.sqrt(residual_sums @ residual_sums * clip_count / (clip_count - 1))
    half_width = stdtrit(clip_count - 1, _UPPER_QUANTILE) * total_std / float(weights.sum())
    return Estimate(mean, mean - half_width, mean + half_width)


def estimate_median(values: Values, clip_ids: Labels) -> Estimate:
    """Return the median of `values` with a distribution-free interval between two order statistics."""
    quantile_offset = min(0.5, _Z_SCORE / 2 / math.sqrt(len(np.unique(clip_ids))))
    low = np.quantile(values, 0.5 - quantile_offset, method="lower")
    high = np.quantile(values, 0.5 + quantile_offset, method="higher")
    return Estimate(float(np.median(values)), float(low), float(high))


def estimate_calibration_error(probability: Values, correct: Values, weight: Values, clip_ids: Labels) -> Estimate:
    """Return the weighted expected calibration error, in equal-width bins, with a bootstrap over clips.

    Args:
        probability: The confidence of each prediction.
        correct: 1 where the prediction is correct, and 0 elsewhere.
        weight: The weight of each trial.
        clip_ids: The clip of each trial.
    """
    clip_indices = np.unique(clip_ids, return_inverse=True)[1]
    clip_count = clip_indices.max() + 1
    bin_count = _CALIBRATION_BIN_COUNT
    bin_indices = np.minimum(probability * bin_count, bin_count - 1).astype(int)
    cell_indices = clip_indices * bin_count + bin_indices
    residuals = np.bincount(cell_indices, weight * (correct - probability), clip_count * bin_count)
    clip_residuals = residuals.reshape(clip_count, bin_count)
    clip_weights = np.bincount(clip_indices, weight)
    error = float(np.abs(clip_residuals.sum(0)).sum() / clip_weights.sum())

    uniform = np.full(clip_count, 1 / clip_count)
    multiplicities = np.random.default_rng(0).multinomial(clip_count, uniform, _RESAMPLE_COUNT)  # (resample, clip)
    resampled_errors = np.abs(multiplicities @ clip_residuals).sum(1) / (multiplicities @ clip_weights)
    # Sampling noise biases the resampled errors upwards, so the interval is centred on the point estimate.
    half_width = _Z_SCORE * float(resampled_errors.std())
    return Estimate(error, max(0.0, error - half_width), min(1.0, error + half_width))
