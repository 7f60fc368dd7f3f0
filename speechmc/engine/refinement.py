"""Running the refiner on a sampler's posterior, in tiles that fit the device's cache or memory."""

from typing import NamedTuple

import torch.nn.functional as F

from speechmc.engine.masking import blend_masks
from speechmc.inference.memory import concatenate_fields, index_fields, split_into_tiles
from speechmc.networks.refiner import FullBandOutput, Posterior, Refiner, RefinerOutput, compute_features

# The largest temporary of each part of the network, in elements per (frame, band) of its input.
_FULL_BAND_ELEMENTS = 4
_SUB_BAND_ELEMENTS = 16


class RefinedEstimate(NamedTuple):
    """A sampler's posterior, and the refiner's outputs for it."""

    posterior: Posterior
    full_band: FullBandOutput  # without its hidden features
    sub_band: RefinerOutput | None  # None unless audio is requested


def refine_posterior(refiner: Refiner, posterior: Posterior, *, enhance: bool, keep_mask: bool) -> RefinedEstimate:
    """Estimate speech activity and a coarse mask, and for enhancement the final mask and its variance.

    Args:
        refiner: The network.
        posterior: The sampler's posterior for a batch of rows.
        enhance: Also run the sub-band part.
        keep_mask: Return the sampler's mask instead of the refiner's, for the ablation `without=[refiner]`.
    """
    row_count = len(posterior.power)
    row_size = posterior.power[0].numel()
    device = posterior.power.device
    full_band_tiles = []
    sub_band_tiles = []
    for tile in split_into_tiles(row_count, _FULL_BAND_ELEMENTS * row_size, device):
        tile_posterior = index_fields(posterior, tile)
        features = compute_features(tile_posterior)
        output = refiner.run_full_band(features)
        if enhance:
            for subtile in split_into_tiles(len(features), _SUB_BAND_ELEMENTS * row_size, device):
                sub_band_tiles.append(refiner.run_sub_band(features[subtile], index_fields(output, subtile)))
        mask = F.pad(tile_posterior.mask, (1, 0)) if keep_mask else output.mask
        full_band_tiles.append(FullBandOutput(mask, output.speech_logits, output.hidden[:, :0]))

    full_band = concatenate_fields(full_band_tiles)
    if not enhance:
        return RefinedEstimate(posterior, full_band, None)
    sub_band = concatenate_fields(sub_band_tiles)
    speech_probability = full_band.speech_logits[..., :1].sigmoid()
    mask = full_band.mask if keep_mask else blend_masks(sub_band.mask, posterior, speech_probability)
    return RefinedEstimate(posterior, full_band, sub_band._replace(mask=mask))
