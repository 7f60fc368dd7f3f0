"""Effective sample size (ESS) per CPU second of `sampler=ar`, with Gibbs sweeps alone and with jumps.

    python benchmarks/ar_mixing.py --corpus CORPUS

Both kernels run four chains on the same clips in white noise. The time includes the warm-up and the jumps' set-up. The
ESS of `speaker_posterior` is that of its worst component, and each figure is the geometric mean over the clips.
"""

import time

import numpy as np
import torch
from common import BenchmarkData, make_parser
from scipy.stats import gmean

from speechmc import Autoregressive, Randomness
from speechmc.dsp.stft import RATE
from speechmc.gibbs.autoregressive.chains import normalize_power
from speechmc.gibbs.autoregressive.exact_kernel import ExactKernel
from speechmc.gibbs.autoregressive.speakers import load_mixtures
from speechmc.inference.mcmc import StoppingRule, run_chains

SETTINGS = Autoregressive(chains=4)
SNRS = (0, 20)
QUANTITIES = ("noise_precision_db", "speaker_posterior", "innovation_precision_db", "log_density")
GIBBS_LENGTH_FACTOR = 3  # the Gibbs run has this many times the sweeps, so that both take a similar time


def print_efficiency(kernel: ExactKernel, sweep_count: int, snr_db: float, *, has_jumps: bool) -> None:
    """Run `kernel`, and print its CPU time per clip, and the ESS and the ESS per second of each of QUANTITIES."""
    start = time.process_time()
    rule = StoppingRule(min_sweeps=sweep_count, max_sweeps=sweep_count)
    runs = run_chains(kernel.add_jumps() if has_jumps else kernel, Randomness(0), rule)
    seconds = (time.process_time() - start) / len(runs)
    sizes = [gmean([run.diagnostics[name][1] for run in runs]) for name in QUANTITIES]
    label = f"{snr_db:3} dB {'jumps' if has_jumps else 'Gibbs'}"
    print(label, f"{seconds:7.1f} s", *(f"{size:13.0f} ({size / seconds:6.2f}/s)" for size in sizes), flush=True)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--clips", type=int, default=2, help="the number of clips per SNR")
    parser.add_argument("--seconds", type=float, default=1.0, help="the duration of a clip, at most 2")
    parser.add_argument("--sweeps", type=int, default=800, help="per chain with jumps, after the warm-up")
    arguments = parser.parse_args()
    data = BenchmarkData(arguments)
    mixtures = load_mixtures(data.library, SETTINGS, torch.device("cpu"))
    print(" " * 22, *(f"{name:>24}" for name in QUANTITIES))
    for snr_db in SNRS:
        _, clips, _ = data.make_trials(arguments.clips, snrs=[snr_db], noises=["white"])
        audio, _ = normalize_power(torch.tensor(np.stack([clip[: round(arguments.seconds * RATE)] for clip in clips])))
        kernel = ExactKernel.from_audio(audio, mixtures, SETTINGS)
        print_efficiency(kernel, GIBBS_LENGTH_FACTOR * arguments.sweeps, snr_db, has_jumps=False)
        print_efficiency(kernel, arguments.sweeps, snr_db, has_jumps=True)


if __name__ == "__main__":
    main()
