"""Simulated open-set identification trials for fit_calibration.py."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from augmentation import (
    augment_session,
    change_speed,
    db_to_amplitude,
    normalize_power,
    remove_pauses,
    sample_loudest_crop,
    sample_narrowband_response,
)
from numpy.random import Generator
from synthetic_noise import generate_white_noise
from torch import Tensor
from training_data import EnrolledSpeaker, TrainingData

from speechmc import Library, Settings
from speechmc.audio.stream import Samples, make_chunk
from speechmc.batching.blocks import Recording
from speechmc.dsp.stft import RATE
from speechmc.engine.engine import Engine
from speechmc.evaluation import channels
from speechmc.library import Speaker
from speechmc.speakers.calibration import CalibrationFeatures, compute_calibration_features
from speechmc.speakers.prior import make_speaker_prior

_TRIALS_PER_SPEAKER = 8
_ROUND_SPEEDS = (1.0, 0.96, 1.04, 0.92, 1.09)
_MAX_ENROLLMENT_SECONDS = 55
_CLIP_SECONDS = [1, 2, 4, 8, 20, 120]
_CLIP_PROBABILITIES = [0.1, 0.54, 0.14, 0.1, 0.115, 0.005]
_SHARED_CHANNEL_PROBABILITY = 0.2  # per library
_UNKNOWN_SPEAKER_PRIOR = 0.5


class Trials(NamedTuple):
    """The trials against one library."""

    features: CalibrationFeatures  # (trial, speaker, feature)
    labels: Tensor  # (trial,): the true speaker's index, or `speaker_count` for an unknown speaker

    @property
    def speaker_count(self) -> int:
        """The size of the library."""
        return self.features.scores.shape[1]

    @property
    def score_count(self) -> int:
        """The number of scores per speaker, which is larger with an encoder."""
        return self.features.scores.shape[2]


def enroll_speech(speech: Samples) -> Speaker:
    """Enroll `speech` without its pauses, unless that leaves 1 s or less."""
    trimmed = remove_pauses(speech)
    return Speaker.from_speech(trimmed if len(trimmed) > RATE else speech, [])


def enroll_speakers(data: TrainingData, random: Generator, round_index: int) -> list[EnrolledSpeaker]:
    """Enroll every speaker, with the session and speed that `round_index` selects.

    All have the same speed, since different speeds would exaggerate the differences between speakers.
    """
    speed = _ROUND_SPEEDS[round_index % len(_ROUND_SPEEDS)]
    speakers = []
    for sessions in data.speakers.values():
        offset = round_index % len(sessions)
        rotated_sessions = sessions[offset:] + sessions[:offset]
        enrollment_session, *other_sessions = (change_speed(session, speed) for session in rotated_sessions)
        max_length = int(_MAX_ENROLLMENT_SECONDS * RATE * random.choice([1, 1, 1, 0.4]))
        enrollment_end = min(int(0.65 * len(enrollment_session)), max_length)
        speaker = enroll_speech(enrollment_session[:enrollment_end])
        speakers.append(EnrolledSpeaker(speaker, enrollment_session[enrollment_end:], other_sessions))
    return speakers


def apply_shared_channel(speech: Samples, channel_seed: int) -> Samples:
    """Apply the microphone, and possibly the room, that `channel_seed` determines."""
    random = np.random.default_rng(channel_seed)
    response = channels.sample_microphone_response(random, random.uniform(1, 3))
    speech = channels.apply_frequency_response(speech, response)
    return channels.simulate_room(speech, random) if random.random() < 0.5 else speech


def augment_enrollment(random: Generator, speaker: Speaker, channel_seed: int | None) -> Speaker:
    """Enroll `speaker` through the shared channel if there is a `channel_seed`, and otherwise rarely by telephone."""
    if channel_seed is not None:
        return enroll_speech(apply_shared_channel(speaker.speech()[: 25 * RATE], channel_seed))
    if random.random() < 0.04:
        return enroll_speech(channels.simulate_telephone(speaker.speech(), random))
    return speaker


def augment_clip(random: Generator, speech: Samples, is_other_session: bool, is_long: bool) -> Samples:
    """Apply a random channel to some clips: more often to those from the enrollment session, and to long ones."""
    channel_probability = 0.25 if is_other_session else 0.55
    room_probability = 0.2
    if is_long:  # long recordings are often meetings
        channel_probability += 0.2
        room_probability += 0.3
    if random.random() >= channel_probability:
        return speech
    if random.random() < room_probability:
        speech = channels.simulate_room(speech, random)
    return augment_session(random, speech)


def sample_clip(data: TrainingData, random: Generator, speaker: EnrolledSpeaker, channel_seed: int | None) -> Samples:
    """Draw a noisy clip of `speaker`, usually from a session other than the enrollment's.

    With a `channel_seed`, the clip has the same session and channel as the enrollment.
    """
    seconds = random.choice(_CLIP_SECONDS, p=_CLIP_PROBABILITIES)
    is_other_session = channel_seed is None and len(speaker.other_sessions) > 0 and random.random() < 0.85
    if is_other_session:
        session = speaker.other_sessions[random.integers(len(speaker.other_sessions))]
    else:
        session = speaker.same_session
    length = min(len(session), seconds * RATE)
    speech = sample_loudest_crop(random, session, length, 3)
    if channel_seed is None:
        speech = augment_clip(random, speech, is_other_session, is_long=seconds > 4)
    else:
        speech = apply_shared_channel(speech, channel_seed)
    noise = generate_white_noise(random, length) if random.random() < 0.35 else data.sample_noise(random, length)
    snr_db = random.uniform(-6, 22) if random.random() < 0.85 else 60
    noisy = normalize_power(speech) + noise * db_to_amplitude(-snr_db)
    if random.random() < 0.12:
        noisy = channels.apply_frequency_response(noisy, sample_narrowband_response(random))
    return noisy.astype(np.float32)


def run_trials(
    data: TrainingData,
    random: Generator,
    speakers: list[EnrolledSpeaker],
    *,
    target_count: int,
    distractors: list[Speaker],
    encoder_path: Path | None,
    min_trials: int,
) -> Trials:
    """Build a library, and score equal numbers of clips of enrolled and of unknown speakers against it.

    Args:
        data: Provides the noise.
        random: The source of every draw.
        speakers: The candidates for the library. Those with several sessions are preferred, and the rest are unknown.
        target_count: The number of `speakers` to enroll.
        distractors: Further enrolled speakers, who have no trials.
        encoder_path: An ONNX speaker encoder whose scores are included, if any.
        min_trials: A lower bound on the number of trials.
    """
    priorities = [random.random() + (0.7 if speaker.other_sessions else 0) for speaker in speakers]
    ranked_speakers = [speakers[index] for index in np.argsort(priorities)[::-1]]
    targets = ranked_speakers[:target_count]
    unknown_speakers = ranked_speakers[target_count:]
    channel_seed = None
    if not distractors and random.random() < _SHARED_CHANNEL_PROBABILITY:
        channel_seed = int(random.integers(2**31))
    enrollments = [augment_enrollment(random, target.speaker, channel_seed) for target in targets]
    library = Library({str(index): speaker for index, speaker in enumerate(enrollments + distractors)})

    weights = np.array([4.0 if target.other_sessions else 1.0 for target in targets])
    trials_per_class = max(min_trials, _TRIALS_PER_SPEAKER * len(targets)) // 2
    target_labels = random.choice(len(targets), trials_per_class, p=weights / weights.sum()).tolist()
    trial_speakers = [targets[label] for label in target_labels]
    trial_speakers += [unknown_speakers[random.integers(len(unknown_speakers))] for _ in range(trials_per_class)]
    labels = torch.tensor(target_labels + [len(library)] * trials_per_class)
    clips = (sample_clip(data, random, speaker, channel_seed) for speaker in trial_speakers)
    return Trials(score_clips(clips, library, encoder_path), labels)


def score_clips(clips: Iterable[Samples], library: Library, encoder_path: Path | None) -> CalibrationFeatures:
    """Return the features (clip, speaker, feature) against `library`, treating each clip as one cluster."""
    engine = Engine(library, Settings(encoder=encoder_path))
    identifier = engine.processor.identifier
    assert identifier.profiles is not None
    prior = make_speaker_prior(library, _UNKNOWN_SPEAKER_PRIOR)
    recordings = (Recording([make_chunk(clip, RATE)].copy, prior, None) for clip in clips)
    clip_features = []
    with torch.inference_mode():
        for scores in engine.compute_step_scores(recordings):
            pooled = scores.pool_by_cluster(torch.ones_like(scores.overlap_probability))
            clip_features.append(compute_calibration_features(pooled, identifier.profiles, identifier.gallery))
    return CalibrationFeatures(*(torch.cat(field)[:, 0].cpu() for field in zip(*clip_features)))
