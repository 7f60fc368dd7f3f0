"""Posterior draws on request: convergence targets, independence between recordings, and the public kernels."""

import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import speechmc
from speechmc import Autoregressive, Collapsed, MaximumLikelihood, PaperGibbs, Randomness, Settings
from speechmc.inference.diagnostics import compute_rhat_and_ess
from tests.helpers import RATE, SPEAKER_NAMES, add_noise, load_speech, read_csv_rows, write_audio

CLIPS = [add_noise(load_speech(SPEAKER_NAMES[index % 3], index, 1), 5, index) for index in range(6)]
UNREACHABLE_TARGET = Collapsed(target_ess=1e6, max_sweeps=8)


def test_default_draws_converge_and_change_no_point_estimate(library):
    plain_results = speechmc.enhance(CLIPS[:3], RATE, library)
    for result, plain in zip(speechmc.enhance(CLIPS[:3], RATE, library, draws=True), plain_results):
        assert (result.converged, plain.converged) == (True, None)
        assert {"speaker", "noise_power_db", "noise_spectrum_db", "channel_db"} <= result.diagnostics.keys()
        rhat, ess = compute_rhat_and_ess(torch.from_numpy(result.draws["noise_power_db"]))
        assert rhat <= result.rhat <= 1.05
        assert ess >= 100
        assert result.warmup_draws.keys() == result.draws.keys()
        assert (result.posterior, result.turns) == (plain.posterior, plain.turns)
        np.testing.assert_array_equal(result.audio, plain.audio)


def test_targets_apply_without_draws(library):
    result = speechmc.identify(CLIPS[0], RATE, library, settings=Settings(sampler=Collapsed(target_ess=30)))
    assert result.converged
    assert result.draws is None
    assert min(diagnostic.ess for diagnostic in result.diagnostics.values()) >= 30


def test_sweeps_beyond_the_short_run_extend_only_the_kernel_run(library):
    clip = CLIPS[0][: RATE // 2]
    short, long = (
        speechmc.enhance(clip, RATE, library, settings=Settings(sampler=Collapsed(sweeps=count))) for count in (64, 70)
    )
    np.testing.assert_array_equal(long.audio, short.audio)
    assert "channel_db" in long.diagnostics.keys() - short.diagnostics.keys()


def test_reaching_max_sweeps_is_reported_in_python(library):
    with pytest.warns(RuntimeWarning, match="max_sweeps"):
        result = speechmc.identify(CLIPS[0], RATE, library, draws=True, settings=Settings(sampler=UNREACHABLE_TARGET))
    assert result.converged is False
    assert result.draws["log_density"].shape == (2, 8)


def test_reaching_max_sweeps_is_reported_by_the_command(command, library_file, tmp_path):
    path = write_audio(tmp_path / "clip.wav", CLIPS[0])
    overrides = ["sampler.target_ess=1e6", "sampler.max_sweeps=8"]
    status, _, stderr = command("identify", path, "-l", library_file, "-o", "out", *overrides)
    assert status == 0
    assert "max_sweeps" in stderr
    assert "max_sweeps" in read_csv_rows(tmp_path / "out" / "results.csv")[0]["warning"]


def test_silence_runs_no_chains_and_gives_no_warning(library):
    with warnings.catch_warnings(action="error"):
        result = speechmc.identify(np.zeros(RATE, np.float32), RATE, library, draws=True)
    assert result.converged is None
    assert result.draws["speaker"].shape == (2, 8)  # those of the short run


@pytest.mark.parametrize(
    ("sampler", "quantity"),
    [(Collapsed(chains=4, sweeps=32), "noise_power_db"), (Autoregressive(chains=4, sweeps=32), "noise_precision_db")],
    ids=["collapsed", "ar"],
)
def test_recordings_draw_independently_and_unaffected_by_their_batch(library, sampler, quantity):
    settings = Settings(sampler=sampler)
    clips = [clip[: RATE // 2 + 100 * index] for index, clip in enumerate(CLIPS)]
    results = speechmc.identify(clips, RATE, library, draws=True, settings=settings)
    increments = np.array([np.diff(result.draws[quantity]).ravel() for result in results])
    correlations = np.corrcoef(increments)[np.triu_indices(len(clips), 1)]
    standard_error = np.sqrt(2 / (increments.shape[1] * len(correlations)))  # increments are autocorrelated
    assert abs(correlations.mean()) < 5 * standard_error

    # Rounding may flip an acceptance, after which the paths differ, so only the first sweeps are compared.
    alone = speechmc.identify(clips[0], RATE, library, draws=True, settings=settings)
    differences = alone.warmup_draws[quantity][:, :2] - results[0].warmup_draws[quantity][:, :2]
    assert np.median(np.abs(differences)) < 1e-3


@pytest.mark.parametrize("sampler_type", [Collapsed, Autoregressive, PaperGibbs])
def test_public_kernel_steps_purely_and_selects_rows(library, sampler_type):
    clips = [CLIPS[0][:8000], CLIPS[1][:6000]]
    kernel = speechmc.build_kernel(
        clips, RATE, library, settings=Settings(sampler=sampler_type(chains=3), device="cpu")
    )
    state = kernel.init(Randomness(0))
    snapshot = [leaf.clone() for leaf in tree_leaves(state)]
    new_state, info = kernel.step(Randomness(1), state)
    torch.testing.assert_close(tree_leaves(state), snapshot, rtol=0, atol=0, equal_nan=True)

    log_density = kernel.log_density(new_state)
    assert log_density.shape == (2, 3)
    assert log_density.isfinite().all()
    assert not torch.equal(log_density, kernel.log_density(state))
    assert set(kernel.monitored) <= kernel.extract_draws(new_state, info).keys()
    second_row = kernel.select_rows(torch.tensor([1]))
    assert second_row.log_density(second_row.init(Randomness(0))).shape == (1, 3)


@pytest.mark.parametrize("sampler_type", [Collapsed, Autoregressive, PaperGibbs])
def test_public_kernel_steps_under_a_float64_default_dtype(library, sampler_type):
    torch.set_default_dtype(torch.float64)
    try:
        kernel = speechmc.build_kernel(
            CLIPS[0][:4000], RATE, library, settings=Settings(sampler=sampler_type(), device="cpu")
        )
        randomness = Randomness(0)
        state, info = kernel.step(randomness, kernel.init(randomness))
        assert kernel.extract_draws(state, info)["log_density"].isfinite().all()
    finally:
        torch.set_default_dtype(torch.float32)


def test_build_kernel_rejects_what_it_cannot_step(library):
    with pytest.raises(speechmc.SpeechMCError, match="no Markov kernel"):
        speechmc.build_kernel(CLIPS[0], RATE, library, settings=Settings(sampler=MaximumLikelihood()))
    with pytest.raises(speechmc.SpeechMCError, match="at most 60 s"):
        speechmc.build_kernel(np.resize(CLIPS[0], 61 * RATE), RATE, library)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 1024, "sweeps": 100_000}, "sampler.sweeps must be at most 4,096 with chains=1024"),
        ({"chains": 6, "superchains": 4}, "sampler.superchains must be a divisor of chains=6"),
        ({"target_rhat": 0.9}, "sampler.target_rhat must be a number from 1.0"),
    ],
)
def test_invalid_run_length_is_rejected_before_any_work(options, message):
    with pytest.raises(speechmc.SpeechMCError, match=message):
        Collapsed(**options)
