"""Fit the prior of the collapsed model's leakage: the speech that the codewords lack, and the noise floor absorbs.

    python scripts/fit_leakage.py SPEECH [SPEECH ...]

Enrolls each speaker on one recording session, adds stationary noise of known power to clips of another, and maximizes
the posterior density of that power. Prints the constants for speechmc/gibbs/collapsed/model.py, and their coverage.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import synthetic_noise
import torch
from augmentation import db_to_amplitude, normalize_power, remove_pauses, sample_crop
from numpy.random import Generator
from torch import Tensor

from speechmc.audio.find import find_speaker_files
from speechmc.audio.read import read_audio
from speechmc.audio.stream import Samples
from speechmc.config.samplers import Collapsed
from speechmc.dsp.resample import resample
from speechmc.dsp.stft import RATE
from speechmc.gibbs.collapsed.sampler import CollapsedSampler
from speechmc.gibbs.protocol import Request
from speechmc.inference.randomness import Randomness
from speechmc.library import Library, Speaker

MAX_ENROLLMENT_SECONDS = 55
CLIP_SECONDS = 2
SNRS_DB = (0, 10, 20)
NOISE_GENERATORS = (synthetic_noise.generate_white_noise, synthetic_noise.generate_coloured_noise)
# A session's own noise counts as error, so it must be well below the faintest added noise.
MAX_BACKGROUND_DB = -33
BACKGROUND_WINDOW = RATE // 10
BACKGROUND_QUANTILE = 0.02
WARMUP_STEPS = 4
DRAW_STEPS = 10
LOG_LEAKAGE_GRID = torch.linspace(-5, 4, 46)
MEAN_GRID = torch.linspace(-3, 2, 101)
STD_GRID = torch.linspace(0.2, 2, 37)
OUTLIER_DENSITY = 1e-3  # per dB; bounds the influence of one clip
INTERVAL = (0.05, 0.95)


class Errors(NamedTuple):
    """The posterior of the noise power minus its true value, in dB, given each value of `LOG_LEAKAGE_GRID`."""

    mean: Tensor  # (clip, grid point)
    std: Tensor  # (clip, grid point)


def read_mono(path: Path) -> Samples:
    """Return the audio of `path` at 16 kHz, with mean power one."""
    samples, sample_rate = read_audio(path)
    return normalize_power(resample(samples.mean(0), sample_rate, RATE).numpy())


def measure_background_db(session: Samples) -> float:
    """Return the power of the weakest windows of `session`."""
    windows = session[: len(session) // BACKGROUND_WINDOW * BACKGROUND_WINDOW].reshape(-1, BACKGROUND_WINDOW)
    return float(10 * np.log10(np.quantile(windows.var(1), BACKGROUND_QUANTILE) + 1e-12))


def load_speakers(directories: list[Path], max_count: int, min_seconds: float) -> tuple[Library, list[Samples]]:
    """Enroll speakers on their largest session, and return their second largest, which must be free of noise."""
    speakers: dict[str, Speaker] = {}
    test_sessions = []
    for directory in directories:
        for name, paths in find_speaker_files(directory).items():
            if len(paths) < 2 or len(speakers) == max_count:
                continue
            enrollment, test = map(read_mono, sorted(paths, key=lambda path: -path.stat().st_size)[:2])
            if len(enrollment) >= min_seconds * RATE and measure_background_db(test) < MAX_BACKGROUND_DB:
                speakers[name] = Speaker.from_speech(remove_pauses(enrollment[: MAX_ENROLLMENT_SECONDS * RATE]), [])
                test_sessions.append(test)
    return Library(speakers), test_sessions


def measure_errors(sampler: CollapsedSampler, sessions: list[Samples], snr_db: float, random: Generator) -> Errors:
    """Run the chains on a clip of each of `sessions` in each type of noise."""
    length = CLIP_SECONDS * RATE
    pairs = [
        (sample_crop(random, session, length), normalize_power(generate_noise(random, length)))
        for session in sessions
        for generate_noise in NOISE_GENERATORS
    ]
    speech, noise = torch.from_numpy(np.array(pairs, np.float32)).unbind(1)
    noisy = speech + noise * db_to_amplitude(-snr_db)
    mean_power = noisy.square().mean(1, keepdim=True)
    true_noise_db = -snr_db - 10 * mean_power.log10()

    log_prior = torch.zeros(len(noisy), sampler.speaker_count + 1).log_softmax(1)
    kernel = sampler.build_kernel(Request(noisy / mean_power.sqrt(), log_prior, enhance=False))
    randomness = Randomness(int(random.integers(2**31)))
    state = kernel.init(randomness)
    draws = []
    for step_index in range(WARMUP_STEPS + DRAW_STEPS):
        state, info = kernel.step(randomness, state)
        if step_index >= WARMUP_STEPS:
            positions = [state.position._replace(log_leakage=value[None, None]) for value in LOG_LEAKAGE_GRID]
            grid_draws = [kernel.extract_draws(state._replace(position=position), info) for position in positions]
            draws.append(torch.stack([draw["noise_power_db"] for draw in grid_draws], 2))
    std, mean = torch.std_mean(torch.cat(draws, 1), 1)
    return Errors(mean - true_noise_db, std)


def compute_grid_weights(mean: Tensor, std: Tensor) -> Tensor:
    """Return the Gaussian probabilities (..., grid point) of `LOG_LEAKAGE_GRID`, for `mean` and `std` (...)."""
    return (-0.5 * ((LOG_LEAKAGE_GRID - mean[..., None]) / std[..., None]).square()).softmax(-1)


def fit_prior(errors: Errors) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation of the log leakage that maximize the density of the true powers."""
    density = torch.distributions.Normal(errors.mean, errors.std).log_prob(torch.zeros(())).exp() + OUTLIER_DENSITY
    means, stds = torch.cartesian_prod(MEAN_GRID, STD_GRID).unbind(1)
    best_index = (density @ compute_grid_weights(means, stds).T).log().sum(0).argmax()
    return means[best_index], stds[best_index]


