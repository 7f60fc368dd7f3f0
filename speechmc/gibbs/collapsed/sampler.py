"""The collapsed sampler, from a batch of waveforms to an `Inference`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.config.samplers import Collapsed
from speechmc.dsp.bands import get_speech_filterbank
from speechmc.dsp.steps import sum_per_step
from speechmc.dsp.stft import HOP
from speechmc.gibbs.collapsed import codebook
from speechmc.gibbs.collapsed.adaptation import adapt_proposal
from speechmc.gibbs.collapsed.chains import make_em_draws, run_short_chains
from speechmc.gibbs.collapsed.draws import Draws, export_draws, make_units
from speechmc.gibbs.collapsed.frames import STFT_FRAMES_PER_GROUP, Analysis, analyse_audio
from speechmc.gibbs.collapsed.kernel import Kernel
from speechmc.gibbs.collapsed.mask import compute_posterior_mask
from speechmc.gibbs.collapsed.model import Acoustics, Frames, make_prior
from speechmc.gibbs.collapsed.proposal import build_proposal
from speechmc.gibbs.collapsed.shortlist import Shortlist, select_candidates
from speechmc.gibbs.collapsed.speaker_models import load_speaker_models
from speechmc.gibbs.protocol import Capabilities, Inference, Request
from speechmc.inference.acceleration import bind_step
from speechmc.inference.memory import map_fields
from speechmc.inference.randomness import Randomness
from speechmc.inference.streams import RowRandomness, compute_stream_keys
from speechmc.library import Library, ModelSpec
from speechmc.networks.refiner import Posterior

_PRIOR_WEIGHT = 3.0  # frames overlap, so the chains overstate the log-likelihood by about this factor
_PILOT_SEED = 2**32  # of the adaptation: fixed, so that the kernel depends on the request alone
_MIN_LOG_PRIOR = -1e3  # keeps the log prior of an excluded speaker finite
_MAX_MASK_LOG_PRIOR = -4  # for the mask, all candidates above this log prior are equally probable
# Memory use grows in proportion to the numbers of draws and of enrolled speakers above these counts.
_MEMORY_DRAW_COUNT = 1024  # chains times sweeps; a draw takes about 4 kB
_MEMORY_SPEAKER_COUNT = 100
_SHORT_RUN_MONITORED_DRAWS = ("noise_power_db", "speech_level_db", "log_density")


class CollapsedSampler:
    """The default `Sampler`.

    Args:
        settings: The sampler's settings.
        library: The enrolled speakers; it may be empty.
        device: The device of the models and of every request.
        runs_chains: If false, the EM estimate replaces the draws, as an ablation.
    """

    def __init__(self, settings: Collapsed, library: Library, device: torch.device, runs_chains: bool = True) -> None:
        self.settings = settings
        self.speaker_count = len(library)
        self.runs_chains = runs_chains
        memory_factor = _estimate_memory_factor(settings, len(library))
        self.capabilities = Capabilities(draws_waveforms=True, memory_factor=memory_factor)
        self.filterbank = get_speech_filterbank(device)
        self.prior = make_prior(settings, self.filterbank.centre_frequencies)
        self.speaker_models = load_speaker_models(library, settings.codewords, device)

    @staticmethod
    def make_model_spec(settings: Collapsed) -> ModelSpec:
        """Return the specification of the speaker models that `settings` requires."""
        return codebook.make_model_spec(settings.codewords)

    def infer(self, request: Request, randomness: Randomness) -> Inference:
        """Select candidates for each block of `request`, run the chains, and summarize their draws."""
        settings = self.settings
        analysis, shortlist, kernel = self._prepare_batch(request)
        if self.runs_chains:
            draws, frame_log_likelihood = run_short_chains(
                kernel, settings.short_warmup_count, settings.short_sweep_count, randomness
            )
        else:
            draws, frame_log_likelihood = make_em_draws(kernel)

        candidate_log_prior = kernel.candidate_log_prior / _PRIOR_WEIGHT
        named_draws = export_draws(map_fields(lambda field: field.flatten(1, 2), draws), kernel.units)
        mask_kernel = kernel._replace(candidate_log_prior=candidate_log_prior.clamp_max(_MAX_MASK_LOG_PRIOR))
        return Inference(
            evidence=self._compute_step_scores(frame_log_likelihood, shortlist.speaker_index),
            posterior=self._compute_posterior(analysis, mask_kernel, draws, frame_log_likelihood),
            draws={name: values.unflatten(1, draws.log_density.shape[1:]) for name, values in named_draws.items()},
            monitored=_SHORT_RUN_MONITORED_DRAWS if self.runs_chains else (),
            state=_make_stream_state(draws, shortlist, analysis.frames),
        )

    def build_kernel(self, request: Request) -> Kernel:
        """Return the Markov kernel for the blocks of `request`. Its target is that of `infer`, with adapted tables."""
        _, _, kernel = self._prepare_batch(request)
        return adapt_proposal(kernel, RowRandomness(_PILOT_SEED, compute_stream_keys(request.audio)))

    def _prepare_batch(self, request: Request) -> tuple[Analysis, Shortlist, Kernel]:
        """Compute the frames, select the candidates, and build their kernel with tables at the EM estimates."""
        analysis = analyse_audio(request.audio, self.settings.temperature, self.speaker_models.noise_floor)
        frames = analysis.frames
        log_prior = request.log_prior.clamp_min(_MIN_LOG_PRIOR)
        shortlist = self._select_candidates(request, frames, log_prior)
        proposal = build_proposal(
            frames=frames,
            prior=self.prior,
            codebooks=self.speaker_models.fine,
            speaker_index=shortlist.speaker_index,
            channel_coefficients=shortlist.channel_coefficients,
            em_estimate=shortlist.em_estimate,
        )
        units = make_units(analysis, shortlist)
        candidate_log_prior = _PRIOR_WEIGHT * log_prior.gather(1, shortlist.speaker_index)
        return (
            analysis,
            shortlist,
            Kernel(frames, self.prior, candidate_log_prior, proposal, units, self.settings.chains),
        )

    def _select_candidates(self, request: Request, frames: Frames, log_prior: Tensor) -> Shortlist:
        warm_start = None
        if request.state is not None:
            warm_start = _shift_noise(Acoustics(*request.state), frames.log_noise_ceiling)
        selection_log_prior = _PRIOR_WEIGHT * log_prior[:, :-1]
        if request.hint is not None:
            selection_log_prior = selection_log_prior + _PRIOR_WEIGHT * request.hint
        return select_candidates(
            frames, self.prior, self.speaker_models, selection_log_prior, self.settings.shortlist, warm_start
        )

    def _compute_posterior(
        self, analysis: Analysis, kernel: Kernel, draws: Draws, frame_log_likelihood: Tensor
    ) -> Posterior:
        """Compute the refiner's input: the posterior mask at the posterior mean of the noise."""
        noise = analysis.remove_added_noise(draws.acoustics.log_noise.exp().mean((1, 2)))
        mask_shape = analysis.frames.shape * (self.settings.temperature / self.settings.mask_temperature)
        compute_mask = bind_step(compute_posterior_mask, kernel, call_count=1)
        mask = compute_mask(frame_log_likelihood, analysis.stft_power[..., 1:], mask_shape, noise)
        passband_mask = analysis.frames.shape > 0
        return Posterior(analysis.stft_power, mask, noise, passband_mask)

    def _compute_step_scores(self, frame_log_likelihood: Tensor, speaker_index: Tensor) -> Tensor:
        """Return each enrolled speaker's log-likelihood (batch, step, speaker), relative to the candidates' mean.

        Speakers that are not on the shortlist get the score of the worst candidate.
        """
        centred = frame_log_likelihood - frame_log_likelihood.mean(2, keepdim=True)
        candidate_scores = sum_per_step(centred, STFT_FRAMES_PER_GROUP * HOP)
        scores = candidate_scores.amin(2, keepdim=True).repeat(1, 1, self.speaker_count + 1)
        scores.scatter_(2, speaker_index[:, None].expand_as(candidate_scores), candidate_scores)
        return scores[..., :-1]


