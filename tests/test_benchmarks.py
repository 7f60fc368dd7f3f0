"""Run each program in benchmarks/ at a minimal size. Peers outside the `dev` extra are mocked or skipped."""

import importlib
import re
import shutil
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

from speechmc.cli.main import main
from speechmc.data import DEMO_CORPUS_DIRECTORY
from speechmc.dsp.stft import RATE
from tests.helpers import load_enrollment, load_speech, read_csv_rows, write_audio, write_tiny_encoder

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    """Three speakers, with three enrollment sentences and one test sentence each."""
    root = tmp_path_factory.mktemp("benchmarks") / "corpus"
    for split, file_count in (("enroll", 3), ("test", 1)):
        for speaker_directory in (DEMO_CORPUS_DIRECTORY / split).iterdir():
            destination = root / split / speaker_directory.name
            destination.mkdir(parents=True)
            for path in sorted(speaker_directory.iterdir())[:file_count]:
                shutil.copy(path, destination)
    return root


@pytest.fixture(autouse=True)
def benchmark_environment(monkeypatch, corpus_directory):
    """Share one working directory, and so one enrollment cache; restore the thread count that benchmarks set."""
    monkeypatch.chdir(corpus_directory.parent)
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def run_benchmark(monkeypatch, capsys):
    """Run a benchmark's `main` and return its output, which must have no NaN or infinity."""

    def run_main(module_name, *arguments):
        monkeypatch.setattr(sys, "argv", [module_name, *map(str, arguments)])
        importlib.import_module(module_name).main()
        output = capsys.readouterr().out
        assert not re.search(r"\b(nan|inf)\b", output)
        return output

    return run_main


def parse_column(pattern, output):
    """Return the number before each match of `pattern`."""
    return [float(number.replace(",", "")) for number in re.findall(rf"(-?\d[\d,.]*){pattern}", output)]


def test_devices_writes_tables_and_figures(run_benchmark, corpus_directory, monkeypatch, tmp_path):
    from device_suite.cases import Case, Mode, Workload

    workload = Workload("collapsed", cpu_size=1)
    cases = [
        Case(workload, 1, "cpu", Mode.EAGER, is_counted=True),
        Case(workload, 1, "cpu", Mode.REPLAYED, is_counted=True),
        Case(workload, 1, "cpu"),
        Case(Workload("CAM++", cpu_size=1, is_peer=True), 1, "cpu"),
    ]
    monkeypatch.setattr(importlib.import_module("devices"), "list_cases", lambda has_gpu: cases)
    run_benchmark("devices", "--corpus", corpus_directory, "--out", tmp_path, "--timeout", 300)
    eager, replayed, timed, peer = read_csv_rows(tmp_path / "devices.csv")
    assert 0 < int(replayed["launches"]) < int(eager["launches"])
    assert int(replayed["captures"]) >= 1
    assert float(eager["traffic_megabytes"]) > 0
    assert 0 < float(timed["speed"]) < np.inf
    assert float(timed["si_sdr_db"]) > 3  # the input is at 0 dB
    assert peer["status"] == "unavailable"
    assert "| CAM++ | unavailable |" in (tmp_path / "devices.md").read_text()
    assert (tmp_path / "devices.png").read_bytes().startswith(b"\x89PNG")


def test_enhancement_times_every_job(run_benchmark, corpus_directory, monkeypatch, tmp_path):
    peers = importlib.import_module("peers")
    monkeypatch.setattr(peers, "embed_with_resemblyzer", lambda waveforms: waveforms.numpy())
    monkeypatch.setattr(peers, "spectral_gate", lambda waveform, sample_rate: waveform)
    sizes = ["--clips", 1, "--repeats", 1]
    encoder_path = write_tiny_encoder(tmp_path / "encoder.onnx")
    output = run_benchmark("enhancement", "--corpus", corpus_directory, *sizes, "--onnx", encoder_path)
    assert len(parse_column(" s per second of audio", output)) == 11
    assert len(parse_column(" times the speed of", output)) == 6


