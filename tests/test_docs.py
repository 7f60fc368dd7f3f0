"""Runs every indented command and every Python example in the docs, on small inputs."""

import doctest
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import arviz
import numpy as np
import pytest
import torch

import speechmc
from speechmc.data import DEMO_CORPUS_DIRECTORY
from tests.helpers import (
    RATE,
    SPEAKER_NAMES,
    add_noise,
    load_speech,
    make_conversation,
    make_white_noise,
    write_audio,
    write_tiny_encoder,
)

REPOSITORY_ROOT = Path(__file__).parents[1]
# Holds README.md, docs/ and examples/. Set it to the checkout of an older release to run its examples on this code.
DOCS_ROOT = REPOSITORY_ROOT
PAGE_PATHS = {path.name: path for path in (DOCS_ROOT / "README.md", *sorted(DOCS_ROOT.glob("docs/*.md")))}
PAGES = {name: path.read_text("utf-8") for name, path in PAGE_PATHS.items()}

COMMAND_PATTERN = re.compile(r"^    (?!pip )(.*\bspeechmc [a-z]+\b.*)", re.MULTILINE)
CORPUS_PLACEHOLDER_PATTERN = re.compile(r"(?<==)(CORPUS|SITTINGS|LIBRISPEECH|GRID)$")
LINK_PATTERN = re.compile(r"\]\(([^)#:]*)#?([^)]*)\)")
# Commands with these substrings need optional dependencies, or are run by other tests.
SKIPPED_COMMAND_MARKERS = ("hydra/launcher=slurm", "speechmc demo", "peers.")
SMALL_SWEEP_OVERRIDES = (
    "data.test_utterances=1",
    "data.clip_seconds=0.6",
    "data.talks=1",
    "data.talk_seconds=8",
    "data.speakers=[]",
    "repeats=1",
    "filter.particles=16",
    "pesq=false",
)


def find_code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def parse_arguments(command_line):
    """Return the arguments after `speechmc`, with the bundled corpus in each corpus placeholder.

    A launcher prefix is dropped; other tests cover torchrun.
    """
    tokens = shlex.split(command_line, comments=True)
    arguments = tokens[tokens.index("speechmc") + 1 :]
    return [CORPUS_PLACEHOLDER_PATTERN.sub(str(DEMO_CORPUS_DIRECTORY), argument) for argument in arguments]


def list_anchors(markdown):
    headings = re.findall(r"#+ (.*)", markdown)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.fixture(scope="module")
def example_library(library):
    """A library with the speaker names that the docs use."""
    return speechmc.Library({"ana": library["cori"], "ben": library["john"]})


@pytest.fixture
def example_files(example_library, command, monkeypatch):
    """Create the files that the docs refer to, in the working directory of `command`."""
    example_library.save("voices.safetensors")
    clean = load_speech("john", 0, 1)
    interferer = load_speech("cori", 1, 1)
    noisy = add_noise(clean)
    waveforms = {
        "recordings/a.wav": noisy,
        "noisy.wav": noisy,
        "meeting.wav": sum(make_conversation(SPEAKER_NAMES, 10).tracks.values()),
        "speakers/ana/a.wav": load_speech("cori", 2, 5),
        "NOISE/hum.wav": 0.1 * make_white_noise(RATE),
        "NOISY/a.wav": noisy,
        "CLEAN/a.wav": clean,
        "MIX/a.wav": clean + interferer,
        "S1/a.wav": clean,
        "S2/a.wav": interferer,
    }
    for path, waveform in waveforms.items():
        write_audio(Path(path), waveform)
    Path("labels.txt").write_text("0\t9\tlee\n")
    Path("ALL.rttm").write_text("SPEAKER a 1 0 1 <NA> <NA> ben <NA> <NA>\n")
    Path("prior.csv").write_text("file,speaker,probability\na.wav,ben,0.9\n")
    Path("pairs.csv").write_text("file,speaker_a,speaker_b\na.wav,ana,ben\n")
    Path("mine.py").write_text(find_code_blocks("extending.md")[0])
    write_tiny_encoder(Path("model.onnx"))

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.syspath_prepend(DOCS_ROOT / "examples")
    monkeypatch.delitem(sys.modules, "mine", raising=False)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if COMMAND_PATTERN.search(text)])
@pytest.mark.usefixtures("without_figures")  # the sweep tests cover the figures
def test_documented_commands_succeed(example_files, command, cache, page):
    for command_line in COMMAND_PATTERN.findall(PAGES[page]):
        if any(marker in command_line for marker in SKIPPED_COMMAND_MARKERS):
            continue
        arguments = parse_arguments(command_line)
        if arguments[0] == "evaluate":
            arguments += [cache, *SMALL_SWEEP_OVERRIDES]
        if "|" in arguments:
            process = subprocess.run(
                [sys.executable, "-m", "speechmc", *arguments[: arguments.index("|")]],
                input=Path("noisy.wav").read_bytes(),
                capture_output=True,
                check=True,
            )
            assert process.stdout.startswith(b"RIFF")
            assert len(process.stdout) > 2 * RATE
        else:
            status, _, stderr = command(*arguments)
            assert status == 0, (command_line, stderr)


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)])
def test_python_examples_run(example_files, example_library, page):
    ones = torch.ones(2, dtype=torch.float64)
    predefined = {
        "speechmc": speechmc,
        "np": np,
        "arviz": arviz,
        "library": example_library,
        "sample_rate": RATE,
        "waveform": add_noise(load_speech("john", 0, 1)),
        "frames": ones[:, None] * torch.arange(64).sin(),
        "coefficients": ones[:, None] * 0.5,
        "innovation_precision": ones,
        "noise_precision": ones,
    }
    namespace = dict(predefined)
    for code in find_code_blocks(page):
        exec(code, namespace)
    assert namespace.keys() - predefined.keys() > {"__builtins__"}


def test_reference_doctests_pass(example_library):
    ana = load_speech("cori", 0, 5)
    ben = load_speech("john", 0, 5)
    namespace = {
        "speechmc": speechmc,
        "np": np,
        "library": example_library,
        "ana": ana,
        "ben": ben,
        "noisy": add_noise(load_speech("john", 4), 20),
        "mixture": ana[:RATE] + ben[:RATE],
    }
    code_blocks = find_code_blocks("reference.md", "pycon")
    assert len(code_blocks) >= 5
    for code in code_blocks:
        example = doctest.DocTestParser().get_doctest(code, namespace, name="reference.md", filename="", lineno=0)
        assert doctest.DocTestRunner().run(example).failed == 0


def test_reference_matches_the_docstrings(monkeypatch, tmp_path):
    script_path = str(REPOSITORY_ROOT / "scripts/make_reference.py")
    output_path = tmp_path / "reference.md"
    monkeypatch.setattr(sys, "argv", [script_path, "--output", str(output_path)])
    runpy.run_path(script_path, run_name="__main__")
    assert (REPOSITORY_ROOT / "docs/reference.md").read_text("utf-8") == output_path.read_text("utf-8")


def test_relative_links_and_anchors_resolve():
    for page, page_path in PAGE_PATHS.items():
        for link_path, anchor in LINK_PATTERN.findall(PAGES[page]):
            target_path = page_path.parent / link_path if link_path else page_path
            assert target_path.is_file(), (page, link_path)
            if anchor:
                assert anchor in list_anchors(target_path.read_text("utf-8")), (page, link_path, anchor)
