"""An ONNX encoder either works, or is rejected with one line before anything is written."""

import hashlib
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import speechmc
from speechmc import Library, Settings
from speechmc.dsp.steps import STEP_SAMPLES
from speechmc.errors import SettingsError, SetupError
from speechmc.speakers.encoder import Encoder, Gallery, encode_steps, load_gallery
from speechmc.speakers.onnx_encoder import OnnxModel
from speechmc.speakers.pretrained import fingerprint_encoder, open_encoder
from tests.helpers import RATE, load_speech, write_audio

CPU = torch.device("cpu")
SIGNATURE = "(float[B, T, 80] x) => (float[B, 80] y)"
POOLING = "y = ReduceL1<axes = [1], keepdims = 0>(x)"
MAX_POOLING = "y = ReduceMax<axes = [1], keepdims = 0>(x)"
WAVEFORMS = torch.randn(5, 8000, generator=torch.Generator().manual_seed(0))


def write_model(path, signature=SIGNATURE, body=POOLING):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> model {signature} {{ {body} }}'), path)
    return path


def open_model(setting):
    return open_encoder(setting, Library(), CPU)


@pytest.mark.parametrize(
    ("signature", "tolerance"),
    [
        ("(float16[B, T, 80] x) => (float16[B, 80] y)", 1e-3),
        ("(double[B, T, 80] x) => (double[B, 80] y)", 1e-6),
        ("(float[1, T, 80] x) => (float[1, 80] y)", 1e-6),
        ("(float[3, T, 80] x) => (float[3, 80] y)", 1e-6),
        ("(float[8, T, 80] x) => (float[8, 80] y)", 1e-6),
    ],
)
def test_precision_and_fixed_batch_do_not_change_embeddings(tmp_path, signature, tolerance):
    expected = open_model(write_model(tmp_path / "reference.onnx", body=MAX_POOLING))(WAVEFORMS)
    actual = open_model(write_model(tmp_path / "variant.onnx", signature, MAX_POOLING))(WAVEFORMS)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


INVALID_MODELS = {
    "enhancer": ("(float[B, T] x) => (float[B, T] y)", "y = Identity(x)", "depends on the input length"),
    "frame features": ("(float[B, T, 80] x) => (float[B, T, 80] y)", "y = Abs(x)", "depends on the input length"),
    "detector": ("(float[B, T] x) => (float[B, 1] y)", "y = ReduceMax<axes = [1]>(x)", "is a scalar"),
    "vector output": ("(float[B, T] x) => (float[B] y)", MAX_POOLING, "must return (batch, dimension)"),
    "constant": (SIGNATURE, "zero = Sub(x, x) y = ReduceMax<axes = [1], keepdims = 0>(zero)", "ignores the input"),
    "NaN": (SIGNATURE, "root = Sqrt(x) y = ReduceMean<axes = [1], keepdims = 0>(root)", "NaN"),
    "token input": ("(int64[B, T] x) => (float[B, T] y)", "y = Cast<to = 1>(x)", "tensor(int64)"),
    "label output": ("(float[B, T, 80] x) => (int64[B, 1, 80] y)", "y = ArgMax<axis = 1>(x)", "tensor(int64)"),
    "image input": ("(float[B, 3, H, W] x) => (float[B, 3, H, W] y)", "y = Abs(x)", "must take one input"),
    "no input": ("() => (float[2] y)", "y = Constant<value = float[2] {1, 2}>()", "must take one input"),
    "runtime failure": (
        "(float[B, T] x) => (float[1, 7] y)",
        "shape = Constant<value = int64[2] {1, 7}>() y = Reshape(x, shape)",
        "fails on an input of shape",
    ),
    # The test signals have under 200 frames, and the enrollment segments have more.
    "NaN on long input": (
        SIGNATURE,
        """shape = Shape(x) sizes = Cast<to = 1>(shape) max_size = ReduceMax(sizes)
        limit = Constant<value = float {200}>() margin = Sub(limit, max_size) scale = Sqrt(margin)
        pooled = ReduceL1<axes = [1], keepdims = 0>(x) y = Mul(pooled, scale)""",
        "NaN or infinity for the enrollment speech",
    ),
}


@pytest.mark.parametrize("name", INVALID_MODELS)
def test_invalid_model_leaves_library_unchanged(command, library_file, name):
    signature, body, message = INVALID_MODELS[name]
    write_model("model.onnx", signature, body)
    shutil.copy(library_file, "library")
    write_audio(Path("a.wav"), load_speech("john", 2, 5))
    status, _, errors = command("enroll", "a.wav", "--name", "lee", "-l", "library", "encoder=model.onnx")
    assert status == 2
    (error_line,) = errors.splitlines()
    assert message in error_line
    assert Path("library").read_bytes() == library_file.read_bytes()


def test_onnxruntime_prints_nothing_when_a_model_fails(tmp_path, capfd):
    with pytest.raises(SettingsError, match="Reshape"):
        open_model(write_model(tmp_path / "model.onnx", *INVALID_MODELS["runtime failure"][:2]))
    assert capfd.readouterr().err == ""


