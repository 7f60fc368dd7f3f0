"""Open-set identification accuracy, by library size and clip duration.

    python benchmarks/open_set.py --corpus CORPUS [--noise DIRECTORY] [--distractors DIRECTORY]

The corpus is partitioned into libraries of each size; for each library, the other speakers are unknown. Half of the
clips have white noise at 20 dB, and half have recorded (or pink) noise at 10 dB. In the calibration error, enrolled
and unknown speakers have equal total weight.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from common import BenchmarkData, make_parser

import speechmc
from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE
from speechmc.evaluation import intervals
from speechmc.library import Speaker

CASES = ((1, 2), (2, 2), (5, 2), (16, 1), (16, 2), (16, 4))  # the library size, and the clip duration in seconds
LARGE_LIBRARY_SIZE = 200
_MIN_UNKNOWN_CLIPS = 24  # per library
_ACCEPTANCE_THRESHOLD = 0.5


class Scores(NamedTuple):
    """Arrays of shape (trial,)."""

    probability: np.ndarray  # of the closest enrolled speaker
    is_correct: np.ndarray  # whether that is the true speaker
    is_enrolled: np.ndarray  # whether the true speaker is in the library


def compute_equal_error_rate(probability: np.ndarray, is_enrolled: np.ndarray) -> float:
    """Return the equal error rate of `probability` (trial,) as a detector of the boolean `is_enrolled` (trial,)."""
    is_target = is_enrolled[np.argsort(-probability)]
    false_accept_rate = np.cumsum(~is_target) / (~is_target).sum()
    false_reject_rate = 1 - np.cumsum(is_target) / is_target.sum()
    crossing_index = np.abs(false_accept_rate - false_reject_rate).argmin()
    return (false_accept_rate + false_reject_rate)[crossing_index] / 2


def make_clips(data: BenchmarkData) -> tuple[list[str], list[Samples]]:
    """Return the true speakers and the waveforms of every test clip of `data`, in each of two noise conditions."""
    second_noise = "recorded" if data.settings.noise_folder else "pink"
    speakers = []
    clips = []
    for noise, snr_db in (("white", 20), (second_noise, 10)):
        trials, noisy, _ = data.make_trials(len(data.corpus.clips), noises=[noise], snrs=[snr_db])
        speakers += [trial.clips[0].speaker for trial in trials]
        clips += noisy
    return speakers, clips


def score_libraries(
    data: BenchmarkData, library_size: int, distractors: dict[str, Speaker], rng: np.random.Generator
) -> Scores:
    """Identify clips against each library in a random partition of the corpus's speakers.

    Args:
        data: The corpus.
        library_size: The number of the corpus's speakers in each library.
        distractors: Further speakers to enroll in each library.
        rng: Selects the partition and the clips of unknown speakers.
    """
    speakers, clips = make_clips(data)
    library_count = len(data.library) // library_size
    partition = rng.permutation(data.library.names)[: library_count * library_size].reshape(-1, library_size)
    rows = []
    for names in partition.tolist():
        library = speechmc.Library({name: data.library[name] for name in names} | distractors)
        is_enrolled = np.isin(speakers, names)
        unknown_count = max(_MIN_UNKNOWN_CLIPS, is_enrolled.sum())
        unknown_indices = rng.permutation(np.flatnonzero(~is_enrolled))[:unknown_count]
        indices = [*np.flatnonzero(is_enrolled), *unknown_indices]
        results = speechmc.identify([clips[index] for index in indices], RATE, library)
        for result, index in zip(results, indices):
            rows.append((result.probability, result.closest == speakers[index], is_enrolled[index]))
    return Scores(*map(np.array, zip(*rows)))


def format_metrics(scores: Scores) -> str:
    """Return the table's columns for the equal error, correct-accept and false-accept rates and calibration error."""
    probability, is_correct, is_enrolled = scores
    is_accepted = probability >= _ACCEPTANCE_THRESHOLD
    weight = np.where(is_enrolled, 1 / is_enrolled.sum(), 1 / (~is_enrolled).sum())
    calibration = intervals.estimate_calibration_error(
        probability, is_correct.astype(float), weight, np.arange(len(probability))
    )
    equal_error_rate = compute_equal_error_rate(probability, is_enrolled)
    correct_accept_rate = (is_correct & is_accepted)[is_enrolled].mean()
    false_accept_rate = is_accepted[~is_enrolled].mean()
    return f"{equal_error_rate:13.1%}{correct_accept_rate:16.0%}{false_accept_rate:14.0%}{calibration.value:19.3f}"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--noise", help="a directory of noise recordings")
    parser.add_argument(
        "--distractors", help=f"one subdirectory per speaker, to extend a library to {LARGE_LIBRARY_SIZE} speakers"
    )
    arguments = parser.parse_args()
    data = BenchmarkData(arguments)
    rng = np.random.default_rng(0)

    cases: list[tuple[int, int, dict[str, Speaker]]]
    cases = [(size, clip_seconds, {}) for size, clip_seconds in CASES if size < len(data.library)]
    if arguments.distractors:
        max_size, _ = CASES[-1]
        distractor_library = speechmc.enroll(arguments.distractors)
        names = distractor_library.names[: LARGE_LIBRARY_SIZE - max_size]
        cases.append((max_size, 2, {f"({name})": distractor_library[name] for name in names}))

    print("enrolled  seconds  equal error  correct accept  false accept  calibration error")
    for size, clip_seconds, distractors in cases:
        data.settings = replace(data.settings, clip_seconds=clip_seconds, noise_folder=arguments.noise)
        scores = score_libraries(data, size, distractors, rng)
        print(f"{size + len(distractors):8}{clip_seconds:9}{format_metrics(scores)}", flush=True)


if __name__ == "__main__":
    main()
