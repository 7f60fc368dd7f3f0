"""`speechmc demo`: enrollment, enhancement, separation and diarization on the bundled speech."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from speechmc import api
from speechmc.audio.find import find_speaker_files
from speechmc.audio.read import read_audio
from speechmc.audio.stream import Samples
from speechmc.audio.write import AudioWriter
from speechmc.batching.preprocessing import convert_to_mono
from speechmc.cli.terminal import print_message, print_table
from speechmc.config.compose import compose_settings
from speechmc.config.samplers import Collapsed
from speechmc.config.settings import Settings
from speechmc.data import DEMO_CORPUS_DIRECTORY
from speechmc.dsp.stft import RATE
from speechmc.evaluation.conversations import compute_diarization_errors, simulate_conversation
from speechmc.evaluation.metrics import si_sdr
from speechmc.library import Library
from speechmc.pipeline.output_directory import TRACE_DIRECTORY, OutputDirectory
from speechmc.pipeline.processes import ProcessGroup
from speechmc.reporting.timeline import save_timeline
from speechmc.reporting.traces import TraceWriter
from speechmc.results import compute_talk_time

_LIBRARY_NAME = "voices.safetensors"
_SAMPLER = Collapsed(chains=4, sweeps=64)  # enough draws for a meaningful R-hat
_ENHANCEMENT_SNRS_DB = (10, 0)
_SPEECH_RMS = 0.05  # the level of each speaker in a mixture
_CONVERSATION_SECONDS = 40
_CONVERSATION_SNR_DB = 15
_CONVERSATION_OVERLAP = 0.3
_COLLAR_SECONDS = 0.1


class _DemoContext(NamedTuple):
    library: Library
    utterances: dict[str, list[Samples]]  # held-out speech, by speaker
    settings: Settings
    directory: OutputDirectory
    trace_writer: TraceWriter


def run_command(arguments: Namespace) -> int:
    """Run the demo, write its outputs to `arguments.out`, and return the exit status."""
    settings = compose_settings(arguments.overrides)
    if settings.sampler == Collapsed():
        settings = replace(settings, sampler=_SAMPLER)
    directory = OutputDirectory(arguments.out, ProcessGroup())
    with directory.acquire_lock(), TraceWriter(directory.root / TRACE_DIRECTORY) as trace_writer:
        context = _DemoContext(
            library=_run_enrollment(settings, directory),
            utterances=_load_test_utterances(),
            settings=settings,
            directory=directory,
            trace_writer=trace_writer,
        )
        _run_enhancement(context)
        _run_separation(context)
        _run_conversation(context)
    print_message(f"\nThe audio and the library {_LIBRARY_NAME} are in {arguments.out}")
    print_message(f"To see the chains and play the audio: tensorboard --logdir {arguments.out / TRACE_DIRECTORY}")
    return 0


def _run_enrollment(settings: Settings, directory: OutputDirectory) -> Library:
    print_message("Enrolling three synthetic speakers, from about a minute of speech each.")
    library = api.enroll(DEMO_CORPUS_DIRECTORY / "enroll", settings=settings)
    temporary_path = directory.make_temporary_path()
    library.save(temporary_path)
    _commit_file(directory, _LIBRARY_NAME, temporary_path)
    return library


def _load_test_utterances() -> dict[str, list[Samples]]:
    return {
        name: [convert_to_mono(read_audio(path)).numpy() for path in paths]
        for name, paths in find_speaker_files(DEMO_CORPUS_DIRECTORY / "test").items()
    }


def _run_enhancement(context: _DemoContext) -> None:
    print_message("\nIdentifying and enhancing held-out sentences in white noise:\n")
    generator = np.random.default_rng(context.settings.seed)
    trials = [
        (name, snr_db, clean)
        for name, utterances in context.utterances.items()
        for snr_db, clean in zip(_ENHANCEMENT_SNRS_DB, utterances)
    ]
    noisy_clips = [_add_white_noise(clean, snr_db, generator) for _, snr_db, clean in trials]
    results = api.enhance(noisy_clips, RATE, context.library, draws=True, settings=context.settings)
    rows = []
    for (name, snr_db, clean), noisy, result in zip(trials, noisy_clips, results):
        label = f"{name}_{snr_db}dB"
        _write_audio(context.directory, f"noisy/{label}.wav", noisy)
        _write_audio(context.directory, f"enhanced/{label}.wav", result.audio)
        context.trace_writer.log_result(label, result)
        gain_db = _compute_si_sdr_gain(result.audio, noisy, clean)
        rows.append((name, snr_db, result.speaker, result.probability, gain_db, result.rhat))
    print_table(("truth", "SNR (dB)", "result", "probability", "SI-SDR gain (dB)", "R-hat"), rows)


def _run_separation(context: _DemoContext) -> None:
    print_message("\nSeparating a mixture of two of the speakers, without their names:\n")
    names = list(context.utterances)[:2]
    utterances = {name: context.utterances[name][index] for index, name in enumerate(names)}
    length = min(map(len, utterances.values()))
    references = {name: _SPEECH_RMS * speech[:length] / speech[:length].std() for name, speech in utterances.items()}
    mixture = np.sum(list(references.values()), 0)
    result = api.separate(
        mixture, RATE, context.library, count=2, closed_set=True, history=True, settings=context.settings
    )
    context.trace_writer.log_result("mixture", result)
    _write_audio(context.directory, "mixture.wav", mixture)
    rows = []
    for label, estimate in result.sources.items():
        _write_audio(context.directory, f"separated/{label}.wav", estimate)
        gains = [(_compute_si_sdr_gain(estimate, mixture, reference), name) for name, reference in references.items()]
        gain_db, true_name = max(gains)
        rows.append((true_name, label, gain_db))
    print_table(("truth", "result", "SI-SDR gain (dB)"), rows)


def _run_conversation(context: _DemoContext) -> None:
    *enrolled_names, unknown_name = context.library.names
    print_message(f"\nA conversation of all three in noise, with {unknown_name} left out of the library:\n")
    generator = np.random.default_rng(context.settings.seed)
    speech = {name: np.concatenate(utterances) for name, utterances in context.utterances.items()}
    conversation = simulate_conversation(speech, generator, _CONVERSATION_SECONDS, _CONVERSATION_OVERLAP)
    clean = _SPEECH_RMS * np.sum(list(conversation.tracks.values()), 0)
    noisy = _add_white_noise(clean, _CONVERSATION_SNR_DB, generator)
    library = Library({name: context.library[name] for name in enrolled_names})
    result = api.separate(noisy, RATE, library, history=True, settings=context.settings)

    context.trace_writer.log_result("conversation", result)
    _write_audio(context.directory, "conversation.wav", noisy)
    for label, track in result.sources.items():
        _write_audio(context.directory, f"conversation/{label}.wav", track)
    timeline_path = context.directory.make_temporary_path()
    save_timeline(timeline_path, result.turns, "conversation.wav")
    _commit_file(context.directory, "conversation.png", timeline_path)

    errors, labels = compute_diarization_errors(
        estimate=result.turns, reference=conversation.turns, enrolled=enrolled_names, collar=_COLLAR_SECONDS
    )
    talk_time = compute_talk_time(result.turns)
    rows = []
    for true_name, label in sorted(labels.items()):
        gain_db = _compute_si_sdr_gain(result.sources[label], noisy, conversation.tracks[true_name])
        rows.append((true_name, label, talk_time[label], gain_db))
    print_table(("truth", "result", "talk time (s)", "SI-SDR gain (dB)"), rows)
    print_message(
        f"\nMissed speech, false alarms and speaker errors total {errors.rate:.0%}; conversation.png shows the turns."
    )


def _add_white_noise(clean: Samples, snr_db: float, generator: np.random.Generator) -> Samples:
    noise = generator.standard_normal(len(clean), np.float32)
    return clean + noise * clean.std() * 10 ** (-snr_db / 20)


def _compute_si_sdr_gain(estimate: Samples, mixture: Samples, reference: Samples) -> float:
    signals = torch.from_numpy(np.stack([estimate, mixture]))
    estimate_db, mixture_db = si_sdr(estimate=signals, reference=torch.from_numpy(reference))
    return float(estimate_db - mixture_db)


def _write_audio(directory: OutputDirectory, name: str, audio: Samples) -> None:
    temporary_path = directory.make_temporary_path()
    writer = AudioWriter(temporary_path, RATE, 1)
    writer.write(audio[None])
    writer.close()
    _commit_file(directory, name, temporary_path)


def _commit_file(directory: OutputDirectory, name: str, temporary_path: Path) -> None:
    directory.require_writable([name])
    directory.commit_files({name: temporary_path})
