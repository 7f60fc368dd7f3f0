"""The defining property of each simulated channel, both in its function and in the trials of a sweep."""

import numpy as np
import pytest

from speechmc.batching.transfers import HOST
from speechmc.config.evaluation import Data, Evaluation
from speechmc.evaluation.channels import CHANNELS
from speechmc.evaluation.corpus import load_corpus
from speechmc.evaluation.trials import ClipTrials
from tests.helpers import RATE, load_speech, write_audio

SEEDS = range(3)
IMPULSE = np.eye(1, RATE, dtype=np.float32)[0]  # of one second, so that the index of an FFT bin is its frequency in Hz
TAIL_ONSET = RATE // 200  # 5 ms


def apply_channel(name, audio, seed=0):
    return CHANNELS[name](audio, np.random.default_rng(seed))


def compute_gain_db(output, reference=IMPULSE):
    return 20 * np.log10(np.abs(np.fft.rfft(output) / np.fft.rfft(reference)) + 1e-12)


def compute_energy_ratio_db(numerator, denominator):
    return 20 * np.log10(np.linalg.norm(numerator) / np.linalg.norm(denominator))


def normalize_energy(audio):
    return audio / np.linalg.norm(audio)


def mix_scene(channel, seed, impulse_responses=None):
    """Return the speech and the white noise, of one second each, of a sweep's first trial."""
    data = Data(test_utterances=1, clip_seconds=1, impulse_responses=impulse_responses)
    trial_set = ClipTrials(Evaluation(channels=[channel], snrs=[0], seed=seed, data=data), load_corpus(data))
    batch = trial_set.mix_trials([trial_set[0]], HOST)
    speech = batch.sources[0, 0].numpy()
    return speech, batch.audio[0].numpy() - speech


@pytest.mark.parametrize("name", CHANNELS)
def test_channel_preserves_length_and_alignment(name):
    clean = load_speech("john")
    output = apply_channel(name, clean)
    lags = range(-40, 41)
    assert output.shape == clean.shape
    assert max(lags, key=lambda lag: output @ np.roll(clean, lag)) == 0
    assert normalize_energy(output) @ normalize_energy(clean) > 0.41


@pytest.mark.parametrize("seed", SEEDS)
def test_room_adds_decaying_tail_to_direct_path(seed):
    response = apply_channel("room", IMPULSE, seed)
    np.testing.assert_allclose(response[:TAIL_ONSET], IMPULSE[:TAIL_ONSET], atol=1e-5)
    tail = response[TAIL_ONSET:]
    assert 0.299 < np.linalg.norm(tail) < 1.001
    # An RT60 of 0.2 to 0.6 s is a decay of 30 to 10 dB per 0.1 s, measured with a standard error below 0.5 dB.
    early, late = tail[: RATE // 5].reshape(2, -1)
    assert 10 - 3 < compute_energy_ratio_db(early, late) < 30 + 3


def test_telephone_passes_only_300_to_3400_hz():
    gain_db = compute_gain_db(apply_channel("telephone", IMPULSE))
    np.testing.assert_allclose(gain_db[500:2800], 0, atol=0.1)
    np.testing.assert_allclose(gain_db[[300, 3400]], -3, atol=0.1)
    assert gain_db[:130].max() < -40
    assert gain_db[4700:].max() < -40


def test_mp3_adds_bounded_nonlinear_distortion():
    first = load_speech("john", 0, 1)
    second = load_speech("cori", 0, 1)
    mixture = first + second
    decoded = apply_channel("mp3", mixture)
    assert 10 < compute_energy_ratio_db(mixture, decoded - mixture) < 35
    # Quantization violates superposition, which any filter obeys.
    residual = decoded - apply_channel("mp3", first) - apply_channel("mp3", second)
    assert np.linalg.norm(residual) > 0.01 * np.linalg.norm(mixture)


@pytest.mark.parametrize("frequency", [50, 1145, 8000])  # knots of the response, where the ripple is not interpolated
def test_microphone_gain_has_variance_of_tilt_plus_ripple(frequency):
    draw_count = 200
    gains_db = [compute_gain_db(apply_channel("microphone", IMPULSE, seed))[frequency] for seed in range(draw_count)]
    expected_std = np.hypot(1.5 * np.log2(frequency / 1000), 2.0)
    standard_error = expected_std / np.sqrt(2 * draw_count)
    assert np.sqrt(np.mean(np.square(gains_db))) == pytest.approx(expected_std, abs=6 * standard_error)


@pytest.mark.parametrize("seed", SEEDS)
def test_room_trial_reverberates_speech_but_not_noise(seed):
    dry_speech, dry_noise = mix_scene("none", seed)
    speech, noise = mix_scene("room", seed)
    reverberation = speech - dry_speech
    np.testing.assert_allclose(reverberation[:TAIL_ONSET], 0, atol=1e-4)
    assert np.linalg.norm(reverberation) > 0.05 * np.linalg.norm(dry_speech)  # the tail's norm is at least 0.3
    np.testing.assert_allclose(normalize_energy(noise), normalize_energy(dry_noise), atol=1e-6)


def test_recorded_trial_convolves_speech_with_impulse_response(tmp_path):
    echo_delay = 800
    response = np.zeros(RATE // 10)
    response[[10, 10 + echo_delay]] = 0.8, 0.6  # of unit norm
    write_audio(tmp_path / "echo.wav", response, subtype="FLOAT")
    dry_speech, _ = mix_scene("none", 0)
    speech, _ = mix_scene("recorded", 0, str(tmp_path))
    echo = np.pad(dry_speech[:-echo_delay], (echo_delay, 0))
    np.testing.assert_allclose(speech, 0.8 * dry_speech + 0.6 * echo, atol=1e-4)


@pytest.mark.parametrize("name", ["telephone", "mp3"])
def test_transmitted_trial_passes_speech_and_noise_through_channel(name):
    dry_speech, dry_noise = mix_scene("none", 0)
    speech, noise = mix_scene(name, 0)
    np.testing.assert_allclose(speech, apply_channel(name, dry_speech), atol=1e-4)
    # Mixing rescales the noise, and the rounding of that may change how a codec quantizes it.
    expected_noise = normalize_energy(apply_channel(name, dry_noise))
    channel_effect = np.linalg.norm(expected_noise - normalize_energy(dry_noise))
    assert np.linalg.norm(normalize_energy(noise) - expected_noise) < 0.5 * channel_effect


@pytest.mark.parametrize("seed", SEEDS)
def test_microphone_trial_filters_speech_and_noise_with_one_response(seed):
    dry_speech, dry_noise = mix_scene("none", seed)
    speech, noise = mix_scene("microphone", seed)
    band = slice(50, 7000)
    speech_gain_db = compute_gain_db(speech, dry_speech)[band]
    noise_gain_db = compute_gain_db(noise, dry_noise)[band]
    assert np.ptp(speech_gain_db) > 1  # 13 knots with a ripple of 2 dB are this flat less than once in a million draws
    assert np.ptp(np.quantile(speech_gain_db - noise_gain_db, [0.01, 0.99])) < 0.1  # mixing adds a constant
