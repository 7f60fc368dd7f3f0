"""The experiment `sbc`. tests/gibbs has the calibration of the samplers themselves."""

from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from speechmc.evaluation.sbc import compute_rank_histogram
from tests.helpers import read_csv_rows

SMALL_CALIBRATION = ("evaluate", "experiment=sbc", "hydra.run.dir=run", "repeats=4", "samples=2")


@pytest.mark.parametrize("draw_count", [1, 14, 19])
def test_exactly_uniform_ranks_are_accepted(draw_count):
    histogram = compute_rank_histogram(np.arange(draw_count + 1).repeat(7), draw_count)
    np.testing.assert_array_equal(histogram.counts, 7 * np.diff(histogram.bin_edges))
    assert histogram.p_value == 1


def test_p_value_matches_the_binomial_distribution():
    histogram = compute_rank_histogram(np.array([0] * 5 + [1]), 1)
    assert histogram.p_value == pytest.approx(14 / 64, abs=0.007)  # five standard errors of the simulation


def test_ranks_of_an_overconfident_sampler_are_rejected():
    random = np.random.default_rng(0)
    ranks = (0.5 * random.normal(size=(500, 19)) < random.normal(size=(500, 1))).sum(1)
    assert compute_rank_histogram(ranks, 19).p_value < 1e-4


def test_experiment_writes_tables_figures_and_events(command):
    status, output, _ = command(*SMALL_CALIBRATION)
    assert status == 0
    assert "adjusted_p_value" in output
    tests = read_csv_rows(Path("run/sbc.csv"))
    assert {row["method"] for row in tests} == {"collapsed", "ar"}
    ranks = read_csv_rows(Path("run/ranks.csv"))
    assert len(ranks) == 4 * len(tests)
    assert {row["rank"] for row in ranks} <= {"0", "1", "2"}
    tags = EventAccumulator("run/tensorboard/figures").Reload().Tags()
    assert set(tags["images"]) == {f"{row['method']}/{row['quantity']}" for row in tests}
    assert {path.name for path in Path("run/figures").glob("*.pdf")} == {"sbc_collapsed.pdf", "sbc_ar.pdf"}


@pytest.mark.parametrize(("override", "cause"), [("methods=[ml]", "has no ml"), ("samples=0", "at least 1")])
def test_invalid_setting_writes_nothing(command, override, cause):
    status, _, errors = command(*SMALL_CALIBRATION, override)
    assert status == 2
    assert cause in errors
    assert not Path("run").exists()


def test_outputs_of_a_sweep_are_not_overwritten(command):
    Path("run").mkdir()
    Path("run/config.yaml").write_text("task: enhance")
    status, _, errors = command(*SMALL_CALIBRATION)
    assert status == 2
    assert "no calibration wrote" in errors
    assert Path("run/config.yaml").read_text() == "task: enhance"
