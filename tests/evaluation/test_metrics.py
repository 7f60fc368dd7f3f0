"""Metrics and confidence intervals, against independent implementations."""

import math

import numpy as np
import pystoi
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyannote.core import Annotation, Segment, Timeline
from pyannote.metrics.diarization import DiarizationErrorRate
from scipy import stats
from statsmodels.api import OLS, WLS
from statsmodels.stats.proportion import proportion_confint
from torchmetrics.functional import audio as oracle
from torchmetrics.functional.classification import binary_calibration_error

from speechmc import Turn
from speechmc.batching.transfers import HOST, collate_tensors
from speechmc.evaluation import intervals, metrics
from speechmc.evaluation.conversations import compute_diarization_errors
from speechmc.evaluation.stoi import stoi
from tests.helpers import RATE, SPEAKER_NAMES, add_noise, filter_telephone_band, load_speech, make_white_noise

CLEAN = load_speech("john")
NOISY = 0.7 * add_noise(CLEAN)


def sample_turns(random, speakers):
    turns = []
    for speaker in speakers:
        boundaries = np.sort(random.uniform(0, 60, 8)).reshape(-1, 2)
        turns += [Turn(start, end, speaker) for start, end in boundaries]
    return turns


def make_annotation(turns):
    annotation = Annotation()
    for index, turn in enumerate(turns):
        annotation[Segment(turn.start, turn.end), index] = turn.speaker
    return annotation


def collate_waveforms(waveforms):
    return collate_tensors([torch.from_numpy(waveform) for waveform in waveforms], HOST)


def test_si_sdr_snr_and_pesq_match_torchmetrics():
    estimate = torch.from_numpy(NOISY)
    reference = torch.from_numpy(CLEAN)
    actual = [
        metrics.si_sdr(estimate=estimate, reference=reference),
        metrics.snr(estimate=estimate, reference=reference),
        metrics.pesq(estimate=NOISY, reference=CLEAN),
    ]
    expected = [
        oracle.scale_invariant_signal_distortion_ratio(estimate, reference),
        oracle.signal_noise_ratio(estimate, reference),
        oracle.perceptual_evaluation_speech_quality(estimate, reference, RATE, "wb"),
    ]
    np.testing.assert_allclose(np.array(actual, float), np.array(expected, float), atol=1e-4)


