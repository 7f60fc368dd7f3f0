"""Settings of the particle filters used by `separate`."""

from dataclasses import dataclass
from typing import ClassVar

from speechmc.config.checks import ValidatedSettings, bounded_field, choice_field

MAX_PARTICLES = 65_536


@dataclass(kw_only=True)
class Adapted(ValidatedSettings):
    """The default: an importance-weighted proposal, sums over all ancestors, a backward pass and a soft mask."""

    group: ClassVar[str] = "filter."

    particles: int = bounded_field(1600, 16, MAX_PARTICLES)  # each source keeps ceil(sqrt(particles)) states
    codewords: int = bounded_field(64, 8, 256)  # voiced codewords per speaker, in addition to 15 unvoiced
    band_weight: float = bounded_field(0.3, 0.001, 10.0)  # the weight of the likelihood relative to the transitions
    cuda_graph: bool | None = None  # if set, overrides the top-level `cuda_graph` for the filter


@dataclass(kw_only=True)
class PaperFilter(ValidatedSettings):
    """The bootstrap filter of the particle paper's section 3."""

    group: ClassVar[str] = "filter."

    particles: int = bounded_field(2048, 16, MAX_PARTICLES)
    codewords: int = bounded_field(64, 2, 256)  # per speaker
    coefficients: int = bounded_field(16, 2, 28)  # MFCCs per codeword
    pitch_candidates: int = bounded_field(3, 1, 32)  # R: pitch candidates per source and particle
    pitch_centres: str = choice_field("frame", "utterance")  # the open-loop pitch, or section 4's two fixed centres
    pitch_spread_hz: float = bounded_field(20.0, 0.1, 1000.0)  # sigma of equation 21
    band_weight: float = bounded_field(0.25, 0.001, 10.0)  # the factor on D in equation 24
