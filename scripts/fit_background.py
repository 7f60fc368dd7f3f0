"""Fit the universal background model (UBM) on cepstra, its channel subspace, and the score normalization cohort.

    python scripts/fit_background.py CORPUS

Needs the refiner and the speaker embedding network. Writes background.safetensors and cohort.safetensors in
speechmc/data. The held-out speakers of fit_calibration.py are excluded.
"""

import numpy as np
import torch
from augmentation import (
    augment_session,
    change_speed,
    db_to_amplitude,
    normalize_power,
    sample_crop,
    sample_narrowband_response,
)
from numpy.random import Generator
from safetensors.torch import save_file
from torch import Tensor
from training_data import TrainingData, add_output_option, load_training_data, make_parser

from speechmc.audio.stream import Samples
from speechmc.batching.preprocessing import normalize_level
from speechmc.config.samplers import Collapsed
from speechmc.data import COHORT_PATH, REFINER_PATH, UBM_PATH
from speechmc.dsp import mel
from speechmc.dsp.stft import RATE
from speechmc.evaluation import channels
from speechmc.gibbs.collapsed.sampler import CollapsedSampler
from speechmc.gibbs.protocol import Request
from speechmc.inference.clustering import run_kmeans
from speechmc.inference.randomness import Randomness
from speechmc.library import Library
from speechmc.networks.layers import load_network
from speechmc.networks.refiner import Refiner, compute_features
from speechmc.speakers import gmm_ubm, profiles
from speechmc.speakers.gmm_ubm import CepstralFeatures, UniversalBackgroundModel

CPU = torch.device("cpu")
COMPONENT_COUNT = 128
KMEANS_STEPS = 5
EM_STEPS = 15
VARIANCE_FLOOR = 0.02  # relative to the variance of all frames
MIN_FRAME_WEIGHT = 0.2
CHANNEL_RANK = 48
MIN_SPEECH_SECONDS = 4  # per speaker
CROP_SECONDS = 8
BLOCKS_PER_CROP = 2
AUGMENTATION_COUNT = 5  # per speaker
COHORT_SIZE = 48
COHORT_SECONDS = 60  # per speaker
# The embedding network overfits its training speakers, so the cohort uses speeds that it was not trained on.
COHORT_SPEEDS = (0.965, 1.04)


def augment_audio(data: TrainingData, random: Generator, speech: Samples) -> Samples:
    """Apply a random channel to `speech`, and add noise at an SNR of -3 to 30 dB."""
    if random.random() < 0.5:
        speech = channels.simulate_microphone(speech, random)
    speech = normalize_power(augment_session(random, speech))
    noise = data.sample_noise(random, len(speech))
    snr_db = random.uniform(-3, 30)
    noisy = speech + noise * db_to_amplitude(-snr_db)
    if random.random() < 0.1:
        return channels.apply_frequency_response(noisy, sample_narrowband_response(random))
    return noisy


def extract_features(clean: Samples, noisy: Samples, sampler: CollapsedSampler, refiner: Refiner) -> CepstralFeatures:
    """Return the features (1 + augmentation, frame, ...) of `clean` (sample,), then of the enhanced rows of `noisy`."""
    noisy_blocks, _ = normalize_level(torch.from_numpy(noisy).view(BLOCKS_PER_CROP * len(noisy), -1))
    request = Request(noisy_blocks, torch.zeros(len(noisy_blocks), 1), enhance=True)
    posterior = sampler.infer(request, Randomness(0)).posterior
    assert posterior is not None
    full_band = refiner.run_full_band(compute_features(posterior))
    enhanced_features = gmm_ubm.compute_enhanced_features(
        mel.compute_mel_power(noisy_blocks), posterior.power, full_band
    )
    clean_blocks, _ = normalize_level(torch.from_numpy(clean).view(BLOCKS_PER_CROP, -1))
    clean_power = mel.compute_mel_power(clean_blocks)
    clean_features = gmm_ubm.compute_features(clean_power, torch.ones_like(clean_power[..., 0]))
    block_fields = (torch.cat(pair) for pair in zip(clean_features, enhanced_features))
    return CepstralFeatures(*(field.unflatten(0, (-1, BLOCKS_PER_CROP)).flatten(1, 2) for field in block_fields))


