"""Diarization error and speaker count on real recordings, beside a pretrained diarizer at its best thresholds.

    python benchmarks/calls.py RECORDINGS REFERENCE.rttm [--enroll SPEAKERS] [--campplus FILE.onnx]

The peer runs if --campplus names an ONNX speaker encoder. Its thresholds are chosen on these same recordings, which
favours it. Errors are pooled over seconds and include overlapped speech. With --enroll, each system also runs with the
enrolled speakers, who then count as correct only under their own names.
"""

import argparse
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common import get_processor_name
from pretrained_diarizer import PretrainedDiarizer, Thresholds, cluster_speakers
from torch import Tensor

import speechmc
from speechmc import Settings, Turn
from speechmc.audio.find import find_speaker_files
from speechmc.audio.read import read_audio
from speechmc.batching.preprocessing import convert_to_mono
from speechmc.dsp.stft import RATE
from speechmc.evaluation.conversations import DiarizationErrors, compute_diarization_errors
from speechmc.evaluation.corpus import read_mono
from speechmc.pipeline.enrollment import group_segments_by_input
from speechmc.pipeline.inputs import find_inputs
from speechmc.pipeline.rttm import read_rttm

# The grid of the peer's thresholds.
CLUSTER_DISTANCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
MIN_CLUSTER_SECONDS = (1.0, 2.5, 5.0)
MAX_PAUSE_SECONDS = (0.0, 0.5, 1.0)
NAME_SIMILARITIES = (0.0, 0.3, 0.4, 0.5)


class Score(NamedTuple):
    """One system's results over all recordings."""

    errors: DiarizationErrors
    right_count_fraction: float


class Scorer(NamedTuple):
    """Scores diarizations against `references`, one list of turns per recording."""

    references: list[list[Turn]]
    collar: float

    def score_turns(self, estimates: Sequence[list[Turn]], enrolled: Sequence[str]) -> Score:
        errors = []
        is_right_count = []
        for estimate, reference in zip(estimates, self.references, strict=True):
            recording_errors, _ = compute_diarization_errors(
                estimate=estimate, reference=reference, enrolled=enrolled, collar=self.collar
            )
            errors.append(recording_errors)
            is_right_count.append(count_speakers(estimate) == count_speakers(reference))
        return Score(DiarizationErrors(*np.sum(errors, 0).tolist()), float(np.mean(is_right_count)))


def count_speakers(turns: list[Turn]) -> int:
    return len({turn.speaker for turn in turns})


def print_row(system: str, score: Score, real_time_factor: float, note: str = "") -> None:
    missed, false_alarm, confused, speech = score.errors
    fractions = (
        score.errors.rate,
        missed / speech,
        false_alarm / speech,
        confused / speech,
        score.right_count_fraction,
    )
    cells = "".join(f"{fraction:13.1%}" for fraction in fractions)
    print(f"{system:32}{cells}{real_time_factor:12.0f}x  {note}".rstrip(), flush=True)


def run_speechmc(paths: list[Path], scorer: Scorer, enroll_directory: Path | None, encoder: Path | None) -> None:
    """Print a row without a library and, given `enroll_directory`, one with it."""
    settings = Settings(device="cpu", encoder=str(encoder) if encoder else None)
    libraries = {"speechmc": speechmc.Library()}
    if enroll_directory:
        libraries["speechmc, enrolled"] = speechmc.enroll(enroll_directory, settings=settings)
    recordings = [read_audio(path) for path in paths]
    audio_seconds = sum(samples.shape[1] / sample_rate for samples, sample_rate in recordings)
    for system, library in libraries.items():
        start = time.process_time()
        estimates = [speechmc.identify(*recording, library, settings=settings).turns for recording in recordings]
        real_time_factor = audio_seconds / (time.process_time() - start)
        label = f"{system}, encoder" if encoder else system
        print_row(label, scorer.score_turns(estimates, library.names), real_time_factor)


def run_peer(paths: list[Path], scorer: Scorer, enroll_directory: Path | None, peer: PretrainedDiarizer) -> None:
    """Print the peer's best row without names and, given `enroll_directory`, with them."""
    waveforms = [convert_to_mono(read_audio(path)) for path in paths]
    start = time.process_time()
    analyses = [peer.analyse_recording(waveform) for waveform in waveforms]
    real_time_factor = sum(map(len, waveforms)) / RATE / (time.process_time() - start)

    galleries: dict[str, dict[str, Tensor]] = {"peer": {}}
    if enroll_directory:
        galleries["peer, enrolled"] = {
            name: peer.embed_speaker(torch.cat([read_mono(path) for path in speaker_paths]))
            for name, speaker_paths in find_speaker_files(enroll_directory).items()
        }
    for system, gallery in galleries.items():
        similarities = NAME_SIMILARITIES if gallery else (1.0,)
        scores = {}
        for values in itertools.product(CLUSTER_DISTANCES, MIN_CLUSTER_SECONDS, MAX_PAUSE_SECONDS, similarities):
            thresholds = Thresholds(*values)
            estimates = [cluster_speakers(analysis, gallery, thresholds) for analysis in analyses]
            scores[thresholds] = scorer.score_turns(estimates, list(gallery))
        best_thresholds, best_score = min(scores.items(), key=lambda item: item[1].errors.rate)
        print_row(system, best_score, real_time_factor, str(best_thresholds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recordings", type=Path, help="a directory of audio files")
    parser.add_argument("rttm", type=Path, help="the reference turns of all recordings")
    parser.add_argument("--enroll", type=Path, help="a directory with a subdirectory of speech per speaker")
    parser.add_argument("--campplus", type=Path, help="CAM++, or another ONNX speaker encoder, for the peer")
    parser.add_argument("--segmentation", type=Path, help="the peer's segmentation model (default: from the model hub)")
    parser.add_argument("--collar", type=float, default=0.25, help="unscored seconds on each side of a boundary")
    parser.add_argument("--threads", type=int, default=1, help="the number of torch and onnxruntime threads")
    parser.add_argument(
        "--systems",
        nargs="+",
        choices=("speechmc", "encoder", "peer"),
        default=("speechmc", "encoder", "peer"),
        help="encoder is speechmc with --campplus as its encoder (default: all that can run)",
    )
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    inputs = find_inputs([arguments.recordings])
    paths = [item.path for item in inputs]
    references = [
        [Turn(segment.start, segment.end, segment.speaker) for segment in segments if segment.speaker]
        for segments in group_segments_by_input(inputs, read_rttm(arguments.rttm))
    ]
    scorer = Scorer(references, arguments.collar)
    print(f"{get_processor_name()}, {arguments.threads} thread(s), {len(paths)} recordings\n")
    headings = ("error", "missed", "false alarm", "confused", "right count", "real time")
    print(f"{'system':32}" + "".join(f"{heading:>13}" for heading in headings))
    if "speechmc" in arguments.systems:
        run_speechmc(paths, scorer, arguments.enroll, None)
    if "encoder" in arguments.systems and arguments.campplus:
        run_speechmc(paths, scorer, arguments.enroll, arguments.campplus)
    if "peer" in arguments.systems and arguments.campplus:
        run_peer(paths, scorer, arguments.enroll, PretrainedDiarizer(arguments.campplus, arguments.segmentation))


if __name__ == "__main__":
    main()