@pytest.mark.usefixtures("without_figures")
def test_host_times_every_path_and_restores_the_stages(run_benchmark, corpus_directory):
    host = importlib.import_module("host")
    sizes = ["--clips", 1, "--file-counts", 1, 3, "--trial-counts", 15, 30, "--repeats", 1]
    output = run_benchmark("host", "--corpus", corpus_directory, *sizes)
    assert len(parse_column(" times real time", output)) == 4
    for namespace, function in host.DEVICE_STAGES + host.SWEEP_DEVICE_STAGES:
        assert getattr(namespace, function.__name__) is function


def test_open_set_reports_each_library_size(run_benchmark, corpus_directory):
    output = run_benchmark("open_set", "--corpus", corpus_directory)
    rows = [line.split() for line in output.splitlines()[3:]]
    assert [row[:2] for row in rows] == [["1", "2"], ["2", "2"]]
    assert all(
        float(row[2].rstrip("%")) < 50 for row in rows
    )  # the equal error rate is below that of a random detector


def test_ar_mixing_reports_both_kernels_at_each_snr(run_benchmark, corpus_directory):
    output = run_benchmark("ar_mixing", "--corpus", corpus_directory, "--clips", 1, "--seconds", 0.1, "--sweeps", 8)
    assert len(parse_column("/s", output)) == 16


def test_paper_priors_reports_each_pair_of_rates(run_benchmark, tmp_path):
    for speaker, name in (("s1", "cori"), ("s2", "john")):
        (tmp_path / speaker).mkdir()
        for index, sentence in enumerate(load_enrollment(name, 2)):
            soundfile.write(tmp_path / speaker / f"{index}.wav", np.resize(sentence, 4 * RATE), RATE)
    output = run_benchmark("paper_priors", tmp_path, "--noise-rates", 0.5, "--innovation-rates", 5)
    _, baseline_row, sampler_row = output.splitlines()
    assert len(parse_column("%", baseline_row)) == len(parse_column("%", sampler_row)) == 6
    assert float(sampler_row.split()[-2]) > 10  # the output SNR in dB, for an input at 33 dB


def test_particle_steps_estimates_the_exact_log_evidence():
    model = importlib.import_module("particle_steps")
    joint_levels = model.LEVELS[0][:, None] + model.LEVELS[1]
    probability = np.zeros_like(joint_levels)
    probability[0, 0] = 1
    expected_log_evidence = 0.0
    for observation in model.OBSERVATIONS:  # the forward algorithm on the joint state
        probability = model.TRANSITION[0].T @ probability @ model.TRANSITION[1]
        probability *= np.exp(-model.NOISE_PRECISION / 2 * (observation - joint_levels) ** 2)
        expected_log_evidence += np.log(probability.sum())
        probability /= probability.sum()
    estimates = model.run_speechmc_filters(16)
    standard_error = np.std(estimates, ddof=1) / np.sqrt(len(estimates))
    assert np.mean(estimates) == pytest.approx(expected_log_evidence, abs=6 * standard_error)


def test_scaling_measures_the_peak_memory_of_a_subprocess():
    _, peak_megabytes = importlib.import_module("scaling").measure_process("-c", "buffer = b'x' * 2**27")
    assert 128 < peak_megabytes < 256


def test_scaling_runs_every_case(run_benchmark, corpus_directory, monkeypatch):
    def run_in_process(*arguments):
        """Replace the subprocess, which would spend seconds importing torch in each case."""
        if arguments[:2] == ("-m", "speechmc"):
            with redirect_stdout(StringIO()):
                assert main(list(arguments[2:])) == 0
        return 1.0, 1.0

    monkeypatch.setattr(importlib.import_module("scaling"), "measure_process", run_in_process)
    output = run_benchmark("scaling", "--corpus", corpus_directory, "--file-counts", 1, 2, 3, "--minutes", 0.05)
    speaker_counts = parse_column(" speakers detected", output)
    assert len(speaker_counts) == 6
    assert min(speaker_counts) >= 1


