"""`speechmc compare` on hand-written tables, and the pooling of diarization errors."""

from pathlib import Path

import pytest
import yaml

from speechmc.config.evaluation import Evaluation
from speechmc.config.samplers import Collapsed
from speechmc.evaluation import comparison, scoring, summary
from speechmc.evaluation.identity import make_config
from speechmc.pipeline.tables import write_table
from speechmc.reporting.curves import group_curves, plot_curve_grid
from tests.helpers import read_csv_rows

pytestmark = pytest.mark.usefixtures("without_figures")

CONDITION = {"noise": "white", "snr_db": 0.0, "ratio_db": None, "channel": "none"}


def make_row(file, method="collapsed", **metrics):
    return {"method": method, "file": file, "enrolled": 0, **CONDITION, **metrics}


def summarize_rows(rows):
    accumulator = summary.SummaryAccumulator(0.5)
    accumulator.add_rows(rows)
    return accumulator.compute_rows()


def write_run(name, rows, summary_rows=None, **settings):
    Path(name).mkdir()
    Path(name, "config.yaml").write_text(yaml.safe_dump(make_config(Evaluation(**settings))))
    write_table(Path(name, "trials.csv"), scoring.COLUMNS, rows)
    write_table(Path(name, "summary.csv"), summary.COLUMNS, summary_rows or summarize_rows(rows))


def make_diarization_rows(short_der, long_der):
    return [make_row("short", der=short_der, speech_seconds=10), make_row("long", der=long_der, speech_seconds=90)]


def test_der_is_pooled_over_seconds():
    no_speech_row = make_row("silent", der=float("nan"), speech_seconds=0)
    (row,) = summarize_rows([*make_diarization_rows(0.5, 0.1), no_speech_row])
    assert row["value"] == pytest.approx((5 + 9) / 100)
    assert row["low"] < row["value"] < row["high"]
    assert (row["n"], row["missing"]) == (2, 1)


def test_compare_pools_der_even_if_a_stored_summary_has_the_mean_over_files(command):
    rows = make_diarization_rows(0.5, 0.1)
    write_run("old", rows, [row | {"value": 0.3} for row in summarize_rows(rows)])
    write_run("new", make_diarization_rows(0.1, 0.2))
    assert command("compare", "old", "new", "-o", "out")[::2] == (0, "")
    assert [float(row["value"]) for row in read_csv_rows(Path("out/summary.csv"))] == pytest.approx([0.14, 0.19])
    assert {row["difference"] for row in read_csv_rows(Path("out/differences.csv"))} == {"0.05"}


@pytest.mark.parametrize(("files", "paired_count"), [("ab", 2), ("abcd", 3), ("cde", 1), ("xy", 0)])
def test_compare_says_how_many_trials_were_paired(command, files, paired_count):
    write_run("first", [make_row(file, stoi=0.5) for file in "abc"])
    write_run("second", [make_row(file, stoi=0.6) for file in files])
    status, _, errors = command("compare", "first", "second", "-o", "out")
    assert status == 0
    assert f"second has {len(files)} trials and first has 3; their differences use the {paired_count} that" in errors


def test_only_the_unprocessed_input_is_omitted_from_plots(command):
    write_run("run", [make_row("a", method, stoi=0.5) for method in ("input", "input_gate", "collapsed")])
    assert command("compare", "run", "-o", "out")[0] == 0
    plotted_rows = comparison.TensorBoardWriter().write_comparison.call_args.args[0]
    assert [row["method"] for row in plotted_rows] == ["input_gate", "collapsed"]


def test_label_has_only_the_settings_whose_values_differ(command):
    rows = [make_row("a", stoi=0.5)]
    write_run("implicit", rows)
    write_run("explicit", rows, sampler=Collapsed(sweeps=8), seed=1)
    write_run("longer", rows, sampler=Collapsed(sweeps=40))
    for other_run, expected in (("explicit", "seed=0 seed=1"), ("longer", "sampler.sweeps=8 sampler.sweeps=40")):
        assert command("compare", "implicit", other_run, "-o", "out")[0] == 0
        assert [row["method"] for row in read_csv_rows(Path("out/summary.csv"))] == expected.split()


def test_long_legend_labels_are_not_truncated():
    methods = [f"data.noisy=/corpora/voicebank/noisy_testset_wav seed={seed}" for seed in (1, 2)]
    curves = group_curves(summarize_rows([make_row("a", method, stoi=0.5) for method in methods]))
    (legend,) = plot_curve_grid(curves, ["stoi"], methods).legends
    labels = ["".join(text.get_text().split()) for text in legend.get_texts()]
    assert labels == [method.replace(" ", "") for method in methods]
