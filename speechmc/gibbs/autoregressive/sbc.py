"""Simulation-based calibration of `ExactKernel` with jumps (Talts, Betancourt, Simpson, Vehtari and Gelman, 2018).

The model is small, and its Gamma priors are informative, so that they can be simulated. The flat prior on a frame's
first P samples needs no approximation: it makes the likelihood that of X given its own first P samples, so those can
have any distribution that does not depend on the parameters.
"""

import torch
from torch import Tensor

from speechmc.gibbs.autoregressive.conditionals import ChainState, GammaPrior
from speechmc.gibbs.autoregressive.exact_kernel import ExactKernel
from speechmc.gibbs.autoregressive.framing import Framing
from speechmc.gibbs.autoregressive.kernel import convert_to_draws
from speechmc.gibbs.autoregressive.speakers import SpeakerMixtures
from speechmc.inference.gmm import GaussianMixture
from speechmc.inference.randomness import Randomness

_FRAME_COUNT = 3
_FRAME_LENGTH = 32
_NOISE_PRIOR = GammaPrior(6.0, 3.0)  # with the next, SNRs of about 0 to 10 dB
_INNOVATION_PRIOR = GammaPrior(5.0, 4.0)
# Two speakers with two AR(2) components each, which overlap so that the labels stay uncertain.
_WEIGHTS = ((0.3, 0.7), (0.5, 0.5))
_MEANS = (((0.7, -0.3), (0.1, 0.2)), ((-0.5, -0.2), (0.4, 0.0)))
_COVARIANCE = ((0.04, -0.015), (-0.015, 0.02))
_COVARIANCE_SCALES = ((1.0, 0.5), (0.7, 1.2))

_WARMUP_SWEEPS = 60
_SWEEPS_PER_DRAW = 15  # ranks are uniform only among nearly independent draws; 2,000 replications detect a stride of 5


def compute_sbc_ranks(replication_count: int, draw_count: int, randomness: Randomness) -> dict[str, Tensor]:
    """Return the ranks (replication,) of simulated true values among `draw_count` posterior draws, by quantity.

    If the sampler is correct, each rank is uniform on 0, ..., `draw_count`. The replications run as one batch.
    """
    truth = sample_prior(replication_count, randomness)
    kernel = build_simulation_kernel(simulate_frames(truth, _FRAME_LENGTH, randomness))
    return rank_true_values(kernel.add_jumps(), truth, draw_count, randomness)


def sample_prior(replication_count: int, randomness: Randomness) -> ChainState:
    """Return a state (replication, 1, frame, ...) drawn from the priors of `build_simulation_kernel`."""
    mixture = _make_mixture(randomness.device)
    weight, mean, covariance = (field.flatten(0, 1).to(randomness.dtype) for field in mixture)
    shape = (replication_count, 1, _FRAME_COUNT)
    label = randomness.categorical(weight.log().expand(*shape, -1))
    deviation = torch.linalg.cholesky(covariance)[label] @ randomness.normal(*shape, mean.shape[-1], 1)
    innovation_gamma = randomness.gamma(weight.new_full(shape, _INNOVATION_PRIOR.shape))
    noise_gamma = randomness.gamma(weight.new_full((replication_count, 1, 1), _NOISE_PRIOR.shape))
    component_count = mixture.weight.shape[1]
    return ChainState(
        coefficients=mean[label] + deviation[..., 0],
        innovation_precision=innovation_gamma / _INNOVATION_PRIOR.rate,
        noise_precision=noise_gamma / _NOISE_PRIOR.rate,
        speaker=label // component_count,
        component=label % component_count,
    )


def simulate_frames(state: ChainState, frame_length: int, randomness: Randomness) -> Tensor:
    """Return noisy frames (replication, frame, sample) from equations 1 and 2, for the single chain of `state`."""
    order = state.coefficients.shape[-1]
    shape = state.speaker.shape
    noise = randomness.normal(*shape, frame_length) * state.noise_precision.rsqrt()[..., None]
    source = randomness.normal(*shape, frame_length) * state.innovation_precision.rsqrt()[..., None]
    source[..., :order] = randomness.normal(*shape, order) - noise[..., :order]  # X starts standard normal
    for index in range(order, frame_length):
        source[..., index] += (state.coefficients * source[..., index - order : index].flip(-1)).sum(-1)
    return (source + noise)[:, 0]


def build_simulation_kernel(frames: Tensor) -> ExactKernel:
    """Return the single-chain kernel of disjoint `frames` (replication, frame, sample) under the small model."""
    frame_count, frame_length = frames.shape[1:]
    return ExactKernel(
        framing=Framing(frames, torch.ones_like(frames[..., 0]), frame_length, frame_count * frame_length),
        mixtures=SpeakerMixtures.from_mixture(_make_mixture(frames.device), frames.dtype),
        noise_prior=_NOISE_PRIOR,
        innovation_prior=_INNOVATION_PRIOR,
        chain_count=1,
    )


def rank_true_values(
    kernel: ExactKernel, truth: ChainState, draw_count: int, randomness: Randomness
) -> dict[str, Tensor]:
    """Run `kernel` from its initial state, and return the rank (replication,) of each quantity of `truth`."""
    state = kernel.init(randomness)
    for _ in range(_WARMUP_SWEEPS):
        state, _ = kernel.step(randomness, state)
    true_values = _compute_quantities(kernel, truth, randomness)
    ranks = {name: torch.zeros_like(values, dtype=torch.long) for name, values in true_values.items()}
    for _ in range(draw_count):
        for _ in range(_SWEEPS_PER_DRAW):
            state, _ = kernel.step(randomness, state)
        for name, values in _compute_quantities(kernel, state, randomness).items():
            ranks[name] += values < true_values[name]
    return ranks


def _compute_quantities(kernel: ExactKernel, state: ChainState, randomness: Randomness) -> dict[str, Tensor]:
    """Return the scalar quantities (replication,) of the loudest frame, and the log density."""
    quantities = convert_to_draws(kernel.select_traced_frame(state))
    for index, coefficient in enumerate(quantities.pop("ar_coefficients").unbind(-1), 1):
        quantities[f"ar_coefficient_{index}"] = coefficient
    quantities["speaker"] = quantities["speaker"] + randomness.uniform(*quantities["speaker"].shape)  # breaks ties
    quantities["log_density"] = kernel.log_density(state)
    return {name: values[:, 0] for name, values in quantities.items()}


def _make_mixture(device: torch.device) -> GaussianMixture:
    weight, mean, covariance, scale = (
        torch.tensor(values, dtype=torch.float64, device=device)
        for values in (_WEIGHTS, _MEANS, _COVARIANCE, _COVARIANCE_SCALES)
    )
    return GaussianMixture(weight, mean, covariance * scale[..., None, None])
