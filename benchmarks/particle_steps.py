"""Bootstrap filter steps per second on a two-chain toy model, compared with the `particles` package.

That package needs NumPy 1, so it runs in a separate environment:

    python -m venv runs/peer && runs/peer/bin/pip install particles
    OMP_NUM_THREADS=1 python benchmarks/particle_steps.py runs/peer/bin/python

Each chain has 32 states, and the observation is the sum of their levels plus Gaussian noise. Both filters resample
systematically at every step and store their history. In `particles` the model samples the transitions, here by
binary search in one flat table; speechmc uses its alias tables.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

States = NDArray[np.int64]  # (particle, chain)

STATE_COUNT = 32
FRAME_COUNT = 200
PARTICLE_COUNT = 2048
RUN_COUNT = 16
TIMED_REPEATS = 3
NOISE_PRECISION = 4
RNG = np.random.default_rng(0)
TRANSITION = RNG.dirichlet(np.full(STATE_COUNT, 0.3), (2, STATE_COUNT))
LEVELS = RNG.standard_normal((2, STATE_COUNT))
OBSERVATIONS = RNG.standard_normal(FRAME_COUNT)


def run_particles_filters(run_count: int) -> list[float]:
    """Run `run_count` filters of the `particles` package in sequence, and return the log evidence of each."""
    import particles

    # Adding its index to each row's CDF makes the flattened table ascending.
    flat_cdf = (TRANSITION.cumsum(-1).reshape(-1, STATE_COUNT) + np.arange(2 * STATE_COUNT)[:, None]).ravel()

    class ToyModel(particles.FeynmanKac):
        def M0(self, particle_count: int) -> States:
            return self.M(0, np.zeros((particle_count, 2), int))

        def M(self, frame: int, previous: States) -> States:
            row = previous + np.array([0, STATE_COUNT])
            return np.searchsorted(flat_cdf, row + RNG.random(row.shape)) - row * STATE_COUNT

        def logG(self, frame: int, previous: States, state: States) -> NDArray[np.float64]:
            residual = OBSERVATIONS[frame] - LEVELS[0, state[:, 0]] - LEVELS[1, state[:, 1]]
            return -NOISE_PRECISION / 2 * residual**2

    filters = [
        particles.SMC(ToyModel(FRAME_COUNT), PARTICLE_COUNT, resampling="systematic", ESSrmin=1.0, store_history=True)
        for _ in range(run_count)
    ]
    for particle_filter in filters:
        particle_filter.run()
    return [particle_filter.logLt for particle_filter in filters]


def run_speechmc_filters(run_count: int) -> list[float]:
    """Run `run_count` filters as one batch, and return the log evidence of each."""
    import torch

    from speechmc.inference.alias import build_alias_tables
    from speechmc.inference.bootstrap import Propagation, run_filter
    from speechmc.inference.randomness import Randomness

    alias_tables = build_alias_tables(torch.tensor(TRANSITION).float())
    flat_levels = torch.tensor(LEVELS).float().flatten()
    row_offset = torch.tensor([0, STATE_COUNT]).repeat(run_count, PARTICLE_COUNT, 1)

    class ToyModel:
        def propagate_particles(
            self, randomness: Randomness, previous: torch.Tensor | None, observation: float
        ) -> Propagation:
            row = row_offset if previous is None else previous + row_offset
            state, log_transition = alias_tables.sample_transition(randomness, row)
            level = flat_levels.index_select(0, (state + row_offset).flatten()).view_as(state)
            residual = torch.add(*level.unbind(2)).sub_(observation)
            log_weight = residual.square_().mul_(-NOISE_PRECISION / 2)
            return Propagation(state, torch.add(*log_transition.unbind(2)), log_weight)

    history = run_filter(ToyModel(), Randomness(0), OBSERVATIONS.tolist())
    return history[-1].log_evidence.tolist()


def measure_throughput(run_filters: Callable[[int], list[float]], run_count: int) -> tuple[float, float]:
    """Return the particle steps per second of `run_filters(run_count)` after a warm-up, and the mean log evidence."""
    elapsed_seconds = []
    for _ in range(1 + TIMED_REPEATS):
        start = time.perf_counter()
        log_evidence = run_filters(run_count)
        elapsed_seconds.append(time.perf_counter() - start)
    step_count = run_count * FRAME_COUNT * PARTICLE_COUNT
    return step_count / float(np.median(elapsed_seconds[1:])), float(np.mean(log_evidence))


def print_comparison(peer_python: str) -> None:
    """Measure both packages. `peer_python` is the interpreter of the environment that has `particles`."""
    peer_process = subprocess.run([peer_python, __file__, "--peer"], check=True, capture_output=True)
    results = {
        "particles": json.loads(peer_process.stdout),
        "speechmc, one filter": measure_throughput(run_speechmc_filters, 1),
        f"speechmc, {RUN_COUNT} at once": measure_throughput(run_speechmc_filters, RUN_COUNT),
    }
    peer_throughput, _ = results["particles"]
    for name, (throughput, log_evidence) in results.items():
        speed = f"{throughput / 1e6:6.1f} million steps per second {throughput / peer_throughput:5.1f} times"
        print(f"{name:24}{speed}; log evidence {log_evidence:.1f}")


def main() -> None:
    if sys.argv[1:] == ["--peer"]:
        print(json.dumps(measure_throughput(run_particles_filters, RUN_COUNT)))
    elif len(sys.argv) == 2:
        print_comparison(sys.argv[1])
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
