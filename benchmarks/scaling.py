"""Wall time and peak memory of the command line, by recording duration, file count and library size.

    python benchmarks/scaling.py --corpus CORPUS
    python benchmarks/scaling.py --corpus CORPUS --groups enhance --minutes 600 --flac

Each case runs in a new process. Memory is its peak resident size minus that of importing torch. The large library
has ten copies of each speaker, under different names. Unix only.
"""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import soundfile
from common import BenchmarkData, get_duration, make_parser, measure_seconds

import speechmc
from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE

# A child's reported peak includes its parent's size at the fork, so a small intermediate process launches it.
_LAUNCHER_SOURCE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_MAXRSS_UNITS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10
_LIBRARY_COPIES = 10
_CONVERSATION_SPEAKER_COUNT = 8
_DISTINCT_CONVERSATIONS = 8  # a longer recording repeats them, since simulating one decodes the corpus
_RTTM_SPEAKER_COLUMN = 7
_GROUPS = ("clips", "enhance", "separate")


def measure_process(*arguments: str) -> tuple[float, float]:
    """Run Python with `arguments`, and return its wall time in seconds and its peak memory in MB."""
    command = [sys.executable, "-c", _LAUNCHER_SOURCE, sys.executable, *arguments]
    start = time.perf_counter()
    process = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    return time.perf_counter() - start, int(process.stdout) / _MAXRSS_UNITS_PER_MEGABYTE


def write_libraries(library: speechmc.Library) -> dict[str, int]:
    """Save `library` as "small" and its replication as "large", and return the size of each."""
    large_library = speechmc.Library(
        {f"{name} {index}": library[name] for name in library.names for index in range(_LIBRARY_COPIES)}
    )
    library.save("small")
    large_library.save("large")
    return {"small": len(library), "large": len(large_library)}


def write_clip_directory(clips: list[Samples], file_count: int) -> Path:
    """Write `file_count` files, cycling through `clips`, and return their directory."""
    directory = Path(f"{file_count} files")
    directory.mkdir()
    for index in range(file_count):
        soundfile.write(directory / f"{index}.wav", clips[index % len(clips)], RATE)
    return directory


def write_conversation(data: BenchmarkData, minutes: float, suffix: str) -> Path:
    """Write a conversation that lasts `minutes`, from the speakers of `data`, to a file with `suffix`."""
    path = Path(f"{minutes:g} minutes{suffix}")
    sample_count = round(minutes * 60 * RATE)
    conversations = itertools.cycle(
        data.make_conversation(_CONVERSATION_SPEAKER_COUNT, seed) for seed in range(_DISTINCT_CONVERSATIONS)
    )
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        while file.frames < sample_count:
            noisy, _ = next(conversations)
            file.write(noisy[: sample_count - file.frames])
    return path


def measure_command(command: str, input_path: Path, library_path: str) -> tuple[float, float, int]:
    """Run `speechmc` `command` on `input_path`; return its seconds, its peak MB and the number of speakers detected."""
    output_directory = Path("output")
    options = ["-l", library_path, "-o", str(output_directory), "device=cpu"]
    if input_path.suffix == ".flac":
        options.append("output_format=flac")
    elapsed_seconds, peak_megabytes = measure_process("-m", "speechmc", command, str(input_path), *options)
    rttm_lines = (output_directory / "speakers.rttm").read_text().splitlines()
    speakers = {line.split()[_RTTM_SPEAKER_COLUMN] for line in rttm_lines}
    shutil.rmtree(output_directory)  # the tracks of a long recording can fill the disk
    return elapsed_seconds, peak_megabytes, len(speakers)


def print_in_memory_time(library: speechmc.Library, clips: list[Samples], file_count: int) -> None:
    """Time `enhance` on `clips` with `library`, and print the result extrapolated to `file_count` clips."""
    settings = speechmc.Settings(device="cpu")
    elapsed_seconds = measure_seconds(lambda: speechmc.enhance(clips, RATE, library, settings=settings), repeats=1)
    scale = file_count / len(clips)
    label = f"{file_count} such clips in memory"
    print(f"{label:34}{scale * elapsed_seconds:7.1f} s ({scale * get_duration(clips):.0f} s of audio)")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--minutes", type=float, nargs="+", default=[6, 180], help="of an eight-speaker conversation")
    parser.add_argument(
        "--file-counts", type=int, nargs=3, default=[1, 100, 1000], help="the second is also run with the large library"
    )
    parser.add_argument(
        "--groups", nargs="+", choices=_GROUPS, default=_GROUPS, help="short clips, or a command on the conversations"
    )
    parser.add_argument("--flac", action="store_true", help="compress the conversations and their outputs")
    arguments = parser.parse_args()
    data = BenchmarkData(arguments)
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    _, clip_count, max_file_count = arguments.file_counts
    _, clips, _ = data.make_trials(clip_count)
    import_seconds, import_megabytes = measure_process("-c", "import torch")
    print(f"{'import torch':34}{import_seconds:7.1f} s")

    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        library_sizes = write_libraries(data.library)
        cases = []
        if "clips" in arguments.groups:
            clip_directories = [write_clip_directory(clips, file_count) for file_count in arguments.file_counts]
            cases += [("enhance", path, "small") for path in clip_directories]
            cases.append(("enhance", clip_directories[1], "large"))
        if commands := [group for group in arguments.groups if group != "clips"]:
            suffix = ".flac" if arguments.flac else ".wav"
            conversation_paths = [write_conversation(data, minutes, suffix) for minutes in arguments.minutes]
            cases += [(command, path, "small") for command in commands for path in conversation_paths]
        for command, input_path, library_path in cases:
            elapsed_seconds, peak_megabytes, speaker_count = measure_command(command, input_path, library_path)
            label = f"{command} {input_path}, {library_sizes[library_path]}"
            usage = f"{elapsed_seconds:7.1f} s {peak_megabytes - import_megabytes:6.0f} MB"
            print(f"{label:34}{usage} {speaker_count:4} speakers detected", flush=True)
    if "clips" in arguments.groups:
        print_in_memory_time(data.library, clips, max_file_count)


if __name__ == "__main__":
    main()
