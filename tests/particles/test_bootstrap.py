"""The paper's filter as a function of tensors, and its fast likelihood against the printed equations."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.optimize import nnls

from speechmc import PaperFilter, SpeechMCError
from speechmc.dsp.pitch import PITCH_COUNT
from speechmc.inference.memory import map_fields
from speechmc.inference.randomness import Randomness
from speechmc.particles.bootstrap import reconstruction
from speechmc.particles.bootstrap.codebook import fit_codebook
from speechmc.particles.bootstrap.model import Observation, build_model
from speechmc.particles.bootstrap.separation import separate_mixtures
from tests.helpers import compute_si_sdr_gain, load_speech

CODEWORD_COUNT = 4
POWER_FLOOR = 1e-4
EXCITATIONS = reconstruction.get_excitations(torch.device("cpu")).double().numpy()


@pytest.fixture(scope="module")
def codebooks():
    return [fit_codebook(torch.from_numpy(load_speech(name)), CODEWORD_COUNT) for name in ("cori", "john")]


def build_crossed_model(codebooks, settings):
    """Return a model with a batch of two, which has the speakers in both orders."""
    return build_model(
        map_fields(lambda *pair: torch.stack(pair + pair[::-1]).unflatten(0, (2, 2)), *codebooks), settings
    )


def sample_observation(generator):
    power = torch.rand(2, EXCITATIONS.shape[1], generator=generator) ** 4
    salience = torch.rand(2, PITCH_COUNT, generator=generator)
    return Observation(power / power.mean(1, keepdim=True), torch.tensor([[40, 110], [20, 20]]), salience)


def compute_reference_distance(power, envelopes, pitches):
    """Return D of equation 20 for one pair of `envelopes` (2, band) and `pitches`."""
    voiced = envelopes * EXCITATIONS[list(pitches)]
    unvoiced = envelopes * EXCITATIONS[-1]
    (alpha, beta, eta), _ = nnls(np.stack([*voiced, unvoiced.sum(0)], 1), power)
    merged = np.maximum(alpha * voiced[0] + eta * unvoiced[0], beta * voiced[1] + eta * unvoiced[1])
    return np.square(np.log(power + POWER_FLOOR) - np.log(merged + POWER_FLOOR)).sum()


@pytest.mark.parametrize("candidate_count", [1, 3])
def test_weights_and_pitches_match_per_particle_reference(codebooks, candidate_count):
    generator = torch.Generator().manual_seed(0)
    settings = PaperFilter(particles=48, pitch_candidates=candidate_count)
    model = build_crossed_model(codebooks, settings)
    observation = sample_observation(generator)
    # Few distinct parents, as after resampling. Neighbouring pitches have equal candidates but different penalties.
    parents = torch.tensor([[0, 1, 60, 90], [0, 1, 61, 90], [0, 1, 130, 5], [2, 1, 60, 130]])
    previous = parents[torch.randint(len(parents), (2, settings.particles), generator=generator)]

    proposal = model.sample_particles(Randomness(0), previous, observation)
    state, _, log_weight = model.weight_particles(proposal, observation.power, proposal.groups.read_capacity())

    assert proposal.groups.group_count < 2 * settings.particles
    candidate_table = model.find_pitch_candidates(observation)
    envelopes = model.envelopes.unflatten(0, (2, 2, CODEWORD_COUNT)).double().numpy()
    for row, particle in product(range(2), range(settings.particles)):
        power = observation.power[row].double().numpy()
        previous_pitch = previous[row, particle, 2:].tolist()
        particle_envelopes = envelopes[row, [0, 1], state[row, particle, :2].tolist()]
        expected = {
            pitches: float(model.pitch_log_penalty[previous_pitch, list(pitches)].sum())
            - settings.band_weight * compute_reference_distance(power, particle_envelopes, pitches)
            for pitches in product(*candidate_table[row, [0, 1], previous_pitch].tolist())
        }
        selected_pitches = tuple(state[row, particle, 2:].tolist())
        assert float(log_weight[row, particle]) == pytest.approx(max(expected.values()), rel=2e-3)
        assert expected[selected_pitches] == pytest.approx(max(expected.values()), rel=2e-3)


def test_pitch_candidates_are_within_50_hz(codebooks):
    model = build_crossed_model(codebooks, PaperFilter())
    observation = sample_observation(torch.Generator().manual_seed(0))

    candidate_hz = model.pitch_hz[model.find_pitch_candidates(observation)]

    is_near_open_loop = (candidate_hz - model.pitch_hz[observation.open_loop_pitch[..., None, None]]).abs() <= 50
    is_near_previous = (candidate_hz - model.pitch_hz[:, None]).abs() <= 50
    assert (is_near_open_loop | is_near_previous).all()
    assert (is_near_open_loop & ~is_near_previous).any()
    assert (is_near_previous & ~is_near_open_loop).any()


def test_oracle_codebooks_separate_mixtures_without_library():
    sources = np.array([[load_speech("cori", index, 1), load_speech("john", index + 1, 1)] for index in range(3)])
    mixtures = sources.sum(1)
    codebooks = [
        map_fields(lambda *fields: torch.stack(fields), *(fit_codebook(source, 16) for source in chain_sources))
        for chain_sources in torch.from_numpy(sources).unbind(1)
    ]
    settings = PaperFilter(particles=128, pitch_centres="utterance")

    estimates = separate_mixtures(torch.from_numpy(mixtures), codebooks, Randomness(0), settings).sources.numpy()

    np.testing.assert_allclose(estimates.sum(1), mixtures, atol=1e-5)
    gains_db = [
        compute_si_sdr_gain(estimates[row, chain], mixtures[row], sources[row, chain])
        for row, chain in np.ndindex(3, 2)
    ]
    assert np.mean(gains_db) > 2


def test_ancestors_are_systematic_resample_of_previous_weights(codebooks):
    settings = PaperFilter(particles=64)
    audio = torch.from_numpy(load_speech("cori", 0, 0.3) + load_speech("john", 1, 0.3))[None]

    history = separate_mixtures(audio, codebooks, Randomness(0), settings).history

    offspring_counts = torch.nn.functional.one_hot(history["ancestors"][0, 1:], settings.particles).sum(1)
    assert (offspring_counts - settings.particles * history["weights"][0, :-1]).abs().max() < 1.001


def test_invalid_shapes_are_rejected(codebooks):
    audio = torch.ones(1, 2000)
    first, second = codebooks
    for arguments, message in [
        ((audio[0], codebooks), r"shape \(batch, sample\), got \(2000,\)"),
        ((audio, [first]), r"len\(codebooks\) must be 2, got 1"),
        ((audio, [first, second._replace(transition=second.transition[:-1])]), r"codebooks\[1\].transition must"),
    ]:
        with pytest.raises(SpeechMCError, match=message):
            separate_mixtures(*arguments, Randomness(0))


@pytest.mark.parametrize(("speech", "message"), [(torch.ones(2, 2000), "shape"), (torch.zeros(2000), "not constant")])
def test_invalid_enrollment_speech_is_rejected(speech, message):
    with pytest.raises(SpeechMCError, match=message):
        fit_codebook(speech)
