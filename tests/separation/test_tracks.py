"""The second pass of `separate`, given the turns."""

import numpy as np
import pytest
import torch
from scipy import signal

import speechmc
from speechmc import Adapted, Settings, SpeechMCError, Turn
from speechmc.separation.microphones import NO_MICROPHONE, find_microphones
from speechmc.separation.pair_selection import select_best_pair
from speechmc.separation.turn_extension import extend_turns
from speechmc.separation.turns import normalize_turns
from tests.helpers import RATE, add_noise, load_speech, make_white_noise, resample_to, si_sdr

SETTINGS = Settings(filter=Adapted(particles=256))
BLEED_DB = -18


def make_sources(turns, seconds):
    """Return each speaker's speech (sample,) in `turns`, and silence elsewhere."""
    sources = {speaker: np.zeros(round(seconds * RATE), np.float32) for _, _, speaker in turns}
    for index, (start, end, speaker) in enumerate(turns):
        speech = load_speech(speaker, index, end - start)
        sources[speaker][round(start * RATE) :][: len(speech)] = speech
    return sources


def add_bleed(sources):
    """Return (channel, sample): each of two `sources` with the other's delayed and reverberant sound."""
    time = np.arange(RATE // 4) / RATE
    channels = []
    for seed, (near, far) in enumerate((sources, sources[::-1])):
        response = make_white_noise(len(time), seed) * 10 ** (-10 * time) * (time > 0.003)
        response[48] = np.linalg.norm(response)
        bleed = signal.fftconvolve(far, response)[: len(far)]
        channels.append(add_noise(near + bleed * far.std() / bleed.std() * 10 ** (BLEED_DB / 20), 40, seed))
    return np.stack(channels).astype(np.float32)


def compute_level_db(audio, start, end, rate=RATE):
    return 10 * np.log10(np.mean(audio[..., round(start * rate) : round(end * rate)] ** 2) + 1e-20)


@pytest.mark.parametrize("rate", [RATE, 44_100])
def test_microphone_tracks_leak_less_than_the_channels_despite_wrong_turns(rate):
    sources = make_sources([(0, 4, "cori"), (4.5, 8.5, "john"), (9, 11, "cori"), (9, 11, "john")], 11)
    stereo = resample_to(add_bleed(list(sources.values())), rate)
    turns = [(0, 3, "cori"), (3, 11, "john"), (9, 11, "cori")]  # john's turn has the last second of cori's
    separation = speechmc.separate(stereo, rate, turns=turns, settings=SETTINGS)
    np.testing.assert_allclose(sum(separation.sources.values()) + separation.residual, stereo, atol=1e-5)

    solo_intervals = [(0, 4), (4.5, 8.5)]
    overlap = slice(9 * rate, None)
    for channel, (name, source) in enumerate(sources.items()):
        track = separation.sources[name]
        target_db, other_db = (compute_level_db(track, *solo_intervals[side], rate) for side in (channel, 1 - channel))
        assert other_db - target_db < BLEED_DB - 10
        clean = resample_to(source, rate)[overlap]
        assert si_sdr(track[channel, overlap], clean) > si_sdr(stereo[channel, overlap], clean)


def test_microphones_are_used_with_the_diarized_turns():
    sources = make_sources([(0, 4, "cori"), (4.5, 8.5, "john"), (9, 13, "cori"), (13.5, 17.5, "john")], 17.5)
    tracks = speechmc.separate(add_bleed(list(sources.values())), RATE, count=2, settings=SETTINGS).sources.values()
    contrasts_db = [compute_level_db(track, 0, 4) - compute_level_db(track, 4.5, 8.5) for track in tracks]
    assert min(contrasts_db) < BLEED_DB - 2
    assert max(contrasts_db) > 2 - BLEED_DB


@pytest.mark.parametrize(
    ("levels_db", "expected_channels"),
    [
        ([(0, -18), (-18, 0)], [0, 1]),
        ([(0, -6), (-30, 0)], [0, 1]),  # the second microphone has 12 dB more gain
        ([(0, -18), (-18, 0), (0, -15)], [0, 1, 0]),
        ([(0, -18), (-18, 0), (0, -1)], [0, 1, NO_MICROPHONE]),
        ([(0, -3), (-3, 0)], None),  # a stereo pair
        ([(0, -60), (0, -40)], None),  # a dead channel
    ],
)
def test_microphones_are_found_from_channel_levels(levels_db, expected_channels):
    activity = np.eye(len(levels_db), dtype=bool).repeat(20, 1)
    power = (10 ** (np.array(levels_db) / 10)).T.repeat(20, 1)
    layout = find_microphones(activity, power)
    assert (layout.track_channels.tolist() if layout else None) == expected_channels


def test_overlapped_interjection_of_an_unknown_speaker_gets_its_own_track():
    turns = [(0, 9, "john"), (3, 4, "cori")]
    sources = make_sources(turns, 9)
    mixture = add_noise(sum(sources.values()), 30)
    tracks = speechmc.separate(mixture, RATE, turns=turns, settings=SETTINGS).sources
    overlap = slice(3 * RATE, 4 * RATE)
    for name, source in sources.items():
        assert si_sdr(tracks[name][overlap], source[overlap]) > si_sdr(mixture[overlap], source[overlap]) + 3
    assert not tracks["cori"][: int(2.5 * RATE)].any()


def test_sounds_between_the_turns_of_one_speaker_are_kept_as_by_enhance():
    audio = np.zeros(9 * RATE, np.float32)
    audio[: 3 * RATE] = load_speech("john", 0, 3)
    audio[6 * RATE :] = load_speech("john", 2, 3)
    syllable = load_speech("john", 4, 1)[RATE // 2 :][:2400] * signal.windows.tukey(2400)  # too short for a turn
    audio[int(4.4 * RATE) :][:2400] = syllable
    noisy = add_noise(audio, 30)
    [track] = speechmc.separate(noisy, RATE, count=1).sources.values()
    enhanced = speechmc.enhance(noisy, RATE).audio
    assert compute_level_db(track, 4.4, 4.55) > compute_level_db(enhanced, 4.4, 4.55) - 1


def test_laughter_after_a_turn_stays_with_its_speaker():
    activity = np.zeros((2, 120), bool)
    activity[0, :20] = True
    activity[1, 80:] = True
    power = np.ones(120)
    power[20:70:4] = 0  # the pauses between bursts
    power[70:80] = 1e-4
    extended = extend_turns(activity, np.zeros(120, bool), power)
    assert extended[0, :70].all()
    assert (extended.sum(0) == 1).all()


def test_speech_without_a_label_goes_to_the_residual():
    sources = make_sources([(0, 3, "john"), (3.5, 6.5, "cori"), (7, 10, "john")], 10)
    mixture = add_noise(sum(sources.values()), 30)
    separation = speechmc.separate(mixture, RATE, turns=[(0, 3, "Lee"), (7, 12, "Lee"), (20, 21, "Kim")])
    assert separation.turns == [Turn(0, 3, "Lee"), Turn(7, 10, "Lee")]
    assert separation.speakers == ("Lee",)
    assert compute_level_db(separation.sources["Lee"], 3.5, 6.5) < compute_level_db(mixture, 3.5, 6.5) - 20


def test_renamed_turns_give_the_same_tracks_as_the_diarization():
    mixture = add_noise(sum(make_sources([(0, 4, "cori"), (4, 8, "john")], 8).values()), 25)
    turns = speechmc.identify(mixture, RATE, count=2).turns
    renamed_turns = [turn._replace(speaker=turn.speaker.replace("guest", "name")) for turn in turns]
    diarized = speechmc.separate(mixture, RATE, count=2, settings=SETTINGS)
    labelled, unlabelled = speechmc.separate([mixture] * 2, RATE, turns=[renamed_turns, None], settings=SETTINGS)
    assert set(labelled.speakers) == {"name-1", "name-2"}
    assert "guest-1" in unlabelled.speakers
    for name, track in labelled.sources.items():
        assert si_sdr(track, diarized.sources[name.replace("name", "guest")]) > 20


def test_turns_of_one_speaker_are_merged_in_any_order():
    turns = [
        (2, 5, "ana "),
        Turn(0, 2, "ana", 0.3),
        (3, 4, "ana"),
        (1, 3, "ben"),
        (6, 6, "cy"),
        (np.float32(7), 8, "ana"),
    ]
    assert normalize_turns(turns) == [Turn(0, 5, "ana"), Turn(1, 3, "ben"), Turn(7, 8, "ana")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"turns": [(2, 1, "ana")]}, "0 <= start <= end"),
        ({"turns": [(0, np.nan, "ana")]}, "0 <= start <= end"),
        ({"turns": [(0, 1, " ")]}, "and a name"),
        ({"turns": [("ana", 0, 1)]}, r"\(start, end, speaker\)"),
        ({"turns": "labels.rttm"}, "read_turns"),
        ({"turns": [(index, index + 1, f"s{index}") for index in range(100)]}, "100 speakers"),
        ({"turns": [(0, 1, "ana")], "count": 2}, "must not be set"),
    ],
)
def test_invalid_turns_are_rejected(options, message):
    with pytest.raises(SpeechMCError, match=message):
        speechmc.separate(make_white_noise(RATE), RATE, **options)


def test_pair_probability_is_the_marginal_over_pairs():
    scores = torch.zeros(4, 4)
    scores[0, 1:3] = scores[1:3, 0] = 1000  # the first speaker is certain, and two partners are equally probable
    assert select_best_pair(scores, torch.zeros(4)) == pytest.approx({0: 1.0, 1: 0.5})
