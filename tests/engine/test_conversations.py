"""Diarization and separation of simulated conversations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import speechmc
from speechmc import Adapted, Library, Settings
from speechmc.diarization.diarizer import load_clustering_parameters
from speechmc.diarization.sampler import Observations, get_speaker_capacity, sample_diarization
from speechmc.evaluation.conversations import compute_diarization_errors
from speechmc.inference.randomness import Randomness
from tests.helpers import RATE, SPEAKER_NAMES, add_noise, compute_si_sdr_gain, load_speech, make_conversation, si_sdr

CONVERSATION = make_conversation(SPEAKER_NAMES, 40)
NOISY = add_noise(sum(CONVERSATION.tracks.values()), 15)
SMALL_FILTER_SETTINGS = Settings(filter=Adapted(particles=256))


def score_turns(turns, enrolled_names):
    """Return the diarization errors against `CONVERSATION`, and the estimated label of each reference speaker."""
    return compute_diarization_errors(estimate=turns, reference=CONVERSATION.turns, enrolled=enrolled_names, collar=0.1)


def exclude_speakers(library, *excluded_names):
    return Library({name: library[name] for name in SPEAKER_NAMES if name not in excluded_names})


@pytest.mark.parametrize("offset_seconds", [0, 1.3, 2.9])
def test_diarization_is_insensitive_to_block_alignment(library, offset_seconds):
    delayed = np.pad(NOISY, (round(offset_seconds * RATE), 0))
    result = speechmc.identify(delayed, RATE, library)
    turns = [turn._replace(start=turn.start - offset_seconds, end=turn.end - offset_seconds) for turn in result.turns]
    errors, _ = score_turns(turns, SPEAKER_NAMES)
    assert errors.rate < 0.15
    assert set(result.speakers) == set(SPEAKER_NAMES)
    assert result.speaker == result.speakers[0]
    assert all(0 < turn.probability <= 1 for turn in turns)


def test_speaker_change_is_detected_in_a_short_clip(library):
    clean = np.concatenate([load_speech("cori", 0, 3), load_speech("john", 1, 3)])
    result = speechmc.identify(add_noise(clean, 20), RATE, library)
    speakers_by_first_turn = list(dict.fromkeys(turn.speaker for turn in result.turns))
    assert speakers_by_first_turn == ["cori", "john"]
    change_time = min(turn.start for turn in result.turns if turn.speaker == "john")
    assert change_time == pytest.approx(3, abs=0.4)


UNDERESTIMATES_SPEAKER_COUNT = pytest.mark.xfail(
    reason="with only ljspeech enrolled, the diarizer returns 2 clusters for 3 speakers for about one seed in three",
    raises=AssertionError,
    strict=False,  # which seeds fail depends on the processor's rounding
)


@pytest.mark.parametrize(
    "unknown_names",
    [("ljspeech",), pytest.param(("cori", "john"), marks=UNDERESTIMATES_SPEAKER_COUNT), SPEAKER_NAMES],
    ids="+".join,
)
def test_unknown_speakers_get_distinct_labels_and_tracks(library, unknown_names):
    partial_library = exclude_speakers(library, *unknown_names)
    guest_labels = [f"guest-{index + 1}" for index in range(len(unknown_names))]
    error_rates = []
    min_gains_db = []
    for seed in range(3):
        settings = replace(SMALL_FILTER_SETTINGS, seed=seed)
        separation = speechmc.separate(NOISY, RATE, partial_library, settings=settings)
        assert set(separation.speakers) == {*partial_library.names, *guest_labels}
        np.testing.assert_allclose(sum(separation.sources.values()) + separation.residual, NOISY, atol=1e-6)
        errors, labels = score_turns(separation.turns, partial_library.names)
        error_rates.append(errors.rate)
        gains_db = [
            compute_si_sdr_gain(separation.sources[labels[name]], NOISY, track)
            for name, track in CONVERSATION.tracks.items()
        ]
        min_gains_db.append(min(gains_db))
    assert np.mean(error_rates) < 0.2  # cori and ljspeech are similar: unenrolled, about 10% of the turns are confused
    assert np.mean(min_gains_db) > 5


def test_track_is_zero_outside_its_turns_and_continuous_at_their_edges(library):
    track = speechmc.separate(NOISY, RATE, library, settings=SMALL_FILTER_SETTINGS).sources["john"]
    reference_magnitude = torch.from_numpy(CONVERSATION.tracks["john"]).abs()[None]
    peak_within_one_second = F.max_pool1d(reference_magnitude, 2 * RATE + 1, stride=1, padding=RATE)[0].numpy()
    assert np.mean(track[peak_within_one_second == 0] == 0) > 0.9

    edge_indices = np.flatnonzero(np.diff(track == 0))
    assert len(edge_indices) >= 4
    assert np.abs(np.diff(track)[edge_indices]).max() < 1e-3


def test_count_fixes_the_number_of_speakers(library):
    assert len(speechmc.separate(NOISY, RATE, count=2, settings=SMALL_FILTER_SETTINGS).speakers) == 2
    [speaker] = speechmc.identify(NOISY, RATE, library, count=1).speakers
    assert speaker in (*SPEAKER_NAMES, "guest-1")


@pytest.mark.parametrize(("count", "expected"), [(None, {"cori", "john"}), (3, {"cori", "john", "guest-1"})])
def test_speakers_argument_restricts_the_labels(library, count, expected):
    result = speechmc.identify(NOISY, RATE, library, speakers=["cori", "john"], count=count)
    assert set(result.speakers) == expected


def test_closed_set_excludes_unknown_speakers(library):
    result = speechmc.identify(NOISY, RATE, exclude_speakers(library, "cori"), closed_set=True)
    assert "guest-1" not in result.speakers


def test_unknown_speaker_in_a_mixture_is_not_labelled_as_an_absent_speaker(library):
    mixture = load_speech("john", 0, 5) + load_speech("cori", 2, 5)
    separation = speechmc.separate(mixture, RATE, exclude_speakers(library, "cori"), settings=SMALL_FILTER_SETTINGS)
    assert "ljspeech" not in separation.speakers
    assert "guest-1" in separation.speakers


def test_overlapping_speakers_on_separate_channels_have_low_crosstalk(library):
    tracks = make_conversation(("cori", "john"), 20, overlap=1).tracks
    stereo = np.stack([add_noise(track, 30) for track in tracks.values()])
    separation = speechmc.separate(stereo, RATE, library, settings=SMALL_FILTER_SETTINGS)
    for channel, (name, clean) in enumerate(tracks.items()):
        assert si_sdr(separation.sources[name][channel], clean) > 15
        assert separation.sources[name][1 - channel].std() < 0.2 * clean.std()


def test_eight_speakers_keep_their_clusters_for_an_hour():
    speaker_count = 8
    max_speakers = 16
    step_count = 15_000  # 0.25 s each
    steps_per_turn = 15
    embedding_size = 128
    randomness = Randomness(0)
    turn_speakers = (speaker_count * randomness.uniform(step_count // steps_per_turn)).long()
    step_speakers = turn_speakers.repeat_interleave(steps_per_turn)
    centroids = F.normalize(randomness.normal(speaker_count, embedding_size))
    embeddings = F.normalize(centroids[step_speakers] + 0.11 * randomness.normal(step_count, embedding_size))
    observations = Observations(
        embeddings=embeddings[None],
        speaker_scores=torch.zeros(1, step_count, 0),
        speech_probability=torch.ones(1, step_count),
        overlap_probability=torch.zeros(1, step_count),
        valid=torch.ones(1, step_count, dtype=torch.bool),
    )
    capacity = get_speaker_capacity(step_count / 4, 1, max_speakers)
    parameters = load_clustering_parameters()["alone"]

    draws = sample_diarization(
        observations, capacity, torch.tensor([1]), torch.tensor([max_speakers]), parameters, randomness
    )

    step_clusters = draws.speaker_activity[0].argmax(1)
    confusion = F.one_hot(step_speakers).float().T @ F.one_hot(step_clusters, capacity).float()  # (speaker, cluster)
    coverage = confusion.amax(1) / confusion.sum(1)
    assert len(confusion.argmax(1).unique()) == speaker_count
    assert coverage.min() > 0.95
    assert draws.speaker_count[0, :, -1].median() == speaker_count