def compute_coverage(errors: Errors, grid_weights: Tensor) -> float:
    """Return the fraction of clips whose true noise power lies in the posterior's `INTERVAL`."""
    true_quantile = torch.special.ndtr(-errors.mean / errors.std) @ grid_weights
    return float(((INTERVAL[0] < true_quantile) & (true_quantile < INTERVAL[1])).float().mean())


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech", type=Path, nargs="+", help="a directory per speaker, with a file per session")
    parser.add_argument("--speakers", type=int, default=32, help="the maximum number of speakers")
    parser.add_argument("--min-seconds", type=float, default=20, help="the minimum duration of an enrollment")
    arguments = parser.parse_args()
    library, sessions = load_speakers(arguments.speech, arguments.speakers, arguments.min_seconds)
    if not sessions:
        parser.error("no speaker has one session of --min-seconds and another that is free of noise")

    sampler = CollapsedSampler(Collapsed(), library, torch.device("cpu"))
    random = np.random.default_rng(0)
    errors_by_snr = [measure_errors(sampler, sessions, snr_db, random) for snr_db in SNRS_DB]
    mean, std = fit_prior(Errors(*map(torch.cat, zip(*errors_by_snr))))
    print(f"_LOG_LEAKAGE_MEAN = {mean:.2f}")
    print(f"_LOG_LEAKAGE_STD = {std:.2f}")
    fitted_weights = compute_grid_weights(mean, std)
    min_leakage_weights = torch.eye(len(LOG_LEAKAGE_GRID))[0]
    for snr_db, errors in zip(SNRS_DB, errors_by_snr):
        coverage = compute_coverage(errors, fitted_weights)
        floor_coverage = compute_coverage(errors, min_leakage_weights)
        print(f"{snr_db} dB, {len(errors.mean)} clips: coverage {coverage:.0%}; without leakage {floor_coverage:.0%}")


if __name__ == "__main__":
    main()
