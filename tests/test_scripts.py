"""Run each program in scripts/ at a minimal size on the demo corpus, and load what it writes."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

from speechmc import data
from speechmc.dsp.stft import RATE
from speechmc.networks.assigner import Assigner
from speechmc.networks.embedder import Embedder
from speechmc.networks.layers import load_network
from speechmc.networks.refiner import Refiner
from tests.helpers import load_enrollment, make_white_noise, write_tiny_encoder

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def corpus_arguments(tmp_path_factory):
    """CORPUS and its cache. Three speakers have two recording sessions and are held out; two have one session."""
    root = tmp_path_factory.mktemp("corpus")
    recordings = {"noise/white/0.wav": 0.05 * make_white_noise(2 * RATE)}
    recordings["rooms/0.wav"] = 0.1 * make_white_noise(RATE // 4) * np.geomspace(1, 1e-3, RATE // 4)
    for name in ("cori", "john", "ljspeech"):
        sentences = load_enrollment(name, 6)
        recordings[f"speech/{name}/0.wav"] = np.concatenate(sentences[:3])
        recordings[f"speech/{name}/1.wav"] = np.concatenate(sentences[3:])
    for name in ("cori", "john"):
        recordings[f"speech/training_{name}/0.wav"] = np.concatenate(load_enrollment(name, 9)[6:])
    for relative_path, waveform in recordings.items():
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(root / relative_path, waveform, RATE)
    return root, "--cache", tmp_path_factory.mktemp("cache")


def get_bundled_modification_times():
    paths = [
        path
        for path in data.DEMO_CORPUS_DIRECTORY.parent.rglob("*")
        if path.suffix in (".json", ".safetensors", ".opus")
    ]
    return {path: path.stat().st_mtime_ns for path in paths}


@pytest.fixture
def run_script(monkeypatch, tmp_path):
    """Run a script in this process with `tmp_path` as the working directory. No bundled file may change."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "scripts")
    modification_times = get_bundled_modification_times()

    def run_as_main(file_name, *arguments):
        monkeypatch.setattr(sys, "argv", [file_name, *map(str, arguments)])
        with torch.random.fork_rng():
            runpy.run_path(str(ROOT / "scripts" / file_name), run_name="__main__")

    yield run_as_main
    torch.set_flush_denormal(False)  # the training loop enables it for the whole process
    assert get_bundled_modification_times() == modification_times


def load_finite_tensors(path):
    tensors = load_file(path)
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    return tensors


def get_shapes(tensors, first_axis=0):
    return {name: tensor.shape[first_axis:] for name, tensor in tensors.items()}


def assert_network_loads(network_class, path, bundled_path):
    assert get_shapes(load_finite_tensors(path)) == get_shapes(load_file(bundled_path))
    assert isinstance(load_network(network_class, path, CPU), network_class)


def test_make_generic_prior_writes_codebooks(run_script, corpus_arguments):
    run_script("make_generic_prior.py", *corpus_arguments, "--output-directory", "output")
    codebooks = load_finite_tensors(Path("output", data.GENERIC_PRIOR_PATH.name))
    assert get_shapes(codebooks) == get_shapes(load_file(data.GENERIC_PRIOR_PATH))


def test_fit_background_writes_a_mixture_and_a_cohort(run_script, corpus_arguments):
    run_script("fit_background.py", *corpus_arguments, "--output-directory", "output")
    background = load_finite_tensors(Path("output", data.UBM_PATH.name))
    cohort = load_finite_tensors(Path("output", data.COHORT_PATH.name))
    assert get_shapes(background, 1) == get_shapes(load_file(data.UBM_PATH), 1)
    assert get_shapes(cohort, 1) == get_shapes(load_file(data.COHORT_PATH), 1)
    assert len(cohort["embedding"]) == 2


def test_fit_embedder_writes_weights_and_resumes(run_script, corpus_arguments):
    path = Path("embedder.safetensors")
    arguments = [*corpus_arguments, "--weights", path, "--device", "cpu", "--noise-clips", 8]
    run_script("fit_embedder.py", *arguments, "--steps", 1)
    initial_weights = load_file(path)
    run_script("fit_embedder.py", *arguments, "--steps", 3)
    assert_network_loads(Embedder, path, data.EMBEDDER_PATH)
    assert any(not torch.equal(tensor, initial_weights[name]) for name, tensor in load_file(path).items())


