"""Regression bounds on recorded speech. They are well below the measured values, so that no seed fails them."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from filelock import FileLock
from scipy.special import log_softmax

import speechmc
from speechmc import Autoregressive, Library, Settings
from speechmc.audio.find import find_audio_files, find_speaker_files
from speechmc.evaluation.corpus import read_loudest_segment, read_mono
from tests.helpers import (
    RATE,
    add_noise,
    compute_si_sdr_gain,
    filter_telephone_band,
    get_posterior_vector,
    read_csv_rows,
    si_sdr,
)

SPEAKER_COUNT = 10
CLIP_SAMPLES = 2 * RATE


class Corpus(NamedTuple):
    library: Library
    speakers: list[str]  # the true speaker of each of `clips`
    clips: list[np.ndarray]
    unknown_clips: list[np.ndarray]  # of speakers who are not enrolled


def read_clip(path):
    return read_loudest_segment(path, CLIP_SAMPLES).numpy()


def enroll_once(enrollment_directory, library_path):
    """Return a library of the first `SPEAKER_COUNT` speakers. The first process to call this enrolls them."""
    with FileLock(library_path.with_suffix(".enrolling")):
        if not library_path.exists():
            speaker_files = list(find_speaker_files(enrollment_directory).items())[:SPEAKER_COUNT]
            enrollments = {name: list(map(read_mono, paths)) for name, paths in speaker_files}
            speechmc.enroll(enrollments, sample_rate=RATE).save(library_path)
    return Library.load(library_path)


def load_corpus(corpus_directory, library_directory):
    library = enroll_once(corpus_directory / "enroll", library_directory / f"{corpus_directory.name}.safetensors")
    test_files = find_speaker_files(corpus_directory / "test")
    return Corpus(
        library=library,
        speakers=[name for name in library.names for _ in test_files[name]],
        clips=[read_clip(path) for name in library.names for path in test_files[name]],
        unknown_clips=[read_clip(path) for path in find_audio_files(corpus_directory / "strangers")],
    )


def compute_accuracy(results, speakers):
    return np.mean([result.closest == speaker for result, speaker in zip(results, speakers, strict=True)])


def compute_mean_gain_db(results, noisy_clips, clean_clips):
    estimates = [result.audio for result in results]
    return np.mean(list(map(compute_si_sdr_gain, estimates, noisy_clips, clean_clips)))


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    """A temporary directory common to all pytest-xdist workers, each of which runs the module's fixtures again."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="module")
def librispeech(real_data, shared_directory):
    return load_corpus(real_data / "librispeech", shared_directory)


@pytest.fixture(scope="module")
def cross_session(real_data, shared_directory):
    """A corpus whose enrollment and test speech come from different recording sessions."""
    return load_corpus(real_data / "sittings", shared_directory)


@pytest.fixture(scope="module")
def white_noise_clips(librispeech):
    return [add_noise(clip, 0, seed) for seed, clip in enumerate(librispeech.clips)]


@pytest.fixture(scope="module")
def white_noise_results(librispeech, white_noise_clips):
    return speechmc.enhance(white_noise_clips, RATE, librispeech.library)


@pytest.fixture(scope="module")
def nonstationary_noises(real_data):
    return [read_mono(path).numpy() for path in find_audio_files(real_data / "changing")]


@pytest.fixture(scope="module")
def nonstationary_noise_clips(cross_session, nonstationary_noises):
    noisy_clips = []
    for index, clip in enumerate(cross_session.clips):
        start = index * 1000
        noise = nonstationary_noises[index % len(nonstationary_noises)][start : start + CLIP_SAMPLES]
        noisy_clips.append(clip + noise / noise.std() * 10 ** (-5 / 20))  # 5 dB SNR: the clips have unit variance
    return noisy_clips


@pytest.fixture(scope="module")
def nonstationary_noise_results(cross_session, nonstationary_noise_clips):
    return speechmc.enhance(nonstationary_noise_clips, RATE, cross_session.library)


def test_identification_accuracy_in_white_noise_at_0_db(librispeech, white_noise_results):
    assert compute_accuracy(white_noise_results, librispeech.speakers) >= 0.8


def test_enhancement_gain_in_white_noise_at_0_db(librispeech, white_noise_clips, white_noise_results):
    assert compute_mean_gain_db(white_noise_results, white_noise_clips, librispeech.clips) > 9


