"""The speed of exact AR(16) source draws, compared with SciPy, statsmodels and torch-kf; and of the paper's sampler.

    pip install ".[peers]"
    OMP_NUM_THREADS=1 python benchmarks/source_draws.py

Every frame has 320 samples and separate coefficients. Each peer's posterior mean is first checked against speechmc's.

The `draw_with_*` functions take `frames` (frame, sample) and `coefficients` (frame, order), and return a posterior
draw (frame, sample) if `is_random`, or else the posterior mean.
"""

from functools import partial

import numpy as np
import torch
from ar_frames import (
    FRAME_LENGTH,
    INNOVATION_PRECISION,
    NOISE_PRECISION,
    ORDER,
    check_posterior_mean,
    draw_with_speechmc,
    split_into_frames,
)
from common import BenchmarkData, get_duration, make_parser, measure_seconds
from scipy.linalg import cholesky_banded
from scipy.linalg.lapack import dtbtrs
from statsmodels.tsa.statespace.simulation_smoother import SimulationSmoother
from torch import Tensor

import speechmc
from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE
from speechmc.gibbs.autoregressive.source import state_space
from speechmc.inference.kalman import LinearGaussian

DIFFUSE_VARIANCE = 1e4  # of the peers' initial state
GRID_SENTENCE_SAMPLES = 3 * RATE
RNG = np.random.default_rng(0)


def draw_with_scipy(frames: Tensor, coefficients: Tensor, is_random: bool) -> Tensor:
    """Build the banded precision matrices of all frames in one batch, and factorize each with LAPACK."""
    taps = np.pad(-coefficients.numpy()[:, ::-1], ((0, 0), (0, ORDER + 1)))
    taps[:, ORDER] = 1
    tap_products = taps[:, None, : ORDER + 1] * np.lib.stride_tricks.sliding_window_view(taps, ORDER + 1, 1)
    residual_index = np.arange(FRAME_LENGTH) - np.arange(ORDER + 1)[:, None]
    is_valid = (residual_index >= 0) & (residual_index < FRAME_LENGTH - ORDER)
    banded_precisions = tap_products @ np.where(is_valid, INNOVATION_PRECISION, 0)
    banded_precisions[:, 0] += NOISE_PRECISION
    normals = RNG.standard_normal(frames.shape) if is_random else np.zeros(frames.shape)
    draws = []
    for precision, shift, normal in zip(banded_precisions, NOISE_PRECISION * frames.numpy(), normals):
        cholesky_factor = cholesky_banded(precision, lower=True, check_finite=False)
        whitened, _ = dtbtrs(cholesky_factor, shift, "L")
        draw, _ = dtbtrs(cholesky_factor, whitened + normal, "L", "T")
        draws.append(draw)
    return torch.tensor(np.array(draws))


def make_state_space(coefficients: Tensor) -> LinearGaussian:
    """Return the float64 state-space models for `coefficients` (frame, order)."""
    innovation_precision = torch.tensor(INNOVATION_PRECISION).double()
    noise_precision = torch.tensor(NOISE_PRECISION).double()
    return state_space(coefficients, innovation_precision, noise_precision, DIFFUSE_VARIANCE)


def draw_with_statsmodels(frames: Tensor, coefficients: Tensor, is_random: bool) -> Tensor:
    """Run a simulation smoother on each frame."""
    draws = []
    for frame, transition in zip(frames.numpy(), make_state_space(coefficients).transition.numpy()):
        model = SimulationSmoother(frame[:, None].copy(), ORDER, 1, transition=transition, design=np.eye(1, ORDER))
        model["selection"] = np.eye(ORDER, 1)
        model["state_cov"] = [[1 / INNOVATION_PRECISION]]
        model["obs_cov"] = [[1 / NOISE_PRECISION]]
        model.initialize_known(np.zeros(ORDER), DIFFUSE_VARIANCE * np.eye(ORDER))
        if is_random:
            simulator = model.simulation_smoother(simulation_output=1)
            simulator.simulate()
            states = simulator.simulated_state
        else:
            states = model.smooth().smoothed_state
        draws.append(states[0].copy())
    return torch.tensor(np.array(draws))


def draw_with_torch_kf(frames: Tensor, coefficients: Tensor, is_random: bool) -> Tensor:
    """Always return the mean. torch-kf cannot sample, and its smoother's time is a lower bound on that of a draw."""
    from torch_kf import GaussianState, KalmanFilter

    model = make_state_space(coefficients)
    kalman_filter = KalmanFilter(
        model.transition, model.observation[None], model.process_covariance, model.observation_variance.view(1, 1)
    )
    initial_state = GaussianState(model.initial_mean[..., None], model.initial_covariance.repeat(len(frames), 1, 1))
    filtered = kalman_filter.filter(initial_state, frames.T[..., None, None], update_first=True, return_all=True)
    return kalman_filter.rts_smooth(filtered).mean[..., 0, 0].T


def print_draw_throughput(frames: Tensor, coefficients: Tensor) -> None:
    """Check and time each implementation on `frames` (frame, sample) and `coefficients` (frame, order)."""
    implementations = {  # with the maximum number of frames to time
        "speechmc": (draw_with_speechmc, len(frames)),
        "SciPy banded": (draw_with_scipy, 400),
        "statsmodels": (draw_with_statsmodels, 40),
        "torch-kf": (draw_with_torch_kf, 100),
    }
    throughput = {}
    for name, (draw_frames, max_frame_count) in implementations.items():
        mean = draw_frames(frames[:4], coefficients[:4], is_random=False)
        check_posterior_mean(mean, frames[:4], coefficients[:4])
        frame_count = min(max_frame_count, len(frames))
        draw_batch = partial(draw_frames, frames[:frame_count], coefficients[:frame_count], is_random=True)
        throughput[name] = frame_count / measure_seconds(draw_batch, repeats=7)
        speedup = throughput["speechmc"] / throughput[name]
        print(f"{name:14}{throughput[name]:10,.0f} draws per second; speechmc is {speedup:.1f} times as fast")


def print_sampler_speed(library: speechmc.Library, clips: list[Samples]) -> None:
    """Time the paper's sampler with `library` on one of `clips`, on the length of a GRID sentence, and on a batch."""
    settings = speechmc.Settings(sampler=speechmc.PaperGibbs(), device="cpu")
    sentence = np.concatenate(clips[:2])[:GRID_SENTENCE_SAMPLES]
    for batch in (clips[:1], [sentence], clips[:16]):
        elapsed_seconds = measure_seconds(partial(speechmc.enhance, batch, RATE, library, settings=settings))
        speed = get_duration(batch) / elapsed_seconds
        print(f"the paper's run on {len(batch)} x {get_duration(batch[:1]):.0f} s: {speed:.0f} times real time")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--clips", type=int, default=40, help="the number of 2 s clips")
    parser.add_argument("--frames", type=int, default=3600, help="the maximum number of draws in a batch")
    arguments = parser.parse_args()
    data = BenchmarkData(arguments)
    _, clips, _ = data.make_trials(arguments.clips)
    frames, coefficients = split_into_frames(clips)
    print_draw_throughput(frames[: arguments.frames], coefficients[: arguments.frames])
    print_sampler_speed(data.library, clips)


if __name__ == "__main__":
    main()
