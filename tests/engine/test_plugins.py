"""A plug-in sampler that returns a posterior is treated like the built-in one."""

from dataclasses import replace

import numpy as np
import pytest

import speechmc
from speechmc import Adapted, Capabilities, Collapsed, Settings
from speechmc.gibbs.collapsed.sampler import CollapsedSampler
from tests.helpers import RATE, add_noise, load_speech


class DelegatingSampler:
    """Has only `infer`, as the documentation requires."""

    def __init__(self, library, device):
        self._sampler = CollapsedSampler(Collapsed(), library, device)

    def infer(self, request, randomness):
        return self._sampler.infer(request, randomness)


class MinimalPosteriorSampler(DelegatingSampler):
    """Returns a posterior and one score per speaker, without steps, draws or stream state."""

    def infer(self, request, randomness):
        inference = super().infer(request, randomness)
        return speechmc.Inference(evidence=inference.evidence.sum(1), posterior=inference.posterior)


class NoPosteriorSampler(DelegatingSampler):
    def infer(self, request, randomness):
        return replace(super().infer(request, randomness), posterior=None, speech=request.audio)


class MisdeclaredSampler(DelegatingSampler):
    capabilities = Capabilities(provides_posterior=False)


def run_stream(audio, library, settings):
    stream = speechmc.Stream(RATE, library, settings=settings)
    return [stream.push(audio), stream.flush()]


def test_delegating_sampler_gets_the_calibrated_open_set_posterior(library):
    partial_library = speechmc.Library({name: library[name] for name in ("cori", "ljspeech")})
    unknown_speech = add_noise(load_speech("john"))
    expected = speechmc.enhance(unknown_speech, RATE, partial_library)
    actual = speechmc.enhance(unknown_speech, RATE, partial_library, settings=Settings(sampler=DelegatingSampler))
    assert actual.speaker is None
    assert actual.posterior == expected.posterior
    np.testing.assert_array_equal(actual.audio, expected.audio)


def test_delegating_sampler_separates_like_the_built_in_sampler(library):
    mixture = load_speech("cori", 0, 0.6) + load_speech("john", 1, 0.6)
    settings = Settings(filter=Adapted(particles=16))
    expected = speechmc.separate(mixture, RATE, library, count=2, settings=settings)
    actual = speechmc.separate(mixture, RATE, library, count=2, settings=replace(settings, sampler=DelegatingSampler))
    assert actual.speakers == expected.speakers
    np.testing.assert_array_equal(actual.residual, expected.residual)


def test_delegating_sampler_streams_like_the_built_in_sampler(library):
    audio = add_noise(load_speech("john", 0, 1))
    expected_updates = run_stream(audio, library, Settings())
    actual_updates = run_stream(audio, library, Settings(sampler=DelegatingSampler))
    for actual, expected in zip(actual_updates, expected_updates, strict=True):
        assert actual.probability == expected.probability > 0
        np.testing.assert_array_equal(actual.audio, expected.audio)


def test_posterior_without_step_scores_or_state_identifies_and_streams(library):
    audio = add_noise(load_speech("john"), 15)
    settings = Settings(sampler=MinimalPosteriorSampler)
    assert speechmc.identify(audio, RATE, library, settings=settings).speaker == "john"
    updates = run_stream(audio, library, settings)
    assert updates[-1].closest == "john"
    assert sum(len(update.audio) for update in updates) == len(audio)


def test_separate_and_stream_reject_a_sampler_without_a_posterior(library):
    audio = load_speech("john", 0, 1)
    settings = Settings(sampler=NoPosteriorSampler)
    with pytest.raises(speechmc.SpeechMCError, match="returns a posterior"):
        speechmc.separate(audio, RATE, library, settings=settings)
    with pytest.raises(speechmc.SpeechMCError, match="returns a posterior"):
        run_stream(audio, library, settings)


def test_undeclared_posterior_is_rejected(library):
    with pytest.raises(speechmc.SpeechMCError, match="provides_posterior=False"):
        speechmc.identify(load_speech("john"), RATE, library, settings=Settings(sampler=MisdeclaredSampler))
