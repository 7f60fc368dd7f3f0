"""Fitting a `SpeakerModel` to enrollment speech: the codebook, then its priors and dynamics."""

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.config.filters import Adapted
from speechmc.dsp.pitch import PITCH_COUNT, PITCHES_PER_OCTAVE, track_pitch
from speechmc.inference.clustering import run_lbg
from speechmc.library import ModelSpec
from speechmc.library.speaker import Arrays
from speechmc.particles.adapted.codebook import UNVOICED_CODEWORD_COUNT, fit_codebook
from speechmc.particles.adapted.speaker_model import STORED_NAMES, SpeakerModel
from speechmc.particles.spectra import compute_band_magnitude, compute_enrollment_power

_VOICED_PROTOTYPE_COUNT = 3

# The state prior.
_PITCH_HISTOGRAM_WEIGHT = 0.4  # an additional exponent on the speaker's pitch histogram
_PITCH_SMOOTHING_STD = PITCHES_PER_OCTAVE / 8  # pitch grid steps
_JOINT_WEIGHT = 0.7  # of the smoothed counts
_BACKOFF_WEIGHT = 0.3  # of the product of their marginals

# The pitch transition.
_MAX_PITCH_STEP = PITCHES_PER_OCTAVE // 6  # steps are clipped to this when estimating their mean
_PITCH_KERNEL_WEIGHT = 0.98  # of the Laplace kernel about the previous pitch
_PITCH_JUMP_WEIGHT = 0.02  # of a pitch that is independent of the previous one

# The distribution of each codeword's log gain.
_PRIOR_GAIN_VARIANCE = 0.5  # has the weight of one frame
_GAIN_VARIANCE_FLOOR = 0.1


def make_model_spec(settings: Adapted) -> ModelSpec:
    """Return the library key and the fitting function of the speaker models that `settings` describe."""

    def fit_models(waveforms: list[Tensor]) -> list[Arrays]:
        models = (fit_speaker_model(speech, settings.codewords) for speech in waveforms)
        return [{name: field.cpu().numpy() for name, field in zip(STORED_NAMES, model)} for model in models]

    return ModelSpec(f"voice-3-{settings.codewords}", fit_models)


def fit_speaker_model(speech: Tensor, voiced_count: int) -> SpeakerModel:
    """Fit a model with `voiced_count` voiced codewords to `speech` (sample,)."""
    power = compute_enrollment_power(speech)
    magnitude = compute_band_magnitude(power)
    pitch = track_pitch(power.sqrt())
    codebook = fit_codebook(magnitude, pitch, voiced_count)
    membership = codebook.membership

    state_prior = _estimate_state_prior(membership, pitch)
    pitch_histogram = F.normalize(state_prior.sum(0)[:PITCH_COUNT] + 1e-9, p=1, dim=0)
    log_histogram = (pitch_histogram + 1e-5).log()
    centred_log_histogram = F.pad(log_histogram - pitch_histogram @ log_histogram, (0, 1))
    log_prior = (state_prior + 1e-20).log() + _PITCH_HISTOGRAM_WEIGHT * centred_log_histogram

    codeword_prior = membership.mean(0) + 1e-6
    transition_counts = membership[:-1].T @ membership[1:] + codeword_prior
    log_gain = magnitude.sum(1).log()
    gain_mean, gain_variance = _estimate_gain_moments(membership, log_gain)
    return SpeakerModel(
        cepstra=codebook.cepstra,
        log_correction=(codebook.envelopes / codebook.smooth_envelopes).log().half(),
        log_prior=log_prior.T.contiguous().half(),
        codeword_transition=F.normalize(transition_counts, p=1, dim=1) / codeword_prior,
        pitch_transition=_estimate_pitch_transition(pitch, pitch_histogram),
        gain_mean=gain_mean,
        gain_variance=gain_variance,
        gain_step=log_gain.diff().abs().mean()[None] + 1e-3,
        prototype_weights=_cluster_prototypes(codebook.envelopes, codeword_prior, voiced_count),
    )


def _estimate_state_prior(membership: Tensor, pitch: Tensor) -> Tensor:
    """Return p(codeword, pitch): counts, smoothed over neighbouring pitches and backed off to independence."""
    hard_membership = F.one_hot(membership.argmax(1), membership.shape[1])
    counts = ((membership + hard_membership) / 2).T @ F.one_hot(pitch, PITCH_COUNT + 1).float()
    kernel = (-0.5 * (_make_pitch_distances(pitch.device) / _PITCH_SMOOTHING_STD).square()).softmax(1)
    smoothed = counts[:, :PITCH_COUNT] @ kernel
    backoff = _BACKOFF_WEIGHT * smoothed.sum(1, keepdim=True) * smoothed.sum(0) / (smoothed.sum() + 1e-9)
    counts[:, :PITCH_COUNT] = _JOINT_WEIGHT * smoothed + backoff
    return counts / counts.sum()


def _estimate_pitch_transition(pitch: Tensor, pitch_histogram: Tensor) -> Tensor:
    """Return `SpeakerModel.pitch_transition` for the track `pitch` (frame,). Entries with unvoiced are one."""
    is_voiced = pitch < PITCH_COUNT
    steps = pitch.diff()[is_voiced[1:] & is_voiced[:-1]].abs().clamp_max(_MAX_PITCH_STEP)
    kernel = (-_make_pitch_distances(pitch.device) * (len(steps) + 1) / (steps.sum() + 1)).softmax(1)
    normalizer = (kernel @ pitch_histogram + 1e-3)[:, None]
    return F.pad(_PITCH_KERNEL_WEIGHT * kernel / normalizer + _PITCH_JUMP_WEIGHT, (0, 1, 0, 1), value=1.0)


def _estimate_gain_moments(membership: Tensor, log_gain: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the regularized variance (codeword,) of `log_gain` (frame,)."""
    frame_count = membership.sum(0) + 1e-6
    mean = membership.T @ log_gain / frame_count
    squared_error = (membership * (log_gain[:, None] - mean).square()).sum(0)
    return mean, (squared_error + _PRIOR_GAIN_VARIANCE) / (frame_count + 1) + _GAIN_VARIANCE_FLOOR


def _cluster_prototypes(envelopes: Tensor, codeword_prior: Tensor, voiced_count: int) -> Tensor:
    """Return weights (prototype, codeword): one prototype of all unvoiced codewords, then clusters of voiced ones."""
    features = F.normalize(envelopes[:voiced_count].sum(1), p=1, dim=1).sqrt()
    _, voiced_labels = run_lbg(features, codeword_prior[:voiced_count], _VOICED_PROTOTYPE_COUNT)
    labels = F.pad(voiced_labels + 1, (0, UNVOICED_CODEWORD_COUNT))
    return F.normalize(F.one_hot(labels, _VOICED_PROTOTYPE_COUNT + 1).T * codeword_prior, p=1, dim=1)


def _make_pitch_distances(device: torch.device) -> Tensor:
    """Return the distances (pitch, pitch) between voiced pitches, in grid steps."""
    index = torch.arange(PITCH_COUNT, device=device)
    return (index[:, None] - index).abs().float()
