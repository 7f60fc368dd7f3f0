"""The jobs that run speechmc."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, TypeVar

import ar_frames
import numpy as np
import torch
from common import CLIP_SECONDS, BenchmarkData, compute_mean_si_sdr, get_duration

import speechmc
from device_suite.cases import DIARIZATION, MIXED_LENGTHS, Case, Mode
from device_suite.job import Job, Score
from speechmc import Adapted, Autoregressive, Collapsed, MaximumLikelihood, PaperFilter, PaperGibbs, Result, Settings
from speechmc.audio.stream import Samples
from speechmc.config.evaluation import Evaluation
from speechmc.dsp.stft import RATE
from speechmc.evaluation.corpus import read_mono
from speechmc.evaluation.sweep import run_sweep
from speechmc.evaluation.trials import ClipTrials
from speechmc.pipeline.processes import ProcessGroup
from speechmc.pipeline.tables import read_table

ItemT = TypeVar("ItemT")

SCORED_FILE_COUNT = 8
_DISTINCT_FILE_COUNT = 64  # a larger batch repeats them
_MIN_ESS_SWEEPS = 64  # the ESS of shorter chains is mostly estimation error
_CONVERSATION_SPEAKER_COUNT = 3
_WHOLE_UTTERANCE_SECONDS = 30.0  # as the clip length, it leaves each utterance at its own
_ENROLLMENT_FILES_PER_SPEAKER = 24

_SAMPLERS: dict[str, Callable[..., Any]] = {
    "collapsed": Collapsed,
    "ar": Autoregressive,
    "paper sampler": PaperGibbs,
    "ml": MaximumLikelihood,
}
_FILTERS: dict[str, Callable[..., Any]] = {"adapted": Adapted, "paper filter": PaperFilter}


def make_settings(case: Case) -> Settings:
    """Return the default settings with the method, the device and the mode of `case`."""
    settings = Settings(device=case.device)
    if case.mode is not Mode.AUTO:
        settings = replace(settings, compile=case.mode.compiles, cuda_graph=case.mode.replays)
    method = case.workload.method
    if method in _SAMPLERS:
        return replace(settings, sampler=_SAMPLERS[method](**case.workload.parameters))
    if method in _FILTERS:
        return replace(settings, filter=_FILTERS[method](**case.workload.parameters))
    return settings


def make_job(case: Case, data: BenchmarkData) -> Job:
    """Return the job of `case`, on inputs from `data`."""
    return _JOB_FACTORIES[case.workload.method](data, make_settings(case), case.size)


def make_clips(data: BenchmarkData, file_count: int) -> tuple[list[Samples], list[Samples]]:
    """Return `file_count` noisy clips, and the clean speech of those that are scored."""
    _, noisy, clean = data.make_trials(min(file_count, _DISTINCT_FILE_COUNT))
    return _repeat_items(noisy, file_count), clean[:SCORED_FILE_COUNT]


def _repeat_items(items: Sequence[ItemT], count: int) -> list[ItemT]:
    return list(islice(cycle(items), count))


def _sum_least_ess(results: Sequence[Result]) -> float:
    least_values = [min(item.ess for item in result.diagnostics.values()) for result in results if result.diagnostics]
    return float(np.nansum(least_values))


def _make_enhancement_job(data: BenchmarkData, settings: Settings, file_count: int) -> Job:
    noisy, clean = make_clips(data, file_count)

    def score_results(results: list[Result]) -> Score:
        si_sdr_db = compute_mean_si_sdr([result.audio for result in results], clean)
        ess = _sum_least_ess(results) if settings.sampler.sweep_count >= _MIN_ESS_SWEEPS else None
        return Score(get_duration(noisy), si_sdr_db, ess)

    return Job(partial(speechmc.enhance, noisy, RATE, data.library, settings=settings), score_results)


def _make_identification_job(data: BenchmarkData, settings: Settings, file_count: int, *, draws: bool = False) -> Job:
    noisy, _ = make_clips(data, file_count)
    identify_clips = partial(speechmc.identify, noisy, RATE, data.library, draws=draws, settings=settings)
    return Job(
        identify_clips, lambda results: Score(get_duration(noisy), ess=_sum_least_ess(results) if draws else None)
    )


def _make_separation_job(data: BenchmarkData, settings: Settings, file_count: int) -> Job:
    speaker_pairs, mixtures, sources = data.make_mixtures(min(file_count, _DISTINCT_FILE_COUNT))
    speaker_pairs = _repeat_items(speaker_pairs, file_count)
    mixtures = _repeat_items(mixtures, file_count)

    def score_separations(separations: list[speechmc.Separation]) -> Score:
        estimates = [np.stack(list(separation.sources.values())) for separation in separations[:SCORED_FILE_COUNT]]
        return Score(get_duration(mixtures), compute_mean_si_sdr(estimates, sources))

    separate_pairs = partial(speechmc.separate, mixtures, RATE, data.library, speakers=speaker_pairs, settings=settings)
    return Job(separate_pairs, score_separations)


def _make_diarization_job(data: BenchmarkData, settings: Settings, minutes: int) -> Job:
    conversation, _ = data.make_conversation(_CONVERSATION_SPEAKER_COUNT)
    recording = np.resize(conversation, 60 * minutes * RATE)
    diarize_recording = partial(speechmc.identify, recording, RATE, data.library, settings=settings)
    return Job(diarize_recording, lambda _: Score(get_duration([recording])))


def _make_enrollment_job(data: BenchmarkData, settings: Settings, file_count: int) -> Job:
    speech = [np.concatenate([read_mono(path).numpy() for path in paths]) for paths in data.corpus.enrollment.values()]
    speaker_count = math.ceil(file_count / _ENROLLMENT_FILES_PER_SPEAKER)
    length = round(_ENROLLMENT_FILES_PER_SPEAKER * CLIP_SECONDS * RATE)
    speakers = {str(index): waveform[:length] for index, waveform in enumerate(_repeat_items(speech, speaker_count))}
    enroll_speakers = partial(speechmc.enroll, speakers, sample_rate=RATE, settings=settings)
    return Job(enroll_speakers, lambda _: Score(get_duration(list(speakers.values()))))


def _make_source_draw_job(data: BenchmarkData, settings: Settings, file_count: int) -> Job:
    noisy, _ = make_clips(data, file_count)
    frames, coefficients = (values.to(settings.device, torch.float32) for values in ar_frames.split_into_frames(noisy))
    draw_frames = partial(ar_frames.draw_with_speechmc, frames, coefficients, is_random=True)
    return Job(draw_frames, lambda _: Score(frames.numel() / RATE))


def _make_sweep_job(
    data: BenchmarkData,
    settings: Settings,
    trial_count: int,
    *,
    task: str,
    method: str,
    clip_seconds: float = CLIP_SECONDS,
) -> Job:
    """Run `speechmc evaluate` from mixing to figures, with the least number of repeats that gives `trial_count`."""
    data_settings = replace(data.settings, clip_seconds=clip_seconds)
    evaluation = Evaluation(**vars(settings), data=data_settings, task=task, methods=[method], snrs=[0.0, 10.0])
    repeats = math.ceil(trial_count / len(ClipTrials(evaluation, data.corpus)))

    def evaluate_trials(sweep_settings: Evaluation) -> tempfile.TemporaryDirectory[str]:
        output_directory = tempfile.TemporaryDirectory()
        run_sweep(sweep_settings, Path(output_directory.name), ProcessGroup())
        return output_directory

    def score_sweep(output_directory: tempfile.TemporaryDirectory[str]) -> Score:
        with output_directory as path:
            rows = read_table(Path(path, "trials.csv"))
            return Score(sum(float(row["audio_seconds"]) for row in rows if row["method"] == method))

    minimal_evaluation = replace(evaluation, data=replace(data_settings, test_utterances=1))
    return Job(
        run=partial(evaluate_trials, replace(evaluation, repeats=repeats)),
        score_output=score_sweep,
        run_minimal=lambda: evaluate_trials(minimal_evaluation).cleanup(),
    )


_JOB_FACTORIES: dict[str, Callable[[BenchmarkData, Settings, int], Job]] = {
    "collapsed": _make_enhancement_job,
    "ar": _make_enhancement_job,
    "paper sampler": _make_enhancement_job,
    "ml": _make_identification_job,
    "identify": _make_identification_job,
    "converged draws": partial(_make_identification_job, draws=True),
    "adapted": _make_separation_job,
    "paper filter": _make_separation_job,
    DIARIZATION: _make_diarization_job,
    MIXED_LENGTHS: partial(_make_sweep_job, task="enhance", method="collapsed", clip_seconds=_WHOLE_UTTERANCE_SECONDS),
    "enroll": _make_enrollment_job,
    "AR draws": _make_source_draw_job,
    "evaluate enhance": partial(_make_sweep_job, task="enhance", method="collapsed"),
    "evaluate separate": partial(_make_sweep_job, task="separate", method="adapted"),
}
