"""The settings shared by all commands and Python functions."""

import re
from dataclasses import dataclass, field
from typing import Any

from speechmc.config.checks import ValidatedSettings, bounded_field, choice_field
from speechmc.config.filters import Adapted
from speechmc.config.samplers import Collapsed

STAGES = ("chains", "refiner", "cepstra", "embedder", "randomness")


@dataclass(kw_only=True)
class Settings(ValidatedSettings):
    """The methods, device, seed and output options of a run. docs/settings.md describes each field."""

    sampler: Any = field(default_factory=Collapsed)  # settings from `samplers`, or a custom `SamplerFactory`
    filter: Any = field(default_factory=Adapted)  # settings from `filters`
    encoder: Any = None  # a pretrained speaker encoder: an ONNX file, wespeaker, a callable, or none
    without: list[str] = field(default_factory=list)  # the STAGES to disable
    device: str = "auto"  # CUDA if available; or cpu, cuda, cuda:1
    # Each is auto, true or false. auto uses it on CUDA, for the steps whose calls repay its set-up time.
    compile: bool | str = "auto"  # fuse the operators of each step with torch.compile
    cuda_graph: bool | str = "auto"  # replay each step as a CUDA graph
    seed: int = bounded_field(0, 0, 2**32 - 1)
    max_attenuation_db: float = bounded_field(40.0, 0.0, 200.0)  # bounds the attenuation that `enhance` applies
    stranger_prior: float = bounded_field(0.5, 0.0, 0.999)  # the prior probability that a speaker is not enrolled
    block_seconds: float = bounded_field(4.0, 1.0, 30.0)  # the noise model is re-estimated for each block
    output_format: str = choice_field("float", "pcm16", "flac")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("sampler", "filter"):
            method = getattr(self, name)
            if not isinstance(method, ValidatedSettings | dict) and not callable(method):
                self.raise_invalid_value(name, f"the settings of a {name}, or a factory", method)
        for name in ("compile", "cuda_graph"):
            mode = getattr(self, name)
            if not isinstance(mode, bool) and mode != "auto":
                self.raise_invalid_value(name, "auto, true or false", mode)
        if isinstance(self.without, str) or not set(self.without) <= set(STAGES):
            self.raise_invalid_value("without", f"a list of values from {', '.join(STAGES)}", self.without)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(self.device)):
            self.raise_invalid_value("device", "auto, cpu, cuda or cuda:N", self.device)
