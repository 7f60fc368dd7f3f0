"""One enrolled speaker."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from speechmc.audio.stream import Samples
from speechmc.errors import LibraryError

SPEECH_RATE = 16_000
_STORED_PEAK = 0.99  # of full scale

Arrays = dict[str, NDArray[Any]]


@dataclass
class Speaker:
    """Enrollment speech, stored as 16-bit FLAC and read lazily, and the models fitted to it, which are a cache."""

    read_flac: Callable[[], NDArray[np.uint8]]
    length: int  # samples
    digests: list[str]  # of the enrolled segments, to deduplicate a recording that is enrolled twice
    models: dict[str, Arrays] = field(default_factory=dict)

    @classmethod
    def from_speech(cls, speech: Samples, digests: list[str]) -> "Speaker":
        """Peak-normalize and encode `speech` (sample,) at 16 kHz, whose segments have the hashes `digests`."""
        normalized = speech * (_STORED_PEAK / np.abs(speech).max())
        stream = io.BytesIO()
        soundfile.write(stream, normalized, SPEECH_RATE, "PCM_16", format="FLAC")
        flac_bytes = np.frombuffer(stream.getvalue(), np.uint8)
        return cls(read_flac=flac_bytes.view, length=len(speech), digests=digests)

    def __getstate__(self) -> dict[str, Any]:
        """Read the speech into memory, because an open file cannot be pickled."""
        return {**vars(self), "read_flac": self.read_flac().view}

    @property
    def seconds(self) -> float:
        """The duration of the enrollment speech."""
        return self.length / SPEECH_RATE

    def speech(self) -> Samples:
        """Decode the enrollment speech (sample,) at 16 kHz."""
        try:
            speech: Samples = soundfile.read(io.BytesIO(self.read_flac().tobytes()), dtype="float32")[0]
        except soundfile.LibsndfileError as error:
            raise LibraryError("the library's stored speech is damaged") from error
        return speech
