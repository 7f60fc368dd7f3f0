"""Two-speaker mixtures as the filter receives them, with a library of their speakers. Mixing runs on the device."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from augmentation import change_speed, db_to_amplitude, remove_pauses, sample_crop
from mixing import RoomBank, WaveformBank, apply_frequency_responses, convert_to_tensor, convolve_rows, normalize_rows
from numpy.random import Generator
from torch import Tensor
from training_data import TrainingData

from speechmc.audio.stream import Samples
from speechmc.batching.preprocessing import normalize_level
from speechmc.dsp import stft
from speechmc.dsp.stft import RATE
from speechmc.evaluation.channels import sample_microphone_response
from speechmc.library import Library, Speaker

MIXTURE_SAMPLES = 2 * RATE
LIBRARY_SIZE = 16
SPEED_RANGE = (0.9, 1.11)
MAX_SESSION_SECONDS = 60
MAX_WEIGHTED_SECONDS = 30  # a speaker's probability grows with the square of the longest session, up to this length
SINGLE_SESSION_WEIGHT = 1e-6  # relative to a speaker with several sessions, so they only fill a small corpus
SAME_SESSION_PROBABILITY = 0.25
SAME_SESSION_ENROLLMENT_FRACTION = 0.7
CANDIDATE_CROP_COUNT = 2  # the loudest is used, so that few sources are mostly pause
MICROPHONE_STRENGTHS = (0, 0, 0, 0.4)
ROOM_PROBABILITY = 0.08
ROOM_TAIL_GAIN_RANGE = (0.2, 0.7)
TURN_PROBABILITY = 0.08  # that a source starts or ends within the mixture
TURN_RAMP_SAMPLES = 320
TURN_FLOOR = 0.003
SOURCE_LEVEL_STD_DB = 2

# Half of the mixtures pass through a simulated enhancer: a Wiener mask from smoothed and perturbed true spectra.
NOISE_CLIP_COUNT = 16
SNR_RANGE_DB = (4, 18)
MASK_SMOOTHING = (3, 5)  # frames and bins
MASK_ERROR_CELL = (4, 12)  # frames and bins over which the error of the mask's logit is correlated
MASK_ERROR_STD = 1.5
MASK_LOGIT_SCALE = 0.7  # below one, as an estimator hedges against its errors
MASK_LOGIT_OFFSET = 0.7


class MixtureSet(NamedTuple):
    """Two-speaker mixtures with mean power one, and a library of their speakers."""

    library: Library
    mixtures: Tensor  # (mixture, sample)
    sources: Tensor  # (mixture, 2, sample)
    speaker_indices: Tensor  # (mixture, 2)


def sample_mixtures(data: TrainingData, random: Generator, mixture_count: int, device: torch.device) -> MixtureSet:
    """Draw a library and `mixture_count` mixtures of its speakers. The first half had noise."""
    enrollments, test_speech = zip(*(split_sessions(random, sessions) for sessions in sample_speakers(data, random)))
    library = Library({f"{index:02}": Speaker.from_speech(speech, []) for index, speech in enumerate(enrollments)})
    speaker_indices = np.stack([random.permutation(len(library))[:2] for _ in range(mixture_count)])

    bank = WaveformBank(test_speech, device)
    crops = bank.sample_crops(random, speaker_indices.repeat(CANDIDATE_CROP_COUNT), MIXTURE_SAMPLES)
    crops = crops.unflatten(0, (-1, CANDIDATE_CROP_COUNT))
    loudest_crops = crops.take_along_dim(crops.std(2, keepdim=True).argmax(1, keepdim=True), 1)[:, 0]
    sources = augment_sources(random, loudest_crops, RoomBank(data.rooms, device)).unflatten(0, (-1, 2))

    mixtures = sources.sum(1)
    if noisy_count := mixture_count // 2:
        noises = WaveformBank([data.sample_noise(random, 2 * MIXTURE_SAMPLES) for _ in range(NOISE_CLIP_COUNT)], device)
        noise = noises.sample_crops(random, random.integers(NOISE_CLIP_COUNT, size=noisy_count), MIXTURE_SAMPLES)
        noise_gain = convert_to_tensor(10 ** (-random.uniform(*SNR_RANGE_DB, (noisy_count, 1)) / 20), device)
        speech = mixtures[:noisy_count]
        noise = normalize_rows(noise) * noise_gain * speech.std(1, keepdim=True)
        mixtures[:noisy_count] = simulate_enhancement(random, speech, noise)
    mixtures, levels = normalize_level(mixtures)
    sources = F.pad(sources / levels[:, None], (0, mixtures.shape[1] - MIXTURE_SAMPLES))
    return MixtureSet(library, mixtures, sources, torch.from_numpy(speaker_indices).to(device))


def sample_speakers(data: TrainingData, random: Generator) -> list[list[Samples]]:
    """Return the recording sessions of up to `LIBRARY_SIZE` distinct speakers."""
    speakers = list(data.speakers.values())
    seconds = np.array([max(map(len, sessions)) / RATE for sessions in speakers])
    session_weight = [1 if len(sessions) > 1 else SINGLE_SESSION_WEIGHT for sessions in speakers]
    weights = seconds.clip(max=MAX_WEIGHTED_SECONDS) ** 2 * session_weight
    indices = random.choice(len(speakers), min(LIBRARY_SIZE, len(speakers)), replace=False, p=weights / weights.sum())
    return [speakers[index] for index in indices]


def split_sessions(random: Generator, sessions: list[Samples]) -> tuple[Samples, Samples]:
    """Return one speaker's enrollment speech and test speech, at a random speed. Long sessions are enrolled more."""
    speed = random.uniform(*SPEED_RANGE)
    lengths = np.array([min(len(session) - 1, MAX_SESSION_SECONDS * RATE) for session in sessions])
    crops = [change_speed(sample_crop(random, session, length), speed) for session, length in zip(sessions, lengths)]
    weights = np.square(lengths / RATE)
    enrollment = crops.pop(random.choice(len(crops), p=weights / weights.sum()))
    if not crops or random.random() < SAME_SESSION_PROBABILITY:
        enrollment, *crops = np.split(enrollment, [int(SAME_SESSION_ENROLLMENT_FRACTION * len(enrollment))])
    return remove_pauses(enrollment), np.concatenate(crops)


