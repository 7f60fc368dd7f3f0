"""Fit the clustering parameters, speechmc/data/turns.json, by minimizing the diarization error rate.

    python scripts/fit_turns.py CORPUS --encoder FILE.onnx

Conversations are simulated from speakers that are held out from the embedding network. Each is diarized with an empty
library, and with one enrolled from other recording sessions. A third of them resemble meetings: frequent overlap, one
quiet speaker, and laughter.
"""

import json
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from augmentation import db_to_amplitude, normalize_power, sample_crop
from numpy.random import Generator
from synthetic_noise import generate_coloured_noise, generate_modulation, synthesize_tone
from torch import Tensor
from training_data import TrainingData, add_output_option, load_training_data, make_parser

from speechmc import Library, Settings, Turn, enroll
from speechmc.audio.stream import Samples, make_chunk
from speechmc.batching.blocks import Recording
from speechmc.data import CLUSTERING_PARAMETERS_PATH
from speechmc.diarization.clustering import ClusteringParameters
from speechmc.diarization.diarizer import DiarizationInput, Diarizer
from speechmc.diarization.labeling import label_speakers
from speechmc.diarization.sampler import get_speaker_capacity
from speechmc.dsp.steps import STEP_SECONDS
from speechmc.dsp.stft import RATE
from speechmc.engine.engine import Engine
from speechmc.evaluation import channels
from speechmc.evaluation.conversations import compute_diarization_errors, simulate_conversation
from speechmc.speakers.pretrained import open_encoder
from speechmc.speakers.prior import make_speaker_prior
from speechmc.speakers.scores import ScoreFormat, StepScores

INITIAL_PARAMETERS = ClusteringParameters(
    concentration=20.0,
    identity_weight=2.0,
    merge_threshold=0.8,
    attenuation_seconds=5.0,
    burn_in_margin=0.15,
    identity_merge_weight=0.3,
)
SEARCH_GRID = {
    "merge_threshold": np.arange(0.6, 1.21, 0.1).round(2).tolist(),
    "burn_in_margin": (0.0, 0.08, 0.15, 0.25),
    "identity_merge_weight": (0.15, 0.3, 0.5),
    "identity_weight": (0.5, 1.0, 2.0, 4.0),
    "concentration": (14.0, 20.0, 30.0),
}
# The speaker count and duration in seconds of each conversation, cyclically.
CONVERSATION_SIZES = ((2, 60), (3, 60), (2, 12), (4, 60), (1, 30), (6, 120), (2, 60))
COLLAR_SECONDS = 0.1
ENROLLMENT_SECONDS = 55
UNKNOWN_SPEAKER_COUNT = 2
UNKNOWN_SPEAKER_PRIOR = 0.5


class Conversation(NamedTuple):
    """A simulated recording and its reference labels."""

    waveform: Samples
    reference: list[Turn]
    is_meeting: bool


class ScoredConversations(NamedTuple):
    """Conversations, and their step scores against the library of `engine`."""

    engine: Engine
    conversations: list[Conversation]
    step_scores: list[StepScores]


def generate_laughter(random: Generator, length: int) -> Samples:
    """Return `length` samples with bursts of breathy, voiced pulses, at about 5 Hz."""
    time = np.arange(length) / RATE
    pitch_hz = random.uniform(200, 380) * np.exp(0.1 * generate_modulation(random, length, 3))
    voiced = synthesize_tone(random, pitch_hz, 12)
    in_burst = generate_modulation(random, length, 0.7) > 1.3
    pulses = np.sin(np.pi * random.uniform(4, 6) * time) ** 6
    excitation = normalize_power(voiced) + normalize_power(generate_coloured_noise(random, length))
    return (excitation * np.where(in_burst, pulses, 0)).astype(np.float32)


