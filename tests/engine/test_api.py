import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

import speechmc
from speechmc import Settings
from speechmc.engine.block_processor import BlockProcessor
from speechmc.gibbs.protocol import Inference
from tests.helpers import (
    RATE,
    SPEAKER_NAMES,
    add_noise,
    compute_si_sdr_gain,
    load_enrollment,
    load_speech,
    make_white_noise,
    read_csv_rows,
    resample_to,
    si_sdr,
    write_audio,
)

CLEAN = load_speech("cori")
NOISY = add_noise(CLEAN)


class IdentitySampler:
    """Returns its input, and raises an out-of-memory error for a batch of more than `max_batch_size` blocks."""

    def __init__(self, library, device, max_batch_size=10**6):
        self.max_batch_size = max_batch_size

    def infer(self, request, randomness):
        batch_size = len(request.audio)
        if batch_size > self.max_batch_size:
            # The parity alternates between torch's and cuFFT's form of the error.
            raise torch.OutOfMemoryError if batch_size % 2 else RuntimeError("CUFFT_ALLOC_FAILED")
        return Inference(request.log_prior[:, :-1].clamp_min(-9), speech=request.audio)


def test_import_and_help_do_not_import_torch():
    code = """
import sys, speechmc.cli.main as command
try: command.main(['enhance', '--help'])
finally: assert 'torch' not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--speaker" in process.stdout


def test_seed_determines_output_without_mutating_global_rng_or_input(library):
    rng_state = torch.get_rng_state()
    input_copy = NOISY.copy()
    first, repeated, reseeded = (
        speechmc.enhance(NOISY, RATE, library, settings=Settings(seed=seed)).audio for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, reseeded)
    assert torch.equal(rng_state, torch.get_rng_state())
    np.testing.assert_array_equal(NOISY, input_copy)


@pytest.mark.parametrize(
    "audio",
    [NOISY.astype(float), torch.from_numpy(NOISY)[None].requires_grad_(), NOISY[::-1]],
    ids=["float64", "tensor", "negative-stride"],
)
def test_output_has_the_input_type_shape_and_dtype(audio):
    enhanced = speechmc.enhance(audio, RATE).audio
    assert type(enhanced) is type(audio)
    assert enhanced.shape == audio.shape
    assert enhanced.dtype == audio.dtype


@pytest.mark.parametrize(
    ("function", "output_field"),
    [(speechmc.enhance, "audio"), (partial(speechmc.separate, speakers=("cori", "john")), "residual")],
    ids=["enhance", "separate"],
)
def test_autocast_and_default_dtype_are_ignored_and_restored(library_file, function, output_field):
    def compute_output():
        result = function(NOISY[:8000], RATE, speechmc.Library.load(library_file))
        return getattr(result, output_field)

    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            autocast_output = compute_output()
            assert torch.get_default_dtype() == torch.float64
            assert torch.is_autocast_enabled("cpu")
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(autocast_output, compute_output())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_rate": None}, "sample rate"),
        ({"speaker": 118}, "must be text"),
        ({"settings": {"seed": 1}}, "must be a Settings"),
        ({"library": "voices.safetensors"}, "Library.load"),
        ({"samples": -1}, "samples must be"),
    ],
)
def test_invalid_argument_error_names_the_parameter(library, options, message):
    arguments = {"sample_rate": RATE, "library": library} | options
    with pytest.raises(speechmc.SpeechMCError, match=message):
        speechmc.enhance(NOISY, **arguments)


def test_api_and_cli_give_identical_results(command, library, library_file):
    noisy = add_noise(load_speech("john", 0, 9))
    input_path = write_audio(Path("a.wav"), noisy, subtype="FLOAT")
    command("enhance", input_path, "-l", library_file, "-o", "out")
    cli_audio, _ = soundfile.read("out/a.wav", dtype="float32")
    [row] = read_csv_rows(Path("out/results.csv"))

    result = speechmc.enhance(noisy, RATE, library)
    np.testing.assert_array_equal(cli_audio, result.audio)
    assert row["speaker"] == result.speaker
    assert float(row["snr_db"]) == pytest.approx(result.snr_db, abs=1e-3)


def test_generic_prior_enhances_without_a_library():
    result = speechmc.enhance(NOISY, RATE)
    assert compute_si_sdr_gain(result.audio, NOISY, CLEAN) > 4
    assert result.speaker is None
    assert result.closest is None
    assert result.posterior == {}


def test_speaker_argument_overrides_identification(library):
    result = speechmc.enhance(NOISY, RATE, library, speaker="john", draws=True)
    assert result.speaker == "john"
    assert result.probability == 1
    assert (result.draws["speaker"] == library.index("john")).all()


@pytest.mark.parametrize("seconds", [2, 14])
def test_prior_is_applied_once_per_recording(library, seconds):
    noisy = add_noise(load_speech("cori", 0, seconds))

    def compute_log_odds(prior):
        posterior = speechmc.identify(noisy, RATE, library, prior=prior).posterior
        return np.log(posterior["john"] / posterior["cori"])

    log_odds_shift = compute_log_odds({"john": 0.6}) - compute_log_odds(None)
    assert log_odds_shift == pytest.approx(np.log(0.6 / 0.2), abs=0.3)


@given(st.integers(0, 70_000), st.sampled_from([8000, RATE, 44_100]), st.integers(1, 2), st.sampled_from([1.0, 1.37]))
def test_block_crossfade_reconstructs_the_input(library, length, rate, channel_count, block_seconds):
    audio = 0.1 * make_white_noise(channel_count * length).reshape(channel_count, length)
    settings = Settings(sampler=IdentitySampler, block_seconds=block_seconds)
    result = speechmc.enhance(audio, rate, library, settings=settings)
    np.testing.assert_allclose(result.audio, audio, atol=1e-4)


@given(st.lists(st.integers(0, 12_000), min_size=1, max_size=3), st.integers(-6, 0))
def test_output_energy_is_bounded_by_input_energy_at_any_length(library, lengths, gain_exponent):
    clips = [NOISY[:length] * 10.0**gain_exponent for length in lengths]
    for clip, result in zip(clips, speechmc.enhance(clips, RATE, library), strict=True):
        assert result.audio.shape == clip.shape
        assert np.linalg.norm(result.audio) <= 1.001 * np.linalg.norm(clip)
        assert 0 <= result.probability <= 1


def test_results_are_insensitive_to_block_seconds(library):
    clean = load_speech("john", 0, 9)
    noisy = add_noise(clean)
    results = [
        speechmc.enhance(noisy, RATE, library, settings=Settings(block_seconds=block_seconds))
        for block_seconds in (2, 4, 30)
    ]
    assert {result.speaker for result in results} == {"john"}
    assert np.ptp([si_sdr(result.audio, clean) for result in results]) < 0.5


def test_out_of_memory_error_reduces_the_batch_size(library):
    clips = [0.1 * make_white_noise(8000 + index, index) for index in range(11)]
    settings = Settings(sampler=partial(IdentitySampler, max_batch_size=3))
    results = speechmc.enhance(clips, RATE, library, settings=settings)
    for clip, result in zip(clips, results, strict=True):
        np.testing.assert_allclose(result.audio, clip, atol=1e-6)

    settings = Settings(sampler=partial(IdentitySampler, max_batch_size=0))
    with pytest.raises(speechmc.SpeechMCError, match="exhausts the GPU memory"):
        speechmc.enhance(clips, RATE, library, settings=settings)


def test_enrollment_tolerates_long_pauses_mild_noise_and_resampling():
    def make_degraded_enrollment(name):
        speech = np.concatenate([np.pad(utterance, (0, 3 * RATE)) for utterance in load_enrollment(name, 8)])
        speech_std = np.concatenate(load_enrollment(name)).std()
        noise = make_white_noise(len(speech)) * speech_std * 0.1
        return resample_to(speech + noise, 22_050)

    library = speechmc.enroll({name: make_degraded_enrollment(name) for name in SPEAKER_NAMES}, sample_rate=22_050)
    assert all(20 < library[name].seconds < 40 for name in SPEAKER_NAMES)
    for snr_db in (0, 40):
        clips = [add_noise(load_speech(name), snr_db) for name in SPEAKER_NAMES]
        assert tuple(result.speaker for result in speechmc.identify(clips, RATE, library)) == SPEAKER_NAMES
    assert compute_si_sdr_gain(speechmc.enhance(NOISY, RATE, library).audio, NOISY, CLEAN) > 4


def test_enrollment_accepts_five_seconds_and_rejects_one(library_file):
    library = speechmc.Library.load(library_file)
    with pytest.raises(speechmc.SpeechMCError, match="at least 3 s"):
        speechmc.enroll({"new": load_speech("john", 0, 5), "brief": CLEAN[:RATE]}, sample_rate=RATE, library=library)
    assert library.names == list(SPEAKER_NAMES)

    speechmc.enroll({"john": load_speech("john", 3, 5)}, sample_rate=RATE, library=library, replace=True)
    assert library["john"].seconds < 5.1
    assert speechmc.identify(add_noise(load_speech("john")), RATE, library).closest == "john"


def test_incremental_enrollment_deduplicates_and_caps_speech(monkeypatch):
    max_seconds = 14
    monkeypatch.setattr("speechmc.engine.enrollment.MAX_SECONDS", max_seconds)
    library = speechmc.Library()
    enrolled_seconds = []
    for utterance_count in (2, 2, 3, 12):
        speechmc.enroll({"john": load_enrollment("john", utterance_count)}, sample_rate=RATE, library=library)
        enrolled_seconds.append(library["john"].seconds)
    initial, repeated, extended, capped = enrolled_seconds
    assert initial == repeated < extended < max_seconds
    assert 11 < capped <= max_seconds


def test_calls_never_change_process_wide_torch_settings(library, monkeypatch):
    def get_settings():
        return torch.get_default_dtype(), torch.backends.cudnn.conv.fp32_precision

    def record_settings(*arguments):
        with ThreadPoolExecutor(1) as pool:
            observed.append(pool.submit(get_settings).result())
        return process_batch(*arguments)

    observed = []
    process_batch = BlockProcessor.process_batch
    monkeypatch.setattr(BlockProcessor, "process_batch", record_settings)
    clips = [load_speech("john", index, 0.5) for index in range(4)]
    torch.set_default_dtype(torch.float64)
    try:
        expected = get_settings()
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda clip: speechmc.enhance(clip, RATE, library), clips))
        assert set(observed) == {expected} == {get_settings()}
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(results[0].audio, speechmc.enhance(clips[0], RATE, library).audio)