def test_pesq_of_more_than_50_utterances_is_close_to_that_of_a_few():
    utterance = np.r_[make_white_noise(RATE // 4) / 10, np.zeros(RATE // 4, np.float32)]
    reference = np.tile(utterance, 72)
    estimate = add_noise(reference, 40)
    expected = metrics.pesq(estimate=estimate[: 4 * RATE], reference=reference[: 4 * RATE])
    assert metrics.pesq(estimate=estimate, reference=reference) == pytest.approx(expected, abs=0.15)


def test_pesq_segments_are_weighted_by_their_speech(monkeypatch):
    scores = iter([1.0, 4.0])
    monkeypatch.setattr("pesq.pesq", lambda *_: next(scores))
    segments = np.full((3, 18 * RATE), 1e-4, np.float32)  # the second has only a noise floor
    segments[0, :RATE] = 1
    segments[2, : 2 * RATE] = 1
    assert metrics.pesq(estimate=segments.ravel(), reference=segments.ravel()) == pytest.approx(3)


def test_stoi_of_ragged_batch_matches_pystoi():
    references = [load_speech(name, index, 1.01 + 0.9 * index) for index, name in enumerate(SPEAKER_NAMES)]
    references.append(np.r_[CLEAN, np.zeros(RATE, np.float32), CLEAN])
    estimates = [
        add_noise(references[0], -5),
        filter_telephone_band(references[1]),
        9 * add_noise(references[2], 20),
        add_noise(references[3], 5),
    ]
    lengths = torch.tensor([len(reference) for reference in references])
    actual = stoi(estimate=collate_waveforms(estimates), reference=collate_waveforms(references), lengths=lengths)
    expected = [pystoi.stoi(reference, estimate, RATE) for reference, estimate in zip(references, estimates)]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@given(st.integers(0, 999), st.sampled_from([0, 0.1, 0.25]))
def test_diarization_errors_match_pyannote(seed, collar):
    random = np.random.default_rng(seed)
    reference = sample_turns(random, "abc")
    estimate = sample_turns(random, "wxyz")
    components = DiarizationErrorRate(2 * collar)(
        make_annotation(reference), make_annotation(estimate), uem=Timeline([Segment(-1, 61)]), detailed=True
    )
    expected = [components[name] for name in ("missed detection", "false alarm", "confusion", "total")]
    errors, _ = compute_diarization_errors(estimate=estimate, reference=reference, collar=collar)
    np.testing.assert_allclose(errors, expected, atol=1e-4)


def test_enrolled_speaker_with_anonymous_label_counts_as_confusion():
    reference = [Turn(0, 4, "ana"), Turn(4, 6, "ben")]
    estimate = [Turn(0, 4, "guest-1"), Turn(4, 6, "guest-2")]
    errors, _ = compute_diarization_errors(estimate=estimate, reference=reference, enrolled=["ana"])
    assert errors.confused == 4


def test_calibrated_gaussian_draws_have_theoretical_coverage_and_crps():
    samples = torch.randn(1, 65, 20_000, generator=torch.Generator().manual_seed(0))
    reference = samples[:, 64]
    scores = metrics.score_draws(
        draws=samples[:, :64],
        estimate=torch.zeros_like(reference),
        reference=reference,
        valid=torch.ones_like(reference, dtype=torch.bool),
    )
    assert float(scores["coverage"]) == pytest.approx(0.9 * 63 / 65, abs=0.01)
    assert float(scores["crps_ratio"]) == pytest.approx(0.5**0.5, abs=0.01)


def test_metrics_of_silent_reference_are_nan():
    assert metrics.si_sdr(estimate=torch.from_numpy(NOISY), reference=torch.zeros(len(NOISY))).isnan()
    assert stoi(estimate=torch.ones(1, RATE), reference=torch.zeros(1, RATE), lengths=torch.tensor([RATE])).isnan()
    assert math.isnan(metrics.pesq(estimate=NOISY, reference=np.zeros_like(CLEAN)))


@pytest.mark.parametrize("success_count", [0, 13, 40])
def test_proportion_interval_matches_statsmodels(success_count):
    outcomes = (np.arange(40) < success_count).astype(float)
    _, low, high = intervals.estimate_proportion(outcomes, np.arange(40))
    np.testing.assert_allclose((low, high), proportion_confint(success_count, 40, method="wilson"), atol=1e-6)


def test_weighted_mean_interval_matches_statsmodels():
    random = np.random.default_rng(0)
    values = random.standard_normal(30)
    weights = random.uniform(1, 20, 30)
    clip_ids = np.arange(30) // 3
    fit = WLS(values, np.ones(30), weights).fit(cov_type="cluster", cov_kwds={"groups": clip_ids}, use_t=True)
    np.testing.assert_allclose(intervals.estimate_mean(values, clip_ids, weights), [*fit.params, *fit.conf_int()[0]])


def test_mean_interval_of_independent_clips_matches_scipy():
    values = np.random.default_rng(0).standard_normal(30)
    _, low, high = intervals.estimate_mean(values, np.arange(30))
    np.testing.assert_allclose((low, high), stats.ttest_1samp(values, 0).confidence_interval())


def test_mean_interval_of_repeated_clips_matches_statsmodels():
    values = np.random.default_rng(0).standard_normal(30)
    clip_ids = np.arange(30) % 7
    regression = OLS(values, np.ones(30)).fit(cov_type="cluster", cov_kwds={"groups": clip_ids}, use_t=True)
    _, low, high = intervals.estimate_mean(values, clip_ids)
    np.testing.assert_allclose((low, high), regression.conf_int()[0])


def test_calibration_error_matches_torchmetrics():
    # A stratified sample in which a prediction of probability p is correct with the frequency p ** 2.
    probability = (np.arange(300) + 0.5) / 300
    correct = np.diff(np.floor(np.cumsum(probability**2)), prepend=0)
    value, low, high = intervals.estimate_calibration_error(probability, correct, np.ones(300), np.arange(300))
    expected = binary_calibration_error(torch.tensor(probability), torch.tensor(correct).bool(), 5)
    assert value == pytest.approx(float(expected))
    assert low < 1 / 6 < high < 0.3  # the mean of p - p ** 2 is 1 / 6
