"""The steps of both filters compile whole, with few shapes, and replay with few launches."""

import pytest
import torch

from speechmc import Adapted, PaperFilter, Settings
from speechmc.engine.registry import make_filter
from speechmc.inference import lattice
from speechmc.inference.acceleration import Accelerator, use_accelerator
from speechmc.inference.alias import build_alias_tables
from speechmc.inference.launches import count_launches
from speechmc.inference.memory import index_fields
from speechmc.inference.streams import RowRandomness
from speechmc.particles.adapted.beam import FactorialModel, get_pitch_pair_bonus
from speechmc.particles.adapted.noise import estimate_noise_power
from speechmc.particles.adapted.observation import compute_observations, iterate_observations
from speechmc.particles.adapted.state_tables import build_state_tables
from speechmc.particles.bootstrap.model import Observation, build_model
from speechmc.particles.bootstrap.recursion import advance_filter, initialize_prediction
from speechmc.particles.spectra import analyse_mixture
from tests.compilation import assert_step_compiles, count_compilations
from tests.helpers import load_speech

CPU = torch.device("cpu")
SPEAKERS = torch.tensor([[0, 1]])
ADAPTED = Adapted(particles=16)
PAPER = PaperFilter(particles=16)


def make_mixture(seconds):
    mixture = torch.from_numpy(load_speech("cori", 0, seconds) + load_speech("john", 1, seconds))
    return (mixture / mixture.std())[None]


def make_randomness():
    return RowRandomness(0, torch.zeros(1, dtype=torch.int32))


@torch.inference_mode()
def separate_mixture(library, filter_settings, seconds, accelerator):
    particle_filter = make_filter(Settings(filter=filter_settings), library, CPU)
    with use_accelerator(accelerator):
        return particle_filter.separate(make_mixture(seconds), SPEAKERS, make_randomness())


def test_adapted_tables_and_steps_compile(library):
    adapted_filter = make_filter(Settings(filter=ADAPTED), library, CPU)
    speaker_models = index_fields(adapted_filter.speaker_models, SPEAKERS)
    tables = build_state_tables(speaker_models, adapted_filter.parameters)
    mixture = analyse_mixture(make_mixture(0.1))
    noise_power = estimate_noise_power(mixture)
    model = FactorialModel(tables, noise_power, get_pitch_pair_bonus(CPU), adapted_filter.beam_width)
    first, second, *_ = iterate_observations(mixture, noise_power, tables, ADAPTED.band_weight)
    beam = model.advance_beam(model.initialize_beam(), first, make_randomness())
    transition_weights, likelihood, filtered = beam.column
    backward_inputs = (transition_weights[None], likelihood[None], torch.tensor([[False]]))

    assert_step_compiles(build_state_tables, speaker_models, adapted_filter.parameters)
    assert_step_compiles(
        compute_observations, mixture.magnitude, torch.ones(1, 1, 1), noise_power, tables.prototypes, 1.0
    )
    assert_step_compiles(FactorialModel.advance_beam, model, beam, second, make_randomness())
    assert_step_compiles(lattice.run_backward_steps, filtered, *backward_inputs)


def test_paper_tables_and_step_compile(library):
    codebooks = index_fields(make_filter(Settings(filter=PAPER), library, CPU).codebooks, SPEAKERS)
    model = build_model(codebooks, PAPER)
    power = analyse_mixture(make_mixture(0.1)).magnitude[:, 3].square()
    salience = torch.rand(1, len(model.pitch_hz), generator=torch.Generator().manual_seed(0))
    observation = Observation(power / power.mean(), torch.tensor([[40, 90]]), salience)
    prediction = initialize_prediction(model, observation, make_randomness())

    assert_step_compiles(build_alias_tables, codebooks.transition)
    assert_step_compiles(advance_filter, model, prediction, observation.power, observation, make_randomness(), 16)


@pytest.mark.parametrize("filter_settings", [ADAPTED, PAPER], ids=["adapted", "paper"])
def test_compilations_do_not_depend_on_length(library, filter_settings):
    accelerator = Accelerator(CPU, compile=True)
    # The eager backend counts the graphs without tracing them again.
    with count_compilations("eager"):
        for seconds in (0.03, 0.05, 0.08):
            separate_mixture(library, filter_settings, seconds, accelerator)
    counts = accelerator.setup_counts["compile"]
    if filter_settings is ADAPTED:
        assert counts[FactorialModel.advance_beam] == counts[lattice.run_backward_steps] == 1
    else:
        assert 1 <= counts[advance_filter] <= 3  # the capacities 6, 10 and 16


@pytest.mark.parametrize("filter_settings", [ADAPTED, PAPER], ids=["adapted", "paper"])
def test_replayed_frames_take_few_launches_and_match_eager_mode(library, filter_settings):
    expected = separate_mixture(library, filter_settings, 0.128, None)
    launch_counts = []
    for seconds in (0.256, 0.128):  # these differ by 8 frames
        with count_launches() as counts:
            actual = separate_mixture(library, filter_settings, seconds, Accelerator(CPU, False, cuda_graph=True))
        launch_counts.append(counts.launch_count)
    torch.testing.assert_close(actual.sources, expected.sources, rtol=1e-3, atol=1e-4)
    assert launch_counts[0] - launch_counts[1] <= 8 * 12
