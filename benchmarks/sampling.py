"""The quality of the posterior draws: convergence by default, coverage of the noise interval, and ESS per CPU second.

OMP_NUM_THREADS=1 python benchmarks/sampling.py --corpus CORPUS
"""

import time
import warnings
from collections.abc import Sequence

import numpy as np
from common import BenchmarkData, make_parser

import speechmc
from speechmc import Autoregressive, Collapsed, Library, Settings
from speechmc.audio.stream import Samples
from speechmc.config.samplers import ChainSettings
from speechmc.dsp.stft import RATE

SNRS_DB = (0, 10, 20)
INTERVAL_QUANTILES = (0.05, 0.95)
SAMPLERS: dict[str, type[ChainSettings]] = {"collapsed": Collapsed, "ar": Autoregressive}
EFFICIENCY_CHAINS = 4
# The scalars that version 0.2.0 monitored. Its noise power is this version's floor, which lacks the leakage's
# independent draws.
COLLAPSED_SCALARS = ("floor_power_db", "speech_level_db", "log_density")


def report_default_draws(noisy: Sequence[Samples], clean: Sequence[Samples], library: Library) -> str:
    """Request draws with default settings, and summarize their convergence and the interval of the noise power."""
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # unconverged runs are counted below
        results = speechmc.identify(noisy, RATE, library, draws=True, settings=Settings(device="cpu"))
    seconds_per_clip = (time.process_time() - start) / len(noisy)

    noise_draws = [result.draws["noise_power_db"] for result in results if result.draws]
    low, high = np.array([np.quantile(draws, INTERVAL_QUANTILES) for draws in noise_draws]).T
    true_noise_db = np.array(
        [
            10 * np.log10(np.mean((mixture - speech[0]) ** 2) / np.mean(mixture**2))
            for mixture, speech in zip(noisy, clean)
        ]
    )
    covered_count = np.sum((low <= true_noise_db) & (true_noise_db <= high))
    bias_db = np.mean([draws.mean() for draws in noise_draws] - true_noise_db)
    return (
        f"converged {sum(bool(result.converged) for result in results)} of {len(results)}"
        f"  median sweeps {np.median([draws.shape[1] for draws in noise_draws]):.0f}"
        f"  CPU s per clip {seconds_per_clip:.2f}"
        f"  90% interval covers {covered_count} of {len(results)}"
        f"  median width {np.median(high - low):.2f} dB  bias {bias_db:+.2f} dB"
    )


def report_efficiency(noisy: Sequence[Samples], library: Library, sampler: ChainSettings) -> str:
    """Return the medians over clips of the ESS per CPU second of a whole `identify` call that requests draws."""
    start = time.process_time()
    results = speechmc.identify(noisy, RATE, library, draws=True, settings=Settings(sampler=sampler, device="cpu"))
    seconds_per_clip = (time.process_time() - start) / len(noisy)

    diagnostics = [result.diagnostics for result in results if result.warmup_draws is not None]
    groups: dict[str, Sequence[str]] = {name: [name] for name in diagnostics[0]}
    groups["least of all"] = list(diagnostics[0])
    if isinstance(sampler, Collapsed):
        groups["least of floor, level and log density"] = COLLAPSED_SCALARS
    figures = []
    for label, names in groups.items():
        median_ess = np.median([min(clip[name].ess for name in names) for clip in diagnostics])
        figures.append(f"{label} {median_ess / seconds_per_clip:.0f}")
    return "  ".join(figures)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--clips", type=int, default=40, help="at each SNR, for convergence and coverage")
    parser.add_argument("--efficiency-clips", type=int, default=16, help="at each SNR, for ESS per second")
    parser.add_argument("--sweeps", type=int, default=512, help="per chain, for ESS per second")
    parser.add_argument("--snrs", type=float, nargs="+", default=SNRS_DB)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS), help="for ESS per second")
    arguments = parser.parse_args()
    data = BenchmarkData(arguments)
    samplers = {name: SAMPLERS[name](chains=EFFICIENCY_CHAINS, sweeps=arguments.sweeps) for name in arguments.samplers}
    for sampler in samplers.values():  # fits their speaker models, which must not be timed
        speechmc.enroll({}, sample_rate=RATE, library=data.library, settings=Settings(sampler=sampler, device="cpu"))

    for snr_db in arguments.snrs:
        _, noisy, clean = data.make_trials(arguments.clips, snrs=[snr_db], noises=["white"])
        print(f"{snr_db:g} dB, default draws: {report_default_draws(noisy, clean, data.library)}", flush=True)
        for name, sampler in samplers.items():
            efficiency = report_efficiency(noisy[: arguments.efficiency_clips], data.library, sampler)
            print(f"{snr_db:g} dB, {name}, ESS per CPU second: {efficiency}", flush=True)


if __name__ == "__main__":
    main()
