"""Random crops, speed perturbation and channel augmentation. Waveforms are (sample,) at 16 kHz."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft, signal

from speechmc.audio.stream import Samples
from speechmc.dsp.activity import trim_pauses
from speechmc.dsp.stft import RATE
from speechmc.evaluation import channels

Scalar = TypeVar("Scalar", bound=np.generic)

SPEED_FACTORS = (0.86, 0.93, 1.0, 1.08, 1.16)  # a speaker at another speed counts as another speaker
_CODECS = (("mp3", "libmp3lame"), ("ogg", "libopus"))  # container and encoder
_BIT_RATES = [16_000, 24_000, 32_000]


def normalize_power(waveform: Samples) -> Samples:
    """Scale `waveform` to mean power one."""
    return waveform / (np.sqrt(np.mean(np.square(waveform))) + np.float32(1e-12))


def db_to_amplitude(level_db: float) -> float:
    """Convert a level in dB to an amplitude ratio."""
    return 10 ** (level_db / 20)


def remove_pauses(waveform: Samples) -> Samples:
    """Apply `trim_pauses` to a NumPy array."""
    return trim_pauses(torch.from_numpy(waveform)).numpy()


def change_speed(waveform: Samples, speed: float) -> Samples:
    """Resample `waveform` to about `speed` times its pitch and tempo. The ratio is rounded to fast FFT sizes."""
    if speed == 1:
        return waveform
    input_size = fft.next_fast_len(len(waveform), real=True)
    output_size = fft.next_fast_len(round(input_size / speed), real=True)
    resampled = fft.irfft(fft.rfft(waveform, input_size), output_size)
    return resampled[: int(len(waveform) / speed * 0.995)]


def get_input_length(output_length: int, speed: float) -> int:
    """Return an input length for which `change_speed` returns at least `output_length` samples."""
    return int(1.03 * speed * output_length) + 64


def sample_crop(random: Generator, values: NDArray[Scalar], length: int) -> NDArray[Scalar]:
    """Return `length` consecutive `values` from a random offset. An input that is too short is looped."""
    if len(values) <= length:
        return np.resize(np.roll(values, random.integers(len(values))), length)
    start = random.integers(len(values) - length)
    return values[start : start + length]


def sample_loudest_crop(random: Generator, waveform: Samples, length: int, crop_count: int) -> Samples:
    """Return the crop with the highest variance among `crop_count` random crops of `length` samples."""
    return max((sample_crop(random, waveform, length) for _ in range(crop_count)), key=np.std)


def augment_session(random: Generator, speech: Samples) -> Samples:
    """Simulate another recording session, with a random microphone, room or codec. The level is preserved."""
    level = speech.std()
    response = channels.sample_microphone_response(random, random.choice([0, 0, 0.4, 0.8]))
    speech = channels.apply_frequency_response(speech, response)
    if random.random() < 0.2:
        speech = channels.simulate_room(speech, random)
    if random.random() < 0.05:
        container, encoder = _CODECS[random.integers(len(_CODECS))]
        speech = channels.apply_codec(speech, container, encoder, int(random.choice(_BIT_RATES)))
    return level * normalize_power(speech)


def add_emphasis(random: Generator, speech: Samples) -> Samples:
    """Replace 0.25 to 0.9 s of `speech` with a segment of higher pitch, level and spectral tilt.

    Such emphasis is common in conversation and rare in read speech.
    """
    length = int(RATE * random.uniform(0.25, 0.9))
    speed = random.uniform(1.15, 1.9)
    segment = sample_loudest_crop(random, speech, get_input_length(length, speed), 3)
    segment = change_speed(segment, speed)[:length]
    slope = random.uniform(0, 1.1)
    corner_hz = random.uniform(1500, 3500)
    segment = channels.apply_frequency_response(segment, lambda hertz: (hertz.clip(max=corner_hz) / 500) ** slope)
    start = random.integers(len(speech) - length)
    segment = normalize_power(segment) * speech.std() * random.uniform(1, 3.5)
    cross_fade = signal.windows.tukey(length, 0.3).astype(np.float32)
    augmented = speech.copy()
    augmented[start : start + length] += cross_fade * (segment - speech[start : start + length])
    return augmented


def sample_narrowband_response(random: Generator) -> Callable[[channels.Floats], channels.Floats]:
    """Draw the frequency response of a telephone band or of a low-pass filter."""
    if random.random() < 0.5:
        return channels.make_bandpass_response(random.uniform(150, 350), random.uniform(3300, 3900))
    return channels.make_bandpass_response(20.0, random.uniform(3600, 7600))
