"""The forward step of the adapted filter. It is a pure function of fixed shapes, for `bind_step`.

Axes are (batch, chain, ...), with two chains. Each chain keeps `beam_width` states, and a *particle* is a pair of
states, one from each chain.

`compute_log_transitions` and `compute_log_weights` define the model: a path's weight is the exponential of their sum
over its frames. Neither depends on the proposal. The evidence is an unbiased estimate of that weight, summed over all
codewords and pitches and integrated over all gains, up to the numerical floors of `inference.lattice`.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp.pitch import PITCH_COUNT, PITCHES_PER_OCTAVE
from speechmc.inference import lattice
from speechmc.inference.memory import split_into_tiles
from speechmc.inference.randomness import Randomness
from speechmc.particles.adapted import proposal
from speechmc.particles.adapted.observation import Observation, compress_power
from speechmc.particles.adapted.proposal import Proposal, ProposalNoise, States
from speechmc.particles.adapted.state_tables import SILENT_LOG_GAIN, StateTables, gather_states

# Pairwise terms, in nats per unit of `Observation.frame_weight`. Two states with common harmonics or similar spectra
# more often explain one source twice.
_BOTH_VOICED_BONUS = 8.0
_UNISON_PENALTY = 22.0
_SIMILARITY_PENALTY = 6.0  # times the cosine similarity of the two magnitude spectra
_HARMONIC_RATIOS = ((1, 1), (2, 1), (3, 1), (3, 2))  # pitch ratios m:n at which many harmonics coincide
_HARMONIC_PENALTY_DECAY = 0.35  # the penalty at m:n is the unison penalty divided by (m n) to this power
_HARMONIC_TOLERANCE = 3.2  # pitch grid steps from a ratio at which its penalty reaches zero

_SILENCE_SWITCH_PENALTY = 10.0  # nats to enter or leave silence, so that only a long silence gains from its bonus
_GAIN_NORMALIZER_WEIGHT = 0.3  # on the log precision in the gain prior; an exact Gaussian has 0.5
_GAIN_STEP_DEGREES_OF_FREEDOM = 3  # the log weight of a gain step is -v/2 log(1 + step^2 / v), a heavy-tailed kernel


class Beam(NamedTuple):
    """The filter's state after a frame."""

    states: States
    column: lattice.LatticeColumn
    log_evidence: Tensor  # (batch,): of the frames so far
    dynamics_weight: Tensor  # (batch,): zero before the first frame, which has no predecessor, and one after


