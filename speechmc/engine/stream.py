"""Live streams: the first pass on a window that slides by one step."""

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from speechmc.audio.stream import Window, check_layout, check_peak, make_chunk
from speechmc.batching.batcher import cross_fade, get_block_layout, get_block_size
from speechmc.batching.blocks import Block, Recording
from speechmc.batching.transfers import collate_tensors
from speechmc.config.settings import Settings
from speechmc.diarization.labeling import identify_speaker
from speechmc.dsp.steps import STEP_SECONDS
from speechmc.engine.arguments import Waveform, convert_like, validate_library, validate_settings
from speechmc.engine.block_processor import BatchOptions, BatchOutput
from speechmc.engine.engine import Engine
from speechmc.engine.sampler_output import WaveformEstimate
from speechmc.engine.synthesis import NO_POSTERIOR_MESSAGE, synthesize_tracks
from speechmc.errors import AudioError, SettingsError
from speechmc.gibbs.protocol import SamplerState
from speechmc.library import Library
from speechmc.speakers.prior import make_speaker_prior
from speechmc.speakers.scores import StepScores

LOOK_AHEAD_SECONDS = 0.08  # input beyond a step before it is returned; at least one STFT window
LAG_SECONDS = STEP_SECONDS + LOOK_AHEAD_SECONDS  # the maximum latency of a sample
_WINDOW_STEPS = 10  # long enough to contain pauses, from which the noise is estimated
_FADE_SECONDS = 0.016  # one STFT hop
_IDENTIFICATION_STEPS = 10  # of speech; more would lower the error rate, but delay the detection of a speaker change
_HANGOVER_STEPS = 8  # without speech, before `Update.speaking` becomes false
_SPEECH_THRESHOLD = 0.5  # on the speech fraction of a step


@dataclass
class Update:
    """The result of `Stream.push` or `Stream.flush`."""

    audio: Any
    """The enhanced audio that has become available, of the type of the chunks. It may be empty."""
    speaker: str | None
    """The current speaker: `closest`, if `probability` is at least 0.5."""
    closest: str | None
    """The enrolled speaker with the highest posterior probability for the last few seconds of speech."""
    probability: float
    """The posterior probability of `closest`."""
    speaking: bool
    """Whether there is speech, from an enrolled or an unknown speaker."""


class _StepInput(NamedTuple):
    block: Block  # the window that ends with the new step and its look-ahead
    step_index: int  # of the new step in the window
    sampler_state: SamplerState | None  # each tensor is (channel, ...)
    speech_history: tuple[Tensor, ...]  # the packed scores (column,) of the latest steps with speech


class _StepOutput(NamedTuple):
    tracks: Tensor  # (1, channel, sample): the enhanced window
    sampler_state: SamplerState | None
    speech_scores: Tensor | None  # (column,): of the new step, or None if it has no speech
    posterior: list[float] | None  # of each enrolled speaker, or None if it is unchanged


