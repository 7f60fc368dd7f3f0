"""Pitch estimation: harmonic combs, a Viterbi tracker for clean speech, and autocorrelation for mixtures."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp import stft
from speechmc.dsp.bands import make_gaussian_weights

PITCHES_PER_OCTAVE = 48
PITCH_COUNT = 139  # from 60 to 440 Hz; as an index, this value means unvoiced
_MIN_PITCH_HZ = 60
_BIN_HZ = stft.RATE / stft.WINDOW
_MAIN_LOBE_STD_HZ = 0.56 * _BIN_HZ  # of the Gaussian that approximates the window's main lobe
_COMB_FLOOR = 1e-4  # power between harmonics, relative to the mean

# Salience.
_SALIENCE_BIN_COUNT = round(3300 / _BIN_HZ)
_SALIENCE_JITTER = 0.01
_ENVELOPE_SMOOTHING_HZ = 150
_ENVELOPE_WHITENING_EXPONENT = 0.3
_MIN_WEIGHTED_HZ = 50
_MAX_WEIGHTED_HZ = 3000
_WEIGHT_CORNER_HZ = 800  # of a first-order low-pass weighting

# Tracking. Scores and penalties are in units of salience.
_SEGMENT_FRAMES = 256  # segments of this length are decoded independently, as one batch
_LOW_POWER_DB = -22  # relative to the mean power; voicing is penalized below it
_LOW_POWER_PENALTY_PER_DB = 0.02
_RELIABLE_QUANTILE = 0.7  # frames whose peak salience is above it determine the median pitch
_UNPENALIZED_OCTAVES = 0.5  # on each side of the median pitch
_OUTLIER_PENALTY_PER_OCTAVE = 0.25
_UNVOICED_SCORE = 0.33
_JUMP_PENALTY_PER_OCTAVE = 2.5
_MAX_JUMP_PENALTY = 1
_VOICING_CHANGE_PENALTY = 0.25

_PEAK_OFFSET = 10  # exceeds the range of a salience or periodicity curve, so local maxima rank first


def get_pitch_grid() -> Tensor:
    """Return the candidate fundamental frequencies (pitch,), in Hz."""
    return _MIN_PITCH_HZ * 2 ** (torch.arange(PITCH_COUNT) / PITCHES_PER_OCTAVE)


def make_harmonic_combs(jitter: float) -> Tensor:
    """Return power spectra (pitch, bin) of unit mean, for pulse trains with the relative pitch deviation `jitter`.

    Each harmonic is a Gaussian approximation of the window's main lobe, which widens with its frequency.
    """
    frequencies = stft.get_bin_frequencies()[:, None]
    pitch = get_pitch_grid()[:, None, None]
    harmonic = (frequencies / pitch).round() + torch.arange(-2, 3)  # (pitch, bin, 5): the nearest harmonic numbers
    variance = _MAIN_LOBE_STD_HZ**2 + (jitter * harmonic * pitch).square()
    exponent = -0.5 * (frequencies - harmonic * pitch).square() / variance
    peaks = exponent.clamp_min(-40).exp() * variance.rsqrt()
    peaks = torch.where(harmonic >= 1, peaks, 0)
    return (peaks * pitch).sum(-1) / math.sqrt(2 * math.pi) + _COMB_FLOOR


def compute_salience(magnitude: Tensor) -> Tensor:
    """Return the cosine similarity (..., pitch) of the fine structure of `magnitude` (..., bin) with each comb's."""
    frequencies = stft.get_bin_frequencies(magnitude.device)
    smoothing = make_gaussian_weights(frequencies[:_SALIENCE_BIN_COUNT], _ENVELOPE_SMOOTHING_HZ)
    is_weighted = (frequencies > _MIN_WEIGHTED_HZ) & (frequencies < _MAX_WEIGHTED_HZ)
    lowpass_weight = (1 + (frequencies / _WEIGHT_CORNER_HZ).square()).rsqrt()
    bin_weight = torch.where(is_weighted, lowpass_weight, 0)[:_SALIENCE_BIN_COUNT]

    def extract_fine_structure(spectrum: Tensor, whitening_exponent: float) -> Tensor:
        envelope = spectrum @ smoothing
        whitening = ((envelope + 1e-6).log() * -whitening_exponent).exp()  # on a CPU, twice as fast as `pow`
        return F.normalize((spectrum - envelope) * whitening * bin_weight, dim=-1)

    # Both spectra are compressed to the fourth root of power.
    templates = extract_fine_structure(_get_compressed_combs(magnitude.device), 0)
    observed = extract_fine_structure(magnitude[..., :_SALIENCE_BIN_COUNT].sqrt(), _ENVELOPE_WHITENING_EXPONENT)
    return observed @ templates.T


