"""Loading a library's codebooks onto a device, with the generic speaker that models unknown speakers."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from speechmc.data import GENERIC_PRIOR_PATH
from speechmc.dsp.bands import detect_passband
from speechmc.gibbs.collapsed.codebook import KMEANS_ITERATIONS, make_model_spec, quantize_spectra
from speechmc.gibbs.collapsed.model import Codebooks
from speechmc.gibbs.collapsed.proposal import GROUP_SIZE
from speechmc.inference.clustering import find_nearest_centroid
from speechmc.inference.memory import map_fields
from speechmc.library import Library

_GAINS_DB = (-3.0, 3.0)
_POOLED_SIZE = 64  # codewords
_CODEBOOK_NAMES = ("fine", "medium", "coarse")
_MIN_WEIGHT = 1e-20  # keeps the log weight of an unused codeword finite

_StoredModels = dict[str, Tensor]  # the arrays of `fit_codebooks`, each with a leading speaker axis


class SpeakerModels(NamedTuple):
    """The rows are the enrolled speakers, followed by the generic speaker."""

    fine: Codebooks
    medium: Codebooks
    coarse: Codebooks
    pooled: Codebooks  # one speaker-independent row
    spectrum: Tensor  # (row, band): the long-term power spectrum
    noise_floor: Tensor  # (band,): the enrollments' median noise power, below which the codebooks model nothing


def load_speaker_models(library: Library, codewords: int, device: torch.device) -> SpeakerModels:
    """Load the models of `library` whose fine codebook has `codewords` rows, fitting any that are missing."""
    generic = load_file(GENERIC_PRIOR_PATH)
    model_sets = [{name: tensor[None] for name, tensor in generic.items()}]
    if library:
        arrays = library.get_models(make_model_spec(codewords), device)
        enrolled = {name: torch.from_numpy(array) for name, array in arrays.items()}
        _extend_bandwidth_(enrolled, generic["fine_log_power"].float())
        model_sets.insert(0, enrolled)

    gains = 10 ** (torch.tensor(_GAINS_DB) / 10)
    pooled_codewords, pooled_weight = quantize_spectra(
        generic["medium_log_power"].float().exp(), generic["medium_weight"], _POOLED_SIZE, KMEANS_ITERATIONS
    )
    models = SpeakerModels(
        fine=_build_codebooks(model_sets, "fine", gains, size_multiple=GROUP_SIZE),
        medium=_build_codebooks(model_sets, "medium", gains),
        coarse=_build_codebooks(model_sets, "coarse", gains),
        pooled=Codebooks(pooled_codewords[None], (pooled_weight[None] + _MIN_WEIGHT).log(), gains),
        spectrum=_concatenate_padded(model_sets, "spectrum"),
        noise_floor=model_sets[0]["background"].median(0).values,
    )
    return map_fields(lambda tensor: tensor.to(device), models)


def _build_codebooks(model_sets: list[_StoredModels], name: str, gains: Tensor, size_multiple: int = 1) -> Codebooks:
    """Join the codebooks called `name`. Padding codewords have zero weight."""
    weight = _concatenate_padded(model_sets, f"{name}_weight", size_multiple)
    # The square root flattens the weights, since a minute of speech estimates each codeword's frequency poorly.
    weight = F.normalize(weight.sqrt(), p=1, dim=1)
    codewords = _concatenate_padded(model_sets, f"{name}_log_power", size_multiple).exp_()
    return Codebooks(codewords, (weight + _MIN_WEIGHT).log(), gains)


def _concatenate_padded(model_sets: list[_StoredModels], key: str, size_multiple: int = 1) -> Tensor:
    """Concatenate the tensors at `key` over speakers, zero-padding axis 1 to a common multiple of `size_multiple`."""
    tensors = [models[key] for models in model_sets]
    size = max(tensor.shape[1] for tensor in tensors)
    size += -size % size_multiple
    padded = [F.pad(tensor.transpose(1, -1), (0, size - tensor.shape[1])) for tensor in tensors]
    return torch.cat(padded).transpose(1, -1).contiguous().float()


def _extend_bandwidth_(models: _StoredModels, generic_log_power: Tensor) -> None:
    """Fill in the bands outside each speaker's passband, in place, from `generic_log_power` (codeword, band)."""
    passband_masks = detect_passband(models["spectrum"])
    is_band_limited = ~passband_masks.all(1) & passband_masks.any(1)
    for row in is_band_limited.nonzero()[:, 0]:
        passband_mask = passband_masks[row]
        for name in _CODEBOOK_NAMES:
            log_power = models[f"{name}_log_power"][row]
            matched = _match_generic_codewords(log_power, generic_log_power, passband_mask)
            log_power[:, ~passband_mask] = matched[:, ~passband_mask].half()
        spectrum = models["fine_weight"][row] @ models["fine_log_power"][row].float().exp()
        models["spectrum"][row, ~passband_mask] = spectrum[~passband_mask]


def _match_generic_codewords(log_power: Tensor, generic_log_power: Tensor, passband_mask: Tensor) -> Tensor:
    """Return the nearest generic codeword, within the passband, to each row of `log_power`, at that row's level."""
    speaker_bands = log_power[:, passband_mask].float()
    generic_bands = generic_log_power[:, passband_mask]
    # Subtracting half of the mean reduces the influence of the level on the distance.
    nearest_index = find_nearest_centroid(
        speaker_bands - speaker_bands.mean(1, keepdim=True) / 2, generic_bands - generic_bands.mean(1, keepdim=True) / 2
    )
    level_difference = (speaker_bands - generic_bands[nearest_index]).mean(1, keepdim=True)
    return generic_log_power[nearest_index] + level_difference
