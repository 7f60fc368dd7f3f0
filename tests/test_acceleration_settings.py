"""The settings `compile` and `cuda_graph`, and whole calls with them on a real GPU."""

import logging

import numpy as np
import pytest
import torch

import speechmc
from speechmc import Adapted, Autoregressive, Collapsed, PaperFilter, PaperGibbs, Settings
from speechmc.config.compose import compose_settings
from speechmc.config.evaluation import Evaluation
from speechmc.errors import SettingsError
from speechmc.evaluation.identity import compute_identity, describe_changes
from tests.helpers import RATE, SPEAKER_NAMES, add_noise, compute_si_sdr_gain, load_speech

MODES = {
    "auto": {},
    "replayed": {"compile": False, "cuda_graph": True},
    "compiled": {"compile": True, "cuda_graph": True},
}
EAGER_MODE = {"compile": False, "cuda_graph": False}
for_each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@pytest.mark.parametrize("name", ["compile", "cuda_graph"])
def test_modes_are_auto_true_or_false(name):
    modes = [getattr(compose_settings([f"{name}={text}"]), name) for text in ("auto", "true", "false")]
    assert modes == ["auto", True, False]
    with pytest.raises(SettingsError, match=f"{name} must be auto, true or false, not 'always'"):
        compose_settings([f"{name}=always"])


def test_sweep_may_be_resumed_with_other_modes():
    changed = Evaluation(compile=True, cuda_graph=False, sampler=Collapsed(cuda_graph=True))
    assert describe_changes(compute_identity(Evaluation(), None), compute_identity(changed, None)) == []


def assert_repeatable_without_fallback(estimate_speech, mode, caplog):
    """Assert that `estimate_speech(mode)` repeats, and has the eager gain. It returns the audio and the gain in dB."""
    audio, gain_db = estimate_speech(mode)
    allocated_bytes = torch.cuda.memory_allocated()
    np.testing.assert_array_equal(estimate_speech(mode)[0], audio)
    assert torch.cuda.memory_allocated() - allocated_bytes < 2**27  # a library's workspace, but no buffers of steps
    assert gain_db == pytest.approx(estimate_speech(EAGER_MODE)[1], abs=1)
    assert [
        record.getMessage()
        for record in caplog.records
        if record.levelno >= logging.WARNING and record.name.startswith("speechmc")
    ] == []


@pytest.mark.cuda
@for_each_mode
@pytest.mark.parametrize(
    "sampler", [Collapsed(chains=8, sweeps=64), Autoregressive(), PaperGibbs()], ids=["collapsed", "ar", "paper"]
)
def test_enhancement_on_cuda_repeats_and_matches_eager_mode(library, caplog, sampler, mode):
    targets = [load_speech(name) for name in SPEAKER_NAMES]
    clips = [add_noise(target, 5) for target in targets]

    def enhance_clips(mode):
        results = speechmc.enhance(clips, RATE, library, settings=Settings(sampler=sampler, device="cuda", **mode))
        estimates = [result.audio for result in results]
        return np.concatenate(estimates), np.mean(list(map(compute_si_sdr_gain, estimates, clips, targets)))

    assert_repeatable_without_fallback(enhance_clips, mode, caplog)


@pytest.mark.cuda
@for_each_mode
@pytest.mark.parametrize("filter_settings", [Adapted(), PaperFilter()], ids=["adapted", "paper"])
def test_separation_on_cuda_repeats_and_matches_eager_mode(library, caplog, filter_settings, mode):
    targets = [load_speech("cori", index, 2) for index in range(4)]
    mixtures = [target + load_speech("john", index + 1, 2) for index, target in enumerate(targets)]

    def separate_mixtures(mode):
        settings = Settings(filter=filter_settings, device="cuda", **mode)
        separations = speechmc.separate(mixtures, RATE, library, speakers=("cori", "john"), settings=settings)
        estimates = [separation.sources["cori"] for separation in separations]
        return np.concatenate(estimates), np.mean(list(map(compute_si_sdr_gain, estimates, mixtures, targets)))

    assert_repeatable_without_fallback(separate_mixtures, mode, caplog)
