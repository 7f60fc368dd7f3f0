"""Test signals, metrics and file utilities. Waveforms are float32 arrays (sample,) at `RATE`."""

import csv
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx.parser
import soundfile
import torch

from speechmc.audio.read import read_audio
from speechmc.batching.preprocessing import convert_to_mono
from speechmc.data import DEMO_CORPUS_DIRECTORY
from speechmc.dsp.resample import resample
from speechmc.evaluation.conversations import simulate_conversation

FIXTURES = Path(__file__).parent / "fixtures"
RATE = 16_000
SPEAKER_NAMES = ("cori", "john", "ljspeech")

_TEST_UTTERANCES = range(20, 28)  # the utterances before these are for enrollment
_SECONDS_PER_UTTERANCE = 2.5  # assumed when counting the utterances that a clip needs
_SKIPPED_SAMPLES = 1600  # at the start of a clip
_SPEECH_STD = 0.05


@cache
def _load_utterance(name, number):
    split = "test" if number in _TEST_UTTERANCES else "enroll"
    path = DEMO_CORPUS_DIRECTORY / split / name / f"{number:02d}.opus"
    return convert_to_mono(read_audio(path)).numpy()


def load_speech(name, index=0, seconds=2.0):
    """Return `seconds` of held-out speech with a standard deviation of 0.05, starting at test utterance `index`."""
    utterance_count = 1 + int(seconds / _SECONDS_PER_UTTERANCE)
    numbers = [_TEST_UTTERANCES[(index + offset) % len(_TEST_UTTERANCES)] for offset in range(utterance_count)]
    audio = np.concatenate([_load_utterance(name, number) for number in numbers])
    audio = audio[_SKIPPED_SAMPLES : _SKIPPED_SAMPLES + round(seconds * RATE)]
    return _SPEECH_STD * audio / audio.std()


def load_enrollment(name, sentences=6):
    """Return the waveforms of the speaker's first `sentences` enrollment utterances."""
    return [_load_utterance(name, number) for number in range(sentences)]


def make_conversation(names, seconds, overlap=0.3):
    """Simulate a conversation from held-out speech, in which a fraction `overlap` of the turns overlap the previous."""
    monologues = {
        name: np.concatenate([_load_utterance(name, number) for number in _TEST_UTTERANCES]) for name in names
    }
    conversation = simulate_conversation(monologues, np.random.default_rng(0), seconds, overlap)
    scaled_tracks = {name: _SPEECH_STD * track for name, track in conversation.tracks.items()}
    return conversation._replace(tracks=scaled_tracks)


def write_tiny_encoder(path):
    """Write an ONNX encoder with WeSpeaker's interface, whose embedding is the mean absolute value of each feature."""
    model_text = """<ir_version: 8, opset_import: ["": 13]> tiny (float[B, T, 80] feats) => (float[B, 80] embs) {
        magnitudes = Abs(feats)
        embs = ReduceMean<axes = [1], keepdims = 0>(magnitudes)
    }"""
    onnx.save(onnx.parser.parse_model(model_text), path)
    return path


def make_white_noise(length, seed=0):
    return np.random.default_rng(seed).standard_normal(length, np.float32)


def add_noise(clean, snr_db=10, seed=0):
    """Add white Gaussian noise at `snr_db`."""
    return clean + make_white_noise(len(clean), seed) * clean.std() * 10 ** (-snr_db / 20)


def resample_to(audio, rate):
    return resample(torch.from_numpy(audio), RATE, rate).numpy()


def filter_audio(audio, response):
    """Apply a zero-phase filter. `response` maps frequencies in Hz to gains, and is held constant below 60 Hz."""
    frequencies = np.fft.rfftfreq(len(audio), 1 / RATE).clip(60)
    spectrum = np.fft.rfft(audio) * response(frequencies)
    return np.fft.irfft(spectrum, len(audio)).astype(np.float32)


def filter_telephone_band(audio):
    """Apply a Butterworth magnitude response with a passband of 300 to 3,400 Hz."""
    return filter_audio(audio, lambda hertz: ((1 + (300 / hertz) ** 16) * (1 + (hertz / 3400) ** 32)) ** -0.5)


def si_sdr(estimate, reference):
    """Return the scale-invariant signal-to-distortion ratio in dB."""
    estimate = np.asarray(estimate, float)
    reference = np.asarray(reference, float)
    target = reference * (estimate @ reference) / (reference @ reference)
    distortion_energy = np.sum((estimate - target) ** 2)
    return 10 * np.log10(target @ target / (distortion_energy + 1e-30))


def compute_si_sdr_gain(estimate, noisy, clean):
    """Return the SI-SDR improvement of `estimate` over `noisy` in dB."""
    return si_sdr(estimate, clean) - si_sdr(noisy, clean)


def get_posterior_vector(result, names):
    """Return the positive posterior probabilities (speaker + 1,) of the enrolled `names` and of an unknown speaker."""
    enrolled_posterior = np.array([result.posterior[name] for name in names])
    # The unknown speaker's probability is the remainder of a float32 sum, so it is only resolved down to epsilon.
    unknown_posterior = max(1 - enrolled_posterior.sum(), np.finfo(np.float32).eps)
    return np.append(enrolled_posterior, unknown_posterior).clip(np.finfo(np.float32).tiny)


def write_audio(path, audio, rate=RATE, **options):
    """Write `audio` (sample,) or (channel, sample), creating parent directories. `options` go to `soundfile.write`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.asarray(audio).T, rate, **options)
    return path


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def compute_z_scores(samples, expected):
    """Return the distance, in standard errors, between the mean of independent `samples` (draw, ...) and `expected`."""
    samples = np.asarray(samples, float)
    standard_error = samples.std(0, ddof=1) / np.sqrt(len(samples))
    return np.abs(samples.mean(0) - np.asarray(expected)) / (standard_error + 1e-12)


def run_torchrun(*arguments):
    """Run `speechmc` under torchrun with two local CPU processes."""
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, "-m", *launcher, "-m", "speechmc", *arguments, "device=cpu"], check=True)