def test_identification_accuracy_in_the_telephone_band(librispeech):
    clips = [filter_telephone_band(add_noise(clip, 20)) for clip in librispeech.clips]
    results = speechmc.identify(clips, RATE, librispeech.library)
    assert compute_accuracy(results, librispeech.speakers) >= 0.8


def test_clean_speech_is_barely_distorted(librispeech):
    results = speechmc.enhance(librispeech.clips, RATE, librispeech.library)
    assert np.median([si_sdr(result.audio, clip) for result, clip in zip(results, librispeech.clips)]) > 30


def test_false_accept_rate_of_unknown_speakers(librispeech):
    clips = [add_noise(clip, 20) for clip in librispeech.unknown_clips]
    results = speechmc.identify(clips, RATE, librispeech.library)
    assert np.mean([result.speaker is not None for result in results]) < 0.25


def test_autoregressive_sampler_output_is_finite(librispeech, white_noise_clips):
    clips = white_noise_clips[::5] + librispeech.clips[::5]
    results = speechmc.enhance(clips, RATE, librispeech.library, settings=Settings(sampler=Autoregressive(sweeps=20)))
    assert all(np.isfinite(result.audio).all() for result in results)


def test_separation_gain_for_two_enrolled_speakers(librispeech):
    clips = librispeech.clips
    speakers = librispeech.speakers
    index_pairs = [(index, index + 20) for index in range(0, 20, 4)]
    mixtures = [clips[first] + clips[second] for first, second in index_pairs]
    speaker_pairs = [(speakers[first], speakers[second]) for first, second in index_pairs]
    separations = speechmc.separate(mixtures, RATE, librispeech.library, speakers=speaker_pairs)
    gains_db = [
        compute_si_sdr_gain(separation.sources[speakers[index]], mixture, clips[index])
        for separation, mixture, index_pair in zip(separations, mixtures, index_pairs)
        for index in index_pair
    ]
    assert np.mean(gains_db) > 6


def test_cross_session_accuracy_in_nonstationary_noise(cross_session, nonstationary_noise_results):
    assert compute_accuracy(nonstationary_noise_results, cross_session.speakers) > 0.7


def test_enhancement_gain_in_nonstationary_noise(cross_session, nonstationary_noise_clips, nonstationary_noise_results):
    assert compute_mean_gain_db(nonstationary_noise_results, nonstationary_noise_clips, cross_session.clips) > 5.5


def test_nonstationary_noise_is_not_identified_as_a_speaker(cross_session, nonstationary_noises):
    results = speechmc.identify(nonstationary_noises, RATE, cross_session.library)
    assert all(result.speaker is None for result in results)


def test_rescaling_the_log_odds_by_three_increases_the_log_loss(cross_session):
    """Log loss is convex in the scale of the log odds, so this bounds the optimal scale to between 1/3 and 3."""
    library = cross_session.library
    clips = [add_noise(clip, 5, seed) for seed, clip in enumerate(cross_session.clips + cross_session.unknown_clips)]
    true_indices = [library.index(speaker) for speaker in cross_session.speakers]
    true_indices += [SPEAKER_COUNT] * len(cross_session.unknown_clips)
    results = speechmc.identify(clips, RATE, library, settings=Settings(stranger_prior=0.5))
    posteriors = np.stack([get_posterior_vector(result, library.names) for result in results])  # (clip, speaker + 1)
    log_prior = np.log([0.5 / SPEAKER_COUNT] * SPEAKER_COUNT + [0.5])
    log_likelihoods = np.log(posteriors) - log_prior

    def compute_log_loss(scale):
        log_posteriors = log_softmax(scale * log_likelihoods + log_prior, axis=1)
        return -log_posteriors[np.arange(len(clips)), true_indices].mean()

    assert compute_log_loss(1) < compute_log_loss(1 / 3)
    assert compute_log_loss(1) < compute_log_loss(3)


def test_every_audio_format_is_decoded(command, real_data):
    formats_directory = real_data / "formats"
    assert command("enhance", formats_directory, "-o", "out")[0] == 0
    assert len(read_csv_rows(Path("out/results.csv"))) == len(list(formats_directory.iterdir()))