def test_separation_improves_on_the_mixture(run_benchmark, corpus_directory):
    output = run_benchmark("separation", "--corpus", corpus_directory, "--mixtures", 2, "--particles", 256)
    nmf_gain, filter_gain = parse_column(" dB", output)
    assert nmf_gain > 0
    assert filter_gain > 0


def test_source_draws_agrees_with_each_peer(run_benchmark, corpus_directory, monkeypatch):
    """The benchmark itself asserts that each peer gives the same posterior mean."""
    source_draws = importlib.import_module("source_draws")
    if importlib.util.find_spec("torch_kf") is None:
        monkeypatch.setattr(source_draws, "draw_with_torch_kf", source_draws.draw_with_scipy)
    output = run_benchmark("source_draws", "--corpus", corpus_directory, "--clips", 1, "--frames", 4)
    assert len(parse_column(" draws per second", output)) == 4
    assert len(parse_column(" times real time", output)) == 3


def test_stream_improves_on_the_noisy_input(run_benchmark, corpus_directory, monkeypatch):
    identity_denoiser = SimpleNamespace(process_chunk=lambda chunk: chunk)
    monkeypatch.setattr(importlib.import_module("peers"), "open_deep_filter_net", lambda: identity_denoiser)
    output = run_benchmark("stream", "--corpus", corpus_directory)
    whole_file_gain, stream_gain, identity_gain = parse_column(" dB", output)
    assert min(whole_file_gain, stream_gain) > max(0, identity_gain)


def test_sampling_reports_convergence_coverage_and_efficiency(run_benchmark, corpus_directory):
    sizes = ["--clips", 2, "--efficiency-clips", 1, "--sweeps", 8, "--snrs", 0]
    output = run_benchmark("sampling", "--corpus", corpus_directory, *sizes)
    assert "converged 2 of 2" in output
    assert abs(float(re.search(r"bias (\S+) dB", output)[1])) < 1
    assert len(re.findall("ESS per CPU second: .*log_density.*least of all", output)) == 2
    assert re.search(r"least of floor, level and log density \d+", output)


def test_calls_scores_speechmc_and_the_peer(run_benchmark, corpus_directory, monkeypatch, tmp_path):
    """A mock replaces the peer's segmentation network, and labels cori's 4 s and john's 4 s correctly."""
    write_audio(tmp_path / "calls/a.wav", np.r_[load_speech("cori", 0, 4), load_speech("john", 0, 4)])
    rttm_path = tmp_path / "reference.rttm"
    rttm_path.write_text("SPEAKER a 1 0 4 <NA> <NA> cori <NA> <NA>\nSPEAKER a 1 4 4 <NA> <NA> john <NA> <NA>\n")
    encoder_path = write_tiny_encoder(tmp_path / "encoder.onnx")
    activity = (np.arange(589) * 270 // (4 * RATE))[:, None] == [0, 1, -1]
    peer_class = importlib.import_module("pretrained_diarizer").PretrainedDiarizer
    monkeypatch.setattr(peer_class, "_segment_window", lambda self, window: activity)
    monkeypatch.setattr(importlib.import_module("calls"), "CLUSTER_DISTANCES", (0.0, 2.0))
    models = ["--campplus", encoder_path, "--segmentation", encoder_path]
    options = ["--enroll", corpus_directory / "enroll", "--systems", "speechmc", "peer"]
    output = run_benchmark("calls", tmp_path / "calls", rttm_path, *models, *options)
    rows = {line[:32].strip(): parse_column("%", line) for line in output.splitlines()[3:]}
    assert list(rows) == ["speechmc", "speechmc, enrolled", "peer", "peer, enrolled"]
    assert rows["peer"] == [0, 0, 0, 0, 100]
    assert rows["speechmc, enrolled"][0] < 25