def sample_conversation(
    data: TrainingData, speakers: dict[str, list[Samples]], random: Generator, index: int, max_seconds: float
) -> Conversation:
    """Simulate a noisy conversation.

    Args:
        data: Provides the noise.
        speakers: The recording sessions by speaker. Each first session is reserved for enrollment.
        random: The source of every draw.
        index: Selects the size, and whether the conversation is a meeting and is reverberant.
        max_seconds: Limits the duration.
    """
    speaker_count, seconds = CONVERSATION_SIZES[index % len(CONVERSATION_SIZES)]
    is_meeting = index % 3 == 2
    is_reverberant = index % 2 == 1
    names = random.permutation(list(speakers))[:speaker_count].tolist()
    sources = {}
    for name in names:
        session = speakers[name][random.integers(1, len(speakers[name]))]
        sources[name] = sample_crop(random, session, 50 * RATE)
    overlap_probability = 0.7 if is_meeting else 0.3
    if speaker_count == 1:  # a monologue alternates between two halves of one session, named "x" and "x "
        first_half, second_half = np.array_split(sources[names[0]], 2)
        sources = {names[0]: first_half, f"{names[0]} ": second_half}
        overlap_probability = 0.0
    tracks_by_name, turns = simulate_conversation(sources, random, min(seconds, max_seconds), overlap_probability)
    tracks = [channels.simulate_room(track, random) if is_reverberant else track for track in tracks_by_name.values()]
    first_speaker_gain = 0.35 if is_meeting else 1
    speech = sum(tracks[1:], tracks[0] * first_speaker_gain)
    if is_meeting:
        speech = speech + 0.7 * generate_laughter(random, len(speech))
    noise = np.resize(data.sample_noise(random, 20 * RATE), len(speech))
    snr_db = random.uniform(8, 30)
    noisy = normalize_power(speech) + noise * db_to_amplitude(-snr_db)
    reference = [turn._replace(speaker=turn.speaker.strip()) for turn in turns]
    return Conversation(noisy.astype(np.float32), reference, is_meeting)


def score_conversations(conversations: list[Conversation], library: Library, settings: Settings) -> ScoredConversations:
    """Run the stages before diarization, which do not depend on the clustering parameters."""
    engine = Engine(library, settings)
    prior = make_speaker_prior(library, UNKNOWN_SPEAKER_PRIOR)
    recordings = [Recording([make_chunk(item.waveform, RATE)].copy, prior, None) for item in conversations]
    return ScoredConversations(engine, conversations, list(engine.compute_step_scores(recordings)))


def make_diarizer(engine: Engine, parameters: ClusteringParameters, encoder_weight: float) -> Diarizer:
    """Copy the diarizer of `engine`. An `encoder_weight` of zero also removes the encoder from identification."""
    identifier = engine.diarizer.identifier
    if identifier.gallery and encoder_weight == 0:
        identifier = identifier._replace(gallery=identifier.gallery._replace(encoder_weight=0.0))
    return replace(engine.diarizer, identifier=identifier, parameters=parameters, encoder_weight=encoder_weight)


def compute_errors(dataset: ScoredConversations, parameters: ClusteringParameters, encoder_weight: float) -> np.ndarray:
    """Return (conversation, 4): the amounts of missed speech, false alarm, speaker confusion and reference speech."""
    engine = dataset.engine
    prior = make_speaker_prior(engine.library, UNKNOWN_SPEAKER_PRIOR)
    inputs = []
    for scores in dataset.step_scores:
        speech_seconds = float(scores.speech_fraction.sum()) * STEP_SECONDS
        capacity = get_speaker_capacity(speech_seconds, prior.min_speakers, prior.max_speakers)
        inputs.append(DiarizationInput(scores.pack_columns()[0], prior, capacity))
    diarizer = make_diarizer(engine, parameters, encoder_weight)
    diarize_batch = partial(diarizer.diarize_batch, score_format=ScoreFormat(dataset.step_scores[0].column_counts))
    diarizations = engine.batcher.map_batches(
        diarize_batch, inputs, lambda item: 1000 * len(item.packed_scores), lambda item: item.speaker_capacity
    )
    names = engine.library.names
    rows = []
    for diarization, conversation in zip(diarizations, dataset.conversations):
        turns = label_speakers(diarization, names, np.inf).turns
        errors, *_ = compute_diarization_errors(
            estimate=turns, reference=conversation.reference, enrolled=names, collar=COLLAR_SECONDS
        )
        rows.append(errors)
    return np.array(rows)


