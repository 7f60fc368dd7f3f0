"""From the estimates of a batch to enhanced waveforms, posterior draws of them, and stored masks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.batching import postprocessing
from speechmc.batching.blocks import Block
from speechmc.batching.transfers import move_to_device
from speechmc.config.settings import Settings
from speechmc.dsp import stft
from speechmc.dsp.bands import apply_mask, compute_band_power, get_mask_filterbank
from speechmc.engine.block_processor import BatchOutput
from speechmc.engine.masking import sharpen_mask
from speechmc.engine.refinement import RefinedEstimate
from speechmc.engine.sampler_output import WaveformEstimate
from speechmc.errors import SettingsError
from speechmc.inference.streams import RowRandomness
from speechmc.networks.refiner import RefinerOutput
from speechmc.separation.block_reader import quantize_masks

CANNOT_ENHANCE_MESSAGE = "this sampler only identifies speakers; to enhance, use sampler=collapsed or sampler=ar"
NO_POSTERIOR_MESSAGE = "separate and Stream need a sampler that returns a posterior, such as sampler=collapsed"


def synthesize_tracks(
    blocks: Sequence[Block], output: BatchOutput, settings: Settings, draw_count: int = 0
) -> list[Tensor]:
    """Return the tracks (1 + draw, channel, sample) of each block, at its own sample rate and on its own device.

    The first track is the enhanced audio, and `draw_count` posterior draws of the clean audio follow it.
    """
    batch = output.batch
    min_gain = 10 ** (-settings.max_attenuation_db / 20)
    is_refined = isinstance(output.estimate, RefinedEstimate)
    speech = synthesize_speech(output)
    tracks = postprocessing.postprocess_estimate(batch, speech, output.usable, min_gain, denoise_high_band=is_refined)
    if draw_count:
        deviations = postprocessing.upsample_deviations(batch, _sample_deviations(output, draw_count, settings.seed))
        tracks = torch.cat([tracks, tracks + deviations], 1)
    tracks = move_to_device(tracks, blocks[0].window.samples.device)
    return [block_tracks[..., :length] for block_tracks, length in zip(tracks.unbind(), batch.lengths)]


def synthesize_speech(output: BatchOutput) -> Tensor:
    """Return the enhanced speech (row, sample), at the rate and level of `output.batch.audio`."""
    if isinstance(output.estimate, RefinedEstimate):
        return apply_mask(output.batch.audio, sharpen_mask(get_refiner_output(output).mask))
    if output.estimate.speech is None:
        raise SettingsError(CANNOT_ENHANCE_MESSAGE)
    return output.estimate.speech


def extract_masks(output: BatchOutput) -> list[Tensor]:
    """Return the quantized mask (channel, frame, band) of each block, for the second pass of `separate`."""
    return quantize_masks(get_refiner_output(output).mask, output.batch)


def compute_posterior_std(output: BatchOutput) -> Tensor:
    """Return the refiner's posterior standard deviation (row, sample) of the clean speech."""
    audio = output.batch.audio
    frame_variance = _compute_band_variance(output) @ get_mask_filterbank(audio.device).bandwidth_fraction
    interpolated_length = (frame_variance.shape[1] - 1) * stft.HOP + 1
    variance = F.interpolate(frame_variance[:, None], interpolated_length, mode="linear", align_corners=True)
    return variance[:, 0, : audio.shape[1]].sqrt()


def get_refiner_output(output: BatchOutput) -> RefinerOutput:
    """Return the final mask and its variance, of a batch that was processed with `BatchOptions.enhance`.

    Raises:
        SettingsError: If the sampler returned no posterior.
    """
    if isinstance(output.estimate, WaveformEstimate):
        raise SettingsError(NO_POSTERIOR_MESSAGE)
    assert output.estimate.sub_band is not None
    return output.estimate.sub_band


def _compute_band_variance(output: BatchOutput) -> Tensor:
    """Return the posterior variance (row, frame, band) of the clean speech."""
    return compute_band_power(output.batch.audio) * get_refiner_output(output).log_variance.exp()


def _sample_deviations(output: BatchOutput, draw_count: int, seed: int) -> Tensor:
    """Return draws (row, draw, sample) of the clean speech minus its posterior mean."""
    estimate = output.estimate
    if isinstance(estimate, WaveformEstimate):
        if estimate.speech_draws is None or estimate.speech is None:
            raise SettingsError("this sampler draws no waveforms; use sampler=collapsed or sampler=ar")
        return estimate.speech_draws - estimate.speech[:, None]

    audio = output.batch.audio
    streams = RowRandomness(seed, output.batch.stream_keys).fork()  # independent of the sampler's numbers
    row_indices = torch.arange(len(audio), device=audio.device)[:, None]
    deviations = []
    for row_index, band_std in zip(row_indices, _compute_band_variance(output).sqrt_()):
        white_noise = streams.select_rows(row_index).normal(1, draw_count, audio.shape[1])[0]
        deviations.append(apply_mask(white_noise, band_std.expand(draw_count, -1, -1)))
    return torch.stack(deviations)
