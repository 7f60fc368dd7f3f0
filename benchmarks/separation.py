"""The SI-SDR improvement and speed of separation by particle count, compared with exemplar NMF.

OMP_NUM_THREADS=1 python benchmarks/separation.py --corpus CORPUS

Standard errors are over mixtures. The change is paired, and relative to the first particle count.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from common import BenchmarkData, compute_mean_si_sdr, get_duration, make_parser
from numpy.typing import NDArray
from peers import ExemplarNmf

import speechmc
from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE

SpeakerPairs = list[tuple[str, str]]
FilterSettings = speechmc.Adapted | speechmc.PaperFilter

_WARMUP_SAMPLES = 2000
_FILTERS: dict[str, type[FilterSettings]] = {"adapted": speechmc.Adapted, "paper": speechmc.PaperFilter}
_NMF_NAME = "exemplar NMF"


def separate_with_nmf(nmf: ExemplarNmf, mixtures: list[Samples], speaker_pairs: SpeakerPairs) -> list[Samples]:
    """Return the sources (2, sample) of `speaker_pairs` in each of `mixtures`, estimated by `nmf`."""
    return [nmf(mixture, RATE, speakers) for mixture, speakers in zip(mixtures, speaker_pairs)]


def separate_with_filter(
    library: speechmc.Library, filter_settings: FilterSettings, mixtures: list[Samples], speaker_pairs: SpeakerPairs
) -> list[Samples]:
    """Return the sources (2, sample) of `speaker_pairs` in each of `mixtures`, with `filter_settings`."""
    settings = speechmc.Settings(filter=filter_settings, device="cpu")
    results = speechmc.separate(mixtures, RATE, library, speakers=speaker_pairs, settings=settings)
    return [np.stack(list(result.sources.values())) for result in results]


def compute_scores(estimates: list[Samples], sources: list[Samples]) -> NDArray[np.float64]:
    """Return the SI-SDR (mixture,) of `estimates` against `sources`, averaged over the two speakers."""
    return np.array([compute_mean_si_sdr([estimate], [reference]) for estimate, reference in zip(estimates, sources)])


def format_mean(values_db: NDArray[np.float64], unit: str = "") -> str:
    """Return the mean of `values_db` (mixture,) followed by `unit` and its standard error."""
    standard_error = values_db.std(ddof=1) / np.sqrt(len(values_db))
    return f"{values_db.mean():5.2f}{unit} (standard error {standard_error:.2f})"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--mixtures", type=int, default=20, help="the number of 2 s mixtures")
    parser.add_argument("--filter", choices=_FILTERS, default="adapted")
    parser.add_argument("--particles", type=int, nargs="+", default=[400, speechmc.Adapted.particles, 4096])
    arguments = parser.parse_args()
    data = BenchmarkData(arguments)
    speaker_pairs, mixtures, sources = data.make_mixtures(arguments.mixtures)
    input_scores = compute_scores(mixtures, sources)

    methods: dict[str, Callable[[list[Samples], SpeakerPairs], list[Samples]]] = {
        _NMF_NAME: partial(separate_with_nmf, ExemplarNmf(data.library))
    }
    for particle_count in arguments.particles:
        filter_settings = _FILTERS[arguments.filter](particles=particle_count)
        name = f"{arguments.filter}, {particle_count:,} particles"
        methods[name] = partial(separate_with_filter, data.library, filter_settings)

    real_time_factors = {}
    filter_gains = []
    for name, separate_mixtures in methods.items():
        separate_mixtures([mixtures[0][:_WARMUP_SAMPLES]], speaker_pairs[:1])
        start = time.process_time()
        estimates = separate_mixtures(mixtures, speaker_pairs)
        real_time_factors[name] = (time.process_time() - start) / get_duration(mixtures)
        gains = compute_scores(estimates, sources) - input_scores
        speedup = real_time_factors[_NMF_NAME] / real_time_factors[name]
        speed = f"{real_time_factors[name]:7.3f} CPU s per second of audio {speedup:6.2f} times NMF's speed"
        line = f"{name:28}{format_mean(gains, ' dB')} {speed}"
        if name != _NMF_NAME:
            filter_gains.append(gains)
            line += f"; change {format_mean(gains - filter_gains[0])}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
