"""The spectra that a particle predicts, and their distance from the observed one: equations 12 to 20.

A *state* here is two codewords with R pitch candidates each. It predicts a spectrum for each of the R x R pitch pairs.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp.pitch import PITCH_COUNT, make_harmonic_combs
from speechmc.inference.least_squares import fit_three_gains
from speechmc.inference.memory import split_into_tiles
from speechmc.particles.spectra import get_separation_filterbank

_TURBULENCE_CUTOFF_HZ = 1000.0  # of the first-order high-pass filter that shapes N in equation 12
_POWER_FLOOR = 1e-4  # of the log spectra, relative to the frame's mean power
_TILES_PER_GAIN_FIT = 4  # `fit_three_gains` is over a hundred small operations, so it takes several tiles at once


@lru_cache(maxsize=8)
def get_excitations(device: torch.device) -> Tensor:
    """Return the cached power spectra (pitch + 1, band): the harmonic spectrum V of each pitch, then the noise N."""
    filterbank = get_separation_filterbank(torch.device("cpu"))
    harmonics = make_harmonic_combs(0.0) @ filterbank.bin_to_band
    squared_frequency = filterbank.centre_frequencies.square()
    turbulence = squared_frequency / (squared_frequency + _TURBULENCE_CUTOFF_HZ**2)
    return torch.cat([harmonics, turbulence[None]]).to(device)


def build_components(envelopes: Tensor, excitations: Tensor, envelope_index: Tensor, candidates: Tensor) -> Tensor:
    """Return (state, chain, R + 1, band): each chain's envelope times V for each candidate, and then times N.

    Args:
        envelopes: (envelope, band): power spectra.
        excitations: From `get_excitations`.
        envelope_index: (state, chain): indices into `envelopes`.
        candidates: (state, chain, R): indices into the pitch grid.
    """
    components = F.embedding(F.pad(candidates, (0, 1), value=PITCH_COUNT), excitations)
    return components.mul_(F.embedding(envelope_index, envelopes)[:, :, None])


def fit_gains(components: Tensor, power: Tensor) -> Tensor:
    """Solve equations 13 to 15 for each pair of candidates.

    Args:
        components: (state, chain, R + 1, band), from `build_components`.
        power: Z: (state, band).

    Returns:
        (state, chain, R * R, R + 1): the gain on each of `components`. It is alpha or beta for the pair's candidate,
        zero for the other candidates, and eta for the noise.
    """
    count = components.shape[2] - 1
    vectors = components.flatten(1, 2)
    gram = (vectors @ vectors.mT).permute(1, 2, 0).contiguous()
    correlation = (power[:, None] @ vectors.mT)[:, 0].T.contiguous()

    # One gain applies to the sum of both chains' noise components, which takes the index of the first.
    gram[count] += gram[-1]
    gram[:, count] += gram[:, -1]
    correlation[count] += correlation[-1]

    pair_index = torch.arange(count**2, device=power.device)
    candidate_index = torch.stack([pair_index // count, pair_index % count])  # (chain, pair)
    index = torch.stack([candidate_index[0], candidate_index[1] + count + 1, torch.full_like(pair_index, count)])
    gains = fit_three_gains(gram[index[:, None], index], correlation[index]).permute(2, 0, 1)[..., None]

    is_selected = candidate_index[..., None] == torch.arange(count, device=power.device)
    return torch.cat([torch.where(is_selected, gains[:, :2], 0), gains[:, 2:].expand(-1, 2, -1, -1)], 3)


def reconstruct_spectra(components: Tensor, gains: Tensor) -> Tensor:
    """Return each source's power (state, chain, R * R, band) from the output of `fit_gains`: equations 16 to 19."""
    return gains @ components


def compute_distances(
    envelopes: Tensor, excitations: Tensor, envelope_index: Tensor, candidates: Tensor, power: Tensor
) -> Tensor:
    """Return D (state, R * R): the squared distance of equation 20 from the log spectrum, for each pair of pitches.

    Args:
        envelopes, excitations, envelope_index, candidates: As for `build_components`.
        power: Z: (state, band), with mean one.
    """
    state_count, chain_count, candidate_count = candidates.shape
    component_elements = chain_count * (candidate_count + 1) * power.shape[1]
    distances = power.new_empty(state_count, candidate_count**2)
    for tile in split_into_tiles(state_count, component_elements // _TILES_PER_GAIN_FIT, power.device):
        components = build_components(envelopes, excitations, envelope_index[tile], candidates[tile])
        gains = fit_gains(components, power[tile])
        _write_residual_norms(components, gains, power[tile], distances[tile])
    return distances.square_()


def _write_residual_norms(components: Tensor, gains: Tensor, power: Tensor, output: Tensor) -> None:
    """Write the norm of log((max(X, Y) + floor) / (Z + floor)) to `output` (state, R * R)."""
    spectrum_elements = gains.shape[1] * gains.shape[2] * power.shape[1]
    for tile in split_into_tiles(len(power), spectrum_elements, power.device):
        first_power, second_power = reconstruct_spectra(components[tile], gains[tile]).unbind(1)
        merged = torch.maximum(first_power, second_power)  # equation 20
        inverse_power = (power[tile, None] + _POWER_FLOOR).reciprocal_()
        ratio = torch.addcmul(_POWER_FLOOR * inverse_power, merged, inverse_power, out=merged)
        output[tile] = torch.linalg.vector_norm(ratio.log_(), dim=-1)
