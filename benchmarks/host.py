"""The host throughput limit: the speed of the work that remains on the CPU when a GPU does the tensor work.

    OMP_NUM_THREADS=1 python benchmarks/host.py

It needs no GPU. Each stage that a GPU would run is memoized by batch shape, so only the rest is timed: validating,
splitting and collating clips, building results, decoding and writing. A batch's fixed costs, such as kernel launches,
are excluded with those stages; they do not grow with the batch size. With --threads 1 the speeds are per core: they
count the CPU time of every thread, including those that decode and write files.
"""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from types import ModuleType
from typing import ParamSpec, TypeVar
from unittest.mock import patch

import numpy as np
import soundfile
import torch
from common import CLIP_SECONDS, BenchmarkData, make_parser, measure_seconds

import speechmc
from speechmc.audio.stream import Samples
from speechmc.batching import postprocessing, preprocessing, transfers
from speechmc.cli.main import main as run_command
from speechmc.config.evaluation import Evaluation
from speechmc.diarization import binarization, diarizer
from speechmc.dsp.resample import resample
from speechmc.dsp.stft import RATE
from speechmc.engine import block_processor, first_pass, synthesis, tracing
from speechmc.evaluation import metrics, scoring, trials
from speechmc.evaluation.noises import NoisePool
from speechmc.evaluation.stoi import stoi
from speechmc.evaluation.sweep import run_sweep
from speechmc.pipeline.processes import ProcessGroup

Parameters = ParamSpec("Parameters")
Output = TypeVar("Output")
Stage = tuple[ModuleType | type, Callable[..., object]]  # the namespace in which callers resolve it, and a function

DEVICE_STAGES: list[Stage] = [
    (preprocessing, preprocessing.preprocess_batch),
    (block_processor.BlockProcessor, block_processor.BlockProcessor.run_models),
    (first_pass, tracing.compute_diagnostics),
    (postprocessing, postprocessing.postprocess_estimate),
    (synthesis, synthesis.synthesize_speech),
    (diarizer.Diarizer, diarizer.Diarizer.identify_clusters),
    (diarizer, diarizer.make_observations),
    (diarizer, binarization.binarize_activity),
    (trials, trials.mix_at_levels),
    (metrics, metrics.si_sdr),
    (metrics, metrics.snr),
    (scoring, stoi),
]
# A sweep's trials are mixed on the device and remain there, so collating them is device work too.
SWEEP_DEVICE_STAGES: list[Stage] = [
    (preprocessing, transfers.collate_tensors),
    (trials, transfers.collate_tensors),
    (NoisePool, NoisePool.gather_segments),
]
_BATCH_COPIES = 16  # of each clip in an in-memory batch


def get_shape_key(value: object) -> object:
    """Return a cache key for the batch layout of `value`, in time that is independent of the batch size."""
    if isinstance(value, list):
        return len(value), get_shape_key(value[0]) if value else None
    return tuple(map(get_shape_key, value)) if isinstance(value, tuple) else getattr(value, "shape", None)


def memoize_by_shape(function: Callable[Parameters, Output]) -> Callable[Parameters, Output]:
    """Return a wrapper that calls `function` once for each batch layout of its arguments."""
    cache: dict[object, Output] = {}

    def call_cached(*arguments: Parameters.args, **options: Parameters.kwargs) -> Output:
        key = get_shape_key((*arguments, *options.values()))
        if key not in cache:
            cache[key] = function(*arguments, **options)
        return cache[key]

    return call_cached


def memoize_stages(stages: list[Stage], patches: ExitStack) -> None:
    """Memoize each function of `stages` until `patches` closes."""
    for namespace, function in stages:
        patches.enter_context(patch.object(namespace, function.__name__, memoize_by_shape(function)))


def measure_marginal_speed(process_clips: Callable[[int], object], clip_counts: list[int], repeats: int) -> float:
    """Return the speed per additional clip, in multiples of real time. It excludes start-up and a sweep's figures.

    Args:
        process_clips: Processes a number of clips.
        clip_counts: The two numbers of clips to time, in ascending order.
        repeats: Timed calls for each.
    """
    small_count, large_count = clip_counts
    small_seconds = measure_seconds(partial(process_clips, small_count), repeats)
    large_seconds = measure_seconds(partial(process_clips, large_count), repeats)
    return (large_count - small_count) * CLIP_SECONDS / (large_seconds - small_seconds)


