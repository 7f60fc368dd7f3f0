"""Energy-based voice activity detection and noise subtraction, for recordings with a high SNR."""

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp.bands import get_speech_filterbank
from speechmc.dsp.stft import HOP

_MARGIN_HOPS = 9  # retained on each side of speech, about 0.15 s
_FLOOR_QUANTILE = 0.03  # of the power per hop; estimates the noise floor
_PEAK_QUANTILE = 0.98  # of the power per hop; estimates the speech level
_MIN_PEAK_TO_FLOOR = 8  # power ratio below which a recording is treated as stationary
_MIN_SPEECH_TO_FLOOR = 4  # power ratio above which a hop can be speech
_MAX_PEAK_TO_SPEECH = 1000  # power ratio below which a hop can be speech

_FRAMES_PER_NOISE_FRAME = 20  # the noise estimate is the mean of the lowest 5% of frames
_MAX_HUM_HZ = 150  # bands up to this frequency are excluded from the SNR
_CLEAN_SNR_DB = 28.0  # above this SNR no noise is subtracted
_OVERSUBTRACTION_FACTOR = 2
_MIN_POWER_GAIN = 0.01


def trim_pauses(audio: Tensor) -> Tensor:
    """Remove long pauses and digital silence from `audio` (sample,), and normalize its peak and DC offset.

    The result is empty if `audio` is stationary noise or a tone.
    """
    hops = audio[: len(audio) // HOP * HOP].view(-1, HOP)
    hops = hops[hops.amax(1) > hops.amin(1)]
    if len(hops) < 2 * _MARGIN_HOPS:
        return audio[:0]
    hops = hops / hops.abs().max()
    variance = (hops - hops.mean(1, keepdim=True)).square_().mean(1)  # `var` is not vectorized on a CPU
    power = F.avg_pool1d(variance[None], kernel_size=3, stride=1, padding=1, count_include_pad=False)
    floor, peak = power.quantile(power.new_tensor([_FLOOR_QUANTILE, _PEAK_QUANTILE]))
    if peak < _MIN_PEAK_TO_FLOOR * floor:
        return audio[:0]
    is_speech = power > torch.maximum(_MIN_SPEECH_TO_FLOOR * floor, peak / _MAX_PEAK_TO_SPEECH)
    dilated = F.max_pool1d(is_speech.float(), kernel_size=2 * _MARGIN_HOPS + 1, stride=1, padding=_MARGIN_HOPS)
    speech_hops = hops[dilated[0] > 0]
    return (speech_hops - speech_hops.mean()).flatten()


def subtract_stationary_noise(power: Tensor) -> tuple[Tensor, Tensor]:
    """Apply spectral subtraction to `power` (frame, bin), so that a speaker model is not fitted to the noise.

    Returns:
        The denoised power (frame, bin) and the noise power (band,). If the noise is negligible, `power` and zeros.
    """
    filterbank = get_speech_filterbank(power.device)
    band_power = power @ filterbank.bin_to_band
    noise_frame_count = max(1, len(band_power) // _FRAMES_PER_NOISE_FRAME)
    noise_frame_indices = band_power.log().sum(1).argsort()[:noise_frame_count]
    noise_power = band_power[noise_frame_indices].mean(0)

    band_weight = filterbank.bandwidth_fraction * (filterbank.centre_frequencies > _MAX_HUM_HZ)
    if band_power.mean(0) @ band_weight > 10 ** (_CLEAN_SNR_DB / 10) * (noise_power @ band_weight):
        return power, 0 * noise_power
    smoothed_power = F.avg_pool2d(band_power[None], kernel_size=3, stride=1, padding=1, count_include_pad=False)[0]
    band_gain = (1 - _OVERSUBTRACTION_FACTOR * noise_power / smoothed_power).clamp_min(_MIN_POWER_GAIN)
    return power * (band_gain @ filterbank.band_to_bin), noise_power
