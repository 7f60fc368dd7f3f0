"""Fit the adapted filter's assigner, speechmc/data/assigner.safetensors, and optionally its parameters, filter.json.

    python scripts/fit_filter.py CORPUS

The filter runs once on each training mixture, and its outputs are stored in shards under --run. Repeat the command to
resume. filter.json is written in the directory of --weights. Of the other bundled models, only the embedder is used.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from safetensors.torch import load_file
from separation_mixtures import MixtureSet, sample_mixtures
from torch import Tensor
from training_data import TrainingData, load_training_data, make_parser
from training_loop import add_training_options, train_network

from speechmc.config.filters import Adapted
from speechmc.data import ASSIGNER_PATH, FILTER_PARAMETERS_PATH
from speechmc.dsp import stft
from speechmc.files import write_atomically
from speechmc.inference.randomness import Randomness
from speechmc.networks.assigner import Assigner
from speechmc.particles.adapted.assignment import get_region_weights
from speechmc.particles.adapted.filter import AdaptedFilter
from speechmc.particles.adapted.state_tables import FilterParameters, load_filter_parameters
from speechmc.particles.spectra import get_separation_filterbank

SEARCH_STEP_FACTOR = 1.5
MIN_IMPROVEMENT_DB = 0.03  # for a search step to be accepted
SEARCH_MIXTURE_COUNT = 48
SHARD_COUNT = 24
SHARD_MIXTURE_COUNT = 128
PARTICLE_COUNT = 400  # the masks are about as good as with the default count, and take less time
FILTER_BATCH_SIZE = 16
TRAINING_BATCH_SIZE = 8
STEP_COUNT = 5000
LEARNING_RATE = 4e-3
WEIGHT_SCALE = 100  # of the stored `error_weights`
ERROR_FLOOR = 0.01  # limits a source's improvement to 20 dB

Examples = dict[str, Tensor]  # see `run_filter`


@torch.inference_mode()
def run_filter(mixture_set: MixtureSet, parameters: FilterParameters) -> Examples:
    """Return the filter's outputs with `parameters`, and the statistics that score any mask, in half precision.

    Relative to its source's power, the error of `masks` (mixture, 2, frame, band) is `residual` (mixture, 2) plus the
    sum over frames and bands of ((`masks` - `optimal_masks`) * `error_weights` / `WEIGHT_SCALE`)^2.
    """
    device = mixture_set.mixtures.device
    particle_filter = AdaptedFilter(Adapted(particles=PARTICLE_COUNT), mixture_set.library, device)
    particle_filter.parameters = parameters
    randomness = Randomness(0, device)
    tensors = (mixture_set.mixtures, mixture_set.sources, mixture_set.speaker_indices)
    bin_to_band = get_separation_filterbank(device).band_to_bin.T
    batches = []
    for mixtures, sources, speaker_indices in zip(*(tensor.split(FILTER_BATCH_SIZE) for tensor in tensors)):
        output = particle_filter.compute_masks(mixtures, speaker_indices, randomness)
        mixture_spectra = output.mixture.spectrum[:, None]
        source_spectra = stft.stft(sources)
        mixture_power = stft.power(mixture_spectra) @ bin_to_band + 1e-9
        cross_power = (mixture_spectra * source_spectra.conj()).real @ bin_to_band
        optimal_masks = (cross_power / mixture_power).clamp(-9, 9)
        relative_power = mixture_power / stft.power(source_spectra).sum((2, 3), keepdim=True)
        batches.append(
            {
                "features": output.assigner_features,
                "masks": output.masks,
                "nonsilent_mask": output.mixture.nonsilent_mask,
                "error_weights": relative_power.sqrt() * WEIGHT_SCALE,
                "optimal_masks": optimal_masks,
                "residual": 1 - (relative_power * optimal_masks.square()).sum((2, 3)),
            }
        )
    return {name: torch.cat([batch[name] for batch in batches]).half().cpu() for name in batches[0]}


def compute_error_db(examples: Examples) -> Tensor:
    """Return the mean over sources of the error of `examples["masks"]`, in dB relative to that of the mixture."""

    def compute_error(masks: Tensor | float) -> Tensor:
        weighted_difference = (masks - examples["optimal_masks"]) * examples["error_weights"] / WEIGHT_SCALE
        return weighted_difference.square().sum((2, 3)) + examples["residual"].clamp_min(0)

    return 10 * (compute_error(examples["masks"]) / compute_error(1) + ERROR_FLOOR).log10().mean()


def convert_to_float(examples: Examples) -> Examples:
    """Convert each tensor to single precision."""
    return {name: tensor.float() for name, tensor in examples.items()}


def search_parameters(mixture_sets: list[MixtureSet], parameter_names: Sequence[str]) -> FilterParameters:
    """Run one round of coordinate descent over the fields `parameter_names`, from the bundled parameters."""

    def compute_cost(parameters: FilterParameters) -> float:
        examples = (convert_to_float(run_filter(mixture_set, parameters)) for mixture_set in mixture_sets)
        return float(np.mean(list(map(compute_error_db, examples))))

    best = load_filter_parameters()
    best_cost = compute_cost(best)
    for name in parameter_names:
        for factor in (1 / SEARCH_STEP_FACTOR, SEARCH_STEP_FACTOR):
            improved = False
            while True:
                candidate = best._replace(**{name: round(getattr(best, name) * factor, 3)})
                cost = compute_cost(candidate)
                if not cost < best_cost - MIN_IMPROVEMENT_DB:
                    break
                best = candidate
                best_cost = cost
                improved = True
            print(f"{-best_cost:.2f} dB; {-cost:.2f} with {name} {getattr(candidate, name)}", flush=True)
            if improved:
                break
    return best


def fit_parameters(data: TrainingData, arguments: argparse.Namespace, device: torch.device) -> FilterParameters:
    """Refit `arguments.search_weights` unless `arguments.run` has them, and write all beside `arguments.weights`."""
    cache_path = arguments.run / FILTER_PARAMETERS_PATH.name
    if arguments.search_weights and not cache_path.exists():
        mixture_sets = [
            sample_mixtures(data, np.random.default_rng([0, index]), arguments.search_mixtures, device)
            for index in range(2)
        ]
        parameters = search_parameters(mixture_sets, arguments.search_weights)
        with write_atomically(cache_path) as temporary_path:
            temporary_path.write_text(json.dumps(parameters._asdict(), indent=2) + "\n")
    text = (cache_path if arguments.search_weights else FILTER_PARAMETERS_PATH).read_text()
    with write_atomically(arguments.weights.with_name(FILTER_PARAMETERS_PATH.name)) as temporary_path:
        temporary_path.write_text(text)
    return FilterParameters(**json.loads(text))


def prepare_shards(
    data: TrainingData, parameters: FilterParameters, arguments: argparse.Namespace, device: torch.device
) -> list[Examples]:
    """Generate the shards that `arguments.run` lacks, and memory-map all of them."""
    paths = [arguments.run / f"{index}.pt" for index in range(arguments.shards)]
    for index, path in enumerate(paths):
        if not path.exists():
            mixture_set = sample_mixtures(data, np.random.default_rng([1, index]), arguments.shard_mixtures, device)
            with write_atomically(path) as temporary_path:
                torch.save(run_filter(mixture_set, parameters), temporary_path)
            print("wrote", path, flush=True)
    return [torch.load(path, weights_only=True, mmap=True) for path in paths]


def sample_batch(random: Generator, shards: list[Examples], shard_size: int) -> Examples:
    """Draw `TRAINING_BATCH_SIZE` examples from `shards`, and swap their two sources with probability 0.5."""
    rows = [(shards[random.integers(len(shards))], random.integers(shard_size)) for _ in range(TRAINING_BATCH_SIZE)]
    batch = {name: torch.stack([shard[name][row_index] for shard, row_index in rows]) for name in shards[0]}
    if random.random() < 0.5:
        return {name: tensor if name == "nonsilent_mask" else tensor.flip(1) for name, tensor in batch.items()}
    return batch


def train_assigner(shards: list[Examples], arguments: argparse.Namespace, device: torch.device) -> None:
    """Train on all `shards` but the first, and print the improvement on the first."""
    validation_shard, *training_shards = shards
    torch.manual_seed(0)
    assigner = Assigner().to(device)
    if arguments.initial_weights:
        assigner.load_state_dict(load_file(arguments.initial_weights))
    # Autograd rejects the cached tensor if it was created in inference mode.
    region_weights = get_region_weights(device).clone()

    def compute_assigner_error(examples: Examples) -> Tensor:
        examples = {name: tensor.to(device).float() for name, tensor in examples.items()}
        power = examples["error_weights"][:, 0].square()
        with torch.autocast(device.type, torch.bfloat16, enabled=arguments.bfloat16):
            masks = assigner(examples["masks"], power, examples["features"], examples["nonsilent_mask"], region_weights)
        return compute_error_db(examples | {"masks": masks})

    def compute_batch_losses(random: Generator) -> dict[str, Tensor]:
        return {"error_db": compute_assigner_error(sample_batch(random, training_shards, arguments.shard_mixtures))}

    train_network(assigner, compute_batch_losses, arguments, arguments.learning_rate)
    assigner.eval().requires_grad_(False)
    filter_gain_db = -compute_error_db(convert_to_float(validation_shard))
    assigner_gain_db = -compute_assigner_error(validation_shard)
    print(f"on held-out mixtures: {filter_gain_db:.2f} dB without the assigner, {assigner_gain_db:.2f} with it")


def main() -> None:
    parser = make_parser(__doc__)
    add_training_options(parser, "filter", ASSIGNER_PATH, STEP_COUNT)
    parser.add_argument(
        "--shards", type=int, default=SHARD_COUNT, help="of --shard-mixtures each; the first is held out"
    )
    parser.add_argument("--initial-weights", type=Path, help="an assigner to fine-tune (default: random weights)")
    parser.add_argument("--learning-rate", type=float, default=LEARNING_RATE)
    parser.add_argument("--shard-mixtures", type=int, default=SHARD_MIXTURE_COUNT)
    parser.add_argument("--search-mixtures", type=int, default=SEARCH_MIXTURE_COUNT, help="in each of two search sets")
    parser.add_argument(
        "--search-weights",
        nargs="+",
        choices=FilterParameters._fields,
        default=(),
        help="the filter parameters to refit first",
    )
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    data = load_training_data(arguments)
    parameters = fit_parameters(data, arguments, device)
    train_assigner(prepare_shards(data, parameters, arguments, device), arguments, device)


if __name__ == "__main__":
    main()
