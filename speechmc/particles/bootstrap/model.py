"""The state-space model of section 3 (equations 9 and 21 to 24), with the paper's errata corrected."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.config.filters import PaperFilter
from speechmc.dsp import cepstrum
from speechmc.dsp.pitch import PITCH_COUNT, find_strongest_peaks, get_pitch_grid
from speechmc.inference.alias import AliasTables, build_alias_tables
from speechmc.inference.bootstrap import Propagation
from speechmc.inference.distinct import KeyGroups, evaluate_distinct, group_keys
from speechmc.inference.randomness import Randomness
from speechmc.particles.bootstrap import reconstruction
from speechmc.particles.bootstrap.codebook import Codebook
from speechmc.particles.spectra import MEL_COUNT, get_envelope_basis

_PITCH_SEARCH_RADIUS_HZ = 50.0  # section 3, "Adaptive Pitch Codebook"
_UNPENALIZED_PITCH_CHANGE = 0.1  # relative to the previous pitch; section 3, "Compute likelihood"
_OUT_OF_RANGE_PENALTY = 100  # subtracted from the salience of pitches outside the search radius
_STATE_DTYPE = torch.int32  # as the random streams, since a replayed step copies each dtype separately


class Observation(NamedTuple):
    """One frame of a batch of mixtures."""

    power: Tensor  # Z: (batch, band), with mean one
    open_loop_pitch: Tensor  # (batch, 2): each chain's index into the pitch grid
    salience: Tensor  # (batch, pitch)


class Proposal(NamedTuple):
    """Particles with new codewords, whose pitches are not chosen yet."""

    codeword: Tensor  # (batch, particle, chain)
    previous_pitch: Tensor  # (batch, particle, chain)
    log_transition: Tensor  # (batch, particle)
    candidate_table: Tensor  # (batch, chain, previous pitch, R): the adaptive pitch codebook
    groups: KeyGroups  # of the particles with equal codewords and pitch candidates, which predict equal spectra


class TwoSpeakerModel(NamedTuple):
    """A state-space model whose state is [codeword 1, codeword 2, pitch 1, pitch 2].

    The codewords are sampled from their transition matrices. The pitches are maximized over R candidates per chain.
    """

    particle_count: int
    candidate_count: int  # R
    band_weight: float
    pitch_hz: Tensor  # (pitch,)
    chain_index: Tensor  # (batch, 1, 2): each chain's index into the flattened (batch, chain) axes
    initial_pitch: Tensor  # (batch, 2): each speaker's median pitch
    envelopes: Tensor  # (batch * chain * codeword, band): power, from the inverted MFCCs
    excitations: Tensor  # (pitch + 1, band), from `reconstruction.get_excitations`
    transitions: AliasTables
    is_within_radius: Tensor  # (pitch, pitch): whether two pitches are within `_PITCH_SEARCH_RADIUS_HZ`
    pitch_log_penalty: Tensor  # (previous pitch, pitch): equation 23

    def make_initial_state(self) -> Tensor:
        """Return the state (batch, particle, 4) whose codewords select the initial row of the transition matrices."""
        state = F.pad(self.initial_pitch, (2, 0), value=self.transitions.size).to(_STATE_DTYPE)
        return state[:, None].expand(-1, self.particle_count, -1)

    def sample_particles(self, randomness: Randomness, previous: Tensor, observation: Observation) -> Proposal:
        """Sample each particle's codewords, and find its pitch candidates.

        Args:
            randomness: The source of random numbers.
            previous: (batch, particle, 4): the resampled states, or the result of `make_initial_state`.
            observation: The current frame.
        """
        previous_codeword, previous_pitch = previous.chunk(2, 2)
        transition_row = self.chain_index * (self.transitions.size + 1) + previous_codeword
        codeword, log_transition = self.transitions.sample_transition(randomness, transition_row)

        # The candidates depend only on the chain and its previous pitch, so they are tabulated once for all particles.
        candidate_table = self.find_pitch_candidates(observation)
        candidate_set = _label_candidate_sets(candidate_table).take(self.chain_index * PITCH_COUNT + previous_pitch)
        chain_key = codeword * PITCH_COUNT + candidate_set
        key = chain_key[..., 0] * (self.transitions.size * PITCH_COUNT) + chain_key[..., 1]
        return Proposal(
            codeword=codeword.to(_STATE_DTYPE),
            previous_pitch=previous_pitch.contiguous(),
            log_transition=log_transition[..., 0] + log_transition[..., 1],
            candidate_table=candidate_table,
            groups=group_keys(key),
        )

    def weight_particles(self, proposal: Proposal, power: Tensor, capacity: int) -> Propagation:
        """Choose each particle's best pair of pitches, and weight it by equation 24.

        Args:
            proposal: From `sample_particles`.
            power: Z: (batch, band).
            capacity: The number of particles whose spectra are evaluated; at least `proposal.groups.group_count`.
        """
        candidate_table = proposal.candidate_table
        penalty_table = self.pitch_log_penalty.expand(*candidate_table.shape[:2], -1, -1).gather(3, candidate_table)
        table_row = self.chain_index * PITCH_COUNT + proposal.previous_pitch
        candidates = F.embedding(table_row, candidate_table.flatten(0, 2))  # (batch, particle, chain, R)
        log_penalty = F.embedding(table_row, penalty_table.flatten(0, 2))

        distance = self._compute_distances(power, proposal, candidates, capacity)
        pair_log_penalty = log_penalty[:, :, 0, :, None] + log_penalty[:, :, 1, None, :]
        pair_log_weights = pair_log_penalty.flatten(2).sub_(distance, alpha=self.band_weight)  # equation 24
        log_weight, best_pair = pair_log_weights.max(2)

        best_index = torch.stack([best_pair // self.candidate_count, best_pair % self.candidate_count], 2)
        pitch = candidates.gather(3, best_index[..., None])[..., 0]
        state = torch.cat([proposal.codeword, pitch.to(_STATE_DTYPE)], 2)
        return Propagation(state, proposal.log_transition, log_weight)

    def find_pitch_candidates(self, observation: Observation) -> Tensor:
        """Return the adaptive pitch codebook (batch, chain, previous pitch, R).

        These are the most salient pitches within the search radius of the open-loop pitch or of the previous pitch.
        """
        is_allowed = self.is_within_radius[observation.open_loop_pitch][:, :, None] | self.is_within_radius
        salience = observation.salience[:, None, None]
        score = torch.where(is_allowed, salience, salience - _OUT_OF_RANGE_PENALTY)
        return find_strongest_peaks(score, self.candidate_count)

    def reconstruct_sources(self, power: Tensor, codeword: Tensor, pitch: Tensor) -> Tensor:
        """Return both sources' power (batch, chain, frame, band) along one path of states.

        Args:
            power: Z: (batch, frame, band).
            codeword, pitch: (batch, frame, chain).
        """
        envelope_index = self._index_envelopes(codeword)
        candidates = pitch.reshape(-1, 2, 1)
        components = reconstruction.build_components(self.envelopes, self.excitations, envelope_index, candidates)
        gains = reconstruction.fit_gains(components, power.flatten(0, 1))
        source_power = reconstruction.reconstruct_spectra(components, gains)[:, :, 0]
        return source_power.unflatten(0, power.shape[:2]).transpose(1, 2)

    def _index_envelopes(self, codeword: Tensor) -> Tensor:
        """Return the rows (batch * state, chain) of `envelopes` for `codeword` (batch, state, chain)."""
        return (self.chain_index * self.transitions.size + codeword).flatten(0, 1)

    def _compute_distances(self, power: Tensor, proposal: Proposal, candidates: Tensor, capacity: int) -> Tensor:
        """Return D (batch, particle, R * R) for `candidates` (batch, particle, chain, R), once per group."""
        envelope_index = self._index_envelopes(proposal.codeword)

        def evaluate_particles(index: Tensor) -> Tensor:
            return reconstruction.compute_distances(
                self.envelopes,
                self.excitations,
                envelope_index.index_select(0, index),
                candidates.flatten(0, 1).index_select(0, index),
                power.index_select(0, index // self.particle_count),
            )

        return evaluate_distinct(evaluate_particles, proposal.groups, capacity).unflatten(0, candidates.shape[:2])


def build_model(codebooks: Codebook, settings: PaperFilter) -> TwoSpeakerModel:
    """Return the state-space model of `codebooks`, whose fields have the leading axes (batch, chain)."""
    device = codebooks.cepstra.device
    pitch_hz = get_pitch_grid().to(device)
    envelopes = cepstrum.invert_mfcc(codebooks.cepstra, get_envelope_basis(MEL_COUNT, device)).flatten(0, 2)
    return TwoSpeakerModel(
        particle_count=settings.particles,
        candidate_count=settings.pitch_candidates,
        band_weight=settings.band_weight,
        pitch_hz=pitch_hz,
        chain_index=torch.arange(2 * len(codebooks.cepstra), device=device).view(-1, 1, 2),
        initial_pitch=codebooks.median_pitch[..., 0],
        envelopes=envelopes / envelopes.mean(1, keepdim=True),
        excitations=reconstruction.get_excitations(device),
        transitions=build_alias_tables(codebooks.transition),
        is_within_radius=(pitch_hz - pitch_hz[:, None]).abs() <= _PITCH_SEARCH_RADIUS_HZ,
        pitch_log_penalty=compute_pitch_log_penalty(pitch_hz, settings.pitch_spread_hz),
    )


def compute_pitch_log_penalty(pitch_hz: Tensor, spread_hz: float) -> Tensor:
    """Return equation 23 (previous pitch, pitch) on the grid `pitch_hz` (pitch,), with sigma = `spread_hz`."""
    change_hz = pitch_hz - pitch_hz[:, None]  # equation 22
    log_density = -0.5 * (change_hz / spread_hz).square() - math.log(math.sqrt(2 * math.pi) * spread_hz)
    is_penalized = change_hz.abs() > _UNPENALIZED_PITCH_CHANGE * pitch_hz[:, None]
    return torch.where(is_penalized, log_density, 0)


def _label_candidate_sets(candidate_table: Tensor) -> Tensor:
    """Return labels (batch, chain, previous pitch) that number the runs of equal rows in `candidate_table`."""
    starts_run = (candidate_table[:, :, 1:] != candidate_table[:, :, :-1]).any(3)
    return F.pad(starts_run.cumsum(2), (1, 0))
