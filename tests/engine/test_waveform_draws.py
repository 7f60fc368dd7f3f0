"""Posterior draws of the clean waveform, requested with `samples=`."""

import numpy as np
import pytest
import torch

import speechmc
from speechmc import Autoregressive, PaperGibbs, Settings
from speechmc.evaluation.metrics import score_draws
from tests.helpers import RATE, SPEAKER_NAMES, add_noise, load_speech, resample_to


@pytest.mark.parametrize(
    ("settings", "snr_db"), [(Settings(), 0), (Settings(), 15), (Settings(sampler=Autoregressive(sweeps=32)), 10)]
)
def test_draws_have_nominal_coverage_and_leave_the_estimate_unchanged(library, settings, snr_db):
    clean_clips = np.stack([load_speech(name, 0, 1) for name in SPEAKER_NAMES])
    noisy_clips = [add_noise(clean, snr_db) for clean in clean_clips]
    results = speechmc.enhance(noisy_clips, RATE, library, samples=64, settings=settings)
    draws = torch.from_numpy(np.stack([result.samples for result in results]))
    assert draws.shape == (3, 64, RATE)

    estimate = torch.from_numpy(np.stack([result.audio for result in results]))
    reference = torch.from_numpy(clean_clips)
    valid = torch.ones_like(reference, dtype=torch.bool)
    scores = score_draws(draws=draws, estimate=estimate, reference=reference, valid=valid)
    assert 0.85 < scores["coverage"].mean() < 0.95
    assert scores["crps_ratio"].mean() < 0.8

    excerpt = noisy_clips[0][:4000]
    without_draws = speechmc.enhance(excerpt, RATE, library, settings=settings)
    with_draws = speechmc.enhance(excerpt, RATE, library, samples=2, settings=settings)
    np.testing.assert_allclose(without_draws.audio, with_draws.audio, atol=1e-6)


def test_draws_have_the_input_shape_across_blocks():
    mono = resample_to(add_noise(load_speech("john", 0, 7)), 22_050)
    stereo = torch.from_numpy(np.stack([mono, mono]))
    result = speechmc.enhance(stereo, 22_050, samples=3)
    assert result.samples.shape == (3, *stereo.shape)
    assert 0 < (result.samples - result.audio).std() < 0.3 * stereo.std()


def test_samples_argument_raises_if_the_sampler_has_no_draws(library):
    settings = Settings(sampler=PaperGibbs(sweeps=4))
    with pytest.raises(speechmc.SpeechMCError, match="draws no waveforms"):
        speechmc.enhance(load_speech("john", 0, 0.25), RATE, library, samples=2, settings=settings)
