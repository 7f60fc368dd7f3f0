"""Validation of what a baseline returns."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from speechmc import Turn
from speechmc.batching.transfers import HOST
from speechmc.errors import SettingsError
from speechmc.evaluation.baselines import Baseline
from speechmc.evaluation.corpus import Clip
from speechmc.evaluation.trials import Condition, MixedBatch, Trial
from tests.helpers import RATE

WAVEFORM = np.full(RATE, 0.5, np.float32)
ALWAYS_INVALID_OUTPUTS = {
    "none": None,
    "waveform-and-rate": (WAVEFORM, RATE),
    "tensor-and-rate": (torch.from_numpy(WAVEFORM), RATE),
    "empty-dict": {},
    "nan": math.nan,
    "nan-waveform": WAVEFORM * math.nan,
    "nan-probability": {"cori": math.nan},
    "dict-of-arrays": {"cori": WAVEFORM},
    "unknown-name": "nobody",
    "nan-turn": [(0, math.nan, "a")],
    "reversed-turn": [(2, 1, "a")],
    "turn-without-label": [(0, 1)],
}


@pytest.fixture
def predict_outputs(library):
    """A function that returns the predictions of a baseline that returns `outputs`, one per trial."""

    def predict(task, *outputs, true_speaker="cori"):
        remaining_outputs = iter(outputs)
        baseline = Baseline("x", partial(lambda waveform, rate: next(remaining_outputs)), task, library, HOST)
        clip = Clip(Path("a.wav"), true_speaker, enrolled=bool(true_speaker))
        trial = Trial(0, 0, (clip,), Condition("white", 0.0, None, "none"))
        audio = torch.from_numpy(WAVEFORM).expand(len(outputs), -1)
        sources = audio[:, None].expand(-1, 2 if task == "separate" else 1, -1)
        return baseline.predict_batch([trial] * len(outputs), MixedBatch(audio, sources, [RATE] * len(outputs)))

    return predict


@pytest.mark.parametrize("task", ["enhance", "identify", "separate", "converse"])
@pytest.mark.parametrize("kind", ALWAYS_INVALID_OUTPUTS)
def test_invalid_output_gives_one_line_that_names_the_baseline(predict_outputs, task, kind):
    with pytest.raises(SettingsError, match=r"\Adefine\.x .{10,200}\Z"):
        predict_outputs(task, ALWAYS_INVALID_OUTPUTS[kind])


@pytest.mark.parametrize("outputs", [(WAVEFORM, None), (WAVEFORM, "cori"), ("cori", WAVEFORM), ("cori", None)])
def test_every_output_of_a_batch_is_validated(predict_outputs, outputs):
    with pytest.raises(SettingsError, match=r"define\.x must return"):
        predict_outputs("enhance", *outputs)


def test_name_is_rejected_if_the_corpus_has_no_speakers(predict_outputs):
    with pytest.raises(SettingsError, match=r"define\.x must return samples .* got 'cori'"):
        predict_outputs("enhance", "cori", true_speaker="")


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, lambda array: torch.from_numpy(array)[None]])
def test_separator_may_return_a_tuple(predict_outputs, convert):
    estimates = predict_outputs("separate", (convert(WAVEFORM), convert(-WAVEFORM))).estimates
    np.testing.assert_array_equal(estimates, [[WAVEFORM, -WAVEFORM]])


def test_diarizer_may_return_no_turns_or_numeric_labels(predict_outputs):
    assert predict_outputs("converse", [], [(0, 1, 7)]).turns == [[], [Turn(0, 1, "7")]]


def test_identifier_may_return_log_probabilities(predict_outputs):
    predictions = predict_outputs("identify", {"cori": -math.inf, "john": torch.tensor(0.0)})
    assert predictions.identifications == [{"closest": "john"}]
