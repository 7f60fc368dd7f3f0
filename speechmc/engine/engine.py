"""The single entry point of inference: the Python functions, the commands and sweeps all use an `Engine`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Generic, NamedTuple

from speechmc.batching.batcher import Batcher
from speechmc.batching.blocks import OutputChunk, Recording, RecordingCompleted, RecordingFailed, Tag
from speechmc.batching.device import resolve_device
from speechmc.batching.precision import use_inference_precision
from speechmc.config.settings import Settings
from speechmc.diarization.diarizer import Diarization, DiarizationInput, make_diarizer
from speechmc.diarization.labeling import SpeakerLabels, label_speakers
from speechmc.diarization.sampler import get_speaker_capacity
from speechmc.dsp.steps import STEP_SAMPLES
from speechmc.engine.block_processor import BlockProcessor
from speechmc.engine.first_pass import AudioOutput, FirstPass, RecordingAnalysis
from speechmc.engine.registry import get_filter_memory_factor, make_accelerator, make_filter
from speechmc.engine.sampling import DrawsCallback, PosteriorSampler, make_stopping_rule
from speechmc.engine.synthesis import CANNOT_ENHANCE_MESSAGE, NO_POSTERIOR_MESSAGE
from speechmc.errors import LibraryError, SettingsError
from speechmc.gibbs.protocol import KernelSampler
from speechmc.inference.mcmc import ChainRun
from speechmc.library import Library
from speechmc.results import Diagnostic, Result, Separation
from speechmc.separation.block_reader import BlockReader, SeparationInput
from speechmc.separation.separator import Separator
from speechmc.speakers.scores import StepScores

MAX_DRAW_COUNT = 1024  # posterior draws of the clean waveform
_DRAWS_PER_FIRST_PASS = 16  # this many draws take as much memory as the first pass itself
_DIARIZATION_SAMPLES_PER_STEP = STEP_SAMPLES // 4  # the memory of one step, in the batcher's unit of audio samples

IdentificationEvent = RecordingCompleted[Tag, Result] | RecordingFailed[Tag]
EnhancementEvent = OutputChunk[Tag] | RecordingCompleted[Tag, Result] | RecordingFailed[Tag]
SeparationEvent = OutputChunk[Tag] | RecordingCompleted[Tag, Separation] | RecordingFailed[Tag]


class _DiarizedRecording(NamedTuple, Generic[Tag]):
    analysis: RecordingAnalysis[Tag]
    diarization: Diarization
    labels: SpeakerLabels


class Engine:
    """Runs recordings of any length, sample rate and number through batched inference.

    Each task validates its settings when it is called, and then yields events lazily, in the order of the recordings.

    Args:
        library: The enrolled speakers. If it is empty, all speakers are unknown.
        settings: The methods, the device and the seed.
        trace: Keep draws, particle histories and audio excerpts in the results.
        on_draws: Called with a recording and its draws so far, whenever its chains are checked and have to go on.
    """

    def __init__(
        self, library: Library, settings: Settings, *, trace: bool = False, on_draws: DrawsCallback | None = None
    ) -> None:
        self.library = library
        self.settings = settings
        self.trace = trace
        self.device = resolve_device(settings.device)
        with use_inference_precision(self.device):
            self.processor = BlockProcessor(library, settings, self.device)
        self.capabilities = self.processor.capabilities
        self.diarizer = make_diarizer(self.processor.identifier, settings.seed, self.device, trace=trace)
        self.batcher = Batcher(self.device, self.capabilities.memory_factor, self.processor.accelerator)
        rule = make_stopping_rule(settings, keep_draws=trace)
        self._posterior_sampler = None
        if rule and isinstance(self.processor.sampler, KernelSampler):
            self._posterior_sampler = PosteriorSampler(self.processor, self.batcher, rule, on_draws)
        self._filter_accelerator = make_accelerator(settings, settings.filter, self.device)
        self._speaker_names = library.names

    def identify(self, recordings: Iterable[Recording[Tag]]) -> Iterator[IdentificationEvent[Tag]]:
        """Diarize each recording, and identify its speakers."""
        if not self.library and not self.capabilities.provides_posterior:
            raise LibraryError("this sampler only identifies enrolled speakers, and the library has none")
        events = self._yield_results(FirstPass(self.processor, self.batcher, trace=self.trace), recordings)
        return (event for event in events if not isinstance(event, OutputChunk))

    def enhance(self, recordings: Iterable[Recording[Tag]], draw_count: int = 0) -> Iterator[EnhancementEvent[Tag]]:
        """As `identify`, with output chunks: the enhanced track, then `draw_count` draws of the clean audio."""
        if not self.capabilities.enhances:
            raise SettingsError(CANNOT_ENHANCE_MESSAGE)
        if not (isinstance(draw_count, int) and 0 <= draw_count <= MAX_DRAW_COUNT):
            raise SettingsError(f"samples must be an integer from 0 to {MAX_DRAW_COUNT:,}, got {draw_count!r}")
        batcher = self.batcher.scale_memory(1 + draw_count / _DRAWS_PER_FIRST_PASS)
        first_pass = FirstPass(self.processor, batcher, AudioOutput.WAVEFORM, draw_count, self.trace)
        return self._yield_results(first_pass, recordings)

    def separate(self, recordings: Iterable[Recording[Tag]]) -> Iterator[SeparationEvent[Tag]]:
        """Yield chunks with a track for each speaker and then the residual. Each recording is read several times."""
        if not self.capabilities.provides_posterior:
            raise SettingsError(f"{NO_POSTERIOR_MESSAGE}; the separation method is set by filter=")
        separator = Separator(
            library=self.library,
            reader=BlockReader(self.batcher, self.settings.block_seconds),
            make_filter=partial(make_filter, self.settings),
            filter_batcher=self.batcher.scale_memory(get_filter_memory_factor(self.settings), self._filter_accelerator),
            seed=self.settings.seed,
            trace=self.trace,
        )
        return self._yield_separations(FirstPass(self.processor, self.batcher, AudioOutput.MASK), separator, recordings)

    def compute_step_scores(self, recordings: Iterable[Recording[Tag]]) -> Iterator[StepScores]:
        """Yield the scores of each recording as a batch of one, without diarization. Failed recordings are skipped."""
        for events in FirstPass(self.processor, self.batcher).process_recordings(recordings):
            for event in events:
                if isinstance(event, RecordingAnalysis):
                    yield StepScores.unpack_columns(event.packed_scores[None], event.score_format.column_counts)

    def _analyze_recordings(
        self, first_pass: FirstPass, recordings: Iterable[Recording[Tag]]
    ) -> Iterator[list[OutputChunk[Tag] | _DiarizedRecording[Tag] | RecordingFailed[Tag]]]:
        """Run the first pass per batch of blocks, then diarize and label the recordings that it has completed."""
        for events in first_pass.process_recordings(recordings):
            analyses = [event for event in events if isinstance(event, RecordingAnalysis)]
            diarized = iter(self._diarize_recordings(analyses))
            yield [next(diarized) if isinstance(event, RecordingAnalysis) else event for event in events]

    def _diarize_recordings(self, analyses: list[RecordingAnalysis[Tag]]) -> list[_DiarizedRecording[Tag]]:
        if not analyses:
            return []
        inputs = []
        for analysis in analyses:
            prior = analysis.recording.prior
            capacity = get_speaker_capacity(analysis.speech_seconds, prior.min_speakers, prior.max_speakers)
            inputs.append(DiarizationInput(analysis.packed_scores, prior, capacity, analysis.stream_key))
        diarizations = self.batcher.map_batches(
            partial(self.diarizer.diarize_batch, score_format=analyses[0].score_format),
            inputs,
            lambda item: item.packed_scores.shape[0] * _DIARIZATION_SAMPLES_PER_STEP,
            attrgetter("speaker_capacity"),
        )
        diarized = []
        for analysis, diarization in zip(analyses, diarizations):
            labels = label_speakers(diarization, self._speaker_names, analysis.duration_seconds)
            diarized.append(_DiarizedRecording(analysis, diarization, labels))
        return diarized

    def _yield_results(
        self, first_pass: FirstPass, recordings: Iterable[Recording[Tag]]
    ) -> Iterator[EnhancementEvent[Tag]]:
        for events in self._analyze_recordings(first_pass, recordings):
            runs = self._sample_posteriors([event for event in events if isinstance(event, _DiarizedRecording)])
            for event in events:
                if isinstance(event, _DiarizedRecording):
                    recording = event.analysis.recording
                    yield RecordingCompleted(recording, _make_result(event.analysis, event.labels, runs.get(recording)))
                else:
                    yield event

    def _sample_posteriors(self, recordings: list[_DiarizedRecording[Tag]]) -> dict[Recording[Tag], ChainRun]:
        """Run the chains of those `recordings` that have speech, if draws or convergence targets are requested."""
        if self._posterior_sampler is None:
            return {}
        analyses = [item.analysis for item in recordings if item.labels.turns]
        runs = self._posterior_sampler.sample_blocks([analysis.main_block for analysis in analyses])
        return {analysis.recording: run for analysis, run in zip(analyses, runs)}

    def _yield_separations(
        self, first_pass: FirstPass, separator: Separator, recordings: Iterable[Recording[Tag]]
    ) -> Iterator[SeparationEvent[Tag]]:
        for events in self._analyze_recordings(first_pass, recordings):
            inputs = []
            for event in events:
                if isinstance(event, _DiarizedRecording):
                    analysis, diarization, labels = event
                    item = SeparationInput(
                        recording=analysis.recording,
                        duration_seconds=analysis.duration_seconds,
                        stream_key=analysis.stream_key,
                        masks=analysis.masks,
                        diarization=diarization,
                        labels=labels,
                    )
                    inputs.append(item)
                else:
                    yield event
            yield from separator.separate_recordings(inputs)


def _make_result(analysis: RecordingAnalysis[Tag], labels: SpeakerLabels, run: ChainRun | None) -> Result:
    identification = labels.identification
    trace = analysis.trace
    result = Result(
        speaker=identification.speaker,
        closest=identification.closest,
        probability=identification.probability,
        posterior=identification.posterior,
        snr_db=labels.snr_db,
        rhat=analysis.rhat if labels.turns else None,
        turns=labels.turns,
        speakers=labels.speakers,
        diagnostics=analysis.diagnostics,
        draws=trace.copy_draws_to_host() if trace and run is None else None,
        excerpt=trace.excerpt if trace else None,
        conversation=labels.conversation,
    )
    if run is None:
        return result
    return replace(
        result,
        rhat=max(rhat for rhat, _ in run.diagnostics.values()),
        diagnostics={name: Diagnostic(*statistics) for name, statistics in run.diagnostics.items()},
        converged=run.converged,
        draws={name: values.numpy() for name, values in run.draws.items()} if trace else None,
        warmup_draws={name: values.numpy() for name, values in run.warmup_draws.items()} if trace else None,
    )
