"""Train the refiner, speechmc/data/refiner.safetensors.

    python scripts/fit_refiner.py CORPUS

The sampler runs once on each random example, and its posterior is cached under --run, at about 90 kB per second. The
error of any mask follows from three sums in each band, so training needs no STFT. Repeat the command to resume.
"""

import argparse
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from augmentation import (
    SPEED_FACTORS,
    add_emphasis,
    augment_session,
    change_speed,
    db_to_amplitude,
    remove_pauses,
    sample_crop,
    sample_narrowband_response,
)
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from training_data import TrainingData, load_training_data, make_parser
from training_loop import add_training_options, train_network

from speechmc.audio.stream import Samples
from speechmc.config.samplers import Collapsed
from speechmc.data import REFINER_PATH
from speechmc.dsp import stft
from speechmc.dsp.bands import get_mask_filterbank
from speechmc.dsp.stft import HOP, RATE
from speechmc.evaluation.channels import apply_frequency_response
from speechmc.files import write_atomically
from speechmc.gibbs.collapsed.sampler import CollapsedSampler
from speechmc.gibbs.protocol import Request
from speechmc.inference.randomness import Randomness
from speechmc.library import Library, Speaker
from speechmc.networks.refiner import Refiner, compute_features

STEP_COUNT = 45_000
LEARNING_RATE = 3e-3
SHARD_SECONDS = 4096
SAMPLER_BATCH_SECONDS = 64
TRAINING_BATCH_SECONDS = 32
EXAMPLE_SECONDS = (2, 2, 4)  # by shard, cyclically
FIRST_EXPRESSIVE_SHARD = 40
LIBRARY_SIZE = 20
MIN_SPEAKER_SECONDS = 30  # for a speaker to be enrolled
MAX_ENROLLMENT_SECONDS = 50
FADE_SAMPLES = 200
NOISELESS_SNR_DB = 200
SPEECH_THRESHOLD_DB = 6 - 27  # 27 dB below the loudest frames, which are 6 dB above the mean power
MAX_GAP_FRAMES = 13  # pauses of up to 0.2 s count as speech
MAX_SNR_DB = 35  # the loss saturates at this SNR
COMPRESSION_EXPONENT = 0.3  # compressed magnitudes approximate loudness

Examples = dict[str, Tensor]  # see `make_shard`


class Example(NamedTuple):
    """One noisy waveform and its targets."""

    noisy: Samples  # at mean power one
    clean: Samples  # on the same scale
    speaker_count: Samples  # (frame,)