def test_fit_refiner_writes_weights(run_script, corpus_arguments):
    path = Path("refiner.safetensors")
    sizes = ["--shards", 1, "--shard-seconds", 64, "--steps", 1]
    run_script("fit_refiner.py", *corpus_arguments, "--weights", path, "--device", "cpu", *sizes)
    assert_network_loads(Refiner, path, data.REFINER_PATH)


def test_fit_filter_writes_filter_and_assigner_weights(run_script, corpus_arguments):
    path = Path("output", data.ASSIGNER_PATH.name)
    sizes = ["--shards", 2, "--shard-mixtures", 2, "--search-mixtures", 1, "--search-weights", "detail", "--steps", 1]
    run_script("fit_filter.py", *corpus_arguments, "--weights", path, "--device", "cpu", *sizes)
    assert_network_loads(Assigner, path, data.ASSIGNER_PATH)
    weights = json.loads(path.with_name(data.FILTER_PARAMETERS_PATH.name).read_text())
    assert weights.keys() == json.loads(data.FILTER_PARAMETERS_PATH.read_text()).keys()
    assert np.isfinite(list(weights.values())).all()


def test_fit_calibration_writes_every_variant(run_script, corpus_arguments):
    sizes = ["--rounds", 1, "--library-sizes", 1, "--large-library-size", 2, "--min-trials", 8]
    encoder_path = write_tiny_encoder(Path("encoder.onnx"))
    run_script(
        "fit_calibration.py", *corpus_arguments, "--encoder", encoder_path, "--output-directory", "output", *sizes
    )
    variants = json.loads(Path("output", data.CALIBRATION_PATH.name).read_text())
    expected_variants = json.loads(data.CALIBRATION_PATH.read_text())
    assert variants.keys() == expected_variants.keys()
    for name, weights in variants.items():
        assert np.shape(weights) == np.shape(expected_variants[name])
        assert np.isfinite(weights).all()
        assert np.any(weights)


def test_fit_turns_writes_every_variant(run_script, corpus_arguments, capsys):
    sizes = ["--talks", 3, "--max-seconds", 8]
    encoder_path = write_tiny_encoder(Path("encoder.onnx"))
    run_script("fit_turns.py", *corpus_arguments, "--encoder", encoder_path, "--output-directory", "output", *sizes)
    variants = json.loads(Path("output", data.CLUSTERING_PARAMETERS_PATH.name).read_text())
    expected_variants = json.loads(data.CLUSTERING_PARAMETERS_PATH.read_text())
    assert variants.keys() == expected_variants.keys()
    for name, parameters in variants.items():
        assert parameters.keys() == expected_variants[name].keys()
    assert "nan%" not in capsys.readouterr().out


def test_make_reference_writes_the_page(run_script):
    run_script("make_reference.py", "--output", "reference.md")
    assert "## enhance\n\n`enhance(waveform, sample_rate" in Path("reference.md").read_text("utf-8")


def test_make_reference_lists_plugin_records_and_omits_internal_library_methods(run_script):
    run_script("make_reference.py", "--output", "reference.md")
    lines = Path("reference.md").read_text("utf-8").splitlines()
    assert {"## Capabilities", "## Request", "## Inference"} <= set(lines)
    library_methods = {line.removeprefix("### Library.") for line in lines if line.startswith("### Library.")}
    assert library_methods == {"load", "save", "editing", "remove"}


def test_make_voices_resamples_and_splits_the_sentences(run_script, monkeypatch):
    """Piper and its model download are mocked: each sentence is 0.1 s of noise at 22.05 kHz."""
    chunk = SimpleNamespace(audio_float_array=0.1 * make_white_noise(2205))
    synthesizer = SimpleNamespace(config=SimpleNamespace(sample_rate=22_050), synthesize=lambda sentence: [chunk])
    piper = SimpleNamespace(PiperVoice=SimpleNamespace(load=lambda model, config: synthesizer))
    monkeypatch.setitem(sys.modules, "piper", piper)
    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=lambda repository, name: name))
    run_script("make_voices.py", "--output-directory", "voices")
    paths = {path.relative_to("voices") for path in Path("voices").rglob("*.opus")}
    assert paths == {
        path.relative_to(data.DEMO_CORPUS_DIRECTORY) for path in data.DEMO_CORPUS_DIRECTORY.rglob("*.opus")
    }
    assert soundfile.info(Path("voices", min(paths))).frames == RATE // 10