@lru_cache(maxsize=8)
def _get_compressed_combs(device: torch.device) -> Tensor:
    return (make_harmonic_combs(_SALIENCE_JITTER)[:, :_SALIENCE_BIN_COUNT] ** 0.25).to(device)


def track_pitch(magnitude: Tensor) -> Tensor:
    """Return the Viterbi path (frame,) for the STFT `magnitude` (frame, bin) of one speaker's clean speech.

    Its values are indices into `get_pitch_grid()`, or `PITCH_COUNT` for an unvoiced frame.
    """
    log2_pitch = get_pitch_grid().to(magnitude.device).log2()
    scores = _compute_emission_scores(magnitude, log2_pitch)
    segments = F.pad(scores, (0, 0, 0, -len(scores) % _SEGMENT_FRAMES)).unflatten(0, (-1, _SEGMENT_FRAMES))
    paths = _decode_viterbi(segments, _make_transition_scores(log2_pitch))
    return paths.flatten()[: len(magnitude)]


def _compute_emission_scores(magnitude: Tensor, log2_pitch: Tensor) -> Tensor:
    """Return scores (frame, pitch + 1): salience with penalties for low power and outlying pitch, then unvoiced."""
    scores = compute_salience(magnitude)
    power = magnitude.square().sum(1)
    level_db = 10 * (power / power.mean() + 1e-9).log10()
    scores -= _LOW_POWER_PENALTY_PER_DB * (_LOW_POWER_DB - level_db).clamp_min(0)[:, None]

    peak_score, peak_index = scores.max(1)
    is_reliable = peak_score >= peak_score.quantile(_RELIABLE_QUANTILE)
    median_log2_pitch = log2_pitch[peak_index[is_reliable]].median()
    excess_octaves = ((log2_pitch - median_log2_pitch).abs() - _UNPENALIZED_OCTAVES).clamp_min(0)
    scores -= _OUTLIER_PENALTY_PER_OCTAVE * excess_octaves
    return F.pad(scores, (0, 1), value=_UNVOICED_SCORE)


def _make_transition_scores(log2_pitch: Tensor) -> Tensor:
    """Return the symmetric scores (pitch + 1, pitch + 1) between states, of which the last is unvoiced."""
    jump_octaves = (log2_pitch[:, None] - log2_pitch).abs()
    jump_penalty = (_JUMP_PENALTY_PER_OCTAVE * jump_octaves).clamp_max(_MAX_JUMP_PENALTY)
    transition_scores = F.pad(-jump_penalty, (0, 1, 0, 1), value=-_VOICING_CHANGE_PENALTY)
    transition_scores[-1, -1] = 0
    return transition_scores


def _decode_viterbi(emission_scores: Tensor, transition_scores: Tensor) -> Tensor:
    """Return the best paths (batch, frame) for `emission_scores` (batch, frame, state) and symmetric transitions."""
    path_scores = list(emission_scores.unbind(1))
    for frame in range(1, len(path_scores)):
        path_scores[frame] = path_scores[frame] + (path_scores[frame - 1][:, None] + transition_scores).amax(-1)
    reversed_path = [path_scores.pop().argmax(1)]
    for scores in reversed(path_scores):
        reversed_path.append((scores + transition_scores.index_select(0, reversed_path[-1])).argmax(1))
    return torch.stack(reversed_path[::-1], 1)


def compute_periodicity(power: Tensor) -> Tensor:
    """Return the normalized autocorrelation (..., pitch) at each pitch period, from the STFT `power` (..., bin)."""
    frequencies = stft.get_bin_frequencies(power.device)
    cosines = (2 * math.pi * frequencies[:, None] / get_pitch_grid().to(power.device)).cos()
    return power @ cosines / (power.sum(-1, keepdim=True) + 1e-20)


def find_strongest_peaks(curve: Tensor, count: int) -> Tensor:
    """Return the indices (..., count) of the highest interior local maxima of `curve` (..., pitch)."""
    padded = F.pad(curve, (1, 1), value=math.inf)
    is_peak = (curve >= padded[..., :-2]) & (curve > padded[..., 2:])
    return torch.where(is_peak, curve + _PEAK_OFFSET, curve).topk(count).indices
