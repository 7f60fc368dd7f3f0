"""The proposals of the `ar` sampler's jumps, and their effect on mixing. test_geweke.py checks their invariance."""

import pytest
import torch

import speechmc
from speechmc import Autoregressive, Settings
from speechmc.gibbs.autoregressive import laplace, marginal, sbc
from speechmc.gibbs.autoregressive.chains import normalize_power
from speechmc.gibbs.autoregressive.exact_kernel import ExactKernel
from speechmc.gibbs.autoregressive.laplace import compute_position_density, fit_laplace
from speechmc.gibbs.autoregressive.speakers import load_mixtures
from speechmc.inference.randomness import Randomness
from tests.helpers import RATE, add_noise, compute_z_scores, load_speech
from tests.simulated_gpu import DEVICE, SimulatedGpu

CPU = torch.device("cpu")


def simulate_model(replication_count, frame_length):
    randomness = Randomness(0, dtype=torch.float64)
    truth = sbc.sample_prior(replication_count, randomness)
    return sbc.build_simulation_kernel(sbc.simulate_frames(truth, frame_length, randomness)).conditionals, truth


def test_gradient_matches_finite_differences():
    model, state = simulate_model(4, 16)

    def compute_log_marginal(offset):
        coefficients = state.coefficients + offset[:-1]
        shifted = state._replace(
            coefficients=coefficients, innovation_precision=state.innovation_precision * offset[-1].exp()
        )
        return marginal.compute_log_marginal(model.basis, model.compute_source_posterior(shifted))

    offsets = 1e-6 * torch.eye(3, dtype=torch.float64)
    expected = torch.stack([compute_log_marginal(offset) - compute_log_marginal(-offset) for offset in offsets], -1)
    actual = marginal.compute_gradient(model.basis, model.compute_source_posterior(state))
    torch.testing.assert_close(actual, expected / 2e-6, rtol=1e-5, atol=1e-6)


def test_information_matches_covariance_of_gradient():
    model, state = simulate_model(500, 256)
    posterior = model.compute_source_posterior(state)
    gradient = marginal.compute_gradient(model.basis, posterior)
    cholesky_factor = torch.linalg.cholesky(marginal.compute_information(model.basis, posterior))
    whitened = torch.linalg.solve_triangular(cholesky_factor, gradient[..., None], upper=False).flatten(0, 2)
    assert compute_z_scores(whitened @ whitened.mT, torch.eye(3)).max() < 4.5


def test_laplace_weights_match_quadrature():
    model, state = simulate_model(1, 64)
    fits = fit_laplace(model, state.noise_precision.flatten(), candidate_count=4)
    coefficient_axis = torch.linspace(-1.2, 1.2, 21, dtype=torch.float64)
    grid = torch.cartesian_prod(coefficient_axis, coefficient_axis, torch.linspace(-1.5, 1.5, 11, dtype=torch.float64))
    log_masses = []
    for label in fits.label.unbind(-1):
        labels = label[:, None, :, None].expand(-1, -1, -1, len(grid))
        log_density, _ = compute_position_density(model, grid.expand(*labels.shape, 3), labels, state.noise_precision)
        log_masses.append(log_density[:, 0].logsumexp(-1))
    torch.testing.assert_close(fits.log_weight.softmax(-1), torch.stack(log_masses, -1).softmax(-1), rtol=0, atol=0.1)


def test_successive_halving_keeps_the_weights_of_complete_fits(library, monkeypatch):
    settings = Autoregressive(order=8, components=32)
    audio, _ = normalize_power(torch.tensor(add_noise(load_speech("john")[8000:9600], 20))[None])
    model = ExactKernel.from_audio(audio, load_mixtures(library, settings, CPU), settings).conditionals

    def compute_label_probabilities():
        fits = fit_laplace(model, torch.tensor([100.0]), candidate_count=96)
        assert (fits.label.sort().values == torch.arange(96)).all()
        return fits.log_weight.gather(-1, fits.label.argsort()).softmax(-1)

    actual = compute_label_probabilities()
    monkeypatch.setattr(laplace, "_MIN_ROUND_CANDIDATES", 96)
    total_variation = (actual - compute_label_probabilities()).abs().sum(-1) / 2
    assert total_variation.mean() < 0.1


def test_jumps_move_innovation_precision_further_than_gibbs_sweeps(library):
    settings = Autoregressive(chains=4)
    audio, _ = normalize_power(torch.tensor(add_noise(load_speech("john")[8000:12000], 0))[None])
    gibbs_kernel = ExactKernel.from_audio(audio, load_mixtures(library, settings, CPU), settings)
    jump_kernel = gibbs_kernel.add_jumps()
    randomness = Randomness(0)
    state = jump_kernel.init(randomness)
    for _ in range(20):
        state, _ = jump_kernel.step(randomness, state)

    def measure_squared_distance(kernel):
        moved = [kernel.step(randomness, state)[0].innovation_precision for _ in range(5)]
        return (torch.stack(moved) / state.innovation_precision).log().square().mean()

    assert measure_squared_distance(jump_kernel) > 5 * measure_squared_distance(gibbs_kernel)


@pytest.mark.parametrize(
    ("options", "has_jumps"),
    [
        ({}, True),
        ({"sweeps": 80}, False),
        ({"sweeps": 80, "chains": 16}, True),
        ({"sweeps": 80, "target_ess": 50}, True),
    ],
)
def test_only_long_runs_have_jumps(library, options, has_jumps):
    settings = Settings(sampler=Autoregressive(order=2, components=4, **options))
    kernel = speechmc.build_kernel(load_speech("john", seconds=0.3), RATE, library, settings=settings)
    assert (kernel.fits is not None) == has_jumps


def test_jumps_stay_finite_on_degenerate_signals(library):
    settings = Autoregressive()
    tone = (torch.arange(1280) * 0.3).sin()
    audio, _ = normalize_power(torch.stack([0 * tone, tone, tone.sign(), torch.ones_like(tone), torch.eye(1280)[600]]))
    kernel = ExactKernel.from_audio(audio, load_mixtures(library, settings, CPU), settings).add_jumps(candidate_count=8)
    randomness = Randomness(0)
    state = kernel.init(randomness)
    for _ in range(10):
        state, info = kernel.step(randomness, state)
        assert all(values.isfinite().all() for values in kernel.extract_draws(state, info).values())


def test_jumps_never_synchronize(library, monkeypatch):
    settings = Autoregressive(order=2, components=4)
    mixtures = load_mixtures(library, settings, CPU)
    audio, _ = normalize_power(torch.tensor(load_speech("john", seconds=0.1))[None])
    gpu = SimulatedGpu(monkeypatch)
    with gpu:
        mixtures = type(mixtures)(*(field.to(DEVICE) for field in mixtures))
        kernel = ExactKernel.from_audio(audio.to(DEVICE), mixtures, settings).add_jumps()
        randomness = Randomness(0, DEVICE)
        draws = kernel.extract_draws(*kernel.step(randomness, kernel.init(randomness)))
        assert draws["log_density"].device == DEVICE
    assert gpu.sync_count == 0
