"""`filter=adapted`: a discrete particle filter over two chains, smoothed by a backward pass."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.config.filters import Adapted
from speechmc.data import ASSIGNER_PATH
from speechmc.dsp.pitch import get_pitch_grid
from speechmc.inference import lattice
from speechmc.inference.acceleration import bind_step
from speechmc.inference.bootstrap import compute_effective_particles
from speechmc.inference.memory import index_fields, map_fields
from speechmc.inference.randomness import Randomness, invert_cdf
from speechmc.library import Library
from speechmc.networks.assigner import Assigner
from speechmc.networks.layers import load_network
from speechmc.particles.adapted import assignment, training
from speechmc.particles.adapted.beam import Beam, FactorialModel, get_pitch_pair_bonus
from speechmc.particles.adapted.masks import compute_posterior_masks
from speechmc.particles.adapted.noise import estimate_noise_power
from speechmc.particles.adapted.observation import Observation, iterate_observations
from speechmc.particles.adapted.proposal import States
from speechmc.particles.adapted.speaker_model import STORED_NAMES, SpeakerModel
from speechmc.particles.adapted.state_tables import build_state_tables, load_filter_parameters
from speechmc.particles.protocol import LazyHistory, Separated
from speechmc.particles.spectra import Spectra, analyse_mixture, hold_last_frame, synthesize_sources
from speechmc.speakers import profiles

_MASK_DRAW_COUNT = 8  # smoothed particles per frame that the mask averages


class FilterOutput(NamedTuple):
    """The output of the particle filter, before the assigner."""

    mixture: Spectra
    masks: Tensor  # (batch, 2, frame, band)
    assigner_features: Tensor  # (batch, 2, frame, feature)
    log_evidence: Tensor  # (batch,)
    history: Mapping[str, Tensor]  # each (batch, frame, ...)


class AdaptedFilter:
    """The default `Filter`.

    Args:
        settings: The filter's settings.
        library: The speakers that `separate` indexes.
        device: The device of the models and the audio.
        is_random: If false, the proposal is an unweighted top-k with the fitted gains, and the mask uses fixed
            quantiles. The log evidence is then only a score.
    """

    make_model_spec = staticmethod(training.make_model_spec)

    def __init__(self, settings: Adapted, library: Library, device: torch.device, is_random: bool = True) -> None:
        self.settings = settings
        self.is_random = is_random
        self.beam_width = math.ceil(math.sqrt(settings.particles))
        self.pitch_hz = torch.cat([get_pitch_grid(), torch.tensor([math.nan])]).to(device)  # unvoiced is NaN

        arrays = library.get_models(training.make_model_spec(settings), device)
        self.speaker_models = SpeakerModel(*(torch.from_numpy(arrays[name]).to(device) for name in STORED_NAMES))
        embeddings = library.get_models(profiles.make_model_spec(), device)["embedding"]
        self.targets = assignment.TargetSpeakers(
            embedding=torch.from_numpy(embeddings).to(device),
            pitch_log_prior=self.speaker_models.log_prior.float().logsumexp(2).log_softmax(1),
        )
        self.parameters = load_filter_parameters()
        self.assigner = load_network(Assigner, ASSIGNER_PATH, device)

    def separate(self, audio: Tensor, speakers: Tensor, randomness: Randomness) -> Separated:
        """Split `audio` (batch, sample) between `speakers` (batch, 2): filter, reassign the masks, and synthesize."""
        mixture, masks, features, log_evidence, history = self.compute_masks(audio, speakers, randomness)
        masks = assignment.apply_assigner(
            self.assigner, masks, mixture.magnitude.square(), features, mixture.nonsilent_mask
        )
        return Separated(synthesize_sources(mixture, masks), log_evidence, history)

    def compute_masks(self, audio: Tensor, speakers: Tensor, randomness: Randomness) -> FilterOutput:
        """Run the forward and backward passes on `audio` (batch, sample), for library indices `speakers` (batch, 2)."""
        mixture = analyse_mixture(audio)
        tables = build_state_tables(index_fields(self.speaker_models, speakers), self.parameters)
        noise_power = estimate_noise_power(mixture)
        model = FactorialModel(tables, noise_power, get_pitch_pair_bonus(audio.device), self.beam_width)
        observations = iterate_observations(mixture, noise_power, tables, self.settings.band_weight)
        step_randomness = randomness.fork() if self.is_random else None
        beams = run_forward_pass(model, observations, mixture.magnitude.shape[1], step_randomness)

        states = self._sample_smoothed_states(beams, mixture.last_frame, randomness)
        map_states = map_fields(lambda field: field[..., 0], states)  # (batch, frame, chain)
        draws = map_fields(lambda field: field[..., 1:].transpose(1, 2), states)
        masks = compute_posterior_masks(mixture, tables.codewords, draws, noise_power)

        targets = index_fields(self.targets, speakers)
        weights = beams.column.filtered.flatten(2)
        log_evidence = hold_last_frame(beams.log_evidence, mixture.last_frame)
        history = LazyHistory(
            weights=lambda: weights,
            log_evidence=lambda: log_evidence,
            effective_particles=lambda: compute_effective_particles(weights),
            codeword=lambda: map_states.codeword,
            pitch_hz=lambda: self.pitch_hz[map_states.pitch],
            log_gain=lambda: map_states.log_gain,
        )
        return FilterOutput(
            mixture=mixture,
            masks=masks,
            assigner_features=assignment.compute_features(audio, mixture, masks, map_states.pitch.mT, targets),
            log_evidence=log_evidence[:, -1],
            history=history,
        )

    def _sample_smoothed_states(self, beams: Beam, last_frame: Tensor, randomness: Randomness) -> States:
        """Return states (batch, frame, chain, 1 + draw): each frame's MAP particle, then systematic draws."""
        # The beam's posterior is overconfident, so it is tempered by a square root.
        tempered = lattice.smooth_lattice(beams.column, last_frame).flatten(2).sqrt_()
        offset = randomness.uniform(*tempered.shape[:2], 1) if self.is_random else 0.5
        quantiles = (torch.arange(_MASK_DRAW_COUNT, device=tempered.device) + offset) / _MASK_DRAW_COUNT
        particle = torch.cat([tempered.argmax(2, keepdim=True), invert_cdf(tempered.cumsum(2), quantiles)], 2)
        state_index = torch.stack([particle // self.beam_width, particle % self.beam_width], 2)
        return map_fields(lambda field: field.gather(3, state_index), beams.states)


def run_forward_pass(
    model: FactorialModel, observations: Iterable[Observation], frame_count: int, randomness: Randomness | None
) -> Beam:
    """Return the beams after each of `frame_count` `observations`, with leading axes (batch, frame).

    The memory layout is frame-major, so that the backward pass reads contiguous frames.
    """
    advance_beam = bind_step(FactorialModel.advance_beam, model, call_count=frame_count)
    beam = model.initialize_beam()
    beams = []
    for observation in observations:
        beam = advance_beam(beam, observation, randomness)
        beams.append(beam)
    return map_fields(lambda *fields: torch.stack(fields).transpose(0, 1), *beams)
