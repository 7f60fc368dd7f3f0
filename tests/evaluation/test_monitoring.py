"""The ESS of a sweep, its selected trials, and its curves against a setting."""

from pathlib import Path
from statistics import fmean, median

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from speechmc.config.evaluation import Data, Evaluation
from speechmc.evaluation import comparison
from speechmc.evaluation.corpus import load_corpus
from speechmc.evaluation.scaling import PooledRun, compute_scaling_rows
from speechmc.evaluation.selected_trials import TrialSelector
from speechmc.evaluation.trials import ClipTrials
from speechmc.reporting.tensorboard_writer import TensorBoardWriter
from tests.helpers import read_csv_rows

SMALL_CORPUS = ("data.test_utterances=1", "data.clip_seconds=0.6")


def read_column(path, column, method):
    return [float(row[column]) for row in read_csv_rows(Path(path)) if row["method"] == method]


@pytest.mark.parametrize(("metric", "worst_scene"), [("si_sdr_gain_db", 1), ("der", 2)])
def test_each_snr_has_an_example_and_its_worst_trial(metric, worst_scene):
    trial_set = ClipTrials(Evaluation(snrs=[0, 10]), load_corpus(Data()))
    selector = TrialSelector(trial_set, "main")
    for number in range(len(trial_set)):
        trial = trial_set[number]
        value = {1: 0.1, 2: 0.9, 3: float("nan")}.get(trial.scene, 0.5)
        row = {"trial": number, "snr_db": trial.condition.snr_db, "method": "main", metric: value}
        selector.add_rows([row, row | {"method": "other", metric: -number}])
    example_scene = trial_set[trial_set.example_index].scene
    assert {group: (trial_set[row["trial"]].scene, row["snr_db"]) for group, row in selector.get_selection()} == {
        "SNR 0 dB, example": (example_scene, 0),
        "SNR 10 dB, example": (example_scene, 10),
        "SNR 0 dB, worst trial": (worst_scene, 0),
        "SNR 10 dB, worst trial": (worst_scene, 10),
    }


def test_curves_join_runs_that_differ_in_one_method_setting():
    runs = [
        PooledRun({"sampler.chains": chain_count, "seed": seed}, [{"method": "collapsed", "value": chain_count + seed}])
        for chain_count, seed in [(8, 0), (2, 0), (2, 1)]
    ]
    points = [(row["method"], row["setting"], row["setting_value"], row["value"]) for row in compute_scaling_rows(runs)]
    assert points == [("collapsed, seed=0", "sampler.chains", 2, 2), ("collapsed, seed=0", "sampler.chains", 8, 8)]


@pytest.mark.usefixtures("without_figures")
def test_summary_has_median_ess_per_second(command, cache):
    overrides = "task=identify", "methods=[collapsed,ml]", "snrs=[0]", "hydra.run.dir=run"
    assert command("evaluate", cache, *SMALL_CORPUS, *overrides)[0] == 0
    ess = read_column("run/trials.csv", "ess", "collapsed")
    seconds = read_column("run/trials.csv", "seconds", "collapsed")
    summary = {(row["method"], row["metric"]): float(row["value"]) for row in read_csv_rows(Path("run/summary.csv"))}
    assert summary["collapsed", "ess"] == pytest.approx(median(ess), rel=1e-4)
    expected_rate = median(count / duration for count, duration in zip(ess, seconds))
    assert summary["collapsed", "ess_per_second"] == pytest.approx(expected_rate, rel=1e-4)
    assert ("ml", "ess") not in summary


@pytest.mark.usefixtures("without_figures")
def test_multirun_over_particles_has_curves_against_particles(command, cache, monkeypatch):
    monkeypatch.setattr(comparison, "TensorBoardWriter", TensorBoardWriter)
    overrides = "task=separate", "noises=[none]", "filter.particles=16,64", "particle_ess=true", "hydra.sweep.dir=run"
    assert command("evaluate", "-m", cache, *SMALL_CORPUS, *overrides)[0] == 0
    events = EventAccumulator("run/comparison/tensorboard/adapted").Reload()
    for metric, estimator in (("si_sdr_gain_db", fmean), ("ess", median)):
        curve = {point.step: point.value for point in events.Scalars(f"{metric}/all conditions, by filter.particles")}
        for job, particle_count in enumerate((16, 64)):
            expected = estimator(read_column(f"run/{job}/trials.csv", metric, "adapted"))
            assert curve[particle_count] == pytest.approx(expected, rel=1e-4)
    assert all(1 <= ess <= 64 for ess in read_column("run/1/trials.csv", "ess", "adapted"))
    assert [path.name for path in Path("run/comparison/figures").glob("*.pdf")] == ["by_filter.particles.pdf"]
