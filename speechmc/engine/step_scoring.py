"""Computing `StepScores` from the outputs of the sampler, the refiner and the speaker models."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.batching.preprocessing import PreprocessedBatch
from speechmc.dsp import stft
from speechmc.dsp.bands import get_mask_filterbank, is_narrowband
from speechmc.dsp.steps import SUBSTEPS_PER_STEP, group_by_step, sum_per_step
from speechmc.engine.refinement import RefinedEstimate
from speechmc.engine.sampler_output import WaveformEstimate
from speechmc.inference.memory import index_fields, split_into_tiles
from speechmc.speakers import gmm_ubm
from speechmc.speakers.profiles import SpeakerProfiles
from speechmc.speakers.scores import StepScores

_SNR_RANGE_DB = (-20.0, 60.0)
_POWER_FLOOR = 1e-9  # relative to the mean power of a block
_SPEECH_FRAMES_FLOOR = 1e-3  # makes the overlap probability zero in a step without speech
_GMM_ELEMENTS = 4  # the largest temporary of the GMM-UBM scores, in elements per (frame, mel)
_LOUDNESS_WEIGHT = 0.2  # relative to the speech fraction, so that loudness only breaks ties between channels


class AcousticScores(NamedTuple):
    """The fields of `StepScores` that come from the sampler and the refiner. Steps are not yet padded."""

    speech_probability: Tensor  # (row, step, substep)
    overlap_probability: Tensor  # (row, step, 1)
    sampler_scores: Tensor  # (row, step, speaker)
    snr_db: Tensor  # (row,)
    narrowband: Tensor  # (row,)
    nonstationarity: Tensor  # (row,)


def score_refined_estimate(estimate: RefinedEstimate, log_likelihood: Tensor, usable: Tensor) -> AcousticScores:
    """Take speech activity and the acoustic conditions from the refiner.

    Args:
        estimate: The sampler's posterior and the refiner's output.
        log_likelihood: The sampler's scores, (row, speaker) or (row, step, speaker).
        usable: (row,): whether each row is long enough to be analysed.
    """
    posterior = estimate.posterior
    valid_frames = (posterior.power.amax(2) > 0) & usable[:, None]
    frame_probabilities = estimate.full_band.speech_logits.sigmoid() * valid_frames[..., None]
    speech, overlap = group_by_step(frame_probabilities, stft.HOP).unbind(3)
    speech_probability = _average_by_substep(speech)
    overlap_probability = overlap.sum(2, keepdim=True) / (speech.sum(2, keepdim=True) + _SPEECH_FRAMES_FLOOR)

    if log_likelihood.ndim == 2:
        sampler_scores = _distribute_over_speech(log_likelihood, speech_probability)
    else:
        step_count = speech_probability.shape[1]
        sampler_scores = _resize_steps(log_likelihood, step_count) * speech_probability.amax(2, keepdim=True)
    snr_db, nonstationarity = _measure_noise(estimate)
    return AcousticScores(
        speech_probability=speech_probability,
        overlap_probability=overlap_probability.clamp_max(1),
        sampler_scores=sampler_scores,
        snr_db=snr_db,
        narrowband=is_narrowband(posterior.passband).float(),
        nonstationarity=nonstationarity,
    )


def score_waveform_estimate(
    estimate: WaveformEstimate, log_likelihood: Tensor, valid_frames: Tensor, step_count: int
) -> AcousticScores:
    """Take speech activity and the SNR from a sampler that provides no posterior.

    Args:
        estimate: The sampler's estimates.
        log_likelihood: Its scores, (row, speaker) or (row, step, speaker).
        valid_frames: (row, frame): the STFT frames of usable rows that are not digital silence.
        step_count: The number of steps in the batch.
    """
    step_frames = group_by_step(valid_frames.float()[..., None], stft.HOP)[..., 0]
    speech_probability = _average_by_substep(_resize_steps(step_frames, step_count))
    if estimate.activity is not None:
        speech_probability = _resize_steps(estimate.activity[..., None], step_count) * (speech_probability > 0)
    if log_likelihood.ndim == 2:
        log_likelihood = _distribute_over_speech(log_likelihood, speech_probability)
    zeros = speech_probability.new_zeros(len(speech_probability))
    return AcousticScores(
        speech_probability=speech_probability,
        overlap_probability=torch.zeros_like(speech_probability[..., :1]),
        sampler_scores=log_likelihood,
        snr_db=torch.full_like(zeros, math.nan) if estimate.snr_db is None else estimate.snr_db,
        narrowband=zeros,
        nonstationarity=zeros,
    )


def compute_gmm_scores(estimate: RefinedEstimate, mel_power: Tensor, profiles: SpeakerProfiles) -> Tensor:
    """Return GMM-UBM scores (row, step, speaker + cohort) of the speech in the noisy `mel_power` (row, frame, mel)."""
    ubm = gmm_ubm.load_ubm(mel_power.device)
    scores = []
    for tile in split_into_tiles(len(mel_power), _GMM_ELEMENTS * mel_power[0].numel(), mel_power.device):
        full_band = index_fields(estimate.full_band, tile)
        features = gmm_ubm.compute_enhanced_features(mel_power[tile], estimate.posterior.power[tile], full_band)
        scores.append(gmm_ubm.compute_step_scores(ubm, features, profiles.supervector))
    return torch.cat(scores)


def assemble_step_scores(
    acoustic: AcousticScores, gmm_scores: Tensor, embedding: Tensor, encoder_embedding: Tensor, step_count: int
) -> StepScores:
    """Combine the scores of all models, each (row, step, column), padded or truncated to `step_count` steps."""

    def repeat_per_step(values: Tensor) -> Tensor:
        return values[:, None, None].expand(-1, step_count, -1)

    return StepScores(
        speech_probability=_resize_steps(acoustic.speech_probability, step_count),
        overlap_probability=_resize_steps(acoustic.overlap_probability, step_count),
        snr_db=repeat_per_step(acoustic.snr_db),
        narrowband=repeat_per_step(acoustic.narrowband),
        nonstationarity=repeat_per_step(acoustic.nonstationarity),
        sampler_scores=_resize_steps(acoustic.sampler_scores, step_count),
        gmm_scores=_resize_steps(gmm_scores, step_count),
        embedding=_resize_steps(embedding, step_count),
        encoder_embedding=_resize_steps(encoder_embedding, step_count),
    )


def merge_channel_scores(scores: StepScores, batch: PreprocessedBatch) -> StepScores:
    """Reduce the `scores` of the rows of `batch` to those of its blocks.

    Where a block has several rows, each step takes the scores of the row with the most speech. Speech in two rows at
    once is an overlap.
    """
    row_index = batch.row_index
    if len(batch.audio) == len(row_index):
        return scores
    is_duplicate = (row_index[..., None] == row_index[:, None]).tril(-1).any(2)  # an earlier channel has the same row
    speech = scores.speech_fraction[row_index].masked_fill(is_duplicate[..., None], 0)
    energy = sum_per_step(batch.audio[..., None].square(), 1)[row_index][..., 0] * batch.scale[row_index].square()
    loudness = _LOUDNESS_WEIGHT * energy / (energy.amax(1, keepdim=True) + 1e-30)
    priority = speech + loudness.masked_fill(is_duplicate[..., None], 0)
    selected_rows = row_index.gather(1, priority.argmax(1))
    steps = torch.arange(selected_rows.shape[1], device=row_index.device)
    merged = StepScores(*(field[selected_rows, steps] for field in scores))
    second_speech = speech.topk(2, 1).values[:, 1, :, None]
    return merged._replace(
        speech_probability=scores.speech_probability[row_index].amax(1),
        overlap_probability=merged.overlap_probability.maximum(second_speech.square()),
    )


def _measure_noise(estimate: RefinedEstimate) -> tuple[Tensor, Tensor]:
    """Return the SNR in dB and `StepScores.nonstationarity`, each (row,)."""
    noisy_power = estimate.posterior.power[..., 1:]
    bandwidth = get_mask_filterbank(noisy_power.device).bandwidth_fraction[1:]
    sampler_mask = estimate.posterior.mask
    refiner_mask = estimate.full_band.mask[..., 1:]

    def compute_energy(power: Tensor) -> Tensor:
        return (power @ bandwidth).sum(1)

    speech_energy = compute_energy(refiner_mask * noisy_power)
    noise_energy = (compute_energy(noisy_power.contiguous()) - speech_energy).clamp_min(0)
    snr_db = 10 * ((speech_energy + _POWER_FLOOR) / (noise_energy + _POWER_FLOOR)).log10()
    sampler_energy = compute_energy(sampler_mask * noisy_power)
    removed_energy = compute_energy((sampler_mask - refiner_mask).clamp_min_(0) * noisy_power)
    return snr_db.clamp(*_SNR_RANGE_DB), removed_energy / (sampler_energy + _POWER_FLOOR)


def _average_by_substep(values: Tensor) -> Tensor:
    """Reduce (row, step, frame) to (row, step, substep)."""
    return values.unflatten(2, (SUBSTEPS_PER_STEP, -1)).mean(3)


def _distribute_over_speech(log_likelihood: Tensor, speech_probability: Tensor) -> Tensor:
    """Split `log_likelihood` (row, speaker) into (row, step, speaker), in proportion to the speech in each step."""
    step_weight = F.normalize(speech_probability.mean(2, keepdim=True), p=1, dim=1)
    return log_likelihood[:, None] * step_weight


def _resize_steps(values: Tensor, step_count: int) -> Tensor:
    """Pad `values` (row, step, column) with zeros, or truncate them, to `step_count` steps."""
    return F.pad(values, (0, 0, 0, step_count - values.shape[1]))
