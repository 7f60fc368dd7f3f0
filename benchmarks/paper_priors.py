"""Grid search for the Gamma rates of `sampler=paper` that best reproduce the Gibbs paper, which does not state them.

    python benchmarks/paper_priors.py GRID

GRID has one subdirectory per speaker. Speaker s1 is paired with each other speaker in turn, with two-fold
cross-validation over sentences. Each cell is the accuracy on s1 alone, as the paper scores it, then on both speakers.
`distance` is the sum of three terms for s1: ten times the mean absolute error against Table 1's accuracies, the
absolute error in dB against Figure 1's output SNR, and ten times the error rate at 30 dB (Figure 2).
"""

import argparse
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from common import add_white_noise

import speechmc
from speechmc import Library, MaximumLikelihood, PaperGibbs, Settings
from speechmc.audio.find import find_speaker_files
from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE
from speechmc.evaluation.corpus import read_mono

TARGET_SPEAKER = "s1"
GRID_RATE = 25_000
TABLE_1_ACCURACY = {6: 0.1, 8: 0.5, 10: 1.0, 12: 1.0, 20: 1.0}  # the paper's MCMC row, by SNR in dB
FIGURE_1_INPUT_SNR = 33
FIGURE_1_OUTPUT_SNR = 37
FIGURE_2_SNR = 30
SNRS = (*TABLE_1_ACCURACY, FIGURE_2_SNR)


class Fold(NamedTuple):
    """A library of two speakers, and noisy sentences of both that it does not contain."""

    library: Library
    speakers: list[str]  # of each test sentence
    clips: list[Samples]  # all test sentences at the first of SNRS, then at the second, and so on


def make_folds(sentences: dict[str, list[Samples]], rng: np.random.Generator) -> list[Fold]:
    """Return two folds for TARGET_SPEAKER and each other speaker of `sentences`, with noise from `rng`."""
    folds = []
    for competitor, parity in product(sorted(sentences.keys() - {TARGET_SPEAKER}), (0, 1)):
        pair = (TARGET_SPEAKER, competitor)
        library = speechmc.enroll({name: sentences[name][parity::2] for name in pair}, sample_rate=RATE)
        tests = [(name, sentence) for name in pair for sentence in sentences[name][1 - parity :: 2]]
        clips = [add_white_noise(sentence, snr_db, rng) for snr_db in SNRS for _, sentence in tests]
        folds.append(Fold(library, [name for name, _ in tests], clips))
    return folds


def measure_accuracy(sampler: MaximumLikelihood, folds: list[Fold]) -> tuple[np.ndarray, np.ndarray]:
    """Return the identification accuracy (snr,) of `sampler` on TARGET_SPEAKER alone, and on both speakers."""
    predictions = []
    for fold in folds:
        results = speechmc.identify(fold.clips, RATE, fold.library, settings=Settings(sampler=sampler))
        predictions.append(np.reshape([str(result.closest) for result in results], (len(SNRS), -1)))
    speakers = np.concatenate([fold.speakers for fold in folds])
    is_correct = np.hstack(predictions) == speakers
    return is_correct[:, speakers == TARGET_SPEAKER].mean(1), is_correct.mean(1)


def measure_output_snr(sampler: PaperGibbs, library: Library, noisy: list[Samples], clean: list[Samples]) -> float:
    """Enhance `noisy` with `sampler` and `library`, and return the mean SNR in dB against `clean`."""
    results = speechmc.enhance(noisy, RATE, library, settings=Settings(sampler=sampler))
    snrs = [reference.var() / (result.audio - reference).var() for result, reference in zip(results, clean)]
    return float(np.mean(10 * np.log10(snrs)))


def compute_distance(accuracy: np.ndarray, output_snr: float) -> float:
    """Return the distance from the paper's results, for `accuracy` (snr,) and `output_snr` in dB."""
    table_1_error = np.abs(accuracy[:-1] - list(TABLE_1_ACCURACY.values())).mean()
    figure_1_error = abs(output_snr - FIGURE_1_OUTPUT_SNR)
    figure_2_error = 1 - accuracy[-1]
    return 10 * table_1_error + figure_1_error + 10 * figure_2_error


def format_accuracy(target_accuracy: np.ndarray, pair_accuracy: np.ndarray) -> str:
    """Return the table's columns for the two accuracies (snr,) of `measure_accuracy`."""
    return " ".join(f"{100 * target:5.0f} /{pair:5.0%}" for target, pair in zip(target_accuracy, pair_accuracy))


def read_sentence(path: Path, *, native_rate: bool) -> Samples:
    """Return the mono file at `path`, resampled to 16 kHz unless `native_rate`."""
    return soundfile.read(path, dtype="float32")[0] if native_rate else read_mono(path).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("grid", type=Path)
    parser.add_argument("--noise-rates", type=float, nargs="+", default=[1e-4, 0.1, 0.5, 2])
    parser.add_argument("--innovation-rates", type=float, nargs="+", default=[1e-4, 1, 5, 10])
    parser.add_argument("--native-rate", action="store_true", help="process GRID's 25 kHz samples without resampling")
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    sentences = {
        name: [read_sentence(path, native_rate=arguments.native_rate) for path in paths]
        for name, paths in find_speaker_files(arguments.grid).items()
    }
    # Samples at the native rate are declared as 16 kHz, so a frame of the same speech is nominally longer.
    frame_ms = PaperGibbs.frame_ms * (GRID_RATE / RATE if arguments.native_rate else 1)
    folds = make_folds(sentences, rng)
    clean = sentences[TARGET_SPEAKER][1::2]  # the first fold's test sentences
    noisy = [add_white_noise(sentence, FIGURE_1_INPUT_SNR, rng) for sentence in clean]

    print(f"{'noise':>8}{'innovation':>11}", *(f"{snr_db:9} dB" for snr_db in SNRS), "  output  distance")
    baseline = MaximumLikelihood(order=PaperGibbs.order, components=PaperGibbs.components, frame_ms=frame_ms)
    print(f"{'ml':>19}", format_accuracy(*measure_accuracy(baseline, folds)))
    for noise_rate, innovation_rate in product(arguments.noise_rates, arguments.innovation_rates):
        sampler = PaperGibbs(noise_rate=noise_rate, innovation_rate=innovation_rate, frame_ms=frame_ms)
        target_accuracy, pair_accuracy = measure_accuracy(sampler, folds)
        output_snr = measure_output_snr(sampler, folds[0].library, noisy, clean)
        distance = compute_distance(target_accuracy, output_snr)
        rates = f"{noise_rate:8g}{innovation_rate:11g}"
        print(rates, format_accuracy(target_accuracy, pair_accuracy), f"{output_snr:8.1f}{distance:10.1f}", flush=True)


if __name__ == "__main__":
    main()
