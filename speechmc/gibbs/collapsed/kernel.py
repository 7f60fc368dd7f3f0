"""The Markov kernel. Each update leaves the density of `model` invariant, and none synchronizes with the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.gibbs.collapsed import speaker_update, weak_noise
from speechmc.gibbs.collapsed.derivatives import build_channel_system, compute_derivatives, compute_whitening
from speechmc.gibbs.collapsed.draws import MONITORED_DRAWS, Draws, Units, export_draws
from speechmc.gibbs.collapsed.likelihood import Likelihood
from speechmc.gibbs.collapsed.model import (
    LOG_POWER_PER_DB,
    Acoustics,
    Frames,
    Prior,
    compute_leakage_ratio,
    compute_log_prior,
    compute_quiet_variance,
    gather_hypotheses,
)
from speechmc.gibbs.collapsed.proposal import UNIFORMS_PER_MIXTURE_DRAW, Proposal
from speechmc.gibbs.collapsed.spectra import FrameStates
from speechmc.gibbs.collapsed.state import AcceptanceRates, ChainState, Curvature, Position
from speechmc.gibbs.collapsed.updates import make_sweep_constants, run_sweep
from speechmc.gibbs.collapsed.variates import UNIFORMS_PER_FRAME_UPDATE, propose_alternatives, sample_variates
from speechmc.inference.mcmc import pad_indices
from speechmc.inference.memory import index_fields, map_fields
from speechmc.inference.randomness import Randomness, sample_categorical

_INITIAL_DISPERSION = 2 * LOG_POWER_PER_DB  # about ten posterior standard deviations of the noise power and the level
_SWEEPS_PER_STEP = 3  # the speaker update then takes about a fifth of the time


class Kernel(NamedTuple):
    """The `MarkovKernel` of the collapsed model, for one batch of recordings.

    To change the target, replace `prior` or `candidate_log_prior` before calling `init`:

        kernel = kernel._replace(prior=kernel.prior._replace(level_std=0.5))
    """

    frames: Frames
    prior: Prior
    candidate_log_prior: Tensor  # (batch, candidate)
    proposal: Proposal
    units: Units
    chain_count: int
    initial_dispersion: float = _INITIAL_DISPERSION  # the standard deviation of the initial log noise and log level
    weak_noise_rows: Tensor | None = None  # (row,): the recordings that get the updates of `weak_noise`, if any

    @property
    def monitored(self) -> tuple[str, ...]:
        """The keys of `extract_draws` that are checked for convergence."""
        return MONITORED_DRAWS

    @property
    def source_prior(self) -> Tensor:
        """(candidate, candidate): see `Prior.compute_source_prior`."""
        return self.prior.compute_source_prior(self.candidate_log_prior.shape[1])

    def init(self, randomness: Randomness) -> ChainState:
        """Scatter the chains around the proposal's reference, with speakers and frame states drawn from its tables."""
        batch_size, frame_count, band_count = self.frames.power.shape
        reference = self.proposal.reference
        uniform = randomness.uniform(batch_size, self.chain_count, 1 + UNIFORMS_PER_MIXTURE_DRAW, frame_count)
        logits = self._compute_reference_logits().expand(-1, self.chain_count, -1)
        candidate_index = sample_categorical(logits, uniform[:, :, 0, 0])
        frame_states = self.proposal.sample_mixture(self.source_prior[candidate_index], uniform[:, :, 1:])
        em_channel = gather_hypotheses(self.proposal.channel_coefficients, candidate_index)

        normal = randomness.normal(batch_size, self.chain_count, 3 + band_count)
        noise_offset = self.initial_dispersion * normal[..., :1]
        log_noise = reference.log_noise + noise_offset + self.prior.roughness * normal[..., 3:]
        trend_coefficients = reference.trend_coefficients.repeat(1, self.chain_count, 1)
        trend_coefficients[..., :1] += noise_offset
        channel_offset = reference.channel_coefficients.repeat(1, self.chain_count, 1)
        channel_offset[..., 0] += self.initial_dispersion * normal[..., 1]

        response = self.prior.compute_response(channel_offset)
        variance = self.proposal.spectra.compute_variance(frame_states, response, log_noise.exp())
        position = Position(
            candidate_index=candidate_index,
            acoustics=Acoustics(log_noise, trend_coefficients, em_channel + channel_offset),
            log_leakage=self.prior.log_leakage_mean + self.prior.log_leakage_std * normal[..., 2],
            frame_states=frame_states,
            log_likelihood=Likelihood.from_frames(self.frames).evaluate_variance(variance).sum(2),
        )
        precision = self.frames.weight[:, None, :, None] / variance
        return ChainState(position, precision, self._compute_curvature(frame_states, em_channel))

    def step(self, randomness: Randomness, state: ChainState) -> tuple[ChainState, AcceptanceRates]:
        """Update the speaker, and then sweep over the other variables. Returns the sweeps' mean acceptance rates."""
        constants = make_sweep_constants(self.frames, self.prior, self.proposal)
        subset = self._sample_subset(randomness, state.position.candidate_index)
        state, _ = speaker_update.update_speaker(constants, self.proposal, subset, state, randomness)
        weak_noise_randomness = randomness.fork()  # so that no stream depends on whether another row uses it
        source_prior = self.source_prior[state.position.candidate_index]
        batch_size, chain_count, frame_count, _ = state.precision.shape
        uniform = randomness.uniform(batch_size, chain_count, _SWEEPS_PER_STEP * UNIFORMS_PER_FRAME_UPDATE, frame_count)
        all_variates = sample_variates(self.prior, batch_size, chain_count, _SWEEPS_PER_STEP, randomness)
        acceptance_rates = []
        for frame_uniform, variates in zip(uniform.chunk(_SWEEPS_PER_STEP, 2), all_variates):
            frame_variates = propose_alternatives(
                self.proposal, source_prior, state.position.frame_states, frame_uniform
            )
            state, sweep_rates = run_sweep(constants, state, frame_variates, variates)
            state = self._update_weak_noise(weak_noise_randomness, state)
            acceptance_rates.append(sweep_rates)
        return state, map_fields(lambda *rates: torch.stack(rates).mean(0), *acceptance_rates)

    def log_density(self, state: ChainState) -> Tensor:
        """Return the log target density (batch, chain), up to a constant."""
        return self.evaluate_position(state.position)

    def extract_draws(self, state: ChainState, info: AcceptanceRates) -> dict[str, Tensor]:
        """Return the documented quantities (batch, chain, ...) for the result of one `step`."""
        position = state.position
        quiet_variance = compute_quiet_variance(state.precision)
        leakage_ratio = compute_leakage_ratio(position.log_leakage, position.acoustics.log_noise, quiet_variance)
        draws = Draws(position.candidate_index, position.acoustics, leakage_ratio, self.log_density(state), info)
        return export_draws(draws, self.units)

    def select_rows(self, indices: Tensor) -> "Kernel":
        """Return the kernel of the recordings `indices` (row,) of this batch."""
        selected = self._replace(
            frames=index_fields(self.frames, indices),
            candidate_log_prior=self.candidate_log_prior[indices],
            proposal=self.proposal.select_rows(indices),
            units=index_fields(self.units, indices),
        )
        if self.weak_noise_rows is None:
            return selected
        return selected.enable_weak_noise_updates((indices[:, None] == self.weak_noise_rows).any(1))

    def enable_weak_noise_updates(self, row_mask: Tensor) -> "Kernel":
        """Return a kernel whose `step` applies the updates of `weak_noise` to the recordings in `row_mask` (batch,)."""
        rows = row_mask.nonzero()[:, 0]
        return self._replace(weak_noise_rows=pad_indices(rows) if len(rows) else None)

    def evaluate_position(self, position: Position) -> Tensor:
        """Return the log target density (batch, hypothesis) at `position`, up to a constant."""
        frame_states = position.frame_states
        source_log_prior = self.source_prior.log_()[position.candidate_index].gather(2, frame_states.source_index)
        state_log_prior = ((source_log_prior + frame_states.log_prior) * self.frames.weight[:, None]).sum(2)
        speaker_log_prior = self.candidate_log_prior.gather(1, position.candidate_index)
        acoustics_log_prior = compute_log_prior(self.prior, self.frames, position.acoustics)
        leakage_log_prior = self.prior.compute_leakage_log_prior(position.log_leakage)
        return position.log_likelihood + state_log_prior + speaker_log_prior + acoustics_log_prior + leakage_log_prior

    def compute_reference_log_likelihood(self) -> Tensor:
        """Return each frame's log-likelihood (batch, 1, candidate, frame) under each speaker, from the tables."""
        source_likelihood = self.proposal.log_evidence.mT[:, None].softmax(2)
        frame_weight = self.frames.weight[:, None, None]
        return speaker_update.marginalize_sources(self.source_prior, source_likelihood, frame_weight)

    def _sample_subset(self, randomness: Randomness, candidate_index: Tensor) -> speaker_update.Subset:
        """Return the candidates of a speaker update: a pair, which costs half as much as four."""
        if self.candidate_log_prior.shape[1] <= 2:
            return speaker_update.select_all_candidates(self.candidate_log_prior, candidate_index.shape[1])
        uniform = randomness.uniform(*candidate_index.shape, 1)
        logits = self._compute_reference_logits()
        return speaker_update.sample_pair(self.candidate_log_prior, logits, candidate_index, uniform)

    def _update_weak_noise(self, randomness: Randomness, state: ChainState) -> ChainState:
        """Apply both updates of `weak_noise` to `weak_noise_rows`."""
        rows = self.weak_noise_rows
        if rows is None:
            return state
        frames = index_fields(self.frames, rows)
        variates = index_fields(weak_noise.sample_variates(randomness, state.position.acoustics), rows)
        reference_log_noise = self.proposal.reference.log_noise[rows]
        row_state = index_fields(state, rows)
        row_state = weak_noise.update_trend_and_noise(frames, self.prior, reference_log_noise, row_state, variates)
        row_state = weak_noise.update_noise_by_random_walk(frames, self.prior, row_state, variates)
        return map_fields(lambda field, row_field: field.index_copy(0, rows, row_field), state, row_state)

    def _compute_reference_logits(self) -> Tensor:
        """Return the speaker's logits (batch, 1, candidate) at the proposal's reference."""
        channels = self.proposal.channel_coefficients + self.proposal.reference.channel_coefficients
        return speaker_update.compute_speaker_logits(
            self.prior, self.candidate_log_prior[:, None], self.compute_reference_log_likelihood(), channels[:, None]
        )

    def _compute_curvature(self, frame_states: FrameStates, em_channel: Tensor) -> Curvature:
        """Compute the expected curvature at the proposal's reference, given `frame_states`."""
        frames = self.frames
        reference = self.proposal.reference
        noise = reference.log_noise.exp()
        response = self.prior.compute_response(reference.channel_coefficients)
        variance = self.proposal.spectra.compute_variance(frame_states, response, noise)
        derivatives = compute_derivatives(
            frames.power[:, None], frames.weight[:, None], frames.shape[:, None], variance, noise
        )
        channel_coefficients = em_channel + reference.channel_coefficients
        _, curvature = build_channel_system(self.prior, channel_coefficients, derivatives)
        prior_precision = self.prior.compute_channel_precision(channel_coefficients)
        return Curvature(derivatives.noise_information, compute_whitening(curvature), prior_precision)