class Stream:
    """Enhances audio and identifies its speaker as it arrives, with a latency of at most 0.32 s.

    The output has the length and timing of the input, and does not depend on the sizes of the chunks.

    Args:
        sample_rate: In Hz.
        library: The enrolled speakers. Without one, the stream only enhances.
        closed_set: Exclude speakers who are not enrolled.
        prior: `{name: probability}`.
        settings: All other options; see `Settings`.

    Example:
        >>> stream = speechmc.Stream(16_000, library)
        >>> updates = [stream.push(chunk) for chunk in np.split(noisy, 20)] + [stream.flush()]
        >>> sum(len(update.audio) for update in updates), updates[-1].speaker
        (32000, 'ben')
    """

    def __init__(
        self,
        sample_rate: int,
        library: Library | None = None,
        *,
        closed_set: bool = False,
        prior: Mapping[str, float] | None = None,
        settings: Settings | None = None,
    ) -> None:
        library = validate_library(library)
        settings = validate_settings(settings)
        self._sample_rate = check_layout(sample_rate, 1)
        self._look_ahead = round(LOOK_AHEAD_SECONDS * self._sample_rate)
        self._engine = Engine(library, settings)
        if not self._engine.capabilities.provides_posterior:
            raise SettingsError(NO_POSTERIOR_MESSAGE)
        speaker_prior = make_speaker_prior(library, settings.stranger_prior, closed_set=closed_set, prior=prior)
        self._recording = Recording(list, speaker_prior, None)
        self._speaker_names = library.names
        self._reset_state()

    def push(self, chunk: Waveform) -> Update:
        """Process the next `chunk`, `(samples,)` or `(channels, samples)`, of any length."""
        return Stream.push_all([self], [chunk])[0]

    def flush(self) -> Update:
        """Return the remaining audio, and reset the stream to its initial state."""
        if self._received_samples > self._get_step_start(self._step):
            Stream._advance_streams([self], is_last=True)
        update = self._pop_update()
        self._reset_state()
        return update

    @staticmethod
    def push_all(streams: Sequence["Stream"], chunks: Sequence[Waveform]) -> list[Update]:
        """`push` one of `chunks` to each of `streams`, in shared batches. They need one library and equal settings."""
        if len(chunks) != len(streams):
            raise SettingsError(f"len(chunks) must equal len(streams), got {len(chunks)} and {len(streams)}")
        if len(set(streams)) < len(streams):
            raise SettingsError("streams must not contain the same Stream twice")
        for stream in streams[1:]:
            first_engine = streams[0]._engine
            if stream._engine.library is not first_engine.library or stream._engine.settings != first_engine.settings:
                raise SettingsError("streams that share a batch must have the same library and settings")

        # All chunks are validated first, so that an error leaves every stream unchanged.
        validated = [stream._validate_chunk(chunk) for stream, chunk in zip(streams, chunks)]
        for stream, chunk, samples in zip(streams, chunks, validated):
            stream._append_samples(chunk, samples)
        while ready_streams := [stream for stream in streams if stream._has_complete_step()]:
            Stream._advance_streams(ready_streams, is_last=False)
        return [stream._pop_update() for stream in streams]

    @staticmethod
    def _advance_streams(streams: list["Stream"], *, is_last: bool) -> None:
        engine = streams[0]._engine
        inputs = [stream._make_step_input(is_last) for stream in streams]
        outputs = engine.batcher.map_batches(
            partial(_process_steps, engine), inputs, lambda item: get_block_size(item.block), _get_batch_key
        )
        for stream, step_input, output in zip(streams, inputs, outputs):
            stream._update_speaker_state(output)
            stream._slide_window(step_input.block.window, output.tracks)

    def _reset_state(self) -> None:
        self._input_buffer: Tensor | None = None  # (channel, sample), from the start of the next window
        self._chunk_template: Waveform = np.zeros(0, np.float32)  # has the type of the latest chunk
        self._output_chunks: list[Tensor] = []
        self._fade_tail: Tensor | None = None
        self._sampler_state: SamplerState | None = None
        self._speech_history: deque[Tensor] = deque(maxlen=_IDENTIFICATION_STEPS - 1)
        self._posterior: list[float] = []
        self._step = 0
        self._received_samples = 0
        self._steps_since_speech = _HANGOVER_STEPS

    def _validate_chunk(self, chunk: Waveform) -> Tensor:
        samples = make_chunk(chunk, self._sample_rate).samples
        buffer = self._input_buffer
        if buffer is not None and (len(samples), samples.device) != (len(buffer), buffer.device):
            raise AudioError(
                f"chunk has {len(samples)} channels on {samples.device}, but earlier chunks"
                f" had {len(buffer)} channels on {buffer.device}"
            )
        if samples.numel():
            check_peak(float(samples.abs().max()))
        return samples

    def _append_samples(self, chunk: Waveform, samples: Tensor) -> None:
        buffer = samples[:, :0] if self._input_buffer is None else self._input_buffer
        self._input_buffer = torch.cat([buffer, samples], 1)
        self._chunk_template = chunk[..., :0]
        self._received_samples += samples.shape[1]

    def _get_step_start(self, step: int) -> int:
        """Return the index of the first sample of `step`, or zero for a negative `step`."""
        return round(max(0, step) * STEP_SECONDS * self._sample_rate)

    def _get_window_start(self) -> int:
        return self._get_step_start(self._step + 1 - _WINDOW_STEPS)

    def _get_window_end(self) -> int:
        return self._get_step_start(self._step + 1) + self._look_ahead

    def _has_complete_step(self) -> bool:
        return self._received_samples >= self._get_window_end()

    def _make_step_input(self, is_last: bool) -> _StepInput:
        assert self._input_buffer is not None
        start = self._get_window_start()
        end = self._received_samples if is_last else self._get_window_end()
        samples = self._input_buffer[:, : end - start]
        window = Window(samples, self._sample_rate, start, start_overlap=0, end_overlap=0, is_last=is_last)
        step_index = min(self._step, _WINDOW_STEPS - 1)
        return _StepInput(Block(self._recording, window), step_index, self._sampler_state, tuple(self._speech_history))

    def _update_speaker_state(self, output: _StepOutput) -> None:
        self._sampler_state = output.sampler_state
        if output.posterior is not None:
            self._posterior = output.posterior
        if output.speech_scores is not None:
            self._speech_history.append(output.speech_scores)
            self._steps_since_speech = 0
        else:
            self._steps_since_speech += 1
            if self._steps_since_speech == _HANGOVER_STEPS:
                self._speech_history.clear()

    def _slide_window(self, window: Window, tracks: Tensor) -> None:
        """Queue the newest step of the `tracks` (1, channel, sample) of `window`, and advance by one step."""
        assert self._input_buffer is not None
        step_start = self._get_step_start(self._step)
        new_audio = tracks[..., step_start - window.start :]
        if self._fade_tail is not None:
            new_audio = cross_fade(self._fade_tail, new_audio)
        self._step += 1
        step_length = new_audio.shape[-1] if window.is_last else self._get_step_start(self._step) - step_start
        fade_length = round(_FADE_SECONDS * self._sample_rate)
        self._output_chunks.append(new_audio[..., :step_length])
        self._fade_tail = new_audio[..., step_length : step_length + fade_length]
        self._input_buffer = self._input_buffer[:, self._get_window_start() - window.start :]

    def _pop_update(self) -> Update:
        no_audio = torch.zeros(1, 1, 0) if self._input_buffer is None else self._input_buffer[None, :, :0]
        audio = convert_like(self._chunk_template, torch.cat([no_audio, *self._output_chunks], 2))[0]
        self._output_chunks = []
        speaking = self._steps_since_speech < _HANGOVER_STEPS
        speaker, closest, probability, _ = identify_speaker(self._posterior if speaking else [], self._speaker_names)
        return Update(audio, speaker, closest, probability, speaking)