def print_api_speed(library: speechmc.Library, clips: list[Samples], repeats: int) -> None:
    """Time `repeats` calls of `enhance` with `library` on `clips`, as 16 kHz mono and as 48 kHz stereo."""
    settings = speechmc.Settings(device="cpu")
    for sample_rate, channel_count in ((RATE, 1), (48_000, 2)):
        resampled = [resample(torch.from_numpy(clip), RATE, sample_rate).numpy() for clip in clips]
        batch = [np.stack([clip] * channel_count) for clip in resampled] * _BATCH_COPIES
        enhance_batch = partial(speechmc.enhance, batch, sample_rate, library, settings=settings)
        speed = len(batch) * CLIP_SECONDS / measure_seconds(enhance_batch, repeats)
        label = f"Python, {sample_rate} Hz, {channel_count} channel(s)"
        print(f"{label:36}{speed:9,.0f} times real time", flush=True)


def print_command_speed(
    library: speechmc.Library, clips: list[Samples], arguments: argparse.Namespace, working_directory: Path
) -> None:
    """Time `speechmc enhance` with `library` on WAV files of `clips`, which it writes to `working_directory`."""
    library_path = working_directory / "library"
    library.save(library_path)
    for file_count in arguments.file_counts:
        input_directory = working_directory / str(file_count)
        input_directory.mkdir()
        for index in range(file_count):
            soundfile.write(input_directory / f"{index}.wav", clips[index % len(clips)], RATE)

    def enhance_files(file_count: int) -> None:
        input_directory = working_directory / str(file_count)
        output_directory = tempfile.mkdtemp(dir=working_directory)
        with redirect_stdout(StringIO()):
            run_command(
                ["enhance", str(input_directory), "-l", str(library_path), "-o", output_directory, "device=cpu"]
            )

    speed = measure_marginal_speed(enhance_files, arguments.file_counts, arguments.repeats)
    print(f"{'The command, 16 kHz WAV':36}{speed:9,.0f} times real time", flush=True)


def print_sweep_speed(data: BenchmarkData, arguments: argparse.Namespace, working_directory: Path) -> None:
    """Time sweeps over the corpus of `data`, with their output in `working_directory`."""

    def evaluate_trials(trial_count: int) -> None:
        repeats = trial_count // (len(data.corpus.clips) * len(Evaluation().snrs))
        settings = Evaluation(
            data=data.settings, methods=["collapsed"], repeats=repeats, batch_trials=120, device="cpu"
        )
        run_sweep(settings, Path(tempfile.mkdtemp(dir=working_directory)), ProcessGroup())

    speed = measure_marginal_speed(evaluate_trials, arguments.trial_counts, arguments.repeats)
    print(f"{'evaluate':36}{speed:9,.0f} times real time")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--clips", type=int, default=64, help=f"distinct clips; a batch has {_BATCH_COPIES} of each")
    parser.add_argument("--file-counts", type=int, nargs=2, default=[200, 2000], help="the two sizes of the command")
    parser.add_argument("--trial-counts", type=int, nargs=2, default=[1200, 13_200], help="the two sizes of a sweep")
    parser.add_argument("--repeats", type=int, default=3, help="timed calls per case")
    arguments = parser.parse_args()
    data = BenchmarkData(arguments)
    _, clips, _ = data.make_trials(arguments.clips)
    with ExitStack() as patches, tempfile.TemporaryDirectory() as working_directory:
        memoize_stages(DEVICE_STAGES, patches)
        print_api_speed(data.library, clips, arguments.repeats)
        print_command_speed(data.library, clips, arguments, Path(working_directory))
        memoize_stages(SWEEP_DEVICE_STAGES, patches)
        print_sweep_speed(data, arguments, Path(working_directory))


if __name__ == "__main__":
    main()
