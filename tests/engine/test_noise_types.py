"""Enhancement under tonal, impulsive and per-channel noise."""

import numpy as np
import pytest

import speechmc
from tests.helpers import (
    RATE,
    add_noise,
    compute_si_sdr_gain,
    filter_audio,
    load_speech,
    make_white_noise,
    resample_to,
    si_sdr,
)

CLEAN = load_speech("john", 0, 4)
TIME = np.arange(len(CLEAN), dtype=np.float32) / RATE


def make_rumble():
    return filter_audio(make_white_noise(len(TIME)), lambda hertz: np.where(hertz <= 60, 1.0, 0.0))


def make_music():
    """Return two-note chords from a G major arpeggio, which decay and change every 0.5 s."""
    semitones = np.random.default_rng(0).choice([0, 4, 7, 12, 16], (2, 9))  # (note, chord)
    chord_indices = (2 * TIME).astype(int)
    frequencies = 196 * 2 ** (semitones[:, chord_indices] / 12)  # (note, sample)
    chords = sum(np.sin(2 * np.pi * harmonic * frequencies * TIME).sum(0) / harmonic**2 for harmonic in range(1, 8))
    return chords * np.exp(-4 * (TIME % 0.5))


def make_mains_hum():
    return sum(np.sin(2 * np.pi * 50 * harmonic * TIME) / harmonic for harmonic in range(1, 12))


def make_clicks():
    return make_white_noise(len(TIME)) * np.exp(-400 * (TIME % 0.17))


def mix_at_snr(clean, noise, snr_db):
    scaled_noise = noise * clean.std() / noise.std() * 10 ** (-snr_db / 20)
    return (clean + scaled_noise).astype(np.float32)


def compute_projection_gain(signal, component):
    """Return the least-squares gain of `component` in `signal`."""
    return signal @ component / (component @ component)


@pytest.mark.parametrize(
    ("make_noise", "min_gain_db"), [(make_rumble, 10), (make_music, 4), (make_mains_hum, 6), (make_clicks, 6)]
)
def test_noise_is_attenuated_and_not_identified_as_a_speaker(library, make_noise, min_gain_db):
    noisy = mix_at_snr(CLEAN, make_noise(), 5)
    speech_result, noise_result = speechmc.enhance([noisy, noisy - CLEAN], RATE, library)
    assert compute_si_sdr_gain(speech_result.audio, noisy, CLEAN) > min_gain_db
    assert speech_result.speaker == "john"
    assert noise_result.speaker is None
    assert noise_result.turns == []


def test_enhancement_preserves_an_overlapping_speaker(library):
    second_source = 0.5 * load_speech("cori", 1, 4)
    enhanced = speechmc.enhance(add_noise(CLEAN + second_source, 15), RATE, library).audio
    assert compute_projection_gain(enhanced, second_source) > 0.85


def test_noise_in_one_channel_does_not_degrade_the_other(library):
    silence = np.zeros_like(CLEAN)
    left = np.concatenate([CLEAN, silence])
    right = np.concatenate([silence, load_speech("cori", 1, 4)])
    stereo = np.stack([add_noise(left, 35), add_noise(right, 0, seed=1)])
    result = speechmc.enhance(stereo, RATE, library)
    assert si_sdr(result.audio[0], left) > 25
    assert si_sdr(result.audio[1], right) > 10
    assert set(result.speakers) == {"john", "cori"}


def test_tone_above_8_khz_is_removed():
    clean = resample_to(CLEAN, 48_000)
    tone = 0.01 * np.sin(2 * np.pi * 11_000 / 48_000 * np.arange(len(clean)))
    enhanced = speechmc.enhance(clean + tone, 48_000).audio
    assert abs(compute_projection_gain(enhanced, tone)) < 0.1
