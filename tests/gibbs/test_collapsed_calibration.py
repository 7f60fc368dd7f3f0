"""Calibration of the collapsed posterior: on frames simulated from the model, and on speech in known noise."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from scipy import stats

from speechmc.config.samplers import Collapsed
from speechmc.gibbs.collapsed.draws import MONITORED_DRAWS
from speechmc.gibbs.collapsed.sampler import CollapsedSampler
from speechmc.gibbs.collapsed.sbc import compute_sbc_ranks, rank_true_values, simulate_replications
from speechmc.gibbs.protocol import Request
from speechmc.inference.randomness import Randomness
from tests.helpers import RATE, SPEAKER_NAMES, load_enrollment, load_speech

SCRIPT_DIRECTORY = Path(__file__).parents[2] / "scripts"
DRAW_COUNT = 4
MIN_P_VALUE = 1e-5


def compute_uniformity_p_value(ranks):
    return stats.chisquare(torch.bincount(ranks, minlength=DRAW_COUNT + 1).numpy()).pvalue


def test_sbc_ranks_are_uniform():
    ranks = compute_sbc_ranks(80, DRAW_COUNT, Randomness(0))
    assert tuple(ranks) == MONITORED_DRAWS
    for name, values in ranks.items():
        assert values.shape == (80,)
        assert values.max() <= DRAW_COUNT
        assert compute_uniformity_p_value(values) > MIN_P_VALUE, name


def test_sbc_rejects_a_noise_power_that_is_one_decibel_off():
    randomness = Randomness(0)
    kernel, truth = simulate_replications(32, randomness)
    scaled_frames = kernel.frames._replace(power=kernel.frames.power * 10**0.1)
    ranks = rank_true_values(kernel._replace(frames=scaled_frames), truth, DRAW_COUNT, randomness)
    assert compute_uniformity_p_value(ranks["floor_power_db"]) < MIN_P_VALUE


def sample_errors_db(library, speech, noise):
    """Return the draws (clip, draw) of the noise power and of the floor, minus the power of `noise` (clip, sample)."""
    noisy = speech + noise
    mean_power = noisy.square().mean(1, keepdim=True)
    request = Request(noisy / mean_power.sqrt(), torch.zeros(len(noisy), len(library) + 1), enhance=False)
    sampler = CollapsedSampler(Collapsed(sweeps=40), library, torch.device("cpu"))
    draws = sampler.infer(request, Randomness(0)).draws
    expected_db = 10 * (noise.square().mean(1, keepdim=True) / mean_power).log10()
    return [draws[name].flatten(1) - expected_db for name in ("noise_power_db", "floor_power_db")]


def test_leakage_removes_the_bias_of_the_noise_power(library):
    speech = torch.tensor(np.stack([load_speech(name, index) for name in SPEAKER_NAMES for index in range(4)]))
    noise = Randomness(0).normal(*speech.shape) * speech.std(1, keepdim=True) * 10 ** (-10 / 20)
    noise_errors, floor_errors = sample_errors_db(library, speech, noise)
    low, high = noise_errors.quantile(torch.tensor([0.05, 0.95]), dim=1)
    assert ((low < 0) & (high > 0)).sum() >= 7  # of 12; at 90% coverage, fewer has probability 0.0005
    assert (high - low).median() < 1.5
    assert (floor_errors.mean(1) > 0).sum() >= 10


def test_noise_power_includes_rumble_and_the_stopband(library):
    white_spectrum = torch.fft.rfft(Randomness(0).normal(2, 8 * RATE))
    frequencies = torch.linspace(0, RATE / 2, white_spectrum.shape[1])
    responses = torch.stack([1 + 9 * (frequencies < 40), (frequencies < 4000).long()])
    noise = torch.fft.irfft(white_spectrum * responses)
    noise_errors, _ = sample_errors_db(library, torch.zeros_like(noise), noise)
    # Without the rumble the first error is about -1.5 dB, and without the stopband the second is -0.8 dB.
    assert noise_errors.mean(1).abs().max() < 0.4


def test_fit_leakage_prints_the_prior(tmp_path, monkeypatch, capsys):
    (tmp_path / "john").mkdir()
    sentences = load_enrollment("john", 4)
    pause = np.zeros(RATE // 2, np.float32)
    soundfile.write(tmp_path / "john" / "0.wav", np.concatenate([*sentences[1:], pause]), RATE)
    soundfile.write(tmp_path / "john" / "1.wav", np.concatenate([sentences[0], pause]), RATE)
    monkeypatch.syspath_prepend(SCRIPT_DIRECTORY)
    monkeypatch.setattr(sys, "argv", ["fit_leakage.py", str(tmp_path), "--min-seconds", "2"])
    runpy.run_path(str(SCRIPT_DIRECTORY / "fit_leakage.py"), run_name="__main__")
    mean_line, std_line, *coverage_lines = capsys.readouterr().out.splitlines()
    assert float(mean_line.removeprefix("_LOG_LEAKAGE_MEAN = ")) == pytest.approx(0, abs=2.5)
    assert 0 < float(std_line.removeprefix("_LOG_LEAKAGE_STD = ")) < 2
    assert len(coverage_lines) == 3