def fit_mixture(frames: Tensor, weights: Tensor) -> UniversalBackgroundModel:
    """Fit a diagonal Gaussian mixture to `frames` (frame, coefficient) with `weights` (frame,), by k-means and EM."""
    labels = run_kmeans(frames / frames.std(0), weights, COMPONENT_COUNT, KMEANS_STEPS, Randomness(0))
    responsibilities = torch.eye(COMPONENT_COUNT)[labels] * weights[:, None]
    for _ in range(EM_STEPS):
        counts = responsibilities.sum(0)[:, None] + 1e-3
        means = responsibilities.T @ frames / counts
        variances = responsibilities.T @ frames.square() / counts - means.square()
        variances = variances.maximum(VARIANCE_FLOOR * frames.var(0))
        log_weights = (counts[:, 0] / counts.sum()).log()
        ubm = UniversalBackgroundModel(log_weights, means, 1 / variances, torch.zeros(0, means.numel()))
        responsibilities = gmm_ubm.compute_responsibilities(ubm, CepstralFeatures(frames[None], weights[None]))[0]
    return ubm


def fit_ubm(speaker_features: list[CepstralFeatures]) -> UniversalBackgroundModel:
    """Fit the mixture and the channel subspace to each speaker's result of `extract_features`."""
    # The mixture is fitted on the clean crop and its first augmentation.
    frames, weights = (torch.cat([values[:2].flatten(0, 1) for values in field]) for field in zip(*speaker_features))
    is_speech = weights > MIN_FRAME_WEIGHT
    ubm = fit_mixture(frames[is_speech], weights[is_speech])
    supervectors = torch.stack([gmm_ubm.compute_supervector(ubm, features) for features in speaker_features])
    within_speaker_offsets = (supervectors - supervectors.mean(1, keepdim=True)).flatten(0, 1)
    principal_axes = torch.linalg.svd(within_speaker_offsets, full_matrices=False).Vh
    return ubm._replace(channel_subspace=principal_axes[:CHANNEL_RANK])


def fit_cohort(ubm: UniversalBackgroundModel, waveforms: list[Samples]) -> dict[str, Tensor]:
    """Return the supervectors and embeddings of up to `COHORT_SIZE` of the speakers' `waveforms`."""
    descending_stride = -len(waveforms) // COHORT_SIZE
    cohort_waveforms = sorted(waveforms, key=len)[::descending_stride][:COHORT_SIZE]
    supervectors = []
    embeddings = []
    for index, waveform in enumerate(cohort_waveforms):
        speech = change_speed(waveform[: COHORT_SECONDS * RATE], COHORT_SPEEDS[index % len(COHORT_SPEEDS)])
        power = mel.compute_mel_power(profiles.split_into_segments(torch.from_numpy(speech)))
        supervectors.append(profiles.fit_supervector(ubm, power))
        embeddings.append(profiles.fit_embedding(power))
    return {"supervector": torch.stack(supervectors).half(), "embedding": torch.stack(embeddings).half()}


@torch.inference_mode()
def main() -> None:
    parser = make_parser(__doc__)
    add_output_option(parser, UBM_PATH)
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    data, _ = load_training_data(arguments).split_speakers()
    random = np.random.default_rng(0)
    sampler = CollapsedSampler(Collapsed(), Library(), CPU)
    refiner = load_network(Refiner, REFINER_PATH, CPU)
    waveforms = [speech for speech in data.concatenate_speech() if len(speech) > MIN_SPEECH_SECONDS * RATE]
    speaker_features = []
    for speech in waveforms:
        clean = normalize_power(sample_crop(random, speech, CROP_SECONDS * RATE))
        noisy = np.stack([augment_audio(data, random, clean) for _ in range(AUGMENTATION_COUNT)])
        speaker_features.append(extract_features(clean, noisy.astype(np.float32), sampler, refiner))

    ubm = fit_ubm(speaker_features)
    tensors = {name: field.contiguous() for name, field in zip(gmm_ubm.STORED_NAMES, ubm)}
    tensors["channels"] = tensors["channels"].half()
    save_file(tensors, arguments.output_directory / UBM_PATH.name)
    save_file(fit_cohort(ubm, waveforms), arguments.output_directory / COHORT_PATH.name)


if __name__ == "__main__":
    main()
