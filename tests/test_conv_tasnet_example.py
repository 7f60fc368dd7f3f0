"""The documented Conv-TasNet baseline, with a tiny untrained checkpoint."""

import csv
import math
import pickle
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch

from tests.optional import import_torchaudio

torchaudio = import_torchaudio()

REPOSITORY_ROOT = Path(__file__).parents[1]
ARCHITECTURE = {
    "enc_num_feats": 8,
    "msk_num_feats": 4,
    "msk_num_hidden_feats": 8,
    "msk_num_layers": 2,
    "msk_num_stacks": 1,
}


@pytest.fixture
def baseline_class():
    return runpy.run_path(str(REPOSITORY_ROOT / "examples/conv_tasnet.py"))["ConvTasNetBaseline"]


@pytest.fixture
def model(tmp_path):
    """A Conv-TasNet whose weights are saved as `conv_tasnet.pt`."""
    model = torchaudio.models.ConvTasNet(**ARCHITECTURE)
    torch.save(model.state_dict(), tmp_path / "conv_tasnet.pt")
    return model


def test_baseline_applies_the_checkpoint_at_its_sample_rate(baseline_class, model, tmp_path):
    mixture = torch.randn(1, 1001)
    resample = torchaudio.functional.resample
    expected = resample(model(resample(mixture, 16_000, 8000)[:, None]), 8000, 16_000)[..., :1001]
    sources = baseline_class(tmp_path / "conv_tasnet.pt", 8000, **ARCHITECTURE)(mixture, 16_000)
    assert sources.shape == (1, 2, 1001)
    torch.testing.assert_close(sources, expected)


def test_pickled_module_is_rejected(baseline_class, model, tmp_path):
    torch.save(model, tmp_path / "module.pt")
    with pytest.raises(pickle.UnpicklingError):
        baseline_class(tmp_path / "module.pt", 8000, **ARCHITECTURE)


def test_documented_command_scores_the_checkpoint(command, model, cache, monkeypatch):
    page = (REPOSITORY_ROOT / "docs/extending.md").read_text("utf-8")
    (command_line,) = re.findall(r"speechmc (evaluate [^`]*ConvTasNetBaseline[^`]*)```", page)
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "examples")
    status, _, errors = command(
        *shlex.split(command_line.replace("\\\n", "")),
        *(f"+define.tasnet.{name}={value}" for name, value in ARCHITECTURE.items()),
        *(cache, "methods=[tasnet]", "data.test_utterances=1", "data.clip_seconds=0.6", "hydra.run.dir=run"),
    )
    assert status == 0, errors
    rows = csv.DictReader(Path("run/summary.csv").read_text("utf-8-sig").splitlines())
    gains = [float(row["value"]) for row in rows if (row["method"], row["metric"]) == ("tasnet", "si_sdr_gain_db")]
    assert gains
    assert all(-math.inf < gain < 0 for gain in gains)  # random filters only distort the mixture
