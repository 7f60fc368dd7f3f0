"""Robustness of the Python API to length, level, sample rate, channel and invalid input."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import speechmc
from speechmc import Adapted, Library, Settings
from tests.helpers import (
    RATE,
    SPEAKER_NAMES,
    add_noise,
    compute_si_sdr_gain,
    filter_audio,
    filter_telephone_band,
    load_enrollment,
    load_speech,
    make_white_noise,
    resample_to,
    si_sdr,
)

CLEAN = load_speech("john")
NOISY = add_noise(CLEAN)
SPEAKER_PAIR = ("cori", "john")
SMALL_FILTER_SETTINGS = Settings(filter=Adapted(particles=64))
NON_SPEECH_SIGNALS = {
    "zeros": np.zeros(RATE, np.float32),
    "noise": 0.1 * make_white_noise(2 * RATE),
    "tone": 0.1 * np.sin(np.arange(2 * RATE) * 0.2).astype(np.float32),
}


def add_reverberation(audio):
    impulse_response = 0.015 * make_white_noise(3200) * np.exp(-np.arange(3200) / 600)
    return audio + np.convolve(audio, impulse_response)[: len(audio)]


CHANNELS = {
    "telephone": filter_telephone_band,
    "low-pass": lambda audio: filter_audio(audio, lambda hertz: hertz < 5000),
    "positive-tilt": lambda audio: filter_audio(audio, lambda hertz: (hertz / 1000) ** 0.5),
    "negative-tilt": lambda audio: filter_audio(audio, lambda hertz: (hertz / 1000) ** -0.5),
    "reverberation": add_reverberation,
}


def assert_sums_to_mixture(separation, mixture):
    np.testing.assert_allclose(sum(separation.sources.values()) + separation.residual, mixture, atol=1e-6)


def find_nearest_turn(turns, time):
    return min(turns, key=lambda turn: max(turn.start - time, time - turn.end))


@pytest.mark.parametrize("audio", NON_SPEECH_SIGNALS.values(), ids=NON_SPEECH_SIGNALS)
@pytest.mark.parametrize("closed_set", [False, True])
def test_non_speech_input_has_no_speaker_and_finite_output(library, audio, closed_set):
    result = speechmc.enhance(audio, RATE, library, closed_set=closed_set)
    assert result.speaker is None
    assert result.probability == 0
    assert result.turns == []
    assert np.isfinite(result.audio).all()
    separation = speechmc.separate(audio[:8000], RATE, library, settings=SMALL_FILTER_SETTINGS)
    assert np.isfinite(separation.residual).all()


@pytest.mark.parametrize("leading_zeros", [RATE, 7 * RATE])
def test_results_are_insensitive_to_zero_padding(library, leading_zeros):
    trailing_zeros = 1234
    clips = [NOISY, np.pad(NOISY, (leading_zeros, trailing_zeros))]
    unpadded, padded = speechmc.enhance(clips, RATE, library)
    assert padded.speaker == unpadded.speaker == "john"
    assert padded.snr_db == pytest.approx(unpadded.snr_db, abs=2)
    padded_gain_db = compute_si_sdr_gain(padded.audio[leading_zeros:-trailing_zeros], NOISY, CLEAN)
    assert padded_gain_db > compute_si_sdr_gain(unpadded.audio, NOISY, CLEAN) - 1


@pytest.mark.parametrize("length", [0, 1, 100])
@pytest.mark.parametrize("rate", [RATE, 44_100])
def test_very_short_input_is_returned_unchanged(library, length, rate):
    audio = NOISY[:length]
    result = speechmc.enhance(audio, rate, library)
    np.testing.assert_array_equal(result.audio, audio)
    assert result.speaker is None
    assert_sums_to_mixture(speechmc.separate(audio, rate, library, settings=SMALL_FILTER_SETTINGS), audio)


def test_single_word_is_enhanced_and_not_misidentified(library):
    result = speechmc.enhance(NOISY[:6000], RATE, library)
    assert result.speaker in ("john", None)
    assert compute_si_sdr_gain(result.audio, NOISY[:6000], CLEAN[:6000]) > 2


@given(st.sampled_from([1e-12, 1e-4, 0.01, 0.37, 2.0]))
def test_enhancement_is_scale_equivariant(library, gain):
    expected = speechmc.enhance(NOISY, RATE, library).audio
    result = speechmc.enhance(NOISY * np.float32(gain), RATE, library)
    assert result.speaker == "john"
    assert np.std(result.audio / gain - expected) < 0.03 * expected.std()


@pytest.mark.parametrize("overdrive", [1, 3])
def test_full_scale_input_gets_no_additional_clipping(library, overdrive):
    def count_clipped_samples(waveform):
        return (np.abs(waveform) > 0.9989).sum()

    audio = (overdrive * NOISY / np.abs(NOISY).max()).clip(-1, 1) * 0.999
    result = speechmc.enhance(audio, RATE, library)
    assert np.abs(result.audio).max() <= np.float32(0.999)
    assert count_clipped_samples(result.audio) <= max(3, count_clipped_samples(audio))
    assert result.closest == "john"


def test_output_is_sample_aligned_after_resampling(library):
    max_lag = 50
    audio = resample_to(NOISY, 44_100)[:16_001]
    enhanced = speechmc.enhance(audio, 44_100, library).audio
    assert len(enhanced) == len(audio)
    cross_correlation = np.correlate(enhanced, audio[max_lag:-max_lag])
    assert cross_correlation.argmax() == max_lag


@pytest.mark.parametrize("rate", [8000, 11_025, 22_050, 44_100, 48_000])
def test_speaker_and_si_sdr_are_insensitive_to_sample_rate(library, rate):
    native_rate_result = speechmc.enhance(NOISY, RATE, library)
    result = speechmc.enhance(resample_to(NOISY, rate), rate, library)
    assert result.speaker == "john"
    assert si_sdr(result.audio, resample_to(CLEAN, rate)) > si_sdr(native_rate_result.audio, CLEAN) - 1


def test_speech_above_8_khz_is_preserved(library):
    def compute_high_band_norm(waveform):
        return np.linalg.norm(np.fft.rfft(waveform)[len(waveform) // 4 :])

    clean = resample_to(load_speech("cori"), 48_000)
    nyquist_carrier = np.cos(np.pi * np.arange(len(clean))).astype(np.float32)
    clean += 0.3 * clean * nyquist_carrier  # mirrors the spectrum about 12 kHz
    enhanced = speechmc.enhance(clean + 2e-4 * make_white_noise(len(clean)), 48_000, library).audio
    assert compute_high_band_norm(enhanced) > 0.8 * compute_high_band_norm(clean)


@pytest.mark.parametrize("apply_channel", CHANNELS.values(), ids=CHANNELS)
def test_identification_is_robust_to_channel_mismatch(library, apply_channel):
    clips = [apply_channel(add_noise(load_speech(name), 20)) for name in SPEAKER_NAMES]
    assert tuple(result.closest for result in speechmc.identify(clips, RATE, library)) == SPEAKER_NAMES


def test_narrowband_enrollment_identifies_and_enhances_wideband_speech():
    enrollments = {name: list(map(filter_telephone_band, load_enrollment(name))) for name in SPEAKER_NAMES}
    narrowband_library = speechmc.enroll(enrollments, sample_rate=RATE)
    clean = load_speech("cori")
    noisy = add_noise(clean)
    result = speechmc.enhance(noisy, RATE, narrowband_library)
    assert result.closest == "cori"
    assert compute_si_sdr_gain(result.audio, noisy, clean) > 4


@pytest.mark.parametrize("right_gain", [0.5, 0, -1], ids=["attenuated", "silent", "inverted"])
def test_stereo_image_is_preserved(library, right_gain):
    stereo = np.stack([NOISY, right_gain * NOISY])
    result = speechmc.enhance(stereo, RATE, library)
    assert result.speaker == "john"
    assert compute_si_sdr_gain(result.audio[0], NOISY, CLEAN) > 4
    np.testing.assert_allclose(result.audio[1], right_gain * result.audio[0], atol=1e-5)

    excerpt = stereo[:, :8000]
    separation = speechmc.separate(excerpt, RATE, library, speakers=SPEAKER_PAIR, settings=SMALL_FILTER_SETTINGS)
    assert_sums_to_mixture(separation, excerpt)


@pytest.mark.parametrize("function", [speechmc.identify, speechmc.enhance, speechmc.separate])
@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (np.zeros((RATE, 2), np.float32), RATE, "transpose"),
        (np.zeros(RATE, np.int16), RATE, "floating point"),
        (torch.full((RATE,), torch.nan), RATE, "NaN"),
        (np.zeros(RATE), 16, "sample rate"),
        (np.zeros(RATE), 10**7, "sample rate"),
        ("speech.wav", RATE, "array or a tensor"),
    ],
)
def test_invalid_waveform_error_names_the_cause(library, function, audio, rate, message):
    with pytest.raises(speechmc.SpeechMCError, match=message):
        function(audio, rate, library)


def test_long_recording_tracks_speaker_and_noise_changes(library):
    clean = np.concatenate([load_speech("cori", 0, 7), load_speech("john", 0, 13), load_speech("ljspeech", 0, 6)])
    sample_indices = np.arange(len(clean))
    white_noise = 0.01 * make_white_noise(len(clean), 1)
    pink_noise = filter_audio(make_white_noise(len(clean)), lambda hertz: hertz**-0.5)
    pink_noise = 0.025 * pink_noise / pink_noise.std()
    noisy = clean + np.where(sample_indices < 12 * RATE, white_noise, pink_noise)

    result = speechmc.enhance(noisy, RATE, library)
    assert result.speaker == "john"
    speaker_by_time = {3: "cori", 6: "cori", 8.2: "john", 19: "john", 21: "ljspeech", 25: "ljspeech"}
    for time, expected_speaker in speaker_by_time.items():
        assert find_nearest_turn(result.turns, time).speaker == expected_speaker
    for segment in np.split(sample_indices, 13):
        assert compute_si_sdr_gain(result.audio[segment], noisy[segment], clean[segment]) > 2


def test_long_mixture_has_no_track_permutation(library):
    sources = {"cori": load_speech("cori", 0, 12), "john": load_speech("john", 3, 12)}
    sources["cori"][3 * RATE : 6 * RATE] = 0
    sources["john"][5 * RATE : 9 * RATE] = 0
    mixture = sum(sources.values()) + 1e-4 * make_white_noise(12 * RATE)
    settings = Settings(filter=Adapted(particles=256))
    separation = speechmc.separate(mixture, RATE, library, closed_set=True, settings=settings)
    assert set(separation.speakers) == set(sources)
    for name, source in sources.items():
        error_per_second = (separation.sources[name] - source).reshape(12, RATE).std(axis=1)
        assert error_per_second.max() < 0.02


def test_absent_speaker_track_is_nearly_silent(library):
    separation = speechmc.separate(CLEAN, RATE, library, speakers=SPEAKER_PAIR)
    assert separation.sources["cori"].std() < 0.1 * CLEAN.std()
    assert si_sdr(separation.sources["john"], CLEAN) > 15


def test_result_is_independent_of_other_clips_in_the_batch(library):
    clip = NOISY[:RATE]
    high_level_speech = 20 * add_noise(load_speech("cori", 0, 5.5), 0)
    low_level_noise = 1e-3 * make_white_noise(88_000)
    batched_with_speech, _ = speechmc.enhance([clip, high_level_speech], RATE, library)
    batched_with_noise, _ = speechmc.enhance([clip, low_level_noise], RATE, library)
    np.testing.assert_allclose(batched_with_speech.audio, batched_with_noise.audio, atol=1e-6)

    unbatched = speechmc.enhance(clip, RATE, library)
    assert unbatched.closest == batched_with_speech.closest == "john"
    assert si_sdr(batched_with_speech.audio, unbatched.audio) > 28


@pytest.mark.parametrize("enrolled_names", [("john",), ("john", "ljspeech")])
def test_unknown_speaker_is_rejected_unless_closed_set(library, enrolled_names):
    partial_library = Library({name: library[name] for name in enrolled_names})
    clips = [add_noise(load_speech(name, index), 20) for name in ("cori", "john") for index in range(3)]
    results = speechmc.identify(clips, RATE, partial_library)
    assert [result.speaker for result in results] == [None] * 3 + ["john"] * 3
    assert speechmc.identify(clips[0], RATE, partial_library, closed_set=True).speaker in enrolled_names


@pytest.mark.parametrize("use_library", [True, False])
def test_clean_speech_is_barely_distorted(library, use_library):
    clips = [load_speech(name) for name in SPEAKER_NAMES]
    results = speechmc.enhance(clips, RATE, library if use_library else None)
    assert min(si_sdr(result.audio, clip) for result, clip in zip(results, clips)) > 25


def test_max_attenuation_db_bounds_the_attenuation(library):
    unattenuated = speechmc.enhance(NOISY, RATE, library, settings=Settings(max_attenuation_db=0)).audio
    np.testing.assert_array_equal(unattenuated, NOISY)

    noise = 0.1 * make_white_noise(RATE)
    attenuated = speechmc.enhance(noise, RATE, library, settings=Settings(max_attenuation_db=12)).audio
    attenuation_db = 20 * np.log10(noise.std() / attenuated.std())
    assert 10 < attenuation_db < 12.01
