"""From a speaker's recordings to the speech and the models that a library stores."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from speechmc.audio.stream import Chunk, Samples, split_into_windows
from speechmc.batching.device import resolve_device
from speechmc.batching.precision import use_inference_precision
from speechmc.batching.preprocessing import convert_to_mono
from speechmc.config.settings import Settings
from speechmc.dsp.activity import trim_pauses
from speechmc.dsp.stft import RATE
from speechmc.engine.registry import list_model_specs
from speechmc.errors import AudioError
from speechmc.library import Library, Speaker
from speechmc.library.fitting import report_out_of_memory
from speechmc.speakers.encoder import make_model_spec as make_encoder_spec
from speechmc.speakers.pretrained import ENCODER_KEY_PREFIX, open_encoder

MIN_SECONDS = 3.0
MAX_SECONDS = 180.0
_SEGMENT_SECONDS = 15.0
_MIN_RELATIVE_RMS = 0.1  # a segment this far below the loudest one of its recording is background noise
_DIGEST_LENGTH = 16  # hexadecimal digits; libraries store these digests
_SUBSAMPLING_SECONDS = 2  # the unit in which speech is dropped when an extended enrollment exceeds `MAX_SECONDS`


class EnrollmentBuffer:
    """One speaker's speech, as segments of unit variance without pauses, keyed by a digest of their input samples.

    Beyond `MAX_SECONDS`, the segments with the lowest digests are kept. That is a uniform sample of any amount of
    audio, which takes constant memory and does not depend on the order of the recordings.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.segments: dict[str, Samples] = {}

    def add_recording(self, chunks: Iterable[Chunk]) -> None:
        """Add the speech of one recording. If reading its `chunks` fails, the buffer is unchanged."""
        segments: dict[str, Samples] = {}
        rms_levels: dict[str, float] = {}
        for window in split_into_windows(chunks, _SEGMENT_SECONDS):
            with use_inference_precision(self.device), report_out_of_memory("reading enrollment speech", self.device):
                audio = convert_to_mono(Chunk(window.samples, window.sample_rate), self.device)
                speech = trim_pauses(audio)
            if not len(speech):
                continue
            digest = hashlib.sha256(window.samples.cpu().numpy().tobytes()).hexdigest()[:_DIGEST_LENGTH]
            segments[digest] = (speech / speech.std()).cpu().numpy()
            rms_levels[digest] = float(audio.double().square().sum().div(len(speech)).sqrt())
            min_rms = _MIN_RELATIVE_RMS * max(rms_levels.values())
            segments = _limit_segments({key: value for key, value in segments.items() if rms_levels[key] > min_rms})
        self.segments = _limit_segments(self.segments | segments)


def add_speakers(library: Library, speakers: Mapping[str, Speaker], settings: Settings) -> None:
    """Store `speakers` in `library`, and fit the models of `settings` for every speaker who lacks them."""
    device = resolve_device(settings.device)
    with use_inference_precision(device):
        model_specs = list_model_specs(settings)
        encoder = open_encoder(settings.encoder, library, device)  # first, so that an invalid one changes nothing
        for name, speaker in speakers.items():
            library[name] = speaker
        encoder_key = encoder.key if encoder else None
        if settings.encoder is not None and not callable(settings.encoder):  # a library stores one encoder's models
            stored_keys = {key for key in library.get_model_keys() if key.startswith(ENCODER_KEY_PREFIX)}
            library.remove_models(stored_keys - {encoder_key})
        if encoder and encoder_key:
            model_specs.append(make_encoder_spec(encoder))
        library.fit_models(model_specs, device)


def merge_enrollment(name: str, buffer: EnrollmentBuffer, existing: Speaker | None) -> Speaker:
    """Return the speaker `name`, with the speech of `existing`, if any, and the segments of `buffer` that are new.

    Raises:
        AudioError: If `buffer` has no speech, or the total is shorter than `MIN_SECONDS`.
    """
    existing_digests = existing.digests if existing else []
    new_segments = {digest: speech for digest, speech in buffer.segments.items() if digest not in existing_digests}
    parts = list(new_segments.values())
    if existing:
        if not buffer.segments:
            raise AudioError(f"there is no speech in the new recordings of {name}")
        if not new_segments:
            return existing
        stored_speech = existing.speech()
        parts = _subsample_speech(np.concatenate([stored_speech / stored_speech.std(), *parts]))
    seconds = sum(map(len, parts)) / RATE
    if seconds < MIN_SECONDS:
        raise AudioError(
            f"{name} has {seconds:.1f} s of speech, excluding pauses; at least {MIN_SECONDS:.0f} s is required,"
            " and a minute is recommended"
        )
    return Speaker.from_speech(np.concatenate(parts), [*existing_digests, *new_segments])


def _limit_segments(segments: dict[str, Samples]) -> dict[str, Samples]:
    """Keep the `segments` with the lowest digests, up to `MAX_SECONDS` in total."""
    digests = sorted(segments)
    total_lengths = np.cumsum([len(segments[digest]) for digest in digests])
    return {digest: segments[digest] for digest, total in zip(digests, total_lengths) if total <= MAX_SECONDS * RATE}


def _subsample_speech(speech: Samples) -> list[Samples]:
    """Split `speech` into short segments, and keep evenly spaced ones up to `MAX_SECONDS` in total."""
    segments = np.array_split(speech, max(1, len(speech) // (_SUBSAMPLING_SECONDS * RATE)))
    segment_count = min(len(segments), int(MAX_SECONDS * RATE / len(segments[0])))
    indices = np.linspace(0, len(segments) - 1, segment_count).round().astype(int)
    return [segments[index] for index in indices]
