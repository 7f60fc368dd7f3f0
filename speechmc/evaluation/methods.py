"""The built-in methods of a sweep. Each passes its trials to an `Engine`, like any other caller."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from speechmc.audio.stream import Chunk
from speechmc.batching.blocks import Recording, collect_results
from speechmc.batching.transfers import collate_tensors
from speechmc.config.evaluation import Evaluation
from speechmc.config.samplers import ChainSettings
from speechmc.dsp.stft import RATE
from speechmc.engine.engine import Engine
from speechmc.engine.sampling import DrawsCallback
from speechmc.evaluation.trials import MixedBatch, Trial
from speechmc.library import Library, Speaker
from speechmc.pipeline.output_directory import Row
from speechmc.results import Result, Separation, Turn
from speechmc.speakers.prior import SpeakerPrior, make_speaker_prior

_MAX_TRACED_SWEEPS = 500  # unless the settings give a length or a target, so that an example cannot stall a sweep


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """A method's output for a batch of trials. A field that keeps its default gets no metrics."""

    estimates: Tensor | None = None  # (trial, source, sample), on the device
    is_ordered: bool = True  # whether `estimates` follows the order of the references
    draws: Tensor | None = None  # (trial, draw, sample)
    identifications: Sequence[Row] = ()  # the columns closest, speaker, probability, posterior and rhat, or a subset
    ess: Sequence[float | None] = ()  # of each trial: the least of the monitored quantities, or a filter's mean
    turns: Sequence[list[Turn]] = ()  # for task=converse
    results: Sequence[Result | Separation] = field(default=(), repr=False)  # of the engine; a baseline has none


class Method(Protocol):
    """A system that a sweep evaluates."""

    def predict_batch(
        self, trials: Sequence[Trial], batch: MixedBatch, trace: DrawsCallback | None = None
    ) -> Predictions:
        """Process a batch.

        Args:
            trials: The speakers and the condition of each row of `batch`.
            batch: The mixtures and their references.
            trace: If set, the results keep their draws and histories, and it receives those of unfinished chains.
        """


class UnprocessedMethod:
    """Returns the mixture as the estimate of every source."""

    def predict_batch(
        self, trials: Sequence[Trial], batch: MixedBatch, trace: DrawsCallback | None = None
    ) -> Predictions:
        """See `Method.predict_batch`."""
        return Predictions(estimates=batch.audio[:, None].expand_as(batch.sources))


class JointMethod:
    """Identifies the speaker, and enhances in the same inference.

    Args:
        library: The enrolled speakers. If it is empty, the method always enhances, with the generic speaker model.
        settings: Selects the sampler.
        enhance: Whether to enhance, if the sampler can.
    """

    def __init__(self, library: Library, settings: Evaluation, *, enhance: bool) -> None:
        self.engine = Engine(library, settings)
        self.prior = make_speaker_prior(library, settings.stranger_prior)
        capabilities = self.engine.capabilities
        self.enhances = not library or (enhance and capabilities.enhances)
        self.draw_count = settings.samples if enhance and capabilities.draws_waveforms else 0

    def predict_batch(
        self, trials: Sequence[Trial], batch: MixedBatch, trace: DrawsCallback | None = None
    ) -> Predictions:
        """See `Method.predict_batch`."""
        engine = _make_tracing_engine(self.engine, trace) if trace else self.engine
        recordings = _make_recordings(batch, [self.prior] * len(trials))
        events = engine.enhance(recordings, self.draw_count) if self.enhances else engine.identify(recordings)
        results, tracks = zip(*collect_results(events))
        identifications = [_describe_identification(result, trial) for result, trial in zip(results, trials)]
        ess = [min((diagnostic.ess for diagnostic in result.diagnostics.values()), default=None) for result in results]
        if not self.enhances:
            return Predictions(identifications=identifications, ess=ess, results=results)
        waveforms = collate_tensors(tracks, batch.audio.device)[:, :, 0]  # (trial, 1 + draw, sample)
        return Predictions(
            estimates=waveforms[:, :1],
            draws=waveforms[:, 1:] if self.draw_count else None,
            identifications=identifications,
            ess=ess,
            results=results,
        )


class CascadeMethod:
    """Enhances with the generic speaker model, and then identifies: the baseline for joint inference."""

    def __init__(self, library: Library, settings: Evaluation) -> None:
        self.enhancer = JointMethod(Library(), settings, enhance=False)
        self.identifier = JointMethod(library, settings, enhance=False)

    def predict_batch(
        self, trials: Sequence[Trial], batch: MixedBatch, trace: DrawsCallback | None = None
    ) -> Predictions:
        """See `Method.predict_batch`. It is a baseline, so `trace` is ignored."""
        enhanced = self.enhancer.predict_batch(trials, batch).estimates
        assert enhanced is not None
        predictions = self.identifier.predict_batch(trials, batch._replace(audio=enhanced[:, 0]))
        return replace(predictions, estimates=enhanced, results=())


