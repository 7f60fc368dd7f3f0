"""Splitting a corpus into enrollment speech, test speech and unknown speakers, and caching its library."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from speechmc.audio.find import find_speaker_files
from speechmc.audio.read import read_audio
from speechmc.batching.preprocessing import convert_to_mono
from speechmc.config.evaluation import Data
from speechmc.data import DEMO_CORPUS_DIRECTORY
from speechmc.dsp.stft import RATE
from speechmc.engine.enrollment import merge_enrollment
from speechmc.errors import AudioError, SettingsError
from speechmc.files import hash_file
from speechmc.library import Library
from speechmc.pipeline.enrollment import make_file_sources, read_enrollment_sources
from speechmc.pipeline.processes import ProcessGroup

_MAX_LISTED_ERRORS = 5  # keeps the message short

FilesBySpeaker = dict[str, list[Path]]
ItemT = TypeVar("ItemT")


class Clip(NamedTuple):
    """A test utterance."""

    path: Path
    speaker: str
    enrolled: bool


@dataclass(frozen=True)
class Corpus:
    """The enrollment files and the test clips below `root`. No file content is in both."""

    root: Path
    enrollment: FilesBySpeaker
    clips: list[Clip]

    @cached_property
    def enrollment_digest(self) -> str:
        """A hash of the enrolled names and the contents of their files."""
        return _hash_json({name: [hash_file(path) for path in paths] for name, paths in self.enrollment.items()})

    def compute_fingerprint(self) -> str:
        """Hash the enrollment and the test clips, independently of their paths."""
        clip_records = [(hash_file(clip.path), clip.speaker, clip.enrolled) for clip in self.clips]
        return _hash_json([self.enrollment_digest, clip_records])


class _Partition(NamedTuple):
    enrollment: FilesBySpeaker
    test: FilesBySpeaker  # of the enrolled speakers, in the same order
    unknown: FilesBySpeaker  # the test files of speakers who are not enrolled


def load_corpus(data: Data) -> Corpus:
    """Find and partition the files of `data.root`, which has enroll/ and test/, or a directory per speaker."""
    root = Path(data.root).expanduser().resolve() if data.root else DEMO_CORPUS_DIRECTORY
    is_partitioned = (root / "enroll").is_dir() and (root / "test").is_dir()
    speaker_files = find_speaker_files(root / "enroll" if is_partitioned else root)
    _check_speaker_names(list(speaker_files), root, data)
    shuffled_names = [str(name) for name in np.random.default_rng(data.split_seed).permutation(list(speaker_files))]
    if is_partitioned:
        partition = _read_partition(root, speaker_files, shuffled_names, data)
    else:
        partition = _sample_partition(speaker_files, shuffled_names, data)

    enrollment_hashes = {hash_file(path) for paths in partition.enrollment.values() for path in paths}
    clips = [
        Clip(path, name, enrolled=name in partition.enrollment)
        for name, paths in (partition.test | partition.unknown).items()
        for path in paths[: data.test_utterances]
        if hash_file(path) not in enrollment_hashes
    ]
    if not any(clip.enrolled for clip in clips):
        raise SettingsError(f"{root} has no test file of an enrolled speaker that is not also an enrollment file")
    return Corpus(root, partition.enrollment, clips)


@contextmanager
def open_cached_library(corpus: Corpus, cache: Path, device: torch.device) -> Iterator[Library]:
    """Open the library of `corpus` under a lock. Models that are fitted inside the context are cached with it.

    Args:
        corpus: Its speakers are enrolled unless the cached library has them.
        cache: The directory of cached libraries.
        device: Where enrollment runs.
    """
    with Library.editing(cache / f"{corpus.enrollment_digest[:32]}.safetensors") as library:
        for name, sources in make_file_sources(corpus.enrollment).items():
            if name not in library:
                buffer = read_enrollment_sources(sources, device, _raise_audio_error, lambda warning: None)
                library[name] = merge_enrollment(name, buffer, None)
        yield library


def read_mono(path: Path) -> Tensor:
    """Decode a file to (sample,) at 16 kHz. An `AudioError` names `path`."""
    try:
        return convert_to_mono(read_audio(path))
    except AudioError as error:
        raise AudioError(f"{path}: {error}") from error


def check_readable(read: Callable[[ItemT], object], items: Sequence[ItemT], processes: ProcessGroup) -> None:
    """Call `read` on all `items`, sharded over `processes`, each of which raises if any call raised an `AudioError`."""

    def find_error(item: ItemT) -> str | None:
        try:
            read(item)
        except AudioError as error:
            return str(error)
        return None

    with ThreadPoolExecutor() as executor:
        shard_errors = [error for error in executor.map(find_error, processes.shard_items(items)) if error]
    errors = sorted(chain.from_iterable(processes.all_gather(shard_errors)))
    if len(errors) > _MAX_LISTED_ERRORS:
        errors[_MAX_LISTED_ERRORS:] = [f"and {len(errors) - _MAX_LISTED_ERRORS} more"]
    if errors:
        raise AudioError("; ".join(errors))


@lru_cache(maxsize=1024)
def read_loudest_segment(path: Path, sample_count: int) -> Tensor:
    """Return the `sample_count` samples of largest mean amplitude, or all of a shorter file, at unit mean power."""
    audio = read_mono(path)
    audio = audio - audio.mean()
    if len(audio) > sample_count:
        cumulative_amplitude = audio.abs().double().cumsum(0)
        start = int((cumulative_amplitude[sample_count:] - cumulative_amplitude[:-sample_count]).argmax())
        audio = audio[start : start + sample_count].clone()
    return audio / audio.square().mean().sqrt().clamp_min(1e-12)


def _check_speaker_names(names: Sequence[str], root: Path, data: Data) -> None:
    has_mixtures = any(re.search(r"noisy|mix_", name) for name in names)
    has_references = any(re.search(r"clean|^s1$", name) for name in names)
    if has_mixtures and has_references:
        raise SettingsError(
            f"{root} contains premixed pairs, not speakers; pass its directories as data.noisy and data.clean"
        )
    for name in data.speakers:
        if name not in names:
            raise SettingsError(f"data.speakers: {root} has no speaker {name}")


def _select_enrolled_names(candidates: list[str], data: Data) -> list[str]:
    names = data.speakers if data.speakers else candidates
    return sorted(names[: data.max_speakers])


def _read_partition(root: Path, enrollment_files: FilesBySpeaker, shuffled_names: list[str], data: Data) -> _Partition:
    """Use the corpus's own enroll/, test/ and strangers/."""
    enrollment = {name: enrollment_files[name] for name in _select_enrolled_names(shuffled_names, data)}
    test_files = find_speaker_files(root / "test")
    has_unknown_speakers = data.stranger_share > 0 and (root / "strangers").is_dir()
    unknown = find_speaker_files(root / "strangers") if has_unknown_speakers else {}
    duplicate_names = unknown.keys() & enrollment.keys()
    if duplicate_names:
        raise SettingsError(f"{min(duplicate_names)} is in both enroll/ and strangers/ of {root}")
    return _Partition(enrollment, {name: test_files.get(name, []) for name in enrollment}, unknown)


