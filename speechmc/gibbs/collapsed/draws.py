"""Converting positions of the chains to the documented keys and units of `Result.draws`."""

from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.dsp.bands import get_mask_filterbank
from speechmc.gibbs.collapsed.frames import Analysis
from speechmc.gibbs.collapsed.model import LOG_POWER_PER_DB, Acoustics
from speechmc.gibbs.collapsed.shortlist import Shortlist
from speechmc.gibbs.collapsed.state import AcceptanceRates

MONITORED_DRAWS = (
    "speaker",
    "noise_power_db",
    "floor_power_db",
    "speech_level_db",
    "log_density",
    "channel_db",
    "noise_spectrum_db",
)
_MIN_POWER = 1e-30  # keeps the level of digital silence finite


class Draws(NamedTuple):
    """The recorded part of positions. Every field is (batch, hypothesis, ...)."""

    candidate_index: Tensor
    acoustics: Acoustics
    leakage_ratio: Tensor  # (band,): see `compute_leakage_ratio`
    log_density: Tensor
    acceptance_rates: AcceptanceRates


class Units(NamedTuple):
    """The conversion from the model's variables to quantities of the recording, in the units of `Request.audio`."""

    speaker_index: Tensor  # (batch, candidate): the index in the library
    log_level: Tensor  # (batch, candidate): the EM estimate, to which a chain's level is relative
    noise_scale: Tensor  # (batch, band): undoes the normalization and the added noise; zero outside the passband
    stopband_noise: Tensor  # (batch, band): the measured noise outside the passband; zero inside it
    bandwidth_fraction: Tensor  # (batch, band)
    rumble_power: Tensor  # (batch,): the measured noise below the first band, times its fraction of the bandwidth


def make_units(analysis: Analysis, shortlist: Shortlist) -> Units:
    """Return the units of the chains that run on `analysis.frames` with the candidates of `shortlist`."""
    bandwidth_fraction = get_mask_filterbank(analysis.mean_power.device).bandwidth_fraction
    passband_mask = analysis.frames.shape > 0
    mean_power = analysis.mean_power[:, None]
    measured_noise = analysis.measured_noise * mean_power
    return Units(
        speaker_index=shortlist.speaker_index,
        log_level=shortlist.channel_coefficients[..., 0],
        noise_scale=analysis.remove_added_noise(mean_power).masked_fill(~passband_mask, 0),
        stopband_noise=measured_noise[:, 1:].masked_fill(passband_mask, 0),
        bandwidth_fraction=bandwidth_fraction[1:].expand_as(passband_mask),
        rumble_power=measured_noise[:, 0] * bandwidth_fraction[0],
    )


def export_draws(draws: Draws, units: Units) -> dict[str, Tensor]:
    """Return the named quantities (batch, hypothesis, ...) of `draws`."""
    log_floor, _, channel_coefficients = draws.acoustics
    log_level = channel_coefficients[..., 0] + units.log_level.gather(1, draws.candidate_index)
    passband_floor = log_floor.exp() * units.noise_scale[:, None]
    floor_spectrum = passband_floor + units.stopband_noise[:, None]
    noise_spectrum = torch.addcdiv(units.stopband_noise[:, None], passband_floor, 1 + draws.leakage_ratio)
    return {
        "speaker": units.speaker_index.gather(1, draws.candidate_index),
        "noise_power_db": _convert_to_db(_sum_over_bands(noise_spectrum, units)),
        "floor_power_db": _convert_to_db(_sum_over_bands(floor_spectrum, units)),
        "speech_level_db": log_level / LOG_POWER_PER_DB,
        "log_density": draws.log_density,
        "channel_db": channel_coefficients[..., 1:] / LOG_POWER_PER_DB,
        "noise_spectrum_db": _convert_to_db(noise_spectrum),
        "acceptance_codewords": draws.acceptance_rates.codewords,
        "acceptance_noise": draws.acceptance_rates.noise,
        "acceptance_voice": draws.acceptance_rates.channel,
    }


def _sum_over_bands(spectrum: Tensor, units: Units) -> Tensor:
    """Return the total power (batch, hypothesis) of `spectrum` (batch, hypothesis, band) and the rumble."""
    return torch.linalg.vecdot(spectrum, units.bandwidth_fraction[:, None]) + units.rumble_power[:, None]


def _convert_to_db(power: Tensor) -> Tensor:
    return power.clamp_min(_MIN_POWER).log_().div_(LOG_POWER_PER_DB)
