"""The figures and TensorBoard events of one recording."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from speechmc.inference.mcmc import ChainRun
from speechmc.reporting import figures, traces
from speechmc.reporting.chain_figures import ChainTrace, compute_rank_histograms, plot_chains
from tests.helpers import load_speech, write_audio


def make_trace(draws, converged=True):
    return ChainTrace({"level": draws}, {"level": draws[:, :10]}, {"level": (1.01, 250.0)}, [], converged)


def test_rank_histograms_of_disjoint_chains_are_disjoint():
    draws = np.arange(160.0).reshape(2, 80)
    np.testing.assert_array_equal(compute_rank_histograms(draws), [[2] * 5 + [0] * 5, [0] * 5 + [2] * 5])


def test_tied_draws_have_uniform_ranks():
    standard_error = np.sqrt(10 / 8000)
    np.testing.assert_allclose(compute_rank_histograms(np.zeros((2, 8000))), 1, atol=5 * standard_error)


@pytest.mark.parametrize("shape", [(256, 80), (256, 80, 5)])
def test_many_chains_are_drawn_as_bands_with_the_stuck_chain(shape):
    draws = np.random.default_rng(0).normal(size=shape)
    component = draws if draws.ndim == 2 else draws[..., 3]
    component[200] += 6
    trace_axis, _ = plot_chains(make_trace(draws), ["level"]).axes
    (line,) = trace_axis.lines
    np.testing.assert_array_equal(line.get_xdata(), np.arange(-10, 80))
    np.testing.assert_array_equal(line.get_ydata()[10:], component[200])
    assert len(trace_axis.collections) == 2
    (warmup_shading,) = trace_axis.patches
    assert warmup_shading.get_width() == 10


@pytest.mark.parametrize(
    ("converged", "status"), [(True, "converged"), (False, "not converged"), (None, "fixed length")]
)
def test_figure_states_whether_chains_converged(converged, status):
    figure = plot_chains(make_trace(np.full((1, 12), np.nan), converged), ["level"])
    assert [text.get_text() for text in figure.texts] == [status, "1 chain, 12 sweeps"]


def test_speaker_named_like_the_unknown_speaker_has_a_separate_bar():
    (axis,) = figures.plot_speaker_posterior(SimpleNamespace(posterior={"(unknown)": 0.75})).axes
    assert [bar.get_width() for bar in axis.patches] == [0.75, 0.25]
    assert [label.get_text() for label in axis.get_yticklabels()] == ['"(unknown)"', "(unknown)"]


def test_filter_figure_shows_only_the_entries_of_its_history():
    figure = figures.plot_particle_history({"log_evidence": np.array([-1.0, -3.0, -6.0])}, ["a", "b"])
    (axis,) = figure.axes
    np.testing.assert_array_equal(axis.lines[0].get_ydata(), [-1, -2, -3])
    assert figures.plot_particle_history({"other": np.zeros(3)}, ["a", "b"]) is None


def test_drawing_takes_a_bounded_fraction_of_a_run(tmp_path, monkeypatch):
    clock = SimpleNamespace(seconds=0, drawing_seconds=0)

    def draw_for_one_second(*_):
        clock.seconds += 1
        clock.drawing_seconds += 1

    monkeypatch.setattr(traces, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(traces.TraceWriter, "_log_chains", draw_for_one_second)
    run = ChainRun({"level": torch.zeros(2, 8)}, {}, {"level": (1.5, 3.0)}, False)
    with traces.TraceWriter(tmp_path) as writer:
        for _ in range(200):
            clock.seconds += 0.5
            writer.log_unfinished_run("a.wav", run, [])
    assert 0.05 < clock.drawing_seconds / clock.seconds < 0.11


def test_command_logs_unfinished_chains(command, library_file, monkeypatch):
    monkeypatch.setattr(traces, "_MIN_RUN_SECONDS", 0)
    write_audio(Path("a.wav"), load_speech("cori", 1, 0.5))
    unreachable_target = "sampler.target_ess=100000", "sampler.max_sweeps=70"
    assert command("identify", "a.wav", "-l", library_file, "-o", "out", "--trace", *unreachable_target)[0] == 0
    events = EventAccumulator("out/tensorboard").Reload()
    for tag in ("a.wav/rhat/log_density", "a.wav/ess/log_density"):
        assert [point.step for point in events.Scalars(tag)][-2:] == [64, 70]
    first_image, *_, last_image = events.Images("a.wav/chains/log_density")
    assert first_image.step < last_image.step == 70
