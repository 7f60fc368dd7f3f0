"""The adapted filter's evidence, against an exact sum over a small model. Both use the filter's own code."""

import numpy as np
import pytest
import torch

from speechmc.dsp.pitch import PITCH_COUNT
from speechmc.inference.memory import map_fields
from speechmc.inference.streams import RowRandomness
from speechmc.particles.adapted import proposal
from speechmc.particles.adapted.beam import FactorialModel, get_pitch_pair_bonus
from speechmc.particles.adapted.filter import run_forward_pass
from speechmc.particles.adapted.observation import Observation
from speechmc.particles.adapted.pooling import POOLED_BAND_COUNT
from speechmc.particles.adapted.proposal import LOG_GAIN_UNIT, States
from speechmc.particles.adapted.speaker_model import EXCITATION_COUNT, SpeakerModel, get_excitations
from speechmc.particles.adapted.state_tables import SILENT_LOG_GAIN, FilterParameters, build_state_tables
from speechmc.particles.spectra import MEL_COUNT
from tests.helpers import compute_z_scores

CPU = torch.device("cpu")
BAND_COUNT = get_excitations(CPU).shape[-1]
CODEWORD_COUNT = 2
PITCHES = torch.arange(40, 88, 3)  # these 16 have prior mass, and the proposal selects 10 of them
EXCLUDED_LOG_PRIOR = -40.0
BEAM_WIDTH = 12  # silence, and 11 of the 20 states at the selected pitches
FRAME_COUNT = 2
GAIN_MEAN = 0.1
GAIN_STD = 0.1
GAIN_GRID_STEP = 1.25 * GAIN_STD  # the rectangle rule then has a relative error below 1e-3
GAIN_GRID = GAIN_MEAN + GAIN_GRID_STEP * torch.arange(-4, 5)
RUNS_PER_BATCH = 200


@pytest.fixture(scope="module")
def problem():
    """Return a model and its observations, with a batch of one and a posterior that is spread over many states."""
    generator = torch.Generator().manual_seed(0)

    def sample_uniform(low, high, *shape):
        return low + (high - low) * torch.rand(shape, generator=generator)

    log_prior = torch.full((1, 2, PITCH_COUNT + 1, CODEWORD_COUNT), EXCLUDED_LOG_PRIOR)
    log_prior[:, :, PITCHES] = sample_uniform(-0.5, 0, 1, 2, len(PITCHES), CODEWORD_COUNT)
    speakers = SpeakerModel(
        cepstra=sample_uniform(-0.5, 0.5, 1, 2, CODEWORD_COUNT, EXCITATION_COUNT, MEL_COUNT),
        log_correction=torch.zeros(1, 2, CODEWORD_COUNT, EXCITATION_COUNT, BAND_COUNT),
        log_prior=log_prior,
        codeword_transition=sample_uniform(0.5, 1.5, 1, 2, CODEWORD_COUNT, CODEWORD_COUNT),
        pitch_transition=sample_uniform(0.5, 1.5, 1, 2, PITCH_COUNT + 1, PITCH_COUNT + 1),
        gain_mean=torch.full((1, 2, CODEWORD_COUNT), GAIN_MEAN),
        gain_variance=torch.full((1, 2, CODEWORD_COUNT), GAIN_STD**2),
        gain_step=torch.full((1, 2, 1), 0.3),
        prototype_weights=torch.full((1, 2, 1, CODEWORD_COUNT), 1 / CODEWORD_COUNT),
    )
    # With this silence prior, the silent state has a substantial part of the mass of the first frame.
    tables = build_state_tables(speakers, FilterParameters(*[1.0] * 7, silence=4.0))

    def sample_observation():
        target = sample_uniform(0, 0.4 / BAND_COUNT, 1, POOLED_BAND_COUNT)
        target_weight = sample_uniform(0, 1000, 1, POOLED_BAND_COUNT)
        return Observation(
            scale=sample_uniform(0.9, 1.1, 1, BAND_COUNT),
            observed=sample_uniform(0.45, 0.55, 1, BAND_COUNT),
            envelope_projection=sample_uniform(0, 0.05, 1, 2, BAND_COUNT),
            frame_weight=torch.full((1, 1), 0.05),
            silence_bonus=torch.full((1, 1), 0.2),
            target=target,
            target_weight=target_weight,
            min_gain=torch.ones(1, 1),
            prototype_correlation=((target_weight * target) @ tables.prototypes)[:, :, 0],
            prototype_energy=(target_weight @ tables.prototypes.square())[:, :, 0],
        )

    model = FactorialModel(tables, torch.full((1, BAND_COUNT), 1e-6), get_pitch_pair_bonus(CPU), BEAM_WIDTH)
    return model, [sample_observation() for _ in range(FRAME_COUNT)]


