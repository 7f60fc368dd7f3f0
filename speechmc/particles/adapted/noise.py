"""Estimating the stationary noise of a mixture."""

import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp.bands import make_gaussian_weights
from speechmc.dsp.floors import compute_soft_minimum
from speechmc.particles.spectra import MAGNITUDE_FLOOR, Spectra, get_separation_filterbank

# The raw estimate is a third of the power of stationary Gaussian noise. Underestimating protects the weaker source.
_BIAS_CORRECTION = 1.6
_TAIL_DISCOUNT = 1.5  # exponent on the ratio of the two soft minima
_SHARP_MINIMUM_ORDER = 2.0
_SOFT_MINIMUM_ORDER = 0.3
_SMOOTHING_WIDTH_HZ = 25  # of the Gaussian kernel across frequency, at 0 Hz
_SMOOTHING_WIDTH_SLOPE = 0.03  # its growth per Hz


def estimate_noise_power(mixture: Spectra) -> Tensor:
    """Return the noise power (batch, band), from the gaps between harmonics and between words.

    In noise, the low-power frames of a band concentrate at one level, whereas gaps in clean speech have a long lower
    tail. A soft minimum is therefore discounted by its ratio to a softer one.
    """
    frequency_hz = get_separation_filterbank(mixture.magnitude.device).centre_frequencies
    smoothing = make_gaussian_weights(frequency_hz, _SMOOTHING_WIDTH_HZ + _SMOOTHING_WIDTH_SLOPE * frequency_hz)
    power = F.avg_pool2d(mixture.magnitude.square()[:, None], 3, stride=1, padding=1, count_include_pad=False)
    power = power[:, 0].double()

    def compute_log_minimum(order: float) -> Tensor:
        return compute_soft_minimum(power, mixture.nonsilent_mask.double(), order).log().float() @ smoothing

    sharp_minimum = compute_log_minimum(_SHARP_MINIMUM_ORDER)
    soft_minimum = compute_log_minimum(_SOFT_MINIMUM_ORDER)
    log_power = sharp_minimum + _TAIL_DISCOUNT * (sharp_minimum - soft_minimum)
    return _BIAS_CORRECTION * log_power.exp() + MAGNITUDE_FLOOR