def test_steps_average_their_windows_and_skip_nan():
    def embed_sign(waveforms):  # NaN for digital silence
        mean = waveforms.mean(1, keepdim=True)
        return torch.cat([mean.relu(), (-mean).relu()], 1) / mean.abs()

    step_values = torch.tensor([[1.0] * 9 + [0.0] * 12 + [-1.0] * 9, [-1.0] * 30])
    audio = step_values.repeat_interleave(STEP_SAMPLES, 1)
    gallery = Gallery(torch.zeros(2), torch.eye(2), 0.0, 1.0, 1.0, 0.0)
    embeddings = encode_steps(Encoder(embed_sign, None), gallery, audio, [30 * STEP_SAMPLES, 4 * STEP_SAMPLES], 30)
    assert embeddings[0, [0, 10, 15, 29]].tolist() == [[1, 0], [1, 0], [0, 0], [0, 1]]
    assert embeddings[1, [0, 3, 29]].tolist() == [[0, 1], [0, 1], [0, 0]]


def test_out_of_memory_halves_the_batch(library_file, tmp_path, monkeypatch):
    library = Library.load(library_file)
    settings = Settings(device="cpu", encoder=write_model(tmp_path / "model.onnx"))
    clips = [load_speech("john", index, 1) for index in range(2)]
    expected = speechmc.identify(clips, RATE, library, settings=settings)
    run_session = onnxruntime.InferenceSession.run
    batch_sizes = []

    def run_with_memory_limit(session, output_names, inputs):
        batch_sizes.append(len(inputs["x"]))
        if batch_sizes[-1] > 1:
            raise Fail("bfc_arena.cc: Failed to allocate memory for requested buffer of size 1048576")
        return run_session(session, output_names, inputs)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run_with_memory_limit)
    results = speechmc.identify(clips, RATE, library, settings=settings)
    assert batch_sizes == [2, 1, 1]
    assert [result.closest for result in results] == [result.closest for result in expected]


@pytest.mark.parametrize(("device", "warning_count"), [("cpu", 0), ("cuda:0", 1)])
def test_cpu_build_warns_on_cuda(tmp_path, monkeypatch, caplog, device, warning_count):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    OnnxModel(write_model(tmp_path / "model.onnx"), torch.device(device))
    assert caplog.text.count("onnxruntime-gpu") == warning_count


def test_cuda_provider_uses_heuristic_convolution_search(tmp_path, monkeypatch):
    create_session = onnxruntime.InferenceSession
    requested_providers = []

    def create_cpu_session(path, options, providers):
        requested_providers.extend(providers)
        return create_session(path, options, ["CPUExecutionProvider"])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_cpu_session)
    OnnxModel(write_model(tmp_path / "model.onnx"), torch.device("cuda:1"))
    assert requested_providers[0] == ("CUDAExecutionProvider", {"device_id": 1, "cudnn_conv_algo_search": "HEURISTIC"})


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_refused_download_shows_its_cause(monkeypatch, is_wrapped):
    def refuse_download(*arguments, **options):
        http_error = OSError("403 Forbidden.\nThe repository is gated.")
        if is_wrapped:
            raise FileNotFoundError("not in the local cache") from http_error
        raise http_error

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=refuse_download))
    with pytest.raises(SetupError, match=r"403 Forbidden\. The repository is gated"):
        open_model("wespeaker")


def test_fingerprint_identifies_the_weights(tmp_path):
    path = write_model(tmp_path / "model.onnx")
    assert [fingerprint_encoder(setting) for setting in (None, "none", torch.abs)] == [None, None, None]
    assert fingerprint_encoder("wespeaker") == "wespeaker"
    assert fingerprint_encoder(str(path)) == hashlib.sha256(path.read_bytes()).hexdigest()
    fingerprints = {fingerprint_encoder(path)}
    for external_weights in (b"old", b"new"):
        (tmp_path / "model.onnx.data").write_bytes(external_weights)
        fingerprints.add(fingerprint_encoder(path))
    assert len(fingerprints) == 3


def test_changed_file_with_same_size_and_timestamp_is_refitted(library_file, tmp_path):
    library = Library.load(library_file)
    path = write_model(tmp_path / "model.onnx")
    old_stat = path.stat()
    old_gallery = load_gallery(open_model(path), library, CPU)
    library.save(tmp_path / "library")

    write_model(path, body=POOLING.replace("L1", "L2"))
    os.utime(path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    assert path.stat().st_size == old_stat.st_size
    expected = load_gallery(open_model(shutil.copy(path, tmp_path / "copy.onnx")), Library.load(library_file), CPU)
    assert not torch.allclose(expected.centroids, old_gallery.centroids)
    for stale_library in (library, Library.load(tmp_path / "library")):
        torch.testing.assert_close(load_gallery(open_model(path), stale_library, CPU).centroids, expected.centroids)
