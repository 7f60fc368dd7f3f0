"""Speaker models from the bundled speech, for unknown speakers of whom a recording has too little."""

from functools import cache

import numpy as np
import torch

from speechmc.audio.find import find_speaker_files
from speechmc.audio.read import read_audio
from speechmc.audio.stream import Samples
from speechmc.batching.preprocessing import convert_to_mono
from speechmc.data import DEMO_CORPUS_DIRECTORY
from speechmc.dsp.stft import RATE
from speechmc.library import Library, Speaker

_FALLBACK_UTTERANCES = 8  # of each bundled speaker
_POOLED_SAMPLES = 3 * RATE  # of each bundled speaker, in a padded model
_SPEAKER_SPEECH_REPEATS = 3  # the weight of a speaker's own speech against the bundled speech


def add_fallback_speakers(library: Library) -> Library:
    """Return a copy of `library` with the bundled speakers added, since the filter needs two speaker models."""
    return Library(_load_fallback_speakers() | {name: library[name] for name in library.names})


def make_padded_speaker(speech: Samples) -> Speaker:
    """Return a speaker with `speech` (sample,) at 16 kHz, which may be empty, and some of every bundled speaker's."""
    parts = [speaker.speech()[:_POOLED_SAMPLES] for speaker in _load_fallback_speakers().values()]
    if speech.any():
        parts += [speech] * _SPEAKER_SPEECH_REPEATS
    return Speaker.from_speech(np.concatenate([part / part.astype(float).std() for part in parts]), [])


@cache
def _load_fallback_speakers() -> dict[str, Speaker]:
    speakers = {}
    for name, paths in find_speaker_files(DEMO_CORPUS_DIRECTORY / "enroll").items():
        speech = torch.cat([convert_to_mono(read_audio(path)) for path in paths[:_FALLBACK_UTTERANCES]])
        speakers[f"\0{name}"] = Speaker.from_speech(speech.numpy(), [])  # the prefix keeps it apart from users' names
    return speakers
