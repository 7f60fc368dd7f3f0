"""Soft masks from posterior draws of both sources' states."""

from torch import Tensor

from speechmc.inference.memory import split_into_tiles
from speechmc.particles.adapted.proposal import States
from speechmc.particles.adapted.state_tables import Codewords
from speechmc.particles.spectra import Spectra, get_envelope_basis

_CORRECTION_BASIS_SIZE = 16
_CORRECTION_ITERATIONS = 2
_CORRECTION_PRIOR_WEIGHT = 1.5  # shrinks the correction towards one; relative to the frame's mean magnitude


def compute_posterior_masks(mixture: Spectra, codewords: Codewords, draws: States, noise_power: Tensor) -> Tensor:
    """Return Wiener masks (batch, 2, frame, band), averaged over posterior draws.

    Each draw is first multiplied by a smooth gain curve fitted to the frame, which reduces its quantization error.

    Args:
        mixture: The observed spectra.
        codewords: On the separation bands.
        draws: Fields of shape (batch, 2, frame, draw).
        noise_power: (batch, band).
    """
    batch_size, chain_count, frame_count, draw_count = draws.codeword.shape
    basis = get_envelope_basis(_CORRECTION_BASIS_SIZE, noise_power.device)
    masks = noise_power.new_empty(batch_size, chain_count, frame_count, noise_power.shape[1])
    noise_power = noise_power[:, None, None, None]
    for tile in split_into_tiles(frame_count, 4 * draw_count * masks[:, :, 0].numel(), masks.device):
        codeword, pitch, log_gain = (field[:, :, tile].flatten(2) for field in draws)
        magnitude = codewords.compute_spectra(codeword, pitch, log_gain.exp())
        power = magnitude.square_().add_(1e-12).unflatten(2, (-1, draw_count))
        observed = mixture.magnitude[:, None, tile, None]
        prior_weight = _CORRECTION_PRIOR_WEIGHT * observed.mean(-1, keepdim=True)
        correction = power.new_ones(*power.shape[:-1], len(basis))
        corrected_power = power
        for _ in range(_CORRECTION_ITERATIONS):  # multiplicative updates
            inverse_magnitude = (corrected_power.sum(1, keepdim=True) + noise_power).rsqrt_()
            contribution = corrected_power * inverse_magnitude
            numerator = (contribution * (observed * inverse_magnitude)) @ basis.T + prior_weight
            denominator = contribution @ basis.T + prior_weight * correction
            correction = correction * numerator / denominator
            corrected_power = (correction @ basis).square_().mul_(power)
        masks[:, :, tile] = (corrected_power / (corrected_power.sum(1, keepdim=True) + noise_power)).mean(3)
    return masks