def detect_speech(speech: Samples) -> NDArray[np.bool_]:
    """Return the activity per STFT frame of clean `speech`, which is cropped from a recording of mean power one."""
    frames = np.pad(speech, (HOP // 2, HOP // 2 + -len(speech) % HOP)).reshape(-1, HOP)
    is_active = 10 * np.log10(frames.var(1) + 1e-12) > SPEECH_THRESHOLD_DB
    closed = ndimage.binary_closing(np.pad(is_active, MAX_GAP_FRAMES), np.ones(MAX_GAP_FRAMES))
    return closed[MAX_GAP_FRAMES:-MAX_GAP_FRAMES]


def sample_library(data: TrainingData, random: Generator) -> tuple[Library, list[Samples]]:
    """Return a library of random speakers, and the speech of each that its enrollment excludes."""
    waveforms = [
        np.concatenate(sessions)
        for sessions in data.speakers.values()
        if sum(map(len, sessions)) > MIN_SPEAKER_SECONDS * RATE
    ]
    speakers = {}
    remaining_speech = []
    for index in random.permutation(len(waveforms))[:LIBRARY_SIZE]:
        speech = np.roll(waveforms[index], random.integers(len(waveforms[index])))
        speech = change_speed(speech, random.choice(SPEED_FACTORS))
        enrollment_end = min(len(speech) // 2, MAX_ENROLLMENT_SECONDS * RATE)
        enrollment = remove_pauses(speech[:enrollment_end])
        if len(enrollment):
            speakers[str(index)] = Speaker.from_speech(enrollment, [])
            remaining_speech.append(speech[enrollment_end:])
    return Library(speakers), remaining_speech


def sample_sources(
    data: TrainingData, enrolled_speech: list[Samples], random: Generator, length: int, expressive: bool
) -> list[Samples]:
    """Draw the one or two clean sources of an example. The arguments are those of `sample_example`."""

    def sample_source() -> Samples:
        if enrolled_speech and random.random() < 0.55:
            speech = sample_crop(random, enrolled_speech[random.integers(len(enrolled_speech))], length)
        else:
            speech = data.sample_speech(random, length)
        if expressive and random.random() < 0.7:
            speech = add_emphasis(random, speech)
        return augment_session(random, speech)

    def apply_fade(speech: Samples, fade_in: bool) -> Samples:
        """Start or end the turn at a random time."""
        ramp = (np.arange(length, dtype=np.float32) - random.uniform(0.1, 0.9) * length) / FADE_SAMPLES
        return speech * (ramp if fade_in else -ramp).clip(0, 1)

    type_draw = random.uniform(0.05, 0.7) if expressive else random.random()
    source = sample_source()
    if type_draw < 0.1:  # a speaker change
        return [apply_fade(source, fade_in=False), apply_fade(sample_source(), fade_in=True)]
    if type_draw < 0.16:  # partial overlap
        return [source, apply_fade(sample_source(), fade_in=random.random() < 0.5)]
    if type_draw < 0.22:  # full overlap
        return [source, sample_source()]
    if type_draw < 0.32:  # the start or end of a turn
        return [apply_fade(source, fade_in=random.random() < 0.5)]
    if type_draw < 0.38:  # no speech
        return [np.zeros_like(source)]
    return [source]


def sample_snr_db(random: Generator, expressive: bool) -> float:
    """Draw an SNR, which is higher on average if `expressive`."""
    range_draw = random.uniform(0.6, 1.05) if expressive else random.random()
    if range_draw < 0.8:
        return random.uniform(-6, 16)
    if range_draw < 0.95:
        return random.uniform(16, 35)
    return NOISELESS_SNR_DB


def sample_example(
    data: TrainingData, enrolled_speech: list[Samples], random: Generator, length: int, expressive: bool
) -> Example:
    """Mix up to two speakers with noise.

    Args:
        data: Provides the noise and the speakers that are drawn without regard to the library.
        enrolled_speech: A waveform per enrolled speaker.
        random: The source of every draw.
        length: In samples.
        expressive: Whether to add emphasis to the speech, and less noise.
    """
    sources = sample_sources(data, enrolled_speech, random, length, expressive)
    speaker_count = np.sum([detect_speech(source) for source in sources], axis=0)
    clean = sources[0] + sum(source * db_to_amplitude(random.uniform(-8, 4)) for source in sources[1:])
    snr_db = sample_snr_db(random, expressive)
    noisy = clean + data.sample_noise(random, length) * db_to_amplitude(-snr_db) * max(clean.std(), 0.3)
    if random.random() < 0.1:
        response = sample_narrowband_response(random)
        noisy = apply_frequency_response(noisy, response)
        clean = apply_frequency_response(clean, response)
    level = np.sqrt(np.mean(noisy**2)) + 1e-12
    return Example(
        noisy=(noisy / level).astype(np.float32),
        clean=(clean / level).astype(np.float32),
        speaker_count=speaker_count.astype(np.float32),
    )


def compute_mask_targets(noisy: Tensor, clean: Tensor) -> tuple[Tensor, Tensor]:
    """Return `optimal_mask` and `residual`, both (batch, frame, 1 + band), for waveforms (batch, sample).

    The error of a mask in a band is the noisy power times (mask - `optimal_mask`)^2 + `residual`^2.
    """
    bin_to_band = get_mask_filterbank(noisy.device).bin_to_band
    noisy_spectrum = stft.stft(noisy)
    clean_spectrum = stft.stft(clean)
    noisy_power = stft.power(noisy_spectrum) @ bin_to_band + 1e-12
    optimal_mask = (noisy_spectrum * clean_spectrum.conj()).real @ bin_to_band / noisy_power
    clean_fraction = stft.power(clean_spectrum) @ bin_to_band / noisy_power
    residual = ((clean_fraction - optimal_mask.square()).clamp_min(0) + 1e-7).sqrt()
    return optimal_mask.clamp(-30, 30), residual.clamp_max(30)


@torch.inference_mode()
def make_shard(data: TrainingData, shard_index: int, shard_seconds: int, device: torch.device) -> Examples:
    """Return the refiner's input features and targets for `shard_seconds` of examples, in half precision."""
    random = np.random.default_rng([1, shard_index])
    example_seconds = EXAMPLE_SECONDS[shard_index % len(EXAMPLE_SECONDS)]
    expressive = shard_index >= FIRST_EXPRESSIVE_SHARD
    library, enrolled_speech = sample_library(data, random)
    libraries = (library, library, library, Library())  # every fourth batch has no enrolled speakers
    samplers = [CollapsedSampler(Collapsed(), batch_library, device) for batch_library in libraries]
    batches = []
    for batch_index in range(shard_seconds // SAMPLER_BATCH_SECONDS):
        examples = [
            sample_example(data, enrolled_speech, random, example_seconds * RATE, expressive)
            for _ in range(SAMPLER_BATCH_SECONDS // example_seconds)
        ]
        noisy, clean, speaker_count = (torch.from_numpy(np.stack(field)).to(device) for field in zip(*examples))
        sampler = samplers[batch_index % len(samplers)]
        log_prior = noisy.new_zeros(len(noisy), sampler.speaker_count + 1)
        posterior = sampler.infer(Request(noisy, log_prior, enhance=True), Randomness(batch_index, device)).posterior
        assert posterior is not None
        optimal_mask, residual = compute_mask_targets(noisy, clean)
        batch = {
            "features": compute_features(posterior),
            "optimal_mask": optimal_mask,
            "residual": residual,
            "speaker_count": speaker_count,
        }
        batches.append({name: tensor.half().cpu() for name, tensor in batch.items()})
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def prepare_shards(arguments: argparse.Namespace, device: torch.device) -> list[Examples]:
    """Generate the shards that `arguments.run` lacks, and memory-map all of them."""
    paths = [arguments.run / f"{index}.pt" for index in range(arguments.shards)]
    if not all(path.exists() for path in paths):
        data = load_training_data(arguments)
        for index, path in enumerate(paths):
            if not path.exists():
                with write_atomically(path) as temporary_path:
                    torch.save(make_shard(data, index, arguments.shard_seconds, device), temporary_path)
                print("wrote", path, flush=True)
    return [torch.load(path, weights_only=True, mmap=True) for path in paths]


def recover_power(features: Tensor) -> Tensor:
    """Return the noisy power (batch, frame, 1 + band) from the last of the planes of `compute_features`."""
    return (4 * features[..., 3].float() - 4).exp()


def compute_example_probabilities(shard: Examples) -> np.ndarray:
    """Return the probability of drawing each example. It is halved for the easy ones: nearly all speech or noise."""
    bandwidth = get_mask_filterbank(torch.device("cpu")).bandwidth_fraction
    batch_fractions = []
    for features, optimal_mask in zip(shard["features"].split(64), shard["optimal_mask"].split(64)):
        power = recover_power(features) * bandwidth
        batch_fractions.append((power * optimal_mask).sum((1, 2)) / power.sum((1, 2)))
    speech_fraction = torch.cat(batch_fractions).double()
    weights = torch.where((speech_fraction > 0.05) & (speech_fraction < 0.985), 1.0, 0.5)
    return F.normalize(weights.double(), p=1, dim=0).numpy()


def compute_error_db(error: Tensor, reference: Tensor) -> Tensor:
    """Return the batch mean of the ratio in dB of the sums of `error` and `reference`, both (batch, frame)."""
    return 10 * (error.sum(1) / reference.sum(1) + 10 ** (-MAX_SNR_DB / 10)).log10().mean()


def compute_losses(refiner: Refiner, batch: Examples, bfloat16: bool) -> dict[str, Tensor]:
    """Return the weighted losses of `refiner` on `batch`, by TensorBoard tag. `bfloat16` enables autocast."""
    features = batch["features"]
    optimal_mask = batch["optimal_mask"]
    residual_power = batch["residual"].square()
    with torch.autocast(features.device.type, torch.bfloat16, enabled=bfloat16):
        full_band = refiner.run_full_band(features)
        refined = refiner.run_sub_band(features, full_band)
    bandwidth = get_mask_filterbank(features.device).bandwidth_fraction
    power = recover_power(features)
    frame_power = power @ bandwidth
    error = (refined.mask - optimal_mask).square() + residual_power
    full_band_error = (full_band.mask - optimal_mask).square() + residual_power

    loudness = power**COMPRESSION_EXPONENT * bandwidth.sqrt()
    magnitude_mask = (optimal_mask.square() + residual_power).sqrt()
    compressed_error = (refined.mask + 1e-3) ** COMPRESSION_EXPONENT - (magnitude_mask + 1e-3) ** COMPRESSION_EXPONENT
    negative_log_likelihood = refined.log_variance + (error.detach() + 1e-5) * (-refined.log_variance).exp()
    activity_targets = torch.stack([batch["speaker_count"] > 0, batch["speaker_count"] > 1], 2).float()
    return {
        "waveform_db": compute_error_db((error * power) @ bandwidth, frame_power),
        "overview_db": 0.15 * compute_error_db((full_band_error * power) @ bandwidth, frame_power),
        "loudness_db": 0.4 * compute_error_db((compressed_error.square() * loudness).sum(2), loudness.sum(2)),
        "variance": 0.1 * ((negative_log_likelihood * loudness).sum((1, 2)) / loudness.sum((1, 2))).mean(),
        "voices": 2 * F.binary_cross_entropy_with_logits(full_band.speech_logits.float(), activity_targets),
    }


def sample_batch(
    random: Generator, shards: list[Examples], probabilities: list[np.ndarray], shard_seconds: int
) -> Examples:
    """Draw `TRAINING_BATCH_SECONDS` of examples of one length, with each shard's example `probabilities`."""
    shape = shards[random.integers(len(shards))]["speaker_count"].shape
    example_count = shape[0]
    compatible_indices = [index for index, shard in enumerate(shards) if shard["speaker_count"].shape == shape]
    shard_indices = random.choice(compatible_indices, example_count * TRAINING_BATCH_SECONDS // shard_seconds)
    rows = [(shards[index], random.choice(example_count, p=probabilities[index])) for index in shard_indices]
    return {name: torch.stack([shard[name][row_index] for shard, row_index in rows]) for name in shards[0]}


def main() -> None:
    parser = make_parser(__doc__)
    add_training_options(parser, "refiner", REFINER_PATH, STEP_COUNT)
    parser.add_argument("--shards", type=int, default=48, help="of --shard-seconds each")
    parser.add_argument(
        "--shard-seconds", type=int, default=SHARD_SECONDS, help="a multiple of 64; must not change when resuming"
    )
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    shards = prepare_shards(arguments, device)
    probabilities = [compute_example_probabilities(shard) for shard in shards]
    torch.manual_seed(0)
    refiner = Refiner().to(device)

    def compute_batch_losses(random: Generator) -> dict[str, Tensor]:
        batch = sample_batch(random, shards, probabilities, arguments.shard_seconds)
        batch = {name: tensor.to(device).float() for name, tensor in batch.items()}
        return compute_losses(refiner, batch, arguments.bfloat16)

    train_network(refiner, compute_batch_losses, arguments, LEARNING_RATE)


if __name__ == "__main__":
    main()
