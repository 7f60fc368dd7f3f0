"""Storage of enrolled speakers: their enrollment speech, and the models fitted to it."""

from speechmc.library.fitting import ModelSpec
from speechmc.library.library import Library
from speechmc.library.speaker import Speaker

__all__ = ["Library", "ModelSpec", "Speaker"]
