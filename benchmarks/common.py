"""Command-line options, test data and timing that the benchmarks share."""

import argparse
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

import speechmc
from speechmc.audio.stream import Samples
from speechmc.batching.transfers import HOST
from speechmc.config.evaluation import Data, Evaluation
from speechmc.config.settings import Settings
from speechmc.dsp.stft import RATE
from speechmc.evaluation.conversations import simulate_conversation
from speechmc.evaluation.corpus import load_corpus, open_cached_library, read_mono
from speechmc.evaluation.metrics import si_sdr
from speechmc.evaluation.trials import ClipTrials, Trial

CLIP_SECONDS = 2.0
AMPLITUDE = 0.03  # scales the simulated audio to a typical recording level
_CONVERSATION_SNR_DB = 15
_SECONDS_PER_SPEAKER = 20
_OVERLAP_PROBABILITY = 0.3


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with `description` and the options that `BenchmarkData` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", help="as data.root of `speechmc evaluate` (default: the bundled corpus)")
    parser.add_argument("--threads", type=int, default=1, help="the number of torch threads")
    return parser


class BenchmarkData:
    """The corpus `arguments.corpus`, its library, and simulated recordings. Sets torch's thread count.

    Args:
        arguments: The options of `make_parser`.
        settings: Methods whose speaker models are fitted and cached, in addition to those of the default ones.
        is_quiet: Do not print the environment.
    """

    def __init__(
        self, arguments: argparse.Namespace, settings: Settings | None = None, *, is_quiet: bool = False
    ) -> None:
        torch.set_num_threads(arguments.threads)
        self.settings = Data(root=arguments.corpus, stranger_share=0, clip_seconds=CLIP_SECONDS)
        self.corpus = load_corpus(self.settings)
        with open_cached_library(self.corpus, Path(Evaluation.cache), HOST) as self.library:
            speechmc.enroll({}, sample_rate=RATE, library=self.library, settings=settings)  # fits the models
        if not is_quiet:
            print(f"{describe_environment(arguments.threads)}, {len(self.library)} speakers\n")

    def make_trials(
        self,
        count: int,
        *,
        task: str = "enhance",
        snrs: Sequence[float] = (0, 10),
        noises: Sequence[str] = ("white", "pink"),
    ) -> tuple[list[Trial], list[Samples], list[Samples]]:
        """Return the first `count` trials of an evaluation, their noisy waveforms and their clean sources.

        Args:
            count: The number of trials.
            task, snrs, noises: The settings of `Evaluation` with these names.
        """
        evaluation = Evaluation(data=self.settings, task=task, snrs=list(snrs), noises=list(noises))
        trial_set = ClipTrials(evaluation, self.corpus)
        trials = [trial_set[index] for index in range(count)]
        audio, sources, lengths, _ = trial_set.mix_trials(trials, HOST)

        def unpad_batch(batch: torch.Tensor) -> list[Samples]:
            return [AMPLITUDE * row[..., :length].numpy() for row, length in zip(batch, lengths)]

        return trials, unpad_batch(audio), unpad_batch(sources)

    def make_mixtures(self, count: int) -> tuple[list[tuple[str, str]], list[Samples], list[Samples]]:
        """Return `count` speaker pairs, their noise-free mixtures (sample,) and their sources (2, sample)."""
        trials, mixtures, sources = self.make_trials(count, task="separate", noises=["none"])
        speaker_pairs = [(trial.clips[0].speaker, trial.clips[1].speaker) for trial in trials]
        return speaker_pairs, mixtures, sources

    def make_conversation(self, speaker_count: int, seed: int = 0) -> tuple[Samples, Samples]:
        """Return a conversation of the first `speaker_count` speakers, in white noise at 15 dB and without noise."""
        rng = np.random.default_rng(seed)
        speech = {
            name: torch.cat([read_mono(clip.path) for clip in self.corpus.clips if clip.speaker == name]).numpy()
            for name in self.library.names[:speaker_count]
        }
        conversation = simulate_conversation(speech, rng, _SECONDS_PER_SPEAKER * speaker_count, _OVERLAP_PROBABILITY)
        clean = AMPLITUDE * np.sum(list(conversation.tracks.values()), axis=0)
        return add_white_noise(clean, _CONVERSATION_SNR_DB, rng), clean


def add_white_noise(clean: Samples, snr_db: float, rng: np.random.Generator) -> Samples:
    """Return `clean` (sample,) plus Gaussian noise from `rng` at `snr_db`."""
    noise_std = clean.std() * 10 ** (-snr_db / 20)
    return clean + noise_std * rng.standard_normal(len(clean), np.float32)


def compute_mean_si_sdr(estimates: Sequence[Samples], references: Sequence[Samples]) -> float:
    """Return the SI-SDR in dB of `estimates` against `references`, averaged over sources and then over clips."""
    scores = [
        si_sdr(estimate=torch.tensor(estimate), reference=torch.tensor(reference)).mean()
        for estimate, reference in zip(estimates, references)
    ]
    return float(np.mean(scores))


def measure_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the least time of `repeats` calls of `function`, as `measure_interleaved` does."""
    return measure_interleaved({"": function}, repeats)[""]


def measure_interleaved(functions: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Return the least time of each of `functions` in `repeats` rounds, after one for warm-up.

    Taking turns exposes all of them to the same load. On one thread, CPU time excludes waiting for other processes.
    """
    read_clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    elapsed_seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(repeats + 1):
        for name, function in functions.items():
            start = read_clock()
            function()
            elapsed_seconds[name].append(read_clock() - start)
    return {name: min(values[1:]) for name, values in elapsed_seconds.items()}


def get_duration(clips: list[Samples]) -> float:
    """Return the total duration in seconds of `clips` (..., sample) at 16 kHz."""
    return sum(clip.shape[-1] for clip in clips) / RATE


def describe_environment(thread_count: int) -> str:
    """Return the processor, `thread_count` and torch's version as one line."""
    return f"{get_processor_name()}, {thread_count} thread(s), torch {torch.__version__}"


def get_processor_name() -> str:
    """Return the CPU's model name on Linux, and `platform.processor()` elsewhere."""
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        for line in cpuinfo_path.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()
