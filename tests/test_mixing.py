"""The training scripts' batched mixing."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import signal

from tests.helpers import RATE, make_white_noise

CPU = torch.device("cpu")


@pytest.fixture
def import_script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    return importlib.import_module


def test_crops_stay_inside_their_recording_and_loop_short_ones(import_script):
    recordings = [np.arange(100, dtype=np.float32), 200 + np.arange(7, dtype=np.float32)]
    bank = import_script("mixing").WaveformBank(recordings, CPU)
    crops = bank.sample_crops(np.random.default_rng(0), np.array([0, 1] * 20), 30)
    assert (crops[::2].diff() == 1).all()
    assert (crops[::2] < 100).all()
    assert (crops[1::2] >= 200).all()
    assert (crops[1::2].diff() % 7 == 1).all()


def test_speed_multiplies_the_frequency(import_script):
    tone = np.sin(2 * np.pi * 1000 * np.arange(3 * RATE) / RATE).astype(np.float32)
    bank = import_script("mixing").WaveformBank([tone], CPU)
    crop = bank.sample_crops(np.random.default_rng(0), np.array([0]), RATE, speed=1.25)
    assert torch.fft.rfft(crop).abs().argmax() == 1250


def test_convolve_rows_matches_scipy(import_script):
    waveforms = make_white_noise(1000).reshape(2, -1)
    responses = make_white_noise(100, seed=1).reshape(2, -1)
    actual = import_script("mixing").convolve_rows(torch.from_numpy(waveforms), torch.from_numpy(responses))
    np.testing.assert_allclose(actual, signal.fftconvolve(waveforms, responses, axes=1)[:, :500], atol=1e-4)
