"""The per-frame terms of the likelihood and of the proposal, precomputed in chunks of frames."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.dsp.bands import make_gaussian_weights
from speechmc.inference.memory import map_fields
from speechmc.particles.adapted.pooling import get_band_groups, pool_bands
from speechmc.particles.adapted.state_tables import StateTables
from speechmc.particles.spectra import Spectra, average_frames, get_envelope_basis, get_separation_filterbank

_CHUNK_FRAMES = 64  # bounds the memory of the precomputed terms
_COMPRESSION_ROOT = 8  # the likelihood is Gaussian in this root of the magnitude; `compress_power` must match

# A codeword's quantization error is modelled as a smooth Gaussian curve in log magnitude.
_ENVELOPE_BASIS_SIZE = 11
_ENVELOPE_ERROR_STD = 0.57

# A frame's weight is a power of its level relative to the recording's mean, so low-level frames count less.
_FRAME_LEVEL_FLOOR = 0.02
_FRAME_LEVEL_EXPONENT = 0.75

# A band's log weight is raised at low frequencies, which hold most of the energy, and at high frequencies, where
# each band pools many bins.
_LOW_EMPHASIS = 0.6  # at 0 Hz
_LOW_EMPHASIS_DECAY_HZ = 300
_HIGH_EMPHASIS = 0.8  # the height of a sigmoid
_HIGH_EMPHASIS_MIDPOINT_HZ = 2500
_HIGH_EMPHASIS_WIDTH_HZ = 400

# Peaks are more informative than valleys, so a band's weight is also a power of its ratio to the smoothed spectrum.
_SMOOTHING_WIDTH_HZ = 40  # of the Gaussian kernel across frequency, at 0 Hz
_SMOOTHING_WIDTH_SLOPE = 0.05  # its growth per Hz
_SMOOTHED_MAGNITUDE_FLOOR = 0.02  # relative to the frame's mean magnitude
_PEAK_RATIO_FLOOR = 0.05
_PEAK_RATIO_EXPONENT = 0.3

# A second chain can always absorb some of the first one's error, so a silent chain receives a bonus. Noise can mask a
# source, so the bonus is scaled by a power of the mean fraction of the magnitude that is above the noise.
_SILENCE_BONUS = 14.5  # nats per unit of frame weight
_SILENCE_SNR_EXPONENT = 4

# The proposal approximates the likelihood by weighted least squares on uncompressed magnitudes.
_PROPOSAL_WEIGHT_SCALE = 1.45
_PROPOSAL_MAGNITUDE_FLOOR = 0.02  # relative to the frame's mean magnitude
_PROPOSAL_MAGNITUDE_EXPONENT = -1.5  # lowers the weight of strong bands, as the compression does
_MIN_GAIN_FRACTION = 0.005  # of the frame's summed magnitude; added to every fitted gain


class Observation(NamedTuple):
    """One frame of a batch of mixtures. Every field has a leading batch axis."""

    # The likelihood.
    scale: Tensor  # (band,): whitens a compressed magnitude
    observed: Tensor  # (band,): the mixture's compressed magnitude, whitened
    envelope_projection: Tensor  # (basis, band): extracts the part of a residual that envelope error explains
    frame_weight: Tensor  # (1,)
    silence_bonus: Tensor  # (1,): nats for a particle with a silent chain

    # The proposal, on the pooled bands.
    target: Tensor  # (band,): the magnitude above the noise, which the proposal fits
    target_weight: Tensor  # (band,): the weights of that least-squares fit
    min_gain: Tensor  # (1,)
    prototype_correlation: Tensor  # (chain, prototype * pitch): <spectrum, target> under those weights
    prototype_energy: Tensor  # (chain, prototype * pitch): <spectrum, spectrum> under those weights


def compress_power(power: Tensor) -> Tensor:
    """Return the sixteenth root of `power`, which is the eighth root of the magnitude."""
    return power.rsqrt().rsqrt_().rsqrt_().rsqrt_()


def iterate_observations(
    mixture: Spectra, noise_power: Tensor, tables: StateTables, band_weight: float
) -> Iterator[Observation]:
    """Yield the observation of each frame in order.

    Args:
        mixture: The spectra of the batch.
        noise_power: (batch, band).
        tables: The states of both chains.
        band_weight: The setting `filter.band_weight`, which scales the log-likelihood.
    """
    mean_level = average_frames(mixture.magnitude.mean(-1, keepdim=True), mixture.nonsilent_mask)
    for magnitude in mixture.magnitude.split(_CHUNK_FRAMES, 1):
        chunk = compute_observations(magnitude, mean_level, noise_power, tables.prototypes, band_weight)
        frame_major = map_fields(lambda field: field.transpose(0, 1).contiguous(), chunk)
        yield from map(Observation, *(field.unbind() for field in frame_major))


def compute_observations(
    magnitude: Tensor, mean_level: Tensor, noise_power: Tensor, prototypes: Tensor, band_weight: float
) -> Observation:
    """Return the observations of several frames, with leading axes (batch, frame).

    Args:
        magnitude: (batch, frame, band): on the separation bands.
        mean_level: (batch, 1, 1): the mean magnitude of each recording.
        noise_power: (batch, band).
        prototypes: `StateTables.prototypes`.
        band_weight: The setting `filter.band_weight`.
    """
    device = magnitude.device
    frequency_hz = get_separation_filterbank(device).centre_frequencies
    smoothing = make_gaussian_weights(frequency_hz, _SMOOTHING_WIDTH_HZ + _SMOOTHING_WIDTH_SLOPE * frequency_hz)
    level = magnitude.mean(-1, keepdim=True)
    frame_weight = band_weight * (level / mean_level + _FRAME_LEVEL_FLOOR) ** _FRAME_LEVEL_EXPONENT
    target = (magnitude.square() - noise_power[:, None]).clamp_min(0).sqrt()
    speech_fraction = (target / magnitude).mean(-1, keepdim=True)

    normalized = magnitude / level
    smoothed = normalized @ smoothing
    peak_ratio = normalized / (smoothed + _SMOOTHED_MAGNITUDE_FLOOR) + _PEAK_RATIO_FLOOR
    weight = frame_weight * _compute_band_emphasis(frequency_hz) * peak_ratio**_PEAK_RATIO_EXPONENT
    scale = _COMPRESSION_ROOT * weight.sqrt() / compress_power(level.square())
    observed = compress_power(magnitude.square()) * scale
    envelope_basis = get_envelope_basis(_ENVELOPE_BASIS_SIZE, device)

    pooled_target = pool_bands(target)
    local_magnitude = pool_bands(normalized + smoothed) / 2
    magnitude_weight = (local_magnitude + _PROPOSAL_MAGNITUDE_FLOOR) ** _PROPOSAL_MAGNITUDE_EXPONENT
    target_weight = _PROPOSAL_WEIGHT_SCALE * (weight @ get_band_groups(device)) / level.square() * magnitude_weight
    return Observation(
        scale=scale,
        observed=observed,
        envelope_projection=_compute_envelope_projection(envelope_basis, observed),
        frame_weight=frame_weight,
        silence_bonus=_SILENCE_BONUS * frame_weight * speech_fraction**_SILENCE_SNR_EXPONENT,
        target=pooled_target,
        target_weight=target_weight,
        min_gain=_MIN_GAIN_FRACTION * magnitude.sum(-1, keepdim=True),
        prototype_correlation=((target_weight * pooled_target)[:, None] @ prototypes).transpose(1, 2),
        prototype_energy=(target_weight[:, None] @ prototypes.square()).transpose(1, 2),
    )


def _compute_band_emphasis(frequency_hz: Tensor) -> Tensor:
    """Return the fixed weight (band,) of the bands centred at `frequency_hz`."""
    low_emphasis = _LOW_EMPHASIS * (-frequency_hz / _LOW_EMPHASIS_DECAY_HZ).exp()
    high_emphasis = _HIGH_EMPHASIS * ((frequency_hz - _HIGH_EMPHASIS_MIDPOINT_HZ) / _HIGH_EMPHASIS_WIDTH_HZ).sigmoid()
    return (low_emphasis + high_emphasis).exp()


def _compute_envelope_projection(basis: Tensor, observed: Tensor) -> Tensor:
    """Marginalize a Gaussian envelope error in `basis` (basis, band), by the Woodbury identity.

    Returns:
        W (batch, frame, basis, band), such that the marginal precision of a whitened residual is I - W' W.
    """
    jacobian = basis * observed[:, :, None] * (_ENVELOPE_ERROR_STD / _COMPRESSION_ROOT)
    capacitance = jacobian @ jacobian.mT + torch.eye(len(basis), device=basis.device)
    cholesky_factor = torch.linalg.cholesky_ex(capacitance)[0]
    return torch.linalg.inv_ex(cholesky_factor)[0] @ jacobian
