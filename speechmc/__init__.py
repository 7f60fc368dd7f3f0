"""Monte Carlo speaker identification, speech enhancement and separation.

Importing this package is instant: torch loads when a name below is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speechmc.api import build_kernel, enhance, enroll, identify, separate
    from speechmc.config.compose import compose_settings
    from speechmc.config.filters import Adapted, PaperFilter
    from speechmc.config.samplers import Autoregressive, Collapsed, MaximumLikelihood, PaperGibbs
    from speechmc.config.settings import Settings
    from speechmc.engine.stream import Stream, Update
    from speechmc.errors import SpeechMCError
    from speechmc.gibbs.protocol import Capabilities, Inference, Request
    from speechmc.inference.randomness import Randomness
    from speechmc.library import Library
    from speechmc.networks.refiner import Posterior
    from speechmc.pipeline.edited_labels import read_turns
    from speechmc.results import Result, Separation, Turn

_MODULES = {
    "config.compose": ("compose_settings",),
    "config.filters": ("Adapted", "PaperFilter"),
    "config.samplers": ("Autoregressive", "Collapsed", "MaximumLikelihood", "PaperGibbs"),
    "config.settings": ("Settings",),
    "api": ("build_kernel", "enhance", "enroll", "identify", "separate"),
    "engine.stream": ("Stream", "Update"),
    "results": ("Result", "Separation", "Turn"),
    "errors": ("SpeechMCError",),
    "gibbs.protocol": ("Capabilities", "Inference", "Request"),
    "inference.randomness": ("Randomness",),
    "library": ("Library",),
    "networks.refiner": ("Posterior",),
    "pipeline.edited_labels": ("read_turns",),
}

__all__ = [
    "Adapted",
    "Autoregressive",
    "Capabilities",
    "Collapsed",
    "Inference",
    "Library",
    "MaximumLikelihood",
    "PaperFilter",
    "PaperGibbs",
    "Posterior",
    "Randomness",
    "Request",
    "Result",
    "Separation",
    "Settings",
    "SpeechMCError",
    "Stream",
    "Turn",
    "Update",
    "build_kernel",
    "compose_settings",
    "enhance",
    "enroll",
    "identify",
    "read_turns",
    "separate",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"speechmc.{module}"), name)
    raise AttributeError(f"module 'speechmc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