def _get_batch_key(step_input: _StepInput) -> Hashable:
    return get_block_layout(step_input.block), step_input.sampler_state is None


def _process_steps(engine: Engine, inputs: list[_StepInput]) -> list[_StepOutput]:
    """Process the next step of several streams as one batch."""
    blocks = [item.block for item in inputs]
    previous_states = [item.sampler_state for item in inputs if item.sampler_state is not None]
    stacked_states = tuple(map(torch.stack, zip(*previous_states))) if previous_states else None
    output = engine.processor.process_batch(blocks, BatchOptions(enhance=True), stacked_states)
    if isinstance(output.estimate, WaveformEstimate):
        raise SettingsError(NO_POSTERIOR_MESSAGE)
    tracks = synthesize_tracks(blocks, output, engine.settings)

    row_index = output.batch.row_index
    is_usable = output.usable[row_index].all(1, keepdim=True)
    flags = torch.cat([is_usable, output.scores.speech_fraction > _SPEECH_THRESHOLD], 1).tolist()
    packed_scores = output.scores.pack_columns()
    channel_states = [field[row_index] for field in output.sampler_output.state or ()]
    states: list[SamplerState | None] = []
    histories: dict[int, list[Tensor]] = {}
    for index, (item, (usable, *has_speech)) in enumerate(zip(inputs, flags)):
        keeps_state = usable and channel_states  # digital silence gives no estimate of the noise that follows it
        states.append(tuple(field[index] for field in channel_states) if keeps_state else None)
        if has_speech[item.step_index]:
            histories[index] = [*item.speech_history, packed_scores[index, item.step_index]]

    posteriors = _identify_speakers(engine, output, histories)
    return [
        _StepOutput(tracks[index], state, histories[index][-1] if index in histories else None, posteriors.get(index))
        for index, state in enumerate(states)
    ]


def _identify_speakers(
    engine: Engine, output: BatchOutput, histories: dict[int, list[Tensor]]
) -> dict[int, list[float]]:
    """Return the posterior of the enrolled speakers, for each block index with packed scores in `histories`."""
    if not engine.library or not histories:
        return {}
    packed_scores = collate_tensors([torch.stack(history) for history in histories.values()], engine.device, 0)
    scores = StepScores.unpack_columns(packed_scores, output.score_format.column_counts)
    pooled = scores.pool_by_cluster(torch.ones_like(packed_scores[..., :1]))
    log_odds = engine.processor.identifier.compute_log_odds(pooled, output.score_format)[:, 0]
    posterior = (log_odds + output.log_prior[list(histories)]).softmax(1)
    return dict(zip(histories, posterior[:, :-1].tolist()))
