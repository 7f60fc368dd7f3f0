"""The speech, noise and rooms that the bundled models are fitted on, and the arguments that locate them."""

import argparse
import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import synthetic_noise
import torch
from augmentation import change_speed, get_input_length, normalize_power, remove_pauses, sample_crop
from numpy.random import Generator
from synthetic_noise import sample_log_uniform
from torch import Tensor

from speechmc.audio.find import find_audio_files, find_speaker_files
from speechmc.audio.read import read_audio
from speechmc.audio.stream import Samples
from speechmc.dsp.resample import resample
from speechmc.dsp.stft import RATE
from speechmc.evaluation import channels
from speechmc.files import write_atomically
from speechmc.library import Speaker

_HELD_OUT_STRIDE = 7  # every seventh speaker is held out
_SILENCE_THRESHOLD = 1e-3  # relative to a noise recording's peak amplitude
_WHITE_NOISE_PROBABILITY = 0.14
# Cumulative probabilities of the type of a noise source. The remainder is recorded noise.
_SYNTHETIC_THRESHOLD = 0.48
_BABBLE_THRESHOLD = 0.62


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the arguments that `load_training_data` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "corpus",
        type=Path,
        help="a directory with *speech/SPEAKER/SESSION, *noise/TYPE/CLIP and rooms/IMPULSE_RESPONSE audio files",
    )
    parser.add_argument("--cache", type=Path, default=Path("runs/corpus"), help="directory for the decoded corpus")
    return parser


def add_output_option(parser: argparse.ArgumentParser, bundled_path: Path) -> None:
    """Add --output-directory, which defaults to the directory of `bundled_path`."""
    parser.add_argument("--output-directory", type=Path, default=bundled_path.parent, help="default: speechmc/data")


class EnrolledSpeaker(NamedTuple):
    """A speaker's enrollment, and the speech that it excludes."""

    speaker: Speaker
    same_session: Samples  # the remainder of the enrollment session
    other_sessions: list[Samples]


