"""Checks of an enrollment: accuracy on held-out speech, two speakers under one name, and one under two."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.audio.stream import Chunk
from speechmc.batching.blocks import Recording, collect_results
from speechmc.batching.device import resolve_device
from speechmc.batching.precision import use_inference_precision
from speechmc.config.samplers import Collapsed
from speechmc.config.settings import Settings
from speechmc.diarization.diarizer import load_clustering_parameters
from speechmc.dsp.mel import compute_mel_power
from speechmc.dsp.stft import RATE
from speechmc.engine.engine import Engine
from speechmc.library import Library, Speaker
from speechmc.library.fitting import report_out_of_memory
from speechmc.results import Result
from speechmc.speakers.prior import make_speaker_prior
from speechmc.speakers.profiles import load_embedder, make_model_spec, split_into_segments

CLIP_SECONDS = 2
_CLIP_SAMPLES = CLIP_SECONDS * RATE
_MAX_HELD_OUT_CLIPS = 4
_HELD_OUT_RATIO = 4  # at most one in this many clips is held out
_MIN_SECOND_SPEAKER_FRACTION = 0.15  # of an enrollment, from which a second speaker in it is reported
_DUPLICATE_COSINE = 0.8  # two enrollments of one speaker usually exceed it, and those of two speakers rarely do


class HeldOutScore(NamedTuple):
    """The identification results of one speaker's held-out clips."""

    clip_count: int
    correct_count: int  # identified correctly, and not rejected as unknown
    confused_with: Counter[str]  # the other speakers who were the best match


class EnrollmentReport(NamedTuple):
    """The result of `validate_enrollment`."""

    scores: dict[str, HeldOutScore]  # a speaker with under 8 s of speech has no held-out clips, and no score
    mixed_enrollments: list[str]  # names that appear to contain two speakers
    duplicate_pairs: list[tuple[str, str]]  # pairs of names that appear to be one speaker


def validate_enrollment(library: Library, names: Sequence[str], settings: Settings) -> EnrollmentReport:
    """Check the speakers `names` of `library`. The collapsed sampler is used, whichever `settings` selects."""
    if not isinstance(settings.sampler, Collapsed):
        settings = replace(settings, sampler=Collapsed())
    device = resolve_device(settings.device)
    stored_names = [library.get_stored_name(name) for name in names]
    speech = {name: torch.from_numpy(library[name].speech()) for name in stored_names}
    scores = _score_held_out_speech(library, speech, settings)
    with use_inference_precision(device), report_out_of_memory("checking the enrollment", device):
        mixed_enrollments = [name for name in stored_names if _has_two_speakers(speech[name].to(device))]
    return EnrollmentReport(scores, mixed_enrollments, _find_duplicate_pairs(library, stored_names, device))


def _score_held_out_speech(
    library: Library, speech: Mapping[str, Tensor], settings: Settings
) -> dict[str, HeldOutScore]:
    """Refit each speaker without the last clips of its `speech` (sample,), and identify those clips."""
    training_library = Library({name: library[name] for name in library.names})
    prior = make_speaker_prior(library, settings.stranger_prior)
    recordings = []
    for name, audio in speech.items():
        clip_count = min(_MAX_HELD_OUT_CLIPS, len(audio) // (_HELD_OUT_RATIO * _CLIP_SAMPLES))
        if not clip_count:
            continue
        training_length = len(audio) - clip_count * _CLIP_SAMPLES
        training_library[name] = Speaker.from_speech(audio[:training_length].numpy(), [])
        for clip in audio[training_length:].split(_CLIP_SAMPLES):
            recordings.append(Recording([Chunk(clip[None], RATE)].copy, prior, name))

    results: defaultdict[str, list[Result]] = defaultdict(list)
    events = Engine(training_library, settings).identify(recordings)
    for recording, (result, _) in zip(recordings, collect_results(events)):
        results[recording.tag].append(result)
    return {name: _summarize_results(name, speaker_results) for name, speaker_results in results.items()}


def _summarize_results(name: str, results: list[Result]) -> HeldOutScore:
    correct_count = sum(result.speaker == name for result in results)
    confused_with = Counter(result.closest for result in results if result.closest and result.closest != name)
    return HeldOutScore(len(results), correct_count, confused_with)


def _has_two_speakers(speech: Tensor) -> bool:
    """Split the clips of `speech` (sample,) along their first principal axis, and test the halves as two clusters."""
    clips = split_into_segments(speech, _CLIP_SAMPLES)
    embeddings = F.normalize(load_embedder(speech.device)(compute_mel_power(clips)).sum(1)).cpu()
    centred = embeddings - embeddings.mean(0)
    principal_axis = torch.linalg.svd(centred, full_matrices=False).Vh[0]
    is_first_half = centred @ principal_axis > 0
    membership = torch.stack([is_first_half, ~is_first_half]).float()
    embedding_sums = membership @ embeddings
    seconds = membership.sum(1) * CLIP_SECONDS

    parameters = load_clustering_parameters()["alone"]
    similarity = parameters.compute_similarity(embedding_sums @ embedding_sums.T, seconds)[0, 1]
    min_seconds = (_MIN_SECOND_SPEAKER_FRACTION * seconds.sum()).clamp_min(2 * CLIP_SECONDS)
    return bool(similarity < parameters.merge_threshold and seconds.min() >= min_seconds)


def _find_duplicate_pairs(library: Library, names: list[str], device: torch.device) -> list[tuple[str, str]]:
    """Return the pairs of speakers of `library` whose embeddings nearly coincide, and that include one of `names`."""
    embeddings = torch.from_numpy(library.get_models(make_model_spec(), device)["embedding"])
    is_duplicate = (embeddings @ embeddings.T).triu(1) > _DUPLICATE_COSINE
    all_names = library.names
    pairs = [(all_names[first], all_names[second]) for first, second in is_duplicate.nonzero().tolist()]
    return [pair for pair in pairs if not set(pair).isdisjoint(names)]