class SeparationMethod:
    """Separates two speakers. The prior has their names if the trial does, and otherwise only their count."""

    def __init__(self, library: Library, settings: Evaluation) -> None:
        self.engine = Engine(library, settings, trace=settings.particle_ess)

    def predict_batch(
        self, trials: Sequence[Trial], batch: MixedBatch, trace: DrawsCallback | None = None
    ) -> Predictions:
        """See `Method.predict_batch`."""
        engine = _make_tracing_engine(self.engine, trace) if trace else self.engine
        has_names = bool(engine.library) and len(trials[0].clips) == 2
        priors = []
        for trial in trials:
            names = [clip.speaker for clip in trial.clips] if has_names else []
            priors.append(make_speaker_prior(engine.library, engine.settings.stranger_prior, speakers=names, count=2))
        pairs = []
        ess = []
        results = []
        for result, tracks in collect_results(engine.separate(_make_recordings(batch, priors))):
            # The last track is the residual, which substitutes for a speaker who was not detected.
            pairs.append(tracks[:2, 0] if len(tracks) > 2 else tracks[[0, -1], 0])
            effective_counts = (result.history or {}).get("effective_particles")
            ess.append(None if effective_counts is None else float(effective_counts.mean()))
            results.append(result if trace else replace(result, history=None))  # a batch's weights may take gigabytes
        estimates = collate_tensors(pairs, batch.audio.device)
        return Predictions(estimates=estimates, is_ordered=has_names, ess=ess, results=results)


@dataclass
class OracleSeparationMethod:
    """Fits each trial's codebooks to its reference sources, as the experiment of the paper does."""

    settings: Evaluation

    def predict_batch(
        self, trials: Sequence[Trial], batch: MixedBatch, trace: DrawsCallback | None = None
    ) -> Predictions:
        """See `Method.predict_batch`. Each trial has its own library, so they run one at a time."""
        estimates = []
        ess: list[float | None] = []
        results: list[Result | Separation] = []
        for row, (trial, length) in enumerate(zip(trials, batch.lengths)):
            trial_batch = MixedBatch(batch.audio[row, None, :length], batch.sources[row, None, :, :length], [length])
            speakers = [Speaker.from_speech(source, []) for source in trial_batch.sources[0].cpu().numpy()]
            library = Library({clip.speaker: speaker for clip, speaker in zip(trial.clips, speakers)})
            predictions = SeparationMethod(library, self.settings).predict_batch([trial], trial_batch, trace)
            assert predictions.estimates is not None
            estimates.append(predictions.estimates[0])
            ess += predictions.ess
            results += predictions.results
        return Predictions(estimates=collate_tensors(estimates, batch.audio.device), ess=ess, results=results)


class DiarizationMethod:
    """Returns only the turns that `JointMethod` infers."""

    def __init__(self, library: Library, settings: Evaluation) -> None:
        self.identifier = JointMethod(library, settings, enhance=False)

    def predict_batch(
        self, trials: Sequence[Trial], batch: MixedBatch, trace: DrawsCallback | None = None
    ) -> Predictions:
        """See `Method.predict_batch`."""
        predictions = self.identifier.predict_batch(trials, batch, trace)
        turns = [result.turns for result in predictions.results]
        return Predictions(turns=turns, ess=predictions.ess, results=predictions.results)


def _make_tracing_engine(engine: Engine, on_draws: DrawsCallback) -> Engine:
    settings = engine.settings
    sampler = settings.sampler
    if isinstance(sampler, ChainSettings) and not (sampler.sweeps or sampler.target_rhat or sampler.target_ess):
        settings = replace(settings, sampler=replace(sampler, max_sweeps=min(sampler.max_sweeps, _MAX_TRACED_SWEEPS)))
    return Engine(engine.library, settings, trace=True, on_draws=on_draws)


def _make_recordings(batch: MixedBatch, priors: Sequence[SpeakerPrior]) -> list[Recording[None]]:
    """Wrap each mixture, without its padding, as a recording of one chunk that stays on the device."""
    waveforms = batch.audio[:, None].unbind()  # each (1, sample)
    if min(batch.lengths) < batch.audio.shape[1]:
        waveforms = tuple(torch.narrow(waveform, 1, 0, length) for waveform, length in zip(waveforms, batch.lengths))
    return [Recording([Chunk(waveform, RATE)].copy, prior, None) for waveform, prior in zip(waveforms, priors)]


def _describe_identification(result: Result, trial: Trial) -> Row:
    """Return the identification columns of trials.csv, or only `rhat` without a library or a true speaker."""
    true_speaker = trial.clips[0].speaker
    if not result.posterior or not true_speaker:
        return {"rhat": result.rhat}
    return {
        "closest": result.closest,
        "speaker": result.speaker,
        "probability": result.probability,
        "posterior": result.posterior.get(true_speaker),
        "rhat": result.rhat,
    }
