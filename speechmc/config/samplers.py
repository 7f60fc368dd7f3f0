"""Settings of the samplers used by `identify` and `enhance`."""

from dataclasses import dataclass
from typing import ClassVar

from speechmc.config.checks import ValidatedSettings, bounded_field, optional_field

MAX_CHAINS = 1024
MAX_SWEEPS = 100_000
MAX_TOTAL_DRAWS = 2**22  # chains times sweeps; at this limit the draws of one recording take about 2 GB

_MIN_BURN_IN = 2
_SWEEPS_PER_BURN_IN_SWEEP = 5
_MAX_SHORT_RUN_SWEEPS = 64  # of the collapsed sampler, whose point estimates do not improve with more
_PAPER_BURN_IN = 20  # K_b
_SAMPLES_PER_MS = 16
_MIN_SAMPLES_PER_COEFFICIENT = 4


@dataclass(kw_only=True)
class ChainSettings(ValidatedSettings):
    """The length of a run of Markov chains. All counts of sweeps are per chain, and exclude the warm-up."""

    group: ClassVar[str] = "sampler."
    default_sweeps: ClassVar[int]

    chains: int = bounded_field(1, 1, MAX_CHAINS)
    # If not set, point estimates use a short default run, and requested draws run to R-hat 1.05 and ESS 100.
    sweeps: int | None = optional_field(4, MAX_SWEEPS)
    burn_in: int | None = optional_field(0, MAX_SWEEPS)  # warm-up sweeps; if not set, it depends on the run's length
    # If either is set, the chains run until every monitored quantity meets it, for at most `max_sweeps`.
    target_rhat: float | None = optional_field(1.0, 10.0)
    target_ess: float | None = optional_field(1.0, 1e7)
    max_sweeps: int = bounded_field(4096, 4, MAX_SWEEPS)
    superchains: int | None = optional_field(2, MAX_CHAINS)  # groups of chains with one initial state, for nested R-hat

    def __post_init__(self) -> None:
        super().__post_init__()
        max_length = MAX_TOTAL_DRAWS // self.chains
        for name, length in (("sweeps", self.sweeps), ("max_sweeps", self.max_sweeps), ("burn_in", self.burn_in)):
            if length is not None and length > max_length:
                self.raise_invalid_value(name, f"at most {max_length:,} with chains={self.chains}", length)
        if self.superchains and self.chains % self.superchains:
            self.raise_invalid_value("superchains", f"a divisor of chains={self.chains}", self.superchains)

    @property
    def sweep_count(self) -> int:
        """The retained sweeps of the run that gives the point estimates."""
        return self.default_sweeps if self.sweeps is None else self.sweeps

    @property
    def warmup_count(self) -> int:
        """The warm-up sweeps of that run."""
        return self._get_default_burn_in() if self.burn_in is None else self.burn_in

    def _get_default_burn_in(self) -> int:
        return max(_MIN_BURN_IN, self.sweep_count // _SWEEPS_PER_BURN_IN_SWEEP)


@dataclass(kw_only=True)
class Collapsed(ChainSettings):
    """The default: Gibbs chains with the clean signal integrated out."""

    default_sweeps: ClassVar[int] = 8

    chains: int = bounded_field(2, 1, MAX_CHAINS)
    codewords: int = bounded_field(768, 16, 8192)  # per speaker; run time is proportional to this
    shortlist: int = bounded_field(4, 3, 16)  # candidate speaker models per block, including the generic model
    temperature: float = bounded_field(1.0, 0.1, 100.0)  # tempers the likelihood, since adjacent bands are correlated
    mask_temperature: float = bounded_field(1.8, 0.1, 100.0)  # higher values average the mask over more codewords
    # The probability that a frame comes from any speaker, so that no single frame can exclude a speaker.
    guest: float = bounded_field(0.3, 1e-6, 1.0)
    # Prior standard deviations.
    level_db: float = bounded_field(0.1, 0.01, 30.0)  # of the speech level about its measured value
    channel_db: float = bounded_field(0.4, 0.01, 30.0)  # of each channel coefficient; raise it for varied microphones
    roughness_db: float = bounded_field(2.0, 0.1, 30.0)  # of the noise spectrum about its smooth trend
    cuda_graph: bool | None = None  # if set, overrides the top-level `cuda_graph` in the first pass

    @property
    def short_sweep_count(self) -> int:
        """The retained sweeps of the short run. If `sweeps` is greater, the kernel runs that many as well."""
        return min(self.sweep_count, _MAX_SHORT_RUN_SWEEPS)

    @property
    def short_warmup_count(self) -> int:
        """The warm-up sweeps of the short run."""
        if self.burn_in is not None:
            return self.burn_in
        return min(self.warmup_count, _MAX_SHORT_RUN_SWEEPS // _SWEEPS_PER_BURN_IN_SWEEP)


@dataclass(kw_only=True)
class MaximumLikelihood(ValidatedSettings):
    """The Gibbs paper's baseline, for identification only: Levinson-Durbin, then each speaker's GMM likelihood."""

    group: ClassVar[str] = "sampler."

    order: int = bounded_field(16, 1, 64)  # P, the number of AR coefficients
    components: int = bounded_field(16, 1, 256)  # M, Gaussians per speaker
    frame_ms: float = bounded_field(20.0, 5.0, 100.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frame_length < _MIN_SAMPLES_PER_COEFFICIENT * self.order:
            min_frame_ms = _MIN_SAMPLES_PER_COEFFICIENT * self.order / _SAMPLES_PER_MS
            self.raise_invalid_value("frame_ms", f"at least {min_frame_ms} for order {self.order}", self.frame_ms)

    @property
    def frame_length(self) -> int:
        """N, an even number of samples at 16 kHz."""
        return 2 * round(_SAMPLES_PER_MS / 2 * self.frame_ms)


@dataclass(kw_only=True)
class Autoregressive(ChainSettings, MaximumLikelihood):
    """The Gibbs paper's model, sampled exactly."""

    default_sweeps: ClassVar[int] = 80  # K

    noise_shape: float = bounded_field(1e-3, 1e-6, 1e6)  # a_eta: the Gamma priors, for audio of unit mean power
    noise_rate: float = bounded_field(1e-4, 1e-6, 1e6)  # b_eta
    innovation_shape: float = bounded_field(1e-3, 1e-6, 1e6)  # a_epsilon
    innovation_rate: float = bounded_field(1e-4, 1e-6, 1e6)  # b_epsilon

    def _get_default_burn_in(self) -> int:
        return _PAPER_BURN_IN


@dataclass(kw_only=True)
class PaperGibbs(Autoregressive):
    """Algorithm 1 of wa Maina and Walsh, as printed."""

    sweeps: int = bounded_field(Autoregressive.default_sweeps, 4, MAX_SWEEPS)  # also where draws are requested
    order: int = bounded_field(2, 1, 64)
    components: int = bounded_field(4, 1, 256)
    # The paper gives no priors. These come closest to its results; see benchmarks/paper_priors.py.
    noise_rate: float = bounded_field(0.1, 1e-6, 1e6)
    innovation_rate: float = bounded_field(5.0, 1e-6, 1e6)