def augment_sources(random: Generator, sources: Tensor, rooms: RoomBank) -> Tensor:
    """Give each row of `sources` (source, sample) a random microphone, room, turn boundary and level."""
    source_count, length = sources.shape
    device = sources.device
    responses = [sample_microphone_response(random, random.choice(MICROPHONE_STRENGTHS)) for _ in range(source_count)]
    sources = apply_frequency_responses(sources, responses)
    has_room = random.random(source_count) < ROOM_PROBABILITY
    tail_gains = np.where(has_room, random.uniform(*ROOM_TAIL_GAIN_RANGE, source_count), 0)
    sources = normalize_rows(convolve_rows(sources, rooms.sample_responses(random, tail_gains)))

    boundary = convert_to_tensor(random.integers(length, size=(source_count, 1)), device)
    has_turn = random.random((source_count, 1)) < TURN_PROBABILITY
    slope = convert_to_tensor(np.where(has_turn, random.choice([-1, 1], has_turn.shape) / TURN_RAMP_SAMPLES, 0), device)
    turn_gain = (1 + slope * (torch.arange(length, device=device) - boundary)).clamp(TURN_FLOOR, 1)
    levels = [[db_to_amplitude(level_db)] for level_db in random.normal(0, SOURCE_LEVEL_STD_DB, source_count)]
    return sources * turn_gain * convert_to_tensor(levels, device)


def simulate_enhancement(random: Generator, speech: Tensor, noise: Tensor) -> Tensor:
    """Return `speech` plus `noise`, both (batch, sample), through an imperfect mask. It uses no bundled model."""
    spectra = stft.stft(torch.stack([speech, noise], 1))
    padding = [size // 2 for size in MASK_SMOOTHING]
    log_power = (F.avg_pool2d(stft.power(spectra), MASK_SMOOTHING, 1, padding) + 1e-12).log()
    grid_shape = [size // cell_size for size, cell_size in zip(spectra.shape[2:], MASK_ERROR_CELL)]
    error = convert_to_tensor(random.normal(0, MASK_ERROR_STD, (len(speech), 1, *grid_shape)), speech.device)
    error = F.interpolate(error, spectra.shape[2:], mode="bilinear")[:, 0]
    mask = (MASK_LOGIT_SCALE * (log_power[:, 0] - log_power[:, 1] + error) + MASK_LOGIT_OFFSET).sigmoid()
    return stft.istft(mask * spectra.sum(1), speech.shape[1])
