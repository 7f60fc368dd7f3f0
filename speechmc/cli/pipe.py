"""`speechmc enhance - -o -`: streaming enhancement from standard input to standard output."""

import sys
import threading
from argparse import Namespace
from contextlib import suppress
from queue import Queue

from speechmc.audio.read import read_standard_input
from speechmc.audio.stream import Chunk
from speechmc.audio.write import AudioWriter
from speechmc.cli.arguments import get_speaker_names
from speechmc.cli.recordings import open_library
from speechmc.cli.terminal import format_value, print_warning
from speechmc.config.compose import compose_settings
from speechmc.engine.stream import Stream, Update
from speechmc.errors import AudioError, SettingsError

_MAX_QUEUED_CHUNKS = 4096


class _InputReader:
    """Reads standard input in a thread, so that a recorder is not blocked while the models load."""

    def __init__(self) -> None:
        self._queue: Queue[Chunk | str | Exception | None] = Queue(_MAX_QUEUED_CHUNKS)  # a str is a warning
        threading.Thread(target=self._fill_queue, daemon=True).start()

    def read_chunk(self) -> Chunk | None:
        """Wait for the next chunk, and print any warning before it. Return None at the end of the input."""
        while isinstance(item := self._queue.get(), str):
            print_warning(f"standard input: warning: {item}")
        if isinstance(item, Exception):
            raise item
        return item

    def _fill_queue(self) -> None:
        try:
            for chunk in read_standard_input(self._queue.put):
                self._queue.put(chunk)
            self._queue.put(None)
        except AudioError as error:
            self._queue.put(AudioError(f"cannot read standard input as WAV: {error}"))
        except Exception as error:  # otherwise `read_chunk` would wait forever
            self._queue.put(error)


class _UpdateWriter:
    """Writes audio with `audio_writer` and, if `prints_speakers`, each change of speaker to standard error."""

    def __init__(self, audio_writer: AudioWriter, sample_rate: int, *, prints_speakers: bool) -> None:
        self._audio_writer = audio_writer
        self._sample_rate = sample_rate
        self._prints_speakers = prints_speakers
        self._sample_count = 0
        self._last_label: str | None = None

    def write_update(self, update: Update) -> None:
        """Write the audio of `update`, and print its speaker if that has changed."""
        self._audio_writer.write(update.audio.numpy())
        self._sample_count += update.audio.shape[1]
        label = update.speaker or "guest"
        if not self._prints_speakers or not update.speaking or label == self._last_label:
            return
        self._last_label = label
        line = f"{self._sample_count / self._sample_rate:8.2f} s  {format_value(label)}"
        if update.speaker:
            line += f"  {update.probability:.2f}"
        print(line, file=sys.stderr, flush=True)


def run_command(arguments: Namespace) -> int:
    """Enhance standard input until it ends or Ctrl-C is pressed, and return the exit status."""
    settings = compose_settings(arguments.overrides)
    if sys.stdin.isatty() or sys.stdout.isatty():
        raise SettingsError(
            "enhance - -o - needs a pipe on both sides, as in: arecord | speechmc enhance - -o - | aplay"
        )
    if settings.output_format == "flac" or arguments.trace or arguments.prior or arguments.count:
        raise SettingsError("a stream does not support output_format=flac, --trace, --prior or --count")
    library = open_library(arguments, settings)
    speaker_names = get_speaker_names(arguments)

    reader = _InputReader()
    chunk = reader.read_chunk()
    if chunk is None:
        raise AudioError("standard input has no samples")
    stream = Stream(
        chunk.sample_rate,
        library,
        closed_set=arguments.closed_set or bool(speaker_names),
        prior=dict.fromkeys(speaker_names, 1.0),
        settings=settings,
    )
    audio_writer = AudioWriter(None, chunk.sample_rate, len(chunk.samples), settings.output_format)
    update_writer = _UpdateWriter(audio_writer, chunk.sample_rate, prints_speakers=bool(library))
    try:
        with suppress(KeyboardInterrupt):
            while chunk is not None:
                update_writer.write_update(stream.push(chunk.samples))
                chunk = reader.read_chunk()
        update_writer.write_update(stream.flush())
    finally:
        audio_writer.close()
    return 0