class TrainingData(NamedTuple):
    """Mono waveforms at 16 kHz. Each `sample_*` method returns `length` samples."""

    speakers: dict[str, list[Samples]]  # by "directory/name": a waveform per recording session, at mean power one
    noises: list[list[Samples]]  # by noise type
    rooms: list[Samples]  # measured impulse responses, which start at the direct path

    def split_speakers(self) -> tuple["TrainingData", "TrainingData"]:
        """Return the speakers that train the speaker models, and the held-out speakers that calibrate them.

        Every speaker with more than one recording session is held out.
        """
        training = {}
        held_out = {}
        for index, (name, sessions) in enumerate(self.speakers.items()):
            if len(sessions) > 1 or index % _HELD_OUT_STRIDE == 0:
                held_out[name] = sessions
            else:
                training[name] = sessions
        return self._replace(speakers=training), self._replace(speakers=held_out)

    def concatenate_speech(self) -> list[Samples]:
        """Return one waveform per speaker: all recording sessions, without pauses."""
        return [remove_pauses(np.concatenate(sessions)) for sessions in self.speakers.values()]

    def sample_speech(self, random: Generator, length: int) -> Samples:
        """Draw speech at a random speed. A session's probability is proportional to the square root of its length."""
        all_sessions = [session for sessions in self.speakers.values() for session in sessions]
        weights = np.sqrt([len(session) for session in all_sessions])
        session = all_sessions[random.choice(len(all_sessions), p=weights / weights.sum())]
        speed = random.uniform(0.85, 1.17)
        crop = sample_crop(random, session, get_input_length(length, speed))
        return change_speed(crop, speed)[:length]

    def sample_noise(self, random: Generator, length: int) -> Samples:
        """Draw noise of mean power one: white, or up to three sources with a microphone response each."""
        if random.random() < _WHITE_NOISE_PROBABILITY:
            return synthetic_noise.generate_white_noise(random, length)
        floor_gain = sample_log_uniform(random, 0.003, 0.3)
        noise = floor_gain * normalize_power(synthetic_noise.generate_coloured_noise(random, length))
        source_gains = (1, random.uniform(0.2, 1), random.uniform(0.1, 0.7))
        source_count = random.choice([1, 1, 2, 2, 3])
        for gain in source_gains[:source_count]:
            response = channels.sample_microphone_response(random, random.uniform(0, 2))
            source = self._sample_noise_source(random, length)
            noise += gain * normalize_power(channels.apply_frequency_response(source, response))
        return normalize_power(noise)

    def _sample_noise_source(self, random: Generator, length: int) -> Samples:
        type_draw = random.random()
        if type_draw < _SYNTHETIC_THRESHOLD:
            return synthetic_noise.generate_noise(random, length)
        if type_draw < _BABBLE_THRESHOLD:
            return self._sample_babble(random, length)
        return self._sample_recorded_noise(random, length)

    def _sample_babble(self, random: Generator, length: int) -> Samples:
        """Mix 4 to 15 speakers in a room whose reverberation dominates the direct path."""
        speaker_count = random.integers(4, 16)
        sources = [
            self.sample_speech(random, length + RATE // 2) * random.uniform(0.4, 1) for _ in range(speaker_count)
        ]
        return channels.simulate_room(np.sum(sources, axis=0), random, (0.3, 1.2), (0.7, 5.0))[-length:]

    def _sample_recorded_noise(self, random: Generator, length: int) -> Samples:
        weights = np.sqrt([sum(map(len, recordings)) for recordings in self.noises])
        recordings = self.noises[random.choice(len(weights), p=weights / weights.sum())]
        speed = sample_log_uniform(random, 0.6, 1.6)
        recording = recordings[random.integers(len(recordings))]
        crop = sample_crop(random, recording, get_input_length(length, speed))
        noise = change_speed(crop, speed)[:length]
        return noise if random.random() < 0.85 else noise[::-1]


def load_training_data(arguments: argparse.Namespace) -> TrainingData:
    """Memory-map `arguments.corpus`, after decoding it into `arguments.cache` if its files have changed."""
    corpus = arguments.corpus
    listing = [(path.relative_to(corpus).as_posix(), path.stat().st_size) for path in find_audio_files(corpus)]
    cache_path = arguments.cache / f"{hashlib.sha256(repr(listing).encode()).hexdigest()[:16]}.pt"
    if not cache_path.exists():
        with write_atomically(cache_path) as temporary_path:
            torch.save(_decode_corpus(corpus), temporary_path)
    speakers, noises, rooms = torch.load(cache_path, weights_only=True, mmap=True)
    return TrainingData(
        speakers={name: [session.numpy() for session in sessions] for name, sessions in speakers.items()},
        noises=[[recording.numpy() for recording in recordings] for recordings in noises],
        rooms=[response.numpy() for response in rooms],
    )


def _decode_corpus(corpus: Path) -> tuple[dict[str, list[Tensor]], list[list[Tensor]], list[Tensor]]:
    """Return the fields of `TrainingData` as tensors."""
    speakers = {
        f"{directory.name}/{name}": [torch.tensor(normalize_power(_read_mono(path))) for path in paths]
        for directory in sorted(corpus.glob("*speech"))
        for name, paths in find_speaker_files(directory).items()
    }
    noises_by_type: dict[Path, list[Tensor]] = {}
    for directory in sorted(corpus.glob("*noise")):
        for path in find_audio_files(directory):
            noises_by_type.setdefault(path.parent, []).append(torch.tensor(_trim_silence(_read_mono(path))))
    responses = [_read_mono(path) for path in find_audio_files(corpus / "rooms")]
    rooms = [torch.tensor(response[np.abs(response).argmax() :]) for response in responses]
    return speakers, list(noises_by_type.values()), rooms


def _read_mono(path: Path) -> Samples:
    samples, sample_rate = read_audio(path)
    return resample(samples.mean(0), sample_rate, RATE).numpy()


def _trim_silence(waveform: Samples) -> Samples:
    """Remove the leading silence, and all but 0.25 s of the trailing silence."""
    magnitude = np.abs(waveform)
    nonsilent_indices = np.flatnonzero(magnitude > _SILENCE_THRESHOLD * magnitude.max())
    return waveform[nonsilent_indices[0] : nonsilent_indices[-1] + RATE // 4]
