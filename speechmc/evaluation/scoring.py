"""Scoring a batch: one row of trials.csv per trial and method."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from speechmc.batching.precision import use_inference_precision
from speechmc.batching.transfers import make_length_mask
from speechmc.config.evaluation import Evaluation
from speechmc.dsp.stft import RATE
from speechmc.evaluation import metrics
from speechmc.evaluation.conversations import compute_diarization_errors
from speechmc.evaluation.method_selection import INPUT_METHOD
from speechmc.evaluation.methods import Method, Predictions
from speechmc.evaluation.stoi import stoi
from speechmc.evaluation.trials import MixedBatch, Trial
from speechmc.pipeline.output_directory import Row
from speechmc.results import Result, Turn

COLUMNS = (
    *("trial", "method", "noise", "snr_db", "ratio_db", "file", "truth", "enrolled", "other_file", "other_truth"),
    *("closest", "speaker", "probability", "posterior", "output_snr_db", "si_sdr_db", "si_sdr_gain_db"),
    *("stoi", "pesq", "rhat", "audio_seconds", "seconds", "channel", "coverage", "crps", "crps_ratio"),
    *("der", "missed", "false_alarm", "confused", "speech_seconds", "ess"),
)


def score_batch(
    methods: Mapping[str, Method],
    trials: Sequence[Trial],
    batch: MixedBatch,
    settings: Evaluation,
    root: Path,
    enrolled_names: Sequence[str],
) -> list[Row]:
    """Run, time and score every method on one batch.

    Args:
        methods: By name.
        trials: The speakers and the condition of each row of `batch`.
        batch: The mixtures and their references.
        settings: Selects the task and the metrics.
        root: The directory to which the file columns are relative.
        enrolled_names: The speakers whom a diarization must label by name.

    Returns:
        Rows with a subset of `COLUMNS`, ordered by trial and then by method.
    """
    device = batch.audio.device
    is_conversation = settings.task == "converse"
    trial_rows = [_describe_trial(trial, length, root, is_conversation) for trial, length in zip(trials, batch.lengths)]
    rows_by_method = []
    for name, method in methods.items():
        start_time = _get_synchronized_time(device)
        predictions = method.predict_batch(trials, batch)
        real_time_factor = (_get_synchronized_time(device) - start_time) / sum(batch.lengths) * RATE
        rows = []
        for trial_row in trial_rows:
            seconds = None if name == INPUT_METHOD else real_time_factor * trial_row["audio_seconds"]
            rows.append(trial_row | {"method": name, "seconds": seconds})
        for score_rows in _score_predictions(predictions, batch, settings, enrolled_names):
            for row, scores in zip(rows, score_rows):
                row.update(scores)
        rows_by_method.append(rows)
    return [row for rows in zip(*rows_by_method) for row in rows]


def _describe_trial(trial: Trial, length: int, root: Path, is_conversation: bool) -> Row:
    """Return the columns that do not depend on the method."""
    row: Row = {
        "trial": trial.number,
        "noise": trial.condition.noise,
        "snr_db": trial.condition.snr_db,
        "ratio_db": trial.condition.ratio_db,
        "channel": trial.condition.channel,
        "audio_seconds": length / RATE,
    }
    if is_conversation and len(trial.clips) > 1:
        row["file"] = f"talk {trial.scene}"
        row["truth"] = "; ".join(clip.speaker for clip in trial.clips)
        row["other_file"] = None
        row["other_truth"] = None
    else:
        for prefix, clip in zip(("", "other_"), trial.clips):
            row[f"{prefix}file"] = _format_relative_path(clip.path, root)
            row[f"{prefix}truth"] = clip.speaker if clip.speaker else None
    row["enrolled"] = int(trial.clips[0].enrolled)
    return row


@lru_cache(maxsize=2**15)
def _format_relative_path(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix()


def _score_predictions(
    predictions: Predictions, batch: MixedBatch, settings: Evaluation, enrolled_names: Sequence[str]
) -> Iterator[Sequence[Row]]:
    """Yield each group of columns that applies to `predictions`, with a row per trial."""
    yield predictions.identifications
    yield [{"ess": ess} for ess in predictions.ess]
    if predictions.estimates is not None and settings.task != "identify":
        with use_inference_precision(batch.audio.device):
            quality_rows = _score_waveforms(predictions, batch, settings)
        yield quality_rows
    if settings.task == "converse":
        identifies_speakers = any(isinstance(result, Result) and result.posterior for result in predictions.results)
        required_names = enrolled_names if identifies_speakers else []
        yield [
            _score_diarization(estimate, reference, required_names, settings.collar)
            for estimate, reference in zip(predictions.turns, batch.turns)
        ]


def _score_waveforms(predictions: Predictions, batch: MixedBatch, settings: Evaluation) -> list[Row]:
    """Return the quality metrics, averaged over each trial's sources and read from the device in one transfer."""
    estimates = predictions.estimates
    assert estimates is not None
    sources = batch.sources
    lengths = torch.tensor(batch.lengths, device=estimates.device)
    output_si_sdr = metrics.si_sdr(estimate=estimates, reference=sources)
    if not predictions.is_ordered:  # score the better of the two permutations
        swapped_si_sdr = metrics.si_sdr(estimate=estimates.flip(1), reference=sources)
        is_swapped = swapped_si_sdr.mean(1, keepdim=True) > output_si_sdr.mean(1, keepdim=True)
        estimates = estimates.flip(1).where(is_swapped[..., None], estimates)
        output_si_sdr = swapped_si_sdr.where(is_swapped, output_si_sdr)
    input_si_sdr = metrics.si_sdr(estimate=batch.audio[:, None], reference=sources)
    is_degraded = input_si_sdr < metrics.LIMIT_DB  # the gain is undefined for a perfect input
    columns = {  # each (trial, source)
        "output_snr_db": metrics.snr(estimate=estimates, reference=sources),
        "si_sdr_db": output_si_sdr,
        "si_sdr_gain_db": (output_si_sdr - input_si_sdr).where(is_degraded, math.nan),
    }
    if settings.stoi:
        source_lengths = lengths.repeat_interleave(sources.shape[1])
        scores = stoi(estimate=estimates.flatten(0, 1), reference=sources.flatten(0, 1), lengths=source_lengths)
        columns["stoi"] = scores.view_as(output_si_sdr)
    if predictions.draws is not None:
        valid = make_length_mask(lengths, estimates.shape[2])
        draw_scores = metrics.score_draws(
            draws=predictions.draws, estimate=estimates[:, 0], reference=sources[:, 0], valid=valid
        )
        columns |= {name: values[:, None] for name, values in draw_scores.items()}
    table = torch.stack([values.mean(1) for values in columns.values()], 1)  # (trial, column)
    rows = [dict(zip(columns, values)) for values in table.tolist()]
    if settings.pesq:
        for row, score in zip(rows, _compute_mean_pesq(estimates, sources, batch.lengths)):
            row["pesq"] = score
    return rows


def _compute_mean_pesq(estimates: Tensor, sources: Tensor, lengths: Sequence[int]) -> Iterator[float]:
    """Yield each trial's mean PESQ. `estimates` and `sources` are (trial, source, sample)."""
    for trial_estimates, trial_sources, length in zip(estimates.cpu().numpy(), sources.cpu().numpy(), lengths):
        scores = [
            metrics.pesq(estimate=estimate[:length], reference=source[:length])
            for estimate, source in zip(trial_estimates, trial_sources)
        ]
        yield math.fsum(scores) / len(trial_sources)


def _score_diarization(
    estimate: Sequence[Turn], reference: Sequence[Turn], enrolled_names: Sequence[str], collar: float
) -> Row:
    errors, _ = compute_diarization_errors(
        estimate=estimate, reference=reference, enrolled=enrolled_names, collar=collar
    )
    denominator = errors.speech if errors.speech else math.nan
    return {
        "missed": errors.missed / denominator,
        "false_alarm": errors.false_alarm / denominator,
        "confused": errors.confused / denominator,
        "der": errors.rate,
        "speech_seconds": errors.speech,
    }


def _get_synchronized_time(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
