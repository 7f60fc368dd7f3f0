"""Fit speechmc/data/calibration.json, which fuses all models' scores into log odds against an unknown speaker.

    python scripts/fit_calibration.py CORPUS --encoder FILE.onnx

Speakers that are held out from every bundled speaker model are enrolled in libraries of 1 to 200. Trials use other
recording sessions, microphones, rooms and codecs, with noise, and last from 1 s to 2 minutes. Half of the trials are of
unknown speakers. Any accurate encoder will do, since its scores are normalized first.
"""

import argparse
import json
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from calibration_trials import Trials, enroll_speakers, enroll_speech, run_trials
from torch import Tensor
from training_data import add_output_option, load_training_data, make_parser

from speechmc.data import CALIBRATION_PATH
from speechmc.dsp.stft import RATE
from speechmc.speakers import calibration
from speechmc.speakers.calibration import CalibrationFeatures

LIBRARY_SIZES = (1, 1, 2, 2, 3, 5, 10, 14, 14, 20, 20, 30)
LARGE_LIBRARY_SIZE = 200
DISTRACTOR_SECONDS = 12
MIN_TRIALS = 32
ENCODER_ROUND_COUNT = 2
# The bundled models reject these few unknown speakers, who include children, more easily than they reject others.
# A false accept costs more than a false reject, so their trials are weighted as if half of them were too easy to count.
UNKNOWN_SPEAKER_WEIGHT = 2.0
MAIN_EFFECT_RIDGE = 1e-4
INTERACTION_RIDGE = 3e-3
COHORT_RIDGE = 1e-2
# The label, minimum library size and maximum library size of each printed row.
REPORT_GROUPS = (("1-5", 1, 5), ("10-30", 6, 99), (str(LARGE_LIBRARY_SIZE), 100, 10**4))
ACCEPT_THRESHOLD = 0.5
CALIBRATION_BIN_COUNT = 5


def generate_trials(arguments: argparse.Namespace) -> list[Trials]:
    """Return the trials of each library size and of the large library, in each round."""
    training_speakers, held_out_speakers = load_training_data(arguments).split_speakers()
    random = np.random.default_rng(0)
    sizes = arguments.library_sizes
    distractors = [
        enroll_speech(training_speakers.sample_speech(random, DISTRACTOR_SECONDS * RATE))
        for _ in range(arguments.large_library_size - sizes[-1])
    ]
    trial_sets = []
    for round_index in range(arguments.rounds):
        speakers = enroll_speakers(held_out_speakers, random, round_index)
        run_library = partial(run_trials, held_out_speakers, random, speakers, min_trials=arguments.min_trials)
        encoder_path = arguments.encoder if round_index < ENCODER_ROUND_COUNT else None
        for size in sizes:
            trial_sets.append(run_library(target_count=size, distractors=[], encoder_path=encoder_path))
        trial_sets.append(run_library(target_count=sizes[-1], distractors=distractors, encoder_path=None))
    return trial_sets


def prepare_trials(arguments: argparse.Namespace) -> list[Trials]:
    """Load the trials from the file `arguments.trials`, after generating it if it does not exist."""
    if not arguments.trials.exists():
        records = [[*trials.features, trials.labels] for trials in generate_trials(arguments)]
        arguments.trials.parent.mkdir(parents=True, exist_ok=True)
        torch.save(records, arguments.trials)
    records = torch.load(arguments.trials, weights_only=True)
    return [Trials(CalibrationFeatures(*fields), labels) for *fields, labels in records]


def compute_log_posterior(trials: Trials, weights: Tensor) -> Tensor:
    """Return (trial, speaker + 1). An unknown speaker is last, and has a prior probability of 0.5."""
    log_odds = trials.features.apply_weights(weights)
    return F.pad(log_odds - np.log(trials.speaker_count), (0, 1)).log_softmax(1)


def compute_standardization(values: Tensor) -> Tensor:
    """Return the matrix that standardizes the columns of `values` (row, column), except the first column of ones."""
    standard_deviations = values.std(0).clamp_min(1e-3)
    matrix = torch.diag(1 / standard_deviations)
    matrix[0] = -values.mean(0) / standard_deviations
    matrix[0, 0] = 1
    return matrix


def make_ridge_penalties(score_count: int, condition_count: int) -> Tensor:
    """Return (score, condition). With so few speakers, all but the main effects are regularized strongly."""
    penalties = torch.full((score_count, condition_count), INTERACTION_RIDGE)
    penalties[0] = MAIN_EFFECT_RIDGE
    penalties[:, 0] = MAIN_EFFECT_RIDGE
    cohort_indices = [index for index in calibration.COHORT_SCORE_INDICES if index < score_count]
    penalties[cohort_indices] = 10 * COHORT_RIDGE
    penalties[cohort_indices, 0] = COHORT_RIDGE
    return penalties


