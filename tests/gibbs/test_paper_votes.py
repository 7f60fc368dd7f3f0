"""The speaker posterior of `sampler=paper` (equation 15)."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from speechmc import PaperGibbs
from speechmc.gibbs.autoregressive.paper import PaperSampler
from speechmc.gibbs.autoregressive.speakers import SpeakerMixtures
from speechmc.gibbs.protocol import Request
from speechmc.inference.gmm import GaussianMixture
from speechmc.inference.randomness import Randomness
from tests.helpers import load_speech, make_white_noise

CPU = torch.device("cpu")


def run_sampler(sampler, clips, seed):
    audio = torch.tensor(np.array([clip / clip.std() for clip in clips]), dtype=torch.float32)
    log_prior = torch.zeros(len(clips), sampler.mixtures.speaker_count + 1)
    return sampler.infer(Request(audio=audio, log_prior=log_prior, enhance=False), Randomness(seed))


def test_posterior_of_one_frame_is_histogram_of_speaker_draws(library):
    settings = PaperGibbs(sweeps=20)  # not a multiple of the 3 speakers, so the histogram is never uniform
    frame = load_speech("john")[8000 : 8000 + settings.frame_length]
    inference = run_sampler(PaperSampler(settings, library, CPU), [frame], seed=0)
    expected = inference.draws["speaker"].flatten().bincount(minlength=3) / (settings.chains * settings.sweep_count)
    torch.testing.assert_close(inference.evidence[0].softmax(0), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_votes_identify_synthetic_ar_speakers(library, seed):
    coefficients = torch.tensor([[0.9, -0.3], [-0.9, -0.3]], dtype=torch.float64)
    covariance = 0.1 * torch.eye(2, dtype=torch.float64).expand(2, 1, 2, 2)
    sampler = PaperSampler(PaperGibbs(sweeps=20), library, CPU)
    sampler.mixtures = SpeakerMixtures.from_mixture(
        GaussianMixture(torch.ones(2, 1, dtype=torch.float64), coefficients[:, None], covariance)
    )
    clips = [lfilter([1], [1, *-row], make_white_noise(16_000, seed)) for row in coefficients.numpy()]
    posterior = run_sampler(sampler, clips, seed).evidence.softmax(1)
    assert posterior.diagonal().min() > 0.7
