import numpy as np
import pytest
import torch

import speechmc
from speechmc import Stream
from speechmc.engine.stream import LAG_SECONDS
from tests.helpers import RATE, add_noise, compute_si_sdr_gain, load_speech, make_white_noise, resample_to, si_sdr

CLEAN = np.concatenate([load_speech("cori", 0, 4), load_speech("john", 1, 4)])
NOISY = add_noise(CLEAN, 5)


def run_stream(stream, audio, sections):
    """Push `audio` in chunks, split as by `np.split(audio, sections)`, and flush. Return the output and the updates."""
    updates = [stream.push(chunk) for chunk in np.split(audio, sections, axis=-1)]
    updates.append(stream.flush())
    output = np.concatenate([update.audio for update in updates], axis=-1)
    return output, updates


def test_stream_matches_offline_gain_and_tracks_the_speaker_with_bounded_latency(library):
    chunk_count = 80  # 0.1 s each
    output, updates = run_stream(Stream(RATE, library), NOISY, chunk_count)
    offline_output = speechmc.enhance(NOISY, RATE, library).audio
    assert compute_si_sdr_gain(output, NOISY, CLEAN) > compute_si_sdr_gain(offline_output, NOISY, CLEAN) - 1
    assert [updates[index].speaker for index in (25, 39, 65, 79)] == ["cori", "cori", "john", "john"]

    input_seconds = np.arange(1, chunk_count + 1) / 10
    output_seconds = np.cumsum([len(update.audio) for update in updates[:-1]]) / RATE
    max_latency_seconds = (input_seconds - output_seconds).max()
    assert 0 < max_latency_seconds <= LAG_SECONDS < 0.4


@pytest.mark.parametrize(("rate", "channel_count", "length"), [(RATE, 1, 20_001), (44_100, 2, 50_000), (8000, 1, 17)])
def test_output_has_the_input_shape_and_is_invariant_to_chunking(library, rate, channel_count, length):
    audio = np.stack([resample_to(NOISY, rate)[:length]] * channel_count)
    chunk_boundaries = np.sort(np.random.default_rng(0).integers(length, size=40))
    stream = Stream(rate, library)
    unchunked_output, _ = run_stream(stream, audio, 1)
    chunked_output, _ = run_stream(stream, audio, chunk_boundaries)
    assert unchunked_output.shape == audio.shape
    np.testing.assert_array_equal(unchunked_output, chunked_output)
    if length >= 100:
        assert si_sdr(unchunked_output[0], resample_to(CLEAN, rate)[:length]) > 9


def test_batched_streams_match_individual_streams(library):
    clips = [NOISY[:RATE], NOISY[-RATE:]]
    streams = [Stream(RATE, library) for _ in clips]
    batched_updates = Stream.push_all(streams, [torch.from_numpy(clip) for clip in clips])
    for batched_update, clip in zip(batched_updates, clips):
        individual_update = Stream(RATE, library).push(clip)
        assert si_sdr(batched_update.audio, individual_update.audio) > 40


@pytest.mark.parametrize(
    "disturbance",
    [np.zeros(RATE, np.float32), NOISY[:RATE] / 100, NOISY[:RATE] * 100],
    ids=["silence", "-40dB", "+40dB"],
)
def test_stream_recovers_from_silence_and_level_changes(library, disturbance):
    audio = np.concatenate([NOISY[:RATE], disturbance, NOISY[4 * RATE :]])
    output, updates = run_stream(Stream(RATE, library), audio, 6)
    tail = slice(-3 * RATE // 2, None)
    assert compute_si_sdr_gain(output[tail], NOISY[tail], CLEAN[tail]) > 6
    assert updates[-1].speaker == "john"


def test_input_buffer_is_bounded_and_noise_is_not_speech(library):
    stream = Stream(RATE, library)
    for _ in range(3):
        update = stream.push(0.01 * make_white_noise(2 * RATE))
        assert stream._input_buffer.shape[1] < 3 * RATE
    assert not update.speaking
    assert update.speaker is None


def test_invalid_chunk_raises_and_leaves_the_stream_usable():
    stream = Stream(RATE)
    first_update = stream.push(NOISY[:8000])
    with pytest.raises(speechmc.SpeechMCError, match="NaN"):
        stream.push(np.full(9, np.nan))
    with pytest.raises(speechmc.SpeechMCError, match="channels"):
        stream.push(np.zeros((2, 9)))
    assert len(first_update.audio) + len(stream.flush().audio) == 8000
