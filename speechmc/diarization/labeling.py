"""From the clusters of a diarization to speaker labels and turns."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from speechmc.diarization.binarization import Segment
from speechmc.diarization.diarizer import Diarization
from speechmc.dsp.steps import SUBSTEP_SECONDS
from speechmc.results import DROPPED_CLUSTER, NON_SPEECH, DiarizationTrace, Turn

IDENTIFICATION_THRESHOLD = 0.5  # the posterior probability from which a cluster gets an enrolled name


class Identification(NamedTuple):
    """The identity of one cluster. See the fields of `Result` with the same names."""

    speaker: str | None
    closest: str | None
    probability: float
    posterior: dict[str, float]


class SpeakerLabels(NamedTuple):
    """A diarization in terms of speaker labels: enrolled names, and `guest-1`, `guest-2` and so on."""

    identification: Identification  # of the longest identified cluster, or else of the longest
    cluster_labels: dict[int, str]  # of each cluster that has a segment
    speakers: tuple[str, ...]  # those labels, by descending speech duration
    turns: list[Turn]
    snr_db: float | None
    conversation: DiarizationTrace | None  # its paths index `speakers`


def label_speakers(diarization: Diarization, names: list[str], duration_seconds: float) -> SpeakerLabels:
    """Label each cluster with an enrolled name or a guest number.

    Guests are numbered in order of first appearance. In a closed set, every cluster gets its most probable name.

    Args:
        diarization: The clusters of one recording.
        names: The enrolled speakers, in the order of the posterior's columns.
        duration_seconds: The length of the recording, which bounds the turns.
    """
    durations: defaultdict[int, int] = defaultdict(int)  # in order of first appearance
    for segment in diarization.segments:
        durations[segment.cluster] += segment.end - segment.start
    if not durations:
        return SpeakerLabels(Identification(None, None, 0.0, dict.fromkeys(names, 0.0)), {}, (), [], None, None)

    identifications: dict[int, Identification] = {}
    labels: dict[int, str] = {}
    label_probabilities: dict[int, float] = {}
    guest_labels = generate_guest_labels(names)
    for cluster in durations:
        *enrolled_probabilities, unknown_probability = diarization.posterior[cluster].tolist()
        identification = identify_speaker(enrolled_probabilities, names)
        identifications[cluster] = identification
        if identification.closest and (identification.speaker or not unknown_probability):
            labels[cluster] = identification.closest
            label_probabilities[cluster] = identification.probability
        else:
            labels[cluster] = next(guest_labels)
            label_probabilities[cluster] = unknown_probability

    by_duration = sorted(durations, key=durations.__getitem__, reverse=True)
    identified = [cluster for cluster in by_duration if identifications[cluster].speaker]
    speakers = tuple(dict.fromkeys(map(labels.__getitem__, by_duration)))
    turns = []
    for segment in diarization.segments:
        probability = segment.probability * label_probabilities[segment.cluster]
        turns.append(make_turn(segment, labels[segment.cluster], probability, duration_seconds))
    return SpeakerLabels(
        identification=identifications[identified[0] if identified else by_duration[0]],
        cluster_labels=labels,
        speakers=speakers,
        turns=turns,
        snr_db=None if math.isnan(diarization.snr_db) else diarization.snr_db,
        conversation=_relabel_paths(diarization.conversation, labels, speakers) if diarization.conversation else None,
    )


def identify_speaker(probabilities: list[float], names: list[str]) -> Identification:
    """Choose the most probable of `names`, given the posterior `probabilities` of each."""
    probability = max(probabilities, default=0.0)
    closest = names[probabilities.index(probability)] if probability else None
    speaker = closest if probability >= IDENTIFICATION_THRESHOLD else None
    return Identification(speaker, closest, probability, dict(zip(names, probabilities)))


def generate_guest_labels(enrolled_names: Iterable[str]) -> Iterator[str]:
    """Yield `guest-1`, `guest-2` and so on, except `enrolled_names`: version 0.1 could enroll such a name."""
    used_labels = {name.casefold() for name in enrolled_names}
    for number in itertools.count(1):
        label = f"guest-{number}"
        if label not in used_labels:
            yield label


def make_turn(segment: Segment, speaker: str, probability: float, duration_seconds: float) -> Turn:
    """Convert `segment` to seconds, rounded to milliseconds and bounded by the recording's `duration_seconds`."""
    start = round(segment.start * SUBSTEP_SECONDS, 3)
    end = min(round(segment.end * SUBSTEP_SECONDS, 3), duration_seconds)
    return Turn(start, end, speaker, probability)


def _relabel_paths(trace: DiarizationTrace, labels: Mapping[int, str], speakers: tuple[str, ...]) -> DiarizationTrace:
    paths = np.where(trace.paths == NON_SPEECH, NON_SPEECH, DROPPED_CLUSTER)
    for cluster, label in labels.items():
        paths[trace.paths == cluster] = speakers.index(label)
    return trace._replace(paths=paths)