def print_errors(dataset: ScoredConversations, errors: np.ndarray) -> None:
    """Print the components of the error rate from the result of `compute_errors`, by type of conversation."""
    is_meeting = np.array([conversation.is_meeting for conversation in dataset.conversations])
    for label, rows in (("conversations", errors[~is_meeting]), ("meetings", errors[is_meeting])):
        missed, false_alarm, confusion, _ = rows.sum(0) / rows[:, 3].sum()
        print(
            f"  {len(dataset.engine.library)} enrolled, {label}:",
            f"missed {missed:.1%}  false alarm {false_alarm:.1%}  confusion {confusion:.1%}",
            flush=True,
        )


def search_parameters(datasets: list[ScoredConversations], encoder_weight: float) -> ClusteringParameters:
    """Run one round of coordinate descent over `SEARCH_GRID`, on the mean error rate of the conversations."""

    @cache
    def compute_error_rate(parameters: ClusteringParameters) -> float:
        errors = np.concatenate([compute_errors(dataset, parameters, encoder_weight) for dataset in datasets])
        return float(np.mean(errors[:, :3].sum(1) / errors[:, 3]))

    best = INITIAL_PARAMETERS
    for name, values in SEARCH_GRID.items():
        candidates = [best._replace(**{name: value}) for value in values]
        best = min([best, *candidates], key=compute_error_rate)
    print(f"{compute_error_rate(best):.1%} {best}")
    for dataset in datasets:
        print_errors(dataset, compute_errors(dataset, best, encoder_weight))
    return best


def make_settings(encoder_path: Path) -> Settings:
    """Return CPU settings whose encoder caches its results, since each conversation is scored with two libraries."""
    encoder = open_encoder(encoder_path, Library(), torch.device("cpu"))
    assert encoder is not None
    embedding_cache = {}

    def embed_with_cache(waveforms: Tensor) -> Tensor:
        key = (waveforms.shape, float(waveforms.sum()))
        if key not in embedding_cache:
            embedding_cache[key] = encoder.embed(waveforms)
        return embedding_cache[key]

    return Settings(encoder=embed_with_cache, device="cpu")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--encoder", type=Path, required=True)
    parser.add_argument("--talks", type=int, default=42, help="the number of conversations")
    parser.add_argument("--max-seconds", type=float, default=np.inf, help="of each conversation")
    add_output_option(parser, CLUSTERING_PARAMETERS_PATH)
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    _, data = load_training_data(arguments).split_speakers()
    speakers = {name: sessions for name, sessions in data.speakers.items() if len(sessions) > 1}
    random = np.random.default_rng(0)
    conversations = [
        sample_conversation(data, speakers, random, index, arguments.max_seconds) for index in range(arguments.talks)
    ]
    enrolled_names = list(speakers)[UNKNOWN_SPEAKER_COUNT:]
    enrollments = {name: speakers[name][0][: ENROLLMENT_SECONDS * RATE] for name in enrolled_names}
    settings = make_settings(arguments.encoder)
    without_library = score_conversations(conversations, Library(), settings)
    with_library = score_conversations(conversations, enroll(enrollments, sample_rate=RATE), settings)
    variants = {
        "blind_encoder": search_parameters([without_library], encoder_weight=1.0),
        "with_encoder": search_parameters([with_library], encoder_weight=1.0),
        "alone": search_parameters([without_library, with_library], encoder_weight=0.0),
    }
    text = json.dumps({name: parameters._asdict() for name, parameters in variants.items()}, indent=2)
    (arguments.output_directory / CLUSTERING_PARAMETERS_PATH.name).write_text(text + "\n")


if __name__ == "__main__":
    main()
