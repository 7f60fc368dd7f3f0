"""Fitting a speaker model: codebooks of band power spectra, in three sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp import stft
from speechmc.dsp.activity import subtract_stationary_noise
from speechmc.dsp.bands import get_speech_filterbank, make_gaussian_weights, make_triangular_weights
from speechmc.inference.clustering import compute_cluster_means, run_kmeans
from speechmc.inference.randomness import Randomness
from speechmc.library import ModelSpec
from speechmc.library.speaker import Arrays

POWER_FLOOR = 1e-6  # added to power of mean one, so that no variance is zero
KMEANS_ITERATIONS = 8  # for every codebook but the fine one
_MEDIUM_SIZE = 128  # codewords for ranking the best speakers of the coarse stage
_COARSE_SIZE = 32  # codewords for scoring all speakers
_PITCH_FACTORS = (0.89, 0.92, 0.945, 0.965, 0.98, 1.0, 1.0, 1.02, 1.04, 1.06, 1.09, 1.12)
_ENVELOPE_SMOOTHING_HZ = 90.0  # removes the harmonics from a spectrum
_ENVELOPE_KNOT_STRIDE = 8  # bins
# k-means clusters the features (power + offset) ** exponent * bandwidth ** bandwidth exponent.
_FEATURE_OFFSET = 3e-4
_FEATURE_EXPONENT = 0.22
_BANDWIDTH_EXPONENT = 0.2
# High-power frames remain observable in noise, so k-means weights each by (power + offset) ** exponent.
_EMPHASIS_OFFSET = 0.02
_EMPHASIS_EXPONENT = 0.3
# Sharpening scales a codeword by a power of its ratio to a copy smoothed over (base + slope * frequency) Hz.
_SHARPENING_BASE_HZ = 40
_SHARPENING_SLOPE = 0.02
_SHARPENING_EXPONENT = 0.1


def shift_pitch(magnitude: Tensor, factors: tuple[float, ...]) -> list[Tensor]:
    """Scale the harmonics of `magnitude` (frame, bin) in frequency by each of `factors`, preserving the envelope.

    A minute of speech contains each vowel at only a few pitches, and this augmentation supplies the others.

    Returns:
        One tensor per factor. To bound the cost, they contain the even and the odd frames alternately.
    """
    frequencies = stft.get_bin_frequencies(magnitude.device)
    knots = frequencies[::_ENVELOPE_KNOT_STRIDE].contiguous()
    smoothing = make_gaussian_weights(frequencies, _ENVELOPE_SMOOTHING_HZ, knots)
    interpolation = make_triangular_weights(knots, frequencies)
    subsets = []
    for parity in (0, 1):
        subset = magnitude[parity::2].T.contiguous()  # (bin, frame)
        envelope = (interpolation.T @ (smoothing.T @ subset)).add_(POWER_FLOOR)
        subsets.append((subset / envelope, envelope))
    bin_index = torch.arange(stft.BIN_COUNT, device=frequencies.device)
    shifted_copies = []
    for factor_index, factor in enumerate(factors):
        harmonics, envelope = subsets[factor_index % 2]
        source_bin = (bin_index / factor).clamp_max(stft.BIN_COUNT - 1.001)  # so that the next bin exists
        adjacent_bins = torch.stack([source_bin.long(), source_bin.long() + 1], 1)
        weights = torch.stack([1 - source_bin.frac(), source_bin.frac()], 1)
        shifted = F.embedding_bag(adjacent_bins, harmonics, mode="sum", per_sample_weights=weights)
        shifted_copies.append(shifted.mul_(envelope).T)
    return shifted_copies


def extract_training_frames(speech: Tensor, pitch_factors: tuple[float, ...] = _PITCH_FACTORS) -> tuple[Tensor, Tensor]:
    """Compute the denoised band power of `speech` (sample,), pitch-shifted by each of `pitch_factors`.

    Returns:
        The power (frame, band), normalized to mean one, and the subtracted noise power (band,) on the same scale.
    """
    filterbank = get_speech_filterbank(speech.device)
    power = stft.power(stft.stft(speech / speech.std()))[stft.find_nonsilent_frames(speech)]
    power, noise_floor = subtract_stationary_noise(power)
    # Means of two frames: between the single frames of the mask and the groups of three of the chains.
    magnitude = power.lerp(power.roll(1, 0), 0.5).sqrt_()
    power = _pool_bands(
        [shifted.square_() for shifted in shift_pitch(magnitude, pitch_factors)], filterbank.bin_to_band
    )
    mean_power = power.mean(0) @ filterbank.bandwidth_fraction
    return power / mean_power + POWER_FLOOR, noise_floor / mean_power


def quantize_spectra(
    power: Tensor, weight: Tensor, codeword_count: int, iteration_count: int, emphasis: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Fit a codebook by weighted k-means.

    Args:
        power: (frame, band): the spectra.
        weight: (frame,): their weights.
        codeword_count: The size of the codebook.
        iteration_count: The number of k-means iterations.
        emphasis: (frame,): extra factors on `weight` for the clustering only; codewords are denser where it is high.

    Returns:
        The codewords (codeword, band), and their normalized weights (codeword,), which may be zero.
    """
    bandwidth = get_speech_filterbank(power.device).bandwidth_fraction
    compressed = (power + _FEATURE_OFFSET).log_().mul_(_FEATURE_EXPONENT).exp_()  # on a CPU, twice as fast as `pow`
    features = compressed.mul_(bandwidth**_BANDWIDTH_EXPONENT)
    clustering_weight = weight if emphasis is None else weight * emphasis
    labels = run_kmeans(features, clustering_weight, codeword_count, iteration_count, Randomness(0, power.device))
    magnitude, cluster_weight = compute_cluster_means(power.sqrt(), labels, weight, codeword_count)
    return magnitude.square().clamp_min(POWER_FLOOR), cluster_weight / cluster_weight.sum()


