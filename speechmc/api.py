"""The Python interface. It leaves torch's global settings and random state unchanged.

It writes no file, except the cache of the models that a loaded library lacks.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, overload

import torch

from speechmc.audio.find import find_speaker_files
from speechmc.audio.read import AudioFile
from speechmc.audio.stream import Window, make_chunk
from speechmc.batching.blocks import Block, Recording, collect_results
from speechmc.batching.device import resolve_device
from speechmc.batching.precision import use_inference_precision
from speechmc.batching.preprocessing import convert_to_mono
from speechmc.config.settings import Settings
from speechmc.dsp.stft import RATE
from speechmc.engine.arguments import Waveform, convert_like, validate_library, validate_settings
from speechmc.engine.engine import Engine
from speechmc.engine.enrollment import EnrollmentBuffer, add_speakers, merge_enrollment
from speechmc.errors import AudioError, SettingsError
from speechmc.files import normalize_name
from speechmc.inference.mcmc import MarkovKernel
from speechmc.library import Library
from speechmc.results import Result, Separation, Turn
from speechmc.separation.turns import normalize_turns
from speechmc.speakers.prior import SpeakerPrior, make_speaker_prior

PriorProbabilities = Mapping[str, float]
Turns = Sequence[Turn | tuple[float, float, str]]
ResultT = TypeVar("ResultT")

_MAX_KERNEL_SECONDS = 60  # the model has one noise spectrum, and its tables grow with the clip


def enroll(
    speakers: str | PathLike[str] | Mapping[str, Waveform | Sequence[Waveform]],
    *,
    sample_rate: int | None = None,
    library: Library | None = None,
    replace: bool = False,
    settings: Settings | None = None,
) -> Library:
    """Fit speaker models to clean speech. Each speaker needs at least 3 s, and a minute is recommended.

    Args:
        speakers: A directory with one subdirectory per speaker, or `{name: [waveform, ...]}`.
        sample_rate: The sample rate of those waveforms, in Hz.
        library: A library to extend in place. The speech of a name that is already enrolled is added to it.
        replace: Discard the stored speech of such names instead.
        settings: The device, and any other methods or encoder to fit models for.

    Example:
        >>> library = speechmc.enroll({"ana": ana, "ben": ben}, sample_rate=16_000)
        >>> library.names
        ['ana', 'ben']
    """
    library = Library() if library is None else validate_library(library)
    settings = validate_settings(settings)
    device = resolve_device(settings.device)
    if isinstance(speakers, Mapping):
        buffers = _buffer_waveforms(speakers, sample_rate, device)
    else:
        buffers = _buffer_directory(Path(speakers), device)
    enrolled_speakers = {}
    for name, buffer in buffers:
        existing_speaker = library[name] if name in library and not replace else None
        enrolled_speakers[name] = merge_enrollment(name, buffer, existing_speaker)
    add_speakers(library, enrolled_speakers, settings)
    return library


@overload
def identify(waveform: Waveform, sample_rate: int, library: Library | None = None, **options: Any) -> Result: ...
@overload
def identify(
    waveform: Sequence[Waveform], sample_rate: int, library: Library | None = None, **options: Any
) -> list[Result]: ...
def identify(  # type: ignore[misc]
    waveform: Waveform | Sequence[Waveform],
    sample_rate: int,
    library: Library | None = None,
    *,
    closed_set: bool = False,
    prior: PriorProbabilities | Sequence[PriorProbabilities | None] | None = None,
    speakers: Sequence[str] = (),
    count: int | None = None,
    draws: bool = False,
    settings: Settings | None = None,
) -> Result | list[Result]:
    """Diarize a recording, and identify its speakers.

    Args:
        waveform: A float tensor or array, `(samples,)` or `(channels, samples)`. A list of them, of any lengths,
            is processed in batches and returns a list.
        sample_rate: In Hz.
        library: The enrolled speakers. Without one, all speakers are unknown.
        closed_set: Exclude speakers who are not enrolled.
        prior: `{name: probability}`, or a list with one such mapping for each waveform.
        speakers: The names of all speakers in the recording, if known.
        count: The number of speakers in the recording, if known.
        draws: Keep posterior draws in the result. Unless `sampler.sweeps` is set, the chains run until they converge.
        settings: All other options; see `Settings`.

    Example:
        >>> speechmc.identify(noisy, 16_000, library).speaker
        'ben'
    """
    library = validate_library(library)
    settings = validate_settings(settings)
    waveforms = _wrap_in_list(waveform)
    make_prior = partial(make_speaker_prior, library, settings.stranger_prior, closed_set=closed_set, count=count)
    priors = _broadcast_priors(partial(make_prior, speakers=speakers), prior, len(waveforms))
    events = Engine(library, settings, trace=draws).identify(_make_recordings(waveforms, sample_rate, priors))
    results = [result for result, _ in collect_results(events)]
    _warn_if_unconverged(results)
    return _unwrap_like(waveform, results)


@overload
def enhance(waveform: Waveform, sample_rate: int, library: Library | None = None, **options: Any) -> Result: ...
@overload
def enhance(
    waveform: Sequence[Waveform], sample_rate: int, library: Library | None = None, **options: Any
) -> list[Result]: ...
def enhance(  # type: ignore[misc]
    waveform: Waveform | Sequence[Waveform],
    sample_rate: int,
    library: Library | None = None,
    *,
    speaker: str | None = None,
    samples: int = 0,
    closed_set: bool = False,
    prior: PriorProbabilities | Sequence[PriorProbabilities | None] | None = None,
    speakers: Sequence[str] = (),
    count: int | None = None,
    draws: bool = False,
    settings: Settings | None = None,
) -> Result | list[Result]:
    """Enhance a recording and identify its speakers, jointly. The other arguments are those of `identify`.

    Args:
        library: Without one, the generic speaker model is used and all speakers are unknown.
        speaker: The name of the speaker, if known.
        samples: The number of posterior draws of the clean waveform to return.

    Example:
        >>> result = speechmc.enhance(noisy, 16_000, library, samples=64)
        >>> result.audio.shape, result.samples.shape
        ((32000,), (64, 32000))
    """
    library = validate_library(library)
    settings = validate_settings(settings)
    waveforms = _wrap_in_list(waveform)
    if speaker is not None:
        speakers = [speaker, *speakers]
    make_prior = partial(make_speaker_prior, library, settings.stranger_prior, closed_set=closed_set, count=count)
    priors = _broadcast_priors(partial(make_prior, speakers=speakers), prior, len(waveforms))
    events = Engine(library, settings, trace=draws).enhance(_make_recordings(waveforms, sample_rate, priors), samples)

    results = []
    for original, (result, tracks) in zip(waveforms, collect_results(events)):
        converted = convert_like(original, tracks)
        result.audio = converted[0]
        result.samples = converted[1:] if samples else None
        results.append(result)
    _warn_if_unconverged(results)
    return _unwrap_like(waveform, results)


@overload
def separate(waveform: Waveform, sample_rate: int, library: Library | None = None, **options: Any) -> Separation: ...
@overload
def separate(
    waveform: Sequence[Waveform], sample_rate: int, library: Library | None = None, **options: Any
) -> list[Separation]: ...
def separate(  # type: ignore[misc]
    waveform: Waveform | Sequence[Waveform],
    sample_rate: int,
    library: Library | None = None,
    *,
    speakers: Sequence[str] | Sequence[Sequence[str] | None] | None = None,
    count: int | None = None,
    closed_set: bool = False,
    turns: Turns | Sequence[Turns | None] | None = None,
    history: bool = False,
    settings: Settings | None = None,
) -> Separation | list[Separation]:
    """Separate a recording into one enhanced track per speaker. The other arguments are those of `identify`.

    Args:
        library: Without one, all speakers are unknown.
        speakers: The names of all speakers in the recording, or a list with such names for each waveform.
        turns: Make the tracks from these turns, each a `Turn` or `(start, end, speaker)`, instead of the diarization.
            Names need not be enrolled, and turns are clipped to the recording. With a list of waveforms, pass a list
            with the turns, or None, for each.
        history: Keep the filter's history and the diarization paths in the result.

    Example:
        >>> parts = speechmc.separate(mixture, 16_000, library, speakers=("ana", "ben"))
        >>> list(parts.sources)
        ['ana', 'ben']
    """
    library = validate_library(library)
    settings = validate_settings(settings)
    waveforms = _wrap_in_list(waveform)
    make_prior = partial(make_speaker_prior, library, settings.stranger_prior, closed_set=closed_set, count=count)
    priors = _broadcast_speakers(make_prior, speakers, len(waveforms))
    recordings = _make_recordings(waveforms, sample_rate, priors)
    if turns is not None:
        if speakers or count is not None or closed_set:
            raise SettingsError("turns state the speakers, so speakers, count and closed_set must not be set")
        _attach_turns(recordings, turns if isinstance(waveform, list | tuple) else [turns])
    events = Engine(library, settings, trace=history).separate(recordings)

    results = []
    for original, (result, tracks) in zip(waveforms, collect_results(events)):
        *sources, result.residual = convert_like(original, tracks)
        result.sources = dict(zip(result.speakers, sources))
        results.append(result)
    return _unwrap_like(waveform, results)


def build_kernel(
    waveform: Waveform | Sequence[Waveform],
    sample_rate: int,
    library: Library | None = None,
    *,
    closed_set: bool = False,
    prior: PriorProbabilities | Sequence[PriorProbabilities | None] | None = None,
    settings: Settings | None = None,
) -> MarkovKernel[Any, Any]:
    """Return the Markov kernel of `settings.sampler` for a clip, or a batch of clips, to step it yourself.

    The kernel has `init(randomness)`, `step(randomness, state)`, which returns `(state, info)`, `log_density(state)` of
    shape (batch, chain), and `extract_draws(state, info)`. Each clip is one block of at most 60 s, mixed to mono. The
    arguments are those of `identify`.

    Example:
        >>> kernel = speechmc.build_kernel(noisy, 16_000, library)
        >>> randomness = speechmc.Randomness(0)
        >>> state, info = kernel.step(randomness, kernel.init(randomness))
        >>> tuple(kernel.log_density(state).shape)
        (1, 2)
    """
    library = validate_library(library)
    settings = validate_settings(settings)
    waveforms = _wrap_in_list(waveform)
    if not waveforms:
        raise SettingsError("waveform must not be an empty list")
    make_prior = partial(make_speaker_prior, library, settings.stranger_prior, closed_set=closed_set)
    priors = _broadcast_priors(make_prior, prior, len(waveforms))
    engine = Engine(library, settings)
    with use_inference_precision(engine.device):
        blocks = [_make_mono_block(clip, sample_rate, clip_prior) for clip, clip_prior in zip(waveforms, priors)]
        return engine.processor.build_kernel(blocks)[0]


def _make_mono_block(waveform: Waveform, sample_rate: int, prior: SpeakerPrior) -> Block:
    chunk = make_chunk(waveform, sample_rate)
    seconds = chunk.samples.shape[1] / chunk.sample_rate
    if not 0 < seconds <= _MAX_KERNEL_SECONDS:
        raise AudioError(f"build_kernel takes non-empty clips of at most {_MAX_KERNEL_SECONDS} s, got {seconds:.1f} s")
    window = Window(convert_to_mono(chunk)[None], RATE, start=0, start_overlap=0, end_overlap=0, is_last=True)
    return Block(Recording(list, prior, None), window)


def _warn_if_unconverged(results: list[Result]) -> None:
    if indices := [index for index, result in enumerate(results) if result.converged is False]:
        message = (
            f"the chains of {len(indices)} of {len(results)} waveforms, first that at index {indices[0]}, reached"
            " sampler.max_sweeps before their R-hat and ESS targets; see Result.diagnostics"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _buffer_waveforms(
    speakers: Mapping[str, Waveform | Sequence[Waveform]], sample_rate: int | None, device: torch.device
) -> Iterator[tuple[str, EnrollmentBuffer]]:
    if sample_rate is None:
        raise SettingsError("sample_rate is required when speakers is a mapping of waveforms")
    seen_names = set()
    for name, waveforms in speakers.items():
        normalized_name = normalize_name(str(name))
        if normalized_name in seen_names:
            raise SettingsError(f"speakers has {name!a} twice, in Unicode forms that look alike")
        seen_names.add(normalized_name)
        buffer = EnrollmentBuffer(device)
        for waveform in _wrap_in_list(waveforms):
            buffer.add_recording([make_chunk(waveform, sample_rate)])
        yield normalized_name, buffer


def _buffer_directory(directory: Path, device: torch.device) -> Iterator[tuple[str, EnrollmentBuffer]]:
    for name, paths in find_speaker_files(directory).items():
        buffer = EnrollmentBuffer(device)
        for path in paths:
            try:
                buffer.add_recording(AudioFile(path).read_chunks())
            except AudioError as error:
                raise AudioError(f"{path}: {error}") from error
        yield name, buffer


def _broadcast_priors(
    make_prior: Callable[..., SpeakerPrior],
    prior: PriorProbabilities | Sequence[PriorProbabilities | None] | None,
    waveform_count: int,
) -> list[SpeakerPrior]:
    """Return a prior for each waveform, from one mapping of probabilities for all or from one for each."""
    if prior is None or isinstance(prior, Mapping):
        return [make_prior(prior=prior)] * waveform_count
    _check_length("prior", len(prior), waveform_count)
    return [make_prior(prior=probabilities) for probabilities in prior]


def _broadcast_speakers(
    make_prior: Callable[..., SpeakerPrior],
    speakers: Sequence[str] | Sequence[Sequence[str] | None] | None,
    waveform_count: int,
) -> list[SpeakerPrior]:
    """Return a prior for each waveform, from one list of names for all or from one for each."""
    if not speakers or not isinstance(next(iter(speakers)), list | tuple | None):
        return [make_prior(speakers=speakers or ())] * waveform_count
    _check_length("speakers", len(speakers), waveform_count)
    return [make_prior(speakers=names or ()) for names in speakers]


def _attach_turns(recordings: list[Recording[None]], turn_lists: Sequence[Any]) -> None:
    _check_length("turns", len(turn_lists), len(recordings))
    for recording, turns in zip(recordings, turn_lists):
        recording.turns = None if turns is None else normalize_turns(turns)


def _check_length(parameter: str, length: int, waveform_count: int) -> None:
    if length != waveform_count:
        raise SettingsError(f"len({parameter}) must equal the number of waveforms, got {length} and {waveform_count}")


def _make_recordings(waveforms: list[Waveform], sample_rate: int, priors: list[SpeakerPrior]) -> list[Recording[None]]:
    chunk_lists = [[make_chunk(waveform, sample_rate)] for waveform in waveforms]
    return [Recording(chunks.copy, prior, None) for chunks, prior in zip(chunk_lists, priors)]


def _wrap_in_list(waveform: Waveform | Sequence[Waveform]) -> list[Waveform]:
    return list(waveform) if isinstance(waveform, list | tuple) else [waveform]  # type: ignore[list-item]


def _unwrap_like(waveform: Waveform | Sequence[Waveform], results: list[ResultT]) -> ResultT | list[ResultT]:
    return results if isinstance(waveform, list | tuple) else results[0]