def _estimate_memory_factor(settings: Collapsed, speaker_count: int) -> float:
    """Return the memory use relative to that of the default settings."""
    table_factor = settings.shortlist * settings.codewords / (Collapsed.shortlist * Collapsed.codewords)
    chain_factor = settings.chains / Collapsed.chains
    draw_factor = settings.chains * settings.sweep_count / _MEMORY_DRAW_COUNT
    return max(1, table_factor, chain_factor, draw_factor, speaker_count / _MEMORY_SPEAKER_COUNT)


def _make_stream_state(draws: Draws, shortlist: Shortlist, frames: Frames) -> Acoustics:
    """Return the next chunk's warm start. Its noise is relative to the ceiling, so it tracks level changes at once."""
    final_mean = map_fields(lambda field: field[:, :, -1].mean(1, keepdim=True), draws.acoustics)
    acoustics = final_mean._replace(channel_coefficients=shortlist.em_estimate.channel_coefficients)
    return _shift_noise(acoustics, -frames.log_noise_ceiling)


def _shift_noise(acoustics: Acoustics, log_offset: Tensor) -> Acoustics:
    """Add `log_offset` (batch, band) to the log noise, and its mean to the constant term of the trend."""
    term_count = acoustics.trend_coefficients.shape[2]
    trend_offset = F.pad(log_offset.mean(1, keepdim=True), (0, term_count - 1))
    return acoustics._replace(
        log_noise=acoustics.log_noise + log_offset[:, None],
        trend_coefficients=acoustics.trend_coefficients + trend_offset[:, None],
    )
