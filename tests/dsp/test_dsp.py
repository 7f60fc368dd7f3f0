"""Signal processing routines, against SciPy and synthetic signals with known properties."""

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

from speechmc.dsp import cepstrum, pitch, stft
from speechmc.dsp.activity import trim_pauses
from speechmc.dsp.bands import detect_passband, get_speech_filterbank
from speechmc.dsp.lpc import compute_autocorrelation, levinson_durbin
from speechmc.dsp.resample import resample
from tests.helpers import (
    RATE,
    SPEAKER_NAMES,
    add_noise,
    filter_audio,
    filter_telephone_band,
    load_speech,
    make_white_noise,
)


@given(st.integers(0, 3000), st.sampled_from([128, 256, 704]))
def test_istft_inverts_stft_at_any_length(length, hop):
    audio = torch.from_numpy(make_white_noise(length))
    torch.testing.assert_close(stft.istft(stft.stft(audio, hop), length, hop), audio, atol=1e-5, rtol=0)


def test_levinson_durbin_matches_scipy():
    frame_length = 320
    lag_count = 17
    frames = load_speech("john").astype(float).reshape(-1, frame_length)[10:30]
    coefficients, errors = levinson_durbin(compute_autocorrelation(torch.from_numpy(frames), lag_count))
    for frame, frame_coefficients, error in zip(frames, coefficients.numpy(), errors):
        autocorrelation = np.correlate(frame, frame, "full")[frame_length - 1 :][:lag_count]
        expected = scipy.linalg.solve_toeplitz(autocorrelation[:-1], autocorrelation[1:])
        np.testing.assert_allclose(frame_coefficients, expected, atol=1e-7)
        assert float(error) == pytest.approx(autocorrelation[0] - frame_coefficients @ autocorrelation[1:])


@pytest.fixture
def mel_spectrum():
    return torch.rand(5, 28, generator=torch.Generator().manual_seed(0)) + 0.1


def test_mfcc_matches_scipy_dct(mel_spectrum):
    expected = scipy.fft.dct(mel_spectrum.log().numpy(), norm="ortho")[:, :13]
    np.testing.assert_allclose(cepstrum.compute_mfcc(mel_spectrum, 13), expected, atol=1e-5)


def test_untruncated_mfcc_is_invertible(mel_spectrum):
    cepstra = cepstrum.compute_mfcc(mel_spectrum, 28)
    torch.testing.assert_close(cepstrum.invert_mfcc(cepstra, torch.eye(28)), mel_spectrum, atol=1e-4, rtol=0)


@pytest.mark.parametrize("initial_pitch", [75, 120, 210, 330])
def test_pitch_estimators_track_harmonic_chirp(initial_pitch):
    instantaneous_pitch = initial_pitch * 2 ** np.linspace(0, 0.3, RATE)
    phase = 2 * np.pi * np.cumsum(instantaneous_pitch) / RATE
    chirp = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 15)).astype(np.float32)
    audio = torch.from_numpy(np.concatenate([add_noise(chirp, 20), 0.1 * make_white_noise(RATE // 2)]))
    power = stft.power(stft.stft(audio))
    voiced_frames = np.arange(4, 58)
    first_noise_frame = 68
    expected = instantaneous_pitch[voiced_frames * stft.HOP]
    pitch_grid = pitch.get_pitch_grid()

    path = pitch.track_pitch(power.sqrt())
    np.testing.assert_allclose(pitch_grid[path[voiced_frames]], expected, rtol=0.02)
    assert (path[first_noise_frame:] == pitch.PITCH_COUNT).all()

    peak_indices = pitch.find_strongest_peaks(pitch.compute_periodicity(power[voiced_frames]), 1)[:, 0]
    assert np.median(np.abs(pitch_grid[peak_indices].numpy() / expected - 1)) < 0.02


@pytest.mark.parametrize("sample_rate", [22_050, 44_101, 48_000])
def test_resampling_preserves_passband_and_rejects_aliases(sample_rate):
    def measure_tone_rms(frequency):
        tone = torch.sin(2 * np.pi * frequency / sample_rate * torch.arange(sample_rate).double()).float()
        return resample(tone, sample_rate, RATE)[500:-500].std()

    assert measure_tone_rms(6000) == pytest.approx(0.5**0.5, rel=0.01)
    assert measure_tone_rms(8600) < 0.002


@pytest.mark.parametrize("speaker", SPEAKER_NAMES)
def test_detect_passband_locates_filter_edges(speaker):
    filterbank = get_speech_filterbank(torch.device("cpu"))
    centres = filterbank.centre_frequencies

    def detect_edges(audio):
        power = stft.power(stft.stft(torch.from_numpy(audio)))[2:-2]
        passband = detect_passband((power @ filterbank.bin_to_band).mean(0))
        return centres[passband].min(), centres[passband].max()

    audio = add_noise(load_speech(speaker), 20)
    assert detect_edges(audio) == (centres[0], centres[-1])
    low_edge, high_edge = detect_edges(filter_telephone_band(audio))
    assert 220 < low_edge < 400
    assert 3000 < high_edge < 3800
    _, high_edge = detect_edges(filter_audio(audio, lambda hertz: hertz < 5000))
    assert 4000 < high_edge < 5000


def test_trim_pauses_removes_long_pauses():
    pause = 1e-4 * make_white_noise(5 * RATE)
    audio = torch.from_numpy(np.concatenate([pause, load_speech("cori"), pause]))
    assert 1.5 * RATE < len(trim_pauses(audio)) < 2.5 * RATE


def test_trim_pauses_rejects_stationary_signals():
    noise = torch.from_numpy(1e-4 * make_white_noise(5 * RATE))
    tone = torch.arange(RATE).sin()
    assert len(trim_pauses(noise)) == 0
    assert len(trim_pauses(tone)) == 0