@pytest.fixture(scope="module")
def exact_evidence(problem):
    """Return the evidence (frame,) by the forward algorithm over every state, with the gains on a grid."""
    model, observations = problem
    voiced = torch.cartesian_prod(torch.arange(CODEWORD_COUNT).float(), PITCHES.float(), GAIN_GRID)
    silence = torch.tensor([[CODEWORD_COUNT, PITCH_COUNT, SILENT_LOG_GAIN]])
    codeword, pitch, log_gain = torch.cat([silence, voiced]).T[:, None, None].expand(-1, 1, 2, -1)
    states = States(codeword.long(), pitch.long(), log_gain)
    quadrature_weight = np.array([1] + [GAIN_GRID_STEP / LOG_GAIN_UNIT] * len(voiced))

    model = model._replace(beam_width=len(quadrature_weight))
    beam = model.initialize_beam()
    forward = beam.column.filtered[0].double().numpy()
    evidence = []
    for observation in observations:
        first, second = model.compute_log_transitions(beam, states)[0].double().exp().numpy() * quadrature_weight
        forward = first.T @ forward @ second * model.compute_log_weights(observation, states)[0].double().exp().numpy()
        evidence.append(forward.sum())
        beam = beam._replace(states=states, dynamics_weight=torch.ones(1))
    return np.array(evidence)


def estimate_evidence(problem, batch_count):
    """Return the evidence (run, frame) of independent filters."""

    def repeat_rows(field):
        has_batch_axis = len(field) == 1
        return field.expand(RUNS_PER_BATCH, *field.shape[1:]).contiguous() if has_batch_axis else field

    model, observations = problem
    model = model._replace(tables=map_fields(repeat_rows, model.tables), noise_power=repeat_rows(model.noise_power))
    observations = [map_fields(repeat_rows, observation) for observation in observations]
    log_evidence = []
    for keys in torch.arange(batch_count * RUNS_PER_BATCH, dtype=torch.int32).chunk(batch_count):
        beams = run_forward_pass(model, observations, FRAME_COUNT, RowRandomness(0, keys))
        log_evidence.append(beams.log_evidence)
    return torch.cat(log_evidence).double().exp().numpy()


def test_evidence_is_unbiased(problem, exact_evidence):
    ratio = estimate_evidence(problem, 3) / exact_evidence
    standard_error = ratio.std(0) / np.sqrt(len(ratio))
    assert standard_error.max() < 0.05  # so the test has power
    assert compute_z_scores(ratio, 1).max() < 4


@pytest.mark.parametrize("unweighted_stages", [("pitch",), ("state",), ("pitch", "state")], ids="+".join)
def test_evidence_is_biased_without_inclusion_probabilities(problem, exact_evidence, monkeypatch, unweighted_stages):
    sample_by_priority = proposal.sample_by_priority

    def sample_without_weights(log_weight, log_uniform, count):
        sample = sample_by_priority(log_weight, log_uniform, count)
        stage = "state" if count == BEAM_WIDTH else "pitch"
        if stage in unweighted_stages:
            sample.log_inclusion.zero_()
        return sample

    monkeypatch.setattr(proposal, "sample_by_priority", sample_without_weights)
    assert compute_z_scores(estimate_evidence(problem, 1), exact_evidence).max() > 8


def test_evidence_is_biased_without_gain_density(problem, exact_evidence, monkeypatch):
    sample_proposal_noise = proposal.sample_proposal_noise

    def sample_without_gain_density(*arguments):
        noise = sample_proposal_noise(*arguments)
        return noise._replace(gain_log_density=torch.zeros_like(noise.gain_log_density))

    monkeypatch.setattr(proposal, "sample_proposal_noise", sample_without_gain_density)
    assert compute_z_scores(estimate_evidence(problem, 1), exact_evidence).max() > 6
