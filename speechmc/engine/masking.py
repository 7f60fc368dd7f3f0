"""Post-processing the refiner's mask."""

from torch import Tensor

from speechmc.dsp.bands import get_mask_filterbank
from speechmc.networks.refiner import Posterior

_AUDIBLE_POWER = 3e-3  # relative to the block's mean power
# Fractions of noisy frames: below the first, the sampler's mask is a floor on the refiner's; above the second, unused.
_MIN_NOISY_FRACTION = 0.1
_MAX_NOISY_FRACTION = 0.2
_SHARPENING_KNEE = 0.15  # gave the best PESQ on the training speech, and a better SI-SDR too


def blend_masks(mask: Tensor, posterior: Posterior, speech_probability: Tensor) -> Tensor:
    """Raise the refiner's mask to the sampler's in blocks where the refiner removes power from only a few frames.

    Noise that is both brief and simultaneous with speech is rare. Vocal fry and shouts are both, and resemble noise.

    Args:
        mask: (batch, frame, 1 + band): the refiner's mask, which is modified in place and returned.
        posterior: The sampler's posterior.
        speech_probability: (batch, frame, 1).
    """
    power = posterior.power[..., 1:]
    band_mask = mask[..., 1:]
    bandwidth = get_mask_filterbank(mask.device).bandwidth_fraction[1:]
    removed_power = ((1 - band_mask).square_() * power) @ bandwidth
    noisy_frames = (removed_power / (removed_power + _AUDIBLE_POWER)).square_().sum(1)
    nonsilent_frames = (power.amax(2) > 0).sum(1).clamp_min(1)
    noisy_fraction = noisy_frames / nonsilent_frames
    block_weight = (_MAX_NOISY_FRACTION - noisy_fraction) / (_MAX_NOISY_FRACTION - _MIN_NOISY_FRACTION)
    frame_weight = block_weight.clamp(0, 1)[:, None, None] * speech_probability
    band_mask.lerp_(band_mask.maximum(posterior.mask), frame_weight)
    return mask


def sharpen_mask(mask: Tensor) -> Tensor:
    """Lower the small values of `mask`, of any shape, to compensate for the smoothing of overlap-add."""
    return mask.square().mul_(1 + _SHARPENING_KNEE).div_(mask + _SHARPENING_KNEE)
