"""What a second run into an output directory reuses, and what it computes again."""

import shutil
import sys
from pathlib import Path

import onnx
import pytest
import soundfile

from speechmc import Library
from tests.helpers import FIXTURES, load_speech, read_csv_rows, write_audio, write_tiny_encoder

RESULTS_PATH = Path("out/results.csv")
JOURNAL_PATH = Path("out/.speechmc/0.jsonl")
REUSE_MESSAGE = "Reused 1 of 1 results"
PLUGIN_SOURCE = """
import speechmc

class Sampler:
    def __init__(self, library, device):
        self.speaker_count = len(library)

    def infer(self, request, randomness):
        evidence = request.audio.new_zeros(len(request.audio), self.speaker_count)
        return speechmc.Inference(evidence=evidence, speech={gain} * request.audio)
"""


@pytest.fixture(autouse=True)
def input_file(command):
    return write_audio(Path("a.wav"), load_speech("john", 0, 1))


def test_changed_encoder_file_invalidates_the_results(command):
    arguments = "identify", "a.wav", "-l", FIXTURES / "library-v1-all-models/library.safetensors", "-o", "out"
    encoder_path = write_tiny_encoder(Path("encoder.onnx"))
    assert "Reused" not in command(*arguments, "encoder=encoder.onnx")[1]
    assert REUSE_MESSAGE in command(*arguments, "encoder=encoder.onnx")[1]
    model = onnx.load(encoder_path)
    model.graph.node[0].op_type = "Relu"
    onnx.save(model, encoder_path)
    status, output, _ = command(*arguments, "encoder=encoder.onnx")
    assert status == 0
    assert "Reused" not in output
    assert len(read_csv_rows(RESULTS_PATH)) == 1


def test_edited_plugin_invalidates_the_results(command, library_file, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("configs/sampler").mkdir(parents=True)
    Path("configs/sampler/plugin.yaml").write_text("_target_: edited_plugin.Sampler")
    overrides = "hydra.searchpath=[file://configs]", "sampler=plugin"

    def enhance_with_gain(gain):
        Path("edited_plugin.py").write_text(PLUGIN_SOURCE.format(gain=gain))
        status, output, errors = command("enhance", "a.wav", "-l", library_file, "-o", "out", *overrides)
        assert status == 0, errors
        del sys.modules["edited_plugin"]
        return output, soundfile.read("out/a.wav")[0].std()

    _, original_std = enhance_with_gain(1)
    assert REUSE_MESSAGE in enhance_with_gain(1)[0]
    output, edited_std = enhance_with_gain(0.5)
    assert "Reused" not in output
    assert edited_std < 0.75 * original_std


def test_damaged_journal_is_resumed_or_named(command):
    arguments = "enhance", "a.wav", "-o", "out"
    command(*arguments)
    journal_bytes = JOURNAL_PATH.read_bytes()
    JOURNAL_PATH.write_bytes(journal_bytes + b"\n" + bytes(4095))
    assert REUSE_MESSAGE in command(*arguments)[1]

    JOURNAL_PATH.write_bytes(journal_bytes[:-50] + bytes(50))  # the record of the reports
    status, _, errors = command(*arguments)
    assert status == 2
    assert "0.jsonl is damaged" in errors
    for name in ("results.csv", "talk_time.csv", "speakers.rttm", "config.yaml"):
        assert name in errors
        Path("out", name).unlink()
    assert REUSE_MESSAGE in command(*arguments)[1]


@pytest.mark.parametrize("options", [["--pairs", "pairs.csv"], ["--speakers", "cori", "john"]])
def test_version_1_pair_is_redone_in_place(command, library, options):
    shutil.copytree(FIXTURES / "output-v1-pairs", ".", dirs_exist_ok=True)
    original_tracks = {path: path.read_bytes() for path in Path("out").rglob("*.flac")}
    Library({name: library[name] for name in ("cori", "john")}).save("lib")
    assert (
        command("separate", "in", "-l", "lib", "-o", "out", *options, "output_format=flac", "filter.particles=16")[0]
        == 0
    )
    assert [row["file"] for row in read_csv_rows(RESULTS_PATH)] == ["mix.flac"]
    assert set(Path("out").rglob("*.flac")) == set(original_tracks)
    assert all(path.read_bytes() != content for path, content in original_tracks.items())
