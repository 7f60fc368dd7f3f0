"""The collapsed kernel, compared with the posterior from enumerating the states and integrating the rest on a grid."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy import stats

from speechmc.gibbs.collapsed import weak_noise
from speechmc.gibbs.collapsed.adaptation import adapt_proposal, average_tables
from speechmc.gibbs.collapsed.chains import sample_block_variates
from speechmc.gibbs.collapsed.draws import Units
from speechmc.gibbs.collapsed.kernel import Kernel
from speechmc.gibbs.collapsed.model import (
    CEILING_STD,
    Acoustics,
    Codebooks,
    Frames,
    Prior,
    compute_leakage_ratio,
    compute_quiet_variance,
)
from speechmc.gibbs.collapsed.proposal import build_proposal
from speechmc.gibbs.collapsed.state_scores import compute_log_joint
from speechmc.gibbs.collapsed.updates import make_sweep_constants, run_sweep
from speechmc.inference.memory import map_fields
from speechmc.inference.randomness import Randomness
from tests.helpers import compute_z_scores

# Two bands, and three frames followed by one of padding.
POWER = np.array([[3.0, 0.4], [0.5, 1.6], [1.5, 1.0], [50.0, 50.0]])
FRAME_WEIGHT = np.array([1.0, 1, 1, 0])
SHAPE = np.array([1.5, 2.5])
LOG_NOISE_CEILING = np.array([0.0, -0.6])
# Two speakers, each with two codewords and two gains.
CODEWORDS = np.array([[[2.0, 0.2], [0.2, 0.8]], [[1.0, 0.7], [0.1, 0.1]]])
CODEWORD_WEIGHT = np.array([[0.3, 0.7], [0.6, 0.4]])
GAINS = np.array([0.5, 2.0])
SPEAKER_PRIOR = np.array([0.35, 0.65])
CHANNEL_BASIS = np.array([[1.0, 1], [-1, 1]])
EM_CHANNEL = np.array([[0.3, 0.2], [-0.2, -0.15]])  # (speaker, term)
ROUGHNESS = 0.4
LEVEL_STD = 0.5
CHANNEL_SCALE = 0.3
CHANNEL_DOF = 20.0
GUEST_PROBABILITY = 0.2
TREND_MEAN = -1.0
TREND_STD = 0.6
INITIAL_DISPERSION = 0.7


def make_tensor(values):
    return torch.tensor(np.array(values), dtype=torch.float32)


def make_kernel(chain_count=1, copy_fractions=(1.0,)):
    """Each speaker is a candidate once for each of `copy_fractions`, with that fraction of its prior."""
    frames = Frames(
        power=make_tensor([POWER]),
        weight=make_tensor([FRAME_WEIGHT]),
        shape=make_tensor([SHAPE]),
        log_noise_ceiling=make_tensor([LOG_NOISE_CEILING]),
    )
    prior = Prior(
        channel_basis=make_tensor(CHANNEL_BASIS),
        trend_basis=torch.ones(1, 2),
        trend_mean=make_tensor([TREND_MEAN]),
        trend_precision=make_tensor([TREND_STD**-2]),
        roughness=ROUGHNESS,
        level_std=LEVEL_STD,
        channel_scale=CHANNEL_SCALE,
        channel_dof=CHANNEL_DOF,
        guest_probability=GUEST_PROBABILITY,
    )
    codebooks = Codebooks(make_tensor(CODEWORDS), make_tensor(CODEWORD_WEIGHT).log(), make_tensor(GAINS))
    # The estimate is deliberately poor, so that the Metropolis-Hastings corrections matter.
    em_estimate = Acoustics(make_tensor([[[-0.3, -1.8]]]), make_tensor([[[-1.0]]]), torch.zeros(1, 1, 2))
    speaker_index = torch.tensor([[0, 1] * len(copy_fractions)])
    em_channel = make_tensor(EM_CHANNEL)[speaker_index]
    proposal = build_proposal(frames, prior, codebooks, speaker_index, em_channel, em_estimate)
    ones = torch.ones(1, 2)
    units = Units(speaker_index, em_channel[..., 0], ones, 0 * ones, ones / 2, torch.zeros(1))
    candidate_prior = make_tensor([np.outer(copy_fractions, SPEAKER_PRIOR).ravel()])
    return Kernel(frames, prior, candidate_prior.log(), proposal, units, chain_count, INITIAL_DISPERSION)


def compute_grid_prior(log_noises, level, tilt):
    """Return the prior on the grid (low band's noise, high band's noise, level, tilt), marginalized over the trend."""
    trend = np.linspace(-4.5, 2, 80)
    residual_density = stats.t.pdf((log_noises[0].reshape(-1, 1) - trend) / ROUGHNESS, 3)
    trend_density = stats.norm.pdf(trend, TREND_MEAN, TREND_STD)
    noise_prior = np.einsum("it,jt,t->ij", residual_density, residual_density, trend_density)
    excesses = [(log_noise - ceiling).clip(0) for log_noise, ceiling in zip(log_noises, LOG_NOISE_CEILING)]
    ceiling_penalty = np.exp(-0.5 * sum((excess / CEILING_STD) ** 2 for excess in excesses))
    channel_prior = stats.norm.pdf(level, 0, LEVEL_STD) * stats.t.pdf(tilt / CHANNEL_SCALE, CHANNEL_DOF)
    return noise_prior[..., None, None] * ceiling_penalty * channel_prior


def compute_grid_likelihood(speaker, log_noises, level, tilt):
    """Return p(a frame's power, source and codeword | speaker, grid point), as (frame, source, codeword, *grid)."""
    gain_prior = make_kernel().proposal.gain_log_prior[0].exp().numpy()
    likelihood = np.zeros((3, 2, 2, *np.broadcast(*log_noises, level, tilt).shape))
    for frame, source, codeword, gain in product(range(3), range(2), range(2), range(2)):
        source_tilt = tilt - EM_CHANNEL[speaker, 1] + EM_CHANNEL[source, 1]
        source_prior = 1 - GUEST_PROBABILITY / 2 if source == speaker else GUEST_PROBABILITY / 2
        density = source_prior * CODEWORD_WEIGHT[source, codeword] * gain_prior[source, gain]
        for band, log_noise in enumerate(log_noises):
            response = np.exp(level + EM_CHANNEL[source, 0] + source_tilt * CHANNEL_BASIS[1, band])
            variance = response * GAINS[gain] * CODEWORDS[source, codeword, band] + np.exp(log_noise)
            density = density * (np.exp(-POWER[frame, band] / variance) / variance) ** SHAPE[band]
        likelihood[frame, source, codeword] += density
    return likelihood


def compute_statistics(speaker, uses_first_codeword, log_noises, level, tilt):
    low_noise, high_noise = map(np.exp, log_noises)
    continuous = [low_noise, high_noise, level, tilt]
    squares = [value**2 for value in continuous]
    return [speaker, uses_first_codeword, *continuous, *squares, level * high_noise, speaker * tilt]


@pytest.fixture(scope="module")
def exact_expectations():
    noise_grid = np.linspace(-8, 0.7, 110)
    *log_noises, level, tilt = np.ix_(noise_grid, noise_grid, np.linspace(-2.2, 2.2, 15), np.linspace(-1.5, 1.5, 13))
    prior = compute_grid_prior(log_noises, level, tilt)
    joint = []
    first_codeword_probability = []
    for speaker in range(2):
        likelihood = compute_grid_likelihood(speaker, log_noises, level, tilt)
        joint.append(SPEAKER_PRIOR[speaker] * prior * likelihood.sum((1, 2)).prod(0))
        first_codeword_probability.append(likelihood[0, 0, 0] / likelihood[0].sum((0, 1)))
    posterior = np.array(joint) / np.sum(joint)
    speakers = np.arange(2).reshape(2, 1, 1, 1, 1)
    statistics = compute_statistics(speakers, np.array(first_codeword_probability), log_noises, level, tilt)
    return np.array([(posterior * statistic).sum() for statistic in statistics])


def prepare_sweeps(kernel, state, sweep_count, randomness):
    """Return the constants and each sweep's pair of variates for `run_sweep`."""
    variates = sample_block_variates(
        kernel.prior, kernel.proposal, state.position.candidate_index, sweep_count, randomness
    )
    return make_sweep_constants(kernel.frames, kernel.prior, kernel.proposal), variates


def sample_final_state(kernel, step_count, disabled_update=None):
    """Run the chains. Then `disabled_update`, of the frame states or the noise, accepts every proposal."""
    randomness = Randomness(0)
    state = kernel.init(randomness)
    for _ in range(step_count):
        state, _ = kernel.step(randomness, state)
    if disabled_update is not None:
        constants, all_variates = prepare_sweeps(kernel, state, 10, randomness)
        for frame_variates, variates in all_variates:
            if disabled_update == "frame_states":
                frame_variates = frame_variates._replace(threshold=frame_variates.threshold - np.inf)
            else:
                variates = variates._replace(noise_threshold=variates.noise_threshold - np.inf)
            state, _ = run_sweep(constants, state, frame_variates, variates)
    return state


def sample_statistics(kernel, step_count=16, disabled_update=None):
    return compute_position_statistics(sample_final_state(kernel, step_count, disabled_update).position)


def compute_position_statistics(position):
    speaker = position.candidate_index[0].numpy() % 2
    uses_first_codeword = position.frame_states.codeword_index[0, :, 0].numpy() == 0
    log_noises = position.acoustics.log_noise[0].T.numpy()
    level, tilt = position.acoustics.channel_coefficients[0].T.numpy()
    return np.stack(compute_statistics(speaker, uses_first_codeword, log_noises, level, tilt), 1)


def test_chains_match_exact_posterior(exact_expectations):
    assert compute_z_scores(sample_statistics(make_kernel(12_000)), exact_expectations).max() < 4


def test_chains_with_adapted_tables_match_exact_posterior(exact_expectations):
    kernel = adapt_proposal(make_kernel(12_000), Randomness(1))
    assert compute_z_scores(sample_statistics(kernel), exact_expectations).max() < 4


def test_updates_of_candidate_pairs_match_exact_posterior(exact_expectations):
    """A second copy of each speaker leaves the posterior unchanged, and is selected in proportion to its prior."""
    position = sample_final_state(make_kernel(12_000, copy_fractions=(0.9, 0.1)), 20).position
    is_second_copy = position.candidate_index[0].numpy() >= 2
    statistics = np.column_stack([compute_position_statistics(position), is_second_copy])
    assert compute_z_scores(statistics, np.append(exact_expectations, 0.1)).max() < 4


def test_alternatives_follow_the_mixture_without_the_current_state():
    kernel = make_kernel()
    proposal = kernel.proposal
    draw_count = 40_000
    randomness = Randomness(0)
    source_prior = kernel.source_prior[0].expand(1, draw_count, -1)
    independent = proposal.sample_mixture(source_prior, randomness.uniform(1, draw_count, 3, 4))
    current = map_fields(lambda field: field[:, :1].expand_as(field), independent)
    alternatives, _ = proposal.sample_alternatives(source_prior, current, randomness.uniform(1, draw_count, 3, 4))

    def compute_frequencies(states):
        return torch.eye(8)[2 * states.scale_index[0] + states.codeword_index[0] % 2].mean(0)  # (frame, state)

    expected = compute_frequencies(independent) * (1 - compute_frequencies(current))
    expected /= expected.sum(1, keepdim=True)
    torch.testing.assert_close(compute_frequencies(alternatives), expected, atol=0.02, rtol=0)  # 5 standard errors


@pytest.fixture(scope="module")
def stationary_state():
    return sample_final_state(make_kernel(12_000), 16)


@pytest.mark.parametrize("update", ["trajectory", "random_walk"])
def test_weak_noise_update_preserves_exact_posterior(exact_expectations, stationary_state, update):
    """Only one update runs, so no other can hide its error. The negative control runs it with twice the roughness."""
    kernel = make_kernel()

    def run_updates(prior):
        randomness = Randomness(1)
        state = stationary_state
        for _ in range(8):
            variates = weak_noise.sample_variates(randomness, state.position.acoustics)
            if update == "trajectory":
                reference_log_noise = kernel.proposal.reference.log_noise
                state = weak_noise.update_trend_and_noise(kernel.frames, prior, reference_log_noise, state, variates)
            else:
                state = weak_noise.update_noise_by_random_walk(kernel.frames, prior, state, variates)
        return state.position

    position = run_updates(kernel.prior)
    assert (position.acoustics.log_noise != stationary_state.position.acoustics.log_noise).float().mean() > 0.5
    assert compute_z_scores(compute_position_statistics(position), exact_expectations).max() < 4
    control_position = run_updates(kernel.prior._replace(roughness=2 * ROUGHNESS))
    assert compute_z_scores(compute_position_statistics(control_position), exact_expectations).max() > 8


def test_averaged_tables_propose_the_conditional_posterior_of_their_reference():
    kernel = make_kernel()
    log_noise = np.array([-2.0, -0.5])
    level, tilt_offset = 0.6, -0.5
    reference = Acoustics(make_tensor([[log_noise]]), torch.zeros(1, 1, 1), make_tensor([[[level, tilt_offset]]]))
    proposal = average_tables(kernel, reference)
    draw_count = 20_000
    source_prior = kernel.source_prior[0].expand(1, draw_count, -1)
    states = proposal.sample_mixture(source_prior, Randomness(0).uniform(1, draw_count, 3, 4))
    frequencies = torch.eye(4)[states.codeword_index[0, :, :3]].mean(0)
    joint = compute_grid_likelihood(0, log_noise, level, EM_CHANNEL[0, 1] + tilt_offset).reshape(3, 4)
    # The tolerance covers four standard errors and the tables' approximate logarithm.
    np.testing.assert_allclose(frequencies, joint / joint.sum(1, keepdims=True), atol=0.04)


def test_replaced_prior_gives_its_own_posterior(exact_expectations):
    """The kernel is built and adapted under another prior, which `exact_expectations` must reject."""
    kernel = make_kernel(6000)
    other_prior = kernel.prior._replace(guest_probability=0.9, level_std=0.1, channel_scale=1.0, roughness=1.0)
    other_kernel = adapt_proposal(kernel._replace(prior=other_prior), Randomness(1))
    assert compute_z_scores(sample_statistics(other_kernel, 3), exact_expectations).max() > 8
    assert compute_z_scores(sample_statistics(other_kernel._replace(prior=kernel.prior)), exact_expectations).max() < 4


@pytest.mark.parametrize("update", ["frame_states", "noise"])
def test_posterior_comparison_rejects_missing_metropolis_correction(exact_expectations, update):
    statistics = sample_statistics(make_kernel(12_000), 4, update)
    assert np.nanmax(compute_z_scores(statistics, exact_expectations)) > 8


def test_leakage_ratio_matches_weighted_mean_of_speech_power():
    speech_power = CODEWORDS.reshape(4, 2)
    noise = np.array([0.3, 0.1])
    precision = FRAME_WEIGHT[:, None] / (speech_power + noise)
    expected = 0.7 * np.average(speech_power, axis=0, weights=precision**2) / noise
    log_noise = make_tensor([[noise]]).log()
    actual = compute_leakage_ratio(
        make_tensor([[0.7]]).log(), log_noise, compute_quiet_variance(make_tensor([[precision]]))
    )
    np.testing.assert_allclose(actual[0, 0], expected, rtol=1e-4)


def test_gain_prior_adapts_to_frame_power():
    kernel = make_kernel()
    repeated_power = kernel.frames.power[:, :1].expand(-1, 60, -1)
    gain_priors = []
    for scale in (0.2, 4.0):
        proposal = build_proposal(
            frames=kernel.frames._replace(power=scale * repeated_power, weight=torch.ones(1, 60)),
            prior=kernel.prior,
            codebooks=kernel.proposal.codebooks,
            speaker_index=kernel.proposal.speaker_index,
            channel_coefficients=kernel.proposal.channel_coefficients,
            em_estimate=kernel.proposal.reference,
        )
        gain_priors.append(proposal.gain_log_prior[0, 0].exp().tolist())
    assert gain_priors[0][0] > 1.5 > 0.5 > gain_priors[1][0]
    np.testing.assert_allclose(np.mean(gain_priors, 1), 1, rtol=1e-6)


def test_incremental_log_likelihood_matches_direct_evaluation():
    kernel = make_kernel(200).enable_weak_noise_updates(torch.tensor([True]))
    position = sample_final_state(kernel, 5).position
    log_noise, _, channel_coefficients = (field[0].numpy() for field in position.acoustics)
    channel_offset = channel_coefficients - EM_CHANNEL[position.candidate_index[0]] * [0, 1]
    response = np.exp(channel_offset @ CHANNEL_BASIS)
    ones = torch.ones(1, 1, 2)
    speech_power = kernel.proposal.spectra.compute_variance(position.frame_states, ones, 0 * ones)[0].numpy()
    variance = speech_power * response[:, None] + np.exp(log_noise)[:, None]
    expected = (-POWER / variance - np.log(variance)) @ SHAPE @ FRAME_WEIGHT
    np.testing.assert_allclose(position.log_likelihood[0], expected, atol=1e-3)


def test_sweep_is_pure_as_cuda_graph_capture_requires():
    kernel = make_kernel(50)
    randomness = Randomness(0)
    state = kernel.init(randomness)
    constants, (variates,) = prepare_sweeps(kernel, state, 1, randomness)
    arguments = [state, *variates]
    argument_copies = [map_fields(torch.clone, argument) for argument in arguments]
    new_state, rates = run_sweep(constants, *arguments)
    torch.testing.assert_close(arguments, argument_copies, rtol=0, atol=0)
    assert not torch.equal(new_state.position.acoustics.log_noise, state.position.acoustics.log_noise)
    torch.testing.assert_close((new_state, rates), run_sweep(constants, *arguments), rtol=0, atol=0)


def test_step_does_not_modify_its_state():
    kernel = make_kernel(50).enable_weak_noise_updates(torch.tensor([True]))
    state = kernel.init(Randomness(0))
    state_copy = map_fields(torch.clone, state)
    kernel.extract_draws(*kernel.step(Randomness(1), state))
    torch.testing.assert_close(state, state_copy, rtol=0, atol=0)


def test_acceptance_rates_match_observed_changes():
    kernel = make_kernel(500)
    randomness = Randomness(0)
    state = kernel.init(randomness)
    constants, (variates,) = prepare_sweeps(kernel, state, 1, randomness)
    new_state, rates = run_sweep(constants, state, *variates)
    changed = map_fields(torch.ne, state.position, new_state.position)
    torch.testing.assert_close(rates.noise, changed.acoustics.log_noise.float().mean(2))
    torch.testing.assert_close(rates.channel, changed.acoustics.channel_coefficients.any(2).float())
    codeword_change_rate = changed.frame_states.codeword_index[..., :3].float().mean(2)
    assert (rates.codewords >= codeword_change_rate - 1e-6).all()
    assert all(0.2 < rate.mean() < 1 for rate in rates)


def test_approximate_log_joint_matches_reference_formula():
    generator = torch.Generator().manual_seed(0)
    power = (4 * torch.randn(1, 5, 128, generator=generator)).exp()
    variance = (4 * torch.randn(1, 7, 128, generator=generator)).exp()
    shape = torch.rand(1, 128, generator=generator)
    power = power.minimum(variance.amin(1, keepdim=True))
    expected = -((power[:, :, None] / variance[:, None] + variance[:, None].log()) * shape).sum(-1)
    actual = compute_log_joint(power, shape, variance, torch.zeros(1, 7))
    torch.testing.assert_close(actual, expected, atol=0.3, rtol=0)