def fit_weights(
    trial_sets: list[Trials], score_count: int, excluded_indices: list[int], unknown_speaker_weight: float = 1.0
) -> Tensor:
    """Return the weights (score, condition) of a multinomial logistic regression.

    Args:
        trial_sets: The training trials.
        score_count: The number of leading scores to use.
        excluded_indices: Scores whose weights are zero.
        unknown_speaker_weight: The weight in the loss of a trial of an unknown speaker.
    """
    scores = torch.cat([trials.features.scores[..., :score_count].flatten(0, 1) for trials in trial_sets])
    conditions = torch.cat([trials.features.conditions.flatten(0, 1) for trials in trial_sets])
    score_transform = compute_standardization(scores)
    score_transform[:, excluded_indices] = 0
    condition_transform = compute_standardization(conditions)
    penalties = make_ridge_penalties(score_count, len(condition_transform))
    trial_count = sum(len(trials.labels) for trials in trial_sets)
    standardized_weights = torch.zeros_like(penalties, requires_grad=True)
    optimizer = torch.optim.LBFGS([standardized_weights], max_iter=60, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        weights = score_transform @ standardized_weights @ condition_transform.T
        loss = torch.zeros(())
        for trials in trial_sets:
            class_weights = F.pad(torch.ones(trials.speaker_count), (0, 1), value=unknown_speaker_weight)
            log_posterior = compute_log_posterior(trials, weights)
            loss = loss + F.nll_loss(log_posterior, trials.labels, class_weights, reduction="sum") / trial_count
        loss = loss + (penalties * standardized_weights.square()).sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return (score_transform @ standardized_weights @ condition_transform.T).detach()


def format_metrics(trial_sets: list[Trials], weights: Tensor) -> str:
    """Return the closed-set accuracy, the accept rates and the calibration error of `weights` on `trial_sets`."""
    best_speakers = [compute_log_posterior(trials, weights)[:, :-1].exp().max(1) for trials in trial_sets]
    probability = torch.cat([best.values for best in best_speakers])
    predictions = torch.cat([best.indices for best in best_speakers])
    is_correct = (predictions == torch.cat([trials.labels for trials in trial_sets])).float()
    is_enrolled = torch.cat([trials.labels < trials.speaker_count for trials in trial_sets])
    is_accepted = (probability >= ACCEPT_THRESHOLD).float()
    bin_indices = (CALIBRATION_BIN_COUNT * probability).long().clamp_max(CALIBRATION_BIN_COUNT - 1)
    bin_errors = torch.zeros(CALIBRATION_BIN_COUNT).index_add_(0, bin_indices, is_correct - probability)
    return (
        f"accuracy {is_correct[is_enrolled].mean():.1%}"
        f"  correct accepts {(is_correct * is_accepted)[is_enrolled].mean():.1%}"
        f"  false accepts {is_accepted[~is_enrolled].mean():.1%}"
        f"  calibration error {bin_errors.abs().sum() / len(probability):.3f}"
    )


def print_metrics(variant_name: str, trial_sets: list[Trials], weights: Tensor) -> None:
    """Print a row for each of the `REPORT_GROUPS` that has trials."""
    for label, min_size, max_size in REPORT_GROUPS:
        group = [trials for trials in trial_sets if min_size <= trials.speaker_count <= max_size]
        if group:
            print(f"{variant_name:44} {label:>5} enrolled: {format_metrics(group, weights)}", flush=True)


def fit_variants(trial_sets: list[Trials]) -> dict[str, Tensor]:
    """Fit weights for each subset of the optional scores, and for all scores with an encoder's."""
    optional_indices = calibration.OPTIONAL_SCORE_INDICES
    base_score_count = min(trials.score_count for trials in trial_sets)
    variants = {}
    for excluded_count in range(3):
        for excluded_sources in combinations(optional_indices, excluded_count):
            name = calibration.get_variant_name(set(excluded_sources))
            excluded_indices = [index for source in excluded_sources for index in optional_indices[source]]
            variants[name] = fit_weights(trial_sets, base_score_count, excluded_indices, UNKNOWN_SPEAKER_WEIGHT)
            print_metrics(name, trial_sets, variants[name])
    encoder_sets = [trials for trials in trial_sets if trials.score_count > base_score_count]
    variants["with_encoder"] = fit_weights(encoder_sets, encoder_sets[0].score_count, [])
    print_metrics("with_encoder", encoder_sets, variants["with_encoder"])
    return variants


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--encoder", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5, help="of every library size; the first two use the encoder")
    parser.add_argument("--trials", type=Path, default=Path("runs/calibration.pt"), help="cache, reused if it exists")
    parser.add_argument("--library-sizes", type=int, nargs="+", default=LIBRARY_SIZES, help="in ascending order")
    parser.add_argument(
        "--large-library-size", type=int, default=LARGE_LIBRARY_SIZE, help="the last size, padded with distractors"
    )
    parser.add_argument("--min-trials", type=int, default=MIN_TRIALS, help="per library")
    add_output_option(parser, CALIBRATION_PATH)
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    variants = {
        name: [[round(value, 4) for value in row] for row in weights.tolist()]
        for name, weights in fit_variants(prepare_trials(arguments)).items()
    }
    text = json.dumps(variants).replace("], ", "],\n")  # one line per row
    (arguments.output_directory / CALIBRATION_PATH.name).write_text(text + "\n")


if __name__ == "__main__":
    main()
