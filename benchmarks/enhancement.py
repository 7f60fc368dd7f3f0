"""The speed of enroll, identify and enhance, compared with the peers, on in-memory audio with equal thread counts.

pip install ".[peers,encoder]"
OMP_NUM_THREADS=1 python benchmarks/enhancement.py --corpus CORPUS [--onnx CAMPPLUS.onnx]
"""

from collections.abc import Callable
from functools import partial
from itertools import chain, islice

import peers
import torch
from common import BenchmarkData, get_duration, make_parser, measure_interleaved

import speechmc
from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE
from speechmc.evaluation.corpus import read_mono

Job = tuple[list[Samples], Callable[[list[Samples]], object]]  # the input waveforms, and the function that is timed

# Each job is compared with the total time of these jobs.
BASELINES = {
    "identify": ["Resemblyzer"],
    "enhance": ["Resemblyzer", "noisereduce"],
    "enhance, one clip": ["Resemblyzer", "noisereduce"],
    "enhance, no library": ["noisereduce"],
    "identify, with the encoder": ["the encoder"],
    "enroll": ["the encoder, enrolling"],
}
_ENROLLED_SPEAKER_COUNT = 4
_UNBATCHED_CLIP_COUNT = 24


def run_resemblyzer(waveforms: list[Samples]) -> list[Samples]:
    """Embed each of `waveforms` in a separate call."""
    return [peers.embed_with_resemblyzer(torch.from_numpy(waveform)[None]) for waveform in waveforms]


def make_jobs(data: BenchmarkData, clip_count: int, onnx_path: str | None) -> dict[str, Job]:
    """Return the jobs by name, on `clip_count` trials from `data`. The encoder's jobs need `onnx_path`."""
    library = data.library
    _, clips, _ = data.make_trials(clip_count)
    enrollment = {
        name: [read_mono(path).numpy() for path in paths]
        for name, paths in islice(data.corpus.enrollment.items(), _ENROLLED_SPEAKER_COUNT)
    }
    enrollment_clips = list(chain.from_iterable(enrollment.values()))
    settings = speechmc.Settings(device="cpu")
    jobs: dict[str, Job] = {
        "Resemblyzer": (clips, run_resemblyzer),
        "identify": (clips, lambda audio: speechmc.identify(audio, RATE, library, settings=settings)),
        "noisereduce": (clips, lambda audio: [peers.spectral_gate(clip, RATE) for clip in audio]),
        "enhance": (clips, lambda audio: speechmc.enhance(audio, RATE, library, settings=settings)),
        "enhance, no library": (clips, lambda audio: speechmc.enhance(audio, RATE, settings=settings)),
        "enhance, one clip": (
            clips[:_UNBATCHED_CLIP_COUNT],
            lambda audio: [speechmc.enhance(clip, RATE, library, settings=settings) for clip in audio],
        ),
        "Resemblyzer, enrolling": (enrollment_clips, run_resemblyzer),
        "enroll": (enrollment_clips, lambda _: speechmc.enroll(enrollment, sample_rate=RATE, settings=settings)),
    }
    if onnx_path is None:
        return jobs

    first_name = library.names[0]
    identifier = peers.Nearest(speechmc.Library({first_name: library[first_name]}), onnx_path)
    encoder_settings = speechmc.Settings(device="cpu", encoder=onnx_path)

    def run_encoder(waveforms: list[Samples]) -> list[torch.Tensor]:
        return [identifier.compute_embedding(waveform) for waveform in waveforms]

    return jobs | {
        "the encoder": (clips, run_encoder),
        "the encoder, enrolling": (enrollment_clips, run_encoder),
        "identify, with the encoder": (
            clips,
            lambda audio: speechmc.identify(audio, RATE, library, settings=encoder_settings),
        ),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--onnx", help="the path of a speaker encoder")
    parser.add_argument("--clips", type=int, default=96, help="the number of 2 s clips")
    parser.add_argument("--repeats", type=int, default=3, help="timed calls of each job")
    arguments = parser.parse_args()
    jobs = make_jobs(BenchmarkData(arguments), arguments.clips, arguments.onnx)
    functions = {name: partial(function, audio) for name, (audio, function) in jobs.items()}
    elapsed_seconds = measure_interleaved(functions, arguments.repeats)
    real_time_factors = {name: elapsed_seconds[name] / get_duration(audio) for name, (audio, _) in jobs.items()}
    for name, real_time_factor in real_time_factors.items():
        comparison = ""
        if name in BASELINES and BASELINES[name][0] in real_time_factors:
            speedup = sum(real_time_factors[baseline] for baseline in BASELINES[name]) / real_time_factor
            comparison = f"{speedup:6.2f} times the speed of {' plus '.join(BASELINES[name])}"
        print(f"{name:28}{real_time_factor:8.4f} s per second of audio {comparison}")


if __name__ == "__main__":
    main()