def fit_codebooks(power: Tensor, noise_floor: Tensor, codeword_count: int, fine_iterations: int = 3) -> Arrays:
    """Fit the stored form of a speaker model. Each smaller codebook is clustered from the next larger one.

    Args:
        power: (frame, band): the training frames.
        noise_floor: (band,): the noise power that was subtracted from them.
        codeword_count: The size of the fine codebook.
        fine_iterations: The number of k-means iterations for the fine codebook.
    """
    tensors = {"spectrum": power.mean(0), "background": noise_floor}
    weight = torch.ones_like(power[:, 0])
    stages = (
        ("fine", codeword_count, fine_iterations),
        ("medium", _MEDIUM_SIZE, KMEANS_ITERATIONS),
        ("coarse", _COARSE_SIZE, KMEANS_ITERATIONS),
    )
    for name, size, iteration_count in stages:
        emphasis = None if name == "coarse" else _compute_emphasis(power)
        power, weight = quantize_spectra(power, weight, size, iteration_count, emphasis)
        tensors[f"{name}_log_power"] = _sharpen_harmonics(power).log().half()
        tensors[f"{name}_weight"] = weight
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def make_model_spec(codewords: int) -> ModelSpec:
    """Return the library key and the fitting function of speaker models whose fine codebook has `codewords` rows."""

    def fit_speakers(waveforms: list[Tensor]) -> list[Arrays]:
        return [fit_codebooks(*extract_training_frames(waveform), codewords) for waveform in waveforms]

    return ModelSpec(f"codebooks-4-{codewords}", fit_speakers)


def _pool_bands(spectra: list[Tensor], bin_to_band: Tensor) -> Tensor:
    """Return `torch.cat(spectra) @ bin_to_band`, from its few nonzero weights. `spectra` are stored by bin."""
    band_index, bin_index = bin_to_band.T.nonzero().T.contiguous()
    offsets = torch.searchsorted(band_index, torch.arange(bin_to_band.shape[1], device=band_index.device))
    weights = bin_to_band[bin_index, band_index]
    pooled = [F.embedding_bag(bin_index, power.T, offsets, mode="sum", per_sample_weights=weights) for power in spectra]
    return torch.cat(pooled, 1).T.contiguous()


def _compute_emphasis(power: Tensor) -> Tensor:
    frame_power = power @ get_speech_filterbank(power.device).bandwidth_fraction
    return (frame_power + _EMPHASIS_OFFSET) ** _EMPHASIS_EXPONENT


def _sharpen_harmonics(power: Tensor) -> Tensor:
    """Restore part of the harmonic contrast that averaging over a cluster removes."""
    frequencies = get_speech_filterbank(power.device).centre_frequencies
    smoothing = make_gaussian_weights(frequencies, _SHARPENING_BASE_HZ + _SHARPENING_SLOPE * frequencies)
    return power * (power / (power @ smoothing)) ** _SHARPENING_EXPONENT