class FactorialModel(NamedTuple):
    """A factorial HMM: two independent speaker chains that interact through the observation."""

    tables: StateTables
    noise_power: Tensor  # (batch, band)
    pitch_pair_bonus: Tensor  # (pitch, pitch), from `get_pitch_pair_bonus`
    beam_width: int  # states per chain

    def initialize_beam(self) -> Beam:
        """Return the beam before the first frame: silence, with the dynamics off so that only the priors apply."""
        batch_size = len(self.noise_power)
        width = self.beam_width
        uniform = self.noise_power.new_full((batch_size, width, width), width**-2)
        zero_index = self.noise_power.new_zeros(batch_size, 2, width, dtype=torch.long)
        silence = States(
            codeword=zero_index + self.tables.codeword_count - 1,
            pitch=zero_index + PITCH_COUNT,
            log_gain=zero_index.to(uniform.dtype),
        )
        column = lattice.LatticeColumn(torch.stack([uniform, uniform], 1), uniform, uniform)
        zero = self.noise_power.new_zeros(batch_size)
        return Beam(states=silence, column=column, log_evidence=zero, dynamics_weight=zero)

    def advance_beam(self, beam: Beam, observation: Observation, randomness: Randomness | None) -> Beam:
        """Propose the next frame's states, weight every pair of them, and sum over their ancestors in `beam`.

        Without `randomness`, the proposal is an unweighted top-k with the fitted gains.
        """
        noise = proposal.sample_proposal_noise(randomness, self.tables, self.beam_width)
        states, log_importance_weight = self.propose_states(beam, observation, noise)
        log_transitions = self.compute_log_transitions(beam, states).add_(log_importance_weight[:, :, None])
        log_weights = self.compute_log_weights(observation, states)
        column, frame_log_evidence = lattice.step_forward(beam.column.filtered, log_transitions, log_weights)
        return Beam(
            states=states,
            column=column,
            log_evidence=beam.log_evidence + frame_log_evidence,
            dynamics_weight=torch.ones_like(beam.dynamics_weight),
        )

    def propose_states(self, beam: Beam, observation: Observation, noise: ProposalNoise) -> Proposal:
        """Sample `beam_width` weighted states per chain for the frame after `beam`."""
        filtered = beam.column.filtered
        marginal = torch.stack([filtered.sum(2), filtered.sum(1)], 1)
        return proposal.propose_states(self.tables, beam.states, marginal, observation, noise)

    def compute_log_weights(self, observation: Observation, states: States) -> Tensor:
        """Return the log-likelihood (batch, state, state) of every particle, with the pairwise and silence terms."""
        magnitude = self.tables.codewords.compute_spectra(states.codeword, states.pitch, states.log_gain.exp())
        noisy_power = torch.addcmul(self.noise_power[:, None, None], magnitude, magnitude)
        log_weights = self._compute_spectral_log_likelihood(observation, noisy_power)

        state_bonus = gather_states(self.tables.sharpness_bonus, states.codeword, states.pitch)
        pair_bonus = self.pitch_pair_bonus[states.pitch[:, 0, :, None], states.pitch[:, 1, None]]
        pair_bonus.add_(state_bonus[:, 0, :, None] + state_bonus[:, 1, None])
        unit_magnitude = F.normalize(noisy_power.sqrt_(), dim=-1)
        pair_bonus.baddbmm_(unit_magnitude[:, 0], unit_magnitude[:, 1].mT, alpha=-_SIMILARITY_PENALTY)
        log_weights.addcmul_(pair_bonus, observation.frame_weight[..., None])

        is_silent = states.log_gain == SILENT_LOG_GAIN
        has_silent_chain = is_silent[:, 0, :, None] | is_silent[:, 1, None]
        return log_weights + observation.silence_bonus[..., None] * has_silent_chain

    def compute_log_transitions(self, beam: Beam, states: States) -> Tensor:
        """Return the log weight (batch, chain, previous state, state) of each of `states` after each in `beam`."""
        tables = self.tables
        previous = beam.states
        gain_mean = tables.gain_mean.gather(2, states.codeword)
        gain_precision = tables.gain_precision.gather(2, states.codeword)
        gain_penalty = 0.5 * gain_precision * (states.log_gain - gain_mean).square()
        gain_normalizer = _GAIN_NORMALIZER_WEIGHT * gain_precision.log()
        log_prior = gather_states(tables.log_prior, states.codeword, states.pitch) - gain_penalty + gain_normalizer

        transition = _gather_transitions(tables.codeword_transition, previous.codeword, states.codeword)
        transition *= _gather_transitions(tables.pitch_transition, previous.pitch, states.pitch)

        log_gain = states.log_gain[:, :, None]
        previous_log_gain = previous.log_gain[..., None]
        gain_step = (log_gain - previous_log_gain) / tables.gain_step[..., None]
        log_kernel = gain_step.square_().div_(_GAIN_STEP_DEGREES_OF_FREEDOM).add_(1).log_()
        step_penalty = _GAIN_STEP_DEGREES_OF_FREEDOM / 2 * log_kernel
        switches_silence = (log_gain == SILENT_LOG_GAIN) != (previous_log_gain == SILENT_LOG_GAIN)
        log_dynamics = transition.log_() - step_penalty - _SILENCE_SWITCH_PENALTY * switches_silence
        return torch.addcmul(log_prior[:, :, None], log_dynamics, beam.dynamics_weight[:, None, None, None])

    def _compute_spectral_log_likelihood(self, observation: Observation, noisy_power: Tensor) -> Tensor:
        """Return the Gaussian log-likelihood (batch, state, state) of `noisy_power` (batch, chain, state, band).

        As in equation 20, the model of each band is the maximum of the two chains.
        """
        width = self.beam_width
        device = noisy_power.device
        chain_residuals = torch.addcmul(
            -observation.observed[:, None, None], compress_power(noisy_power), observation.scale[:, None, None]
        )
        first_residual, second_residual = chain_residuals.unbind(1)
        batch_size = len(first_residual)
        elements_per_row = first_residual[0].numel()
        log_likelihood = first_residual.new_empty(batch_size, width, width)
        for batch in split_into_tiles(batch_size, width * elements_per_row, device):
            for rows in split_into_tiles(width, elements_per_row, device):
                residual = torch.maximum(first_residual[batch, rows, None], second_residual[batch, None]).flatten(1, 2)
                explained_energy = (observation.envelope_projection[batch] @ residual.mT).square_().sum(1)
                residual_norm = torch.linalg.vector_norm(residual, dim=-1)
                tile_log_likelihood = explained_energy.addcmul_(residual_norm, residual_norm, value=-1)
                log_likelihood[batch, rows] = tile_log_likelihood.unflatten(1, (-1, width))
        return log_likelihood


def _gather_transitions(table: Tensor, previous_index: Tensor, index: Tensor) -> Tensor:
    """Return the entries (batch, chain, previous state, state) of `table` (batch, chain, previous index, index)."""
    flat_index = torch.add(index[:, :, None], previous_index[..., None], alpha=table.shape[3])
    return table.flatten(2).gather(2, flat_index.flatten(2)).view_as(flat_index)


@lru_cache(maxsize=8)
def get_pitch_pair_bonus(device: torch.device) -> Tensor:
    """Return the cached bonus (pitch, pitch) for the two chains' pitches. It is zero if either is unvoiced."""
    index = torch.arange(PITCH_COUNT, device=device)
    interval = (index[:, None] - index).abs()
    bonus = torch.full((PITCH_COUNT, PITCH_COUNT), _BOTH_VOICED_BONUS, device=device)
    for numerator, denominator in _HARMONIC_RATIOS:
        detuning = (interval - PITCHES_PER_OCTAVE * math.log2(numerator / denominator)).abs()
        proximity = (1 - detuning / _HARMONIC_TOLERANCE).clamp_min(0)
        bonus -= _UNISON_PENALTY * proximity / (numerator * denominator) ** _HARMONIC_PENALTY_DECAY
    return F.pad(bonus, (0, 1, 0, 1))