def _sample_partition(speaker_files: FilesBySpeaker, shuffled_names: list[str], data: Data) -> _Partition:
    """Hold out the fraction `data.stranger_share` of the speakers, and split the utterances of the others."""
    unknown_count = int(data.stranger_share * len(shuffled_names))
    unknown_names = [name for name in shuffled_names if name not in data.speakers][:unknown_count]
    candidates = [name for name in shuffled_names if name not in unknown_names]
    enrollment: FilesBySpeaker = {}
    test: FilesBySpeaker = {}
    for name in _select_enrolled_names(candidates, data):
        enrollment[name], test[name] = _split_utterances(speaker_files[name], name, data)
    return _Partition(enrollment, test, {name: speaker_files[name] for name in sorted(unknown_names)})


def _split_utterances(files: Sequence[Path], speaker: str, data: Data) -> tuple[list[Path], list[Path]]:
    """Return enrollment and test files. Versions of one utterance, such as VCTK's two microphones, count as one."""
    versions: defaultdict[Path, list[Path]] = defaultdict(list)
    for path in files:
        versions[path.with_name(re.sub(r"_mic\d$", "", path.stem))].append(path)
    if len(versions) < 2:
        raise SettingsError(f"{speaker} has one utterance; a split needs at least two")
    random = np.random.default_rng([data.split_seed, *speaker.encode(errors="replace")])
    utterances = [paths[0] for paths in versions.values()]
    shuffled = [utterances[index] for index in random.permutation(len(utterances))]
    test_count = min(data.test_utterances, max(1, len(shuffled) // 3))
    enrollment_files = []
    enrollment_seconds = 0.0
    for path in shuffled[test_count:]:
        if enrollment_seconds >= data.enroll_seconds:
            break
        enrollment_files.append(path)
        enrollment_seconds += len(read_mono(path)) / RATE
    return enrollment_files, shuffled[:test_count]


def _hash_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _raise_audio_error(message: str) -> None:
    raise AudioError(message)
