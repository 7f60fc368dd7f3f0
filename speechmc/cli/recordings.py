"""`speechmc identify`, `speechmc enhance` and `speechmc separate` on files."""

import shlex
from argparse import Namespace
from collections.abc import Mapping, Sequence

from speechmc.cli.arguments import get_speaker_names
from speechmc.cli.terminal import format_value, print_message, print_table, print_warning, show_progress
from speechmc.config.compose import compose_settings
from speechmc.config.settings import Settings
from speechmc.errors import SettingsError
from speechmc.files import normalize_name
from speechmc.library import Library
from speechmc.library.library import is_guest_label
from speechmc.pipeline.edited_labels import read_input_turns
from speechmc.pipeline.guest_samples import is_guest_sample
from speechmc.pipeline.inputs import Input, find_inputs
from speechmc.pipeline.output_directory import LABEL_DIRECTORY, TRACE_DIRECTORY, JournalEntry, OutputDirectory, Row
from speechmc.pipeline.processes import join_process_group
from speechmc.pipeline.runner import process_files
from speechmc.pipeline.speaker_tables import read_pairs, read_priors
from speechmc.pipeline.tasks import RESULT_COLUMNS, SpeakerOptions, Task
from speechmc.results import Turn
from speechmc.speakers.pretrained import get_enrolled_encoder_name

_MAX_PRINTED_INPUTS = 3  # in a suggested command


def run_command(arguments: Namespace) -> int:
    """Process `arguments.inputs` and print the results. The main process returns 1 if any file failed, else 0."""
    settings = compose_settings(arguments.overrides)
    if arguments.trace and not arguments.out:
        raise SettingsError("--trace needs an output directory; pass -o")
    library = open_library(arguments, settings)
    with join_process_group() as processes:
        directory = OutputDirectory(arguments.out, processes) if arguments.out else None
        inputs = find_inputs(
            arguments.inputs, lambda path: is_guest_sample(path) or bool(directory and directory.is_output(path))
        )
        task = Task(arguments.command, library, settings, _read_speaker_options(arguments, inputs, library))
        with show_progress(arguments.command.capitalize(), enabled=processes.is_main) as set_progress:
            run = process_files(task, inputs, directory, processes, trace=arguments.trace, on_progress=set_progress)
    if not processes.is_main:
        return 0

    rows = [entry["row"] for entry in run.entries]
    _print_results(task, run.entries)
    _print_problems(rows)
    if arguments.rttm and not all(row["error"] for row in rows):
        print_message(f"\nThe tracks are in {format_value(arguments.out)}, in a directory for each input.")
    if run.reused_count:
        print_message(f"\nReused {run.reused_count} of {len(rows)} results from an earlier run in {arguments.out}.")
    if arguments.command == "identify":
        _print_next_step(arguments, run.entries)
    if arguments.trace:
        print_message(f"\nTo see the traces: tensorboard --logdir {arguments.out / TRACE_DIRECTORY}")
    return 1 if any(row["error"] for row in rows) else 0


def open_library(arguments: Namespace, settings: Settings) -> Library:
    """Load `arguments.library`, or return an empty library. Warn if `settings` omits the library's encoder."""
    if not arguments.library:
        if arguments.speaker or arguments.speakers or arguments.prior or arguments.pairs or arguments.closed_set:
            raise SettingsError("--speaker, --speakers, --pairs, --prior and --closed-set need a library; pass -l")
        return Library()
    library = Library.load(arguments.library)
    if settings.encoder is None and get_enrolled_encoder_name(library) == "file":
        print_warning(
            "this library was enrolled with an encoder that is not in use; pass encoder=FILE.onnx, or encoder=none"
        )
    return library


def _read_speaker_options(arguments: Namespace, inputs: Sequence[Input], library: Library) -> SpeakerOptions:
    turns = read_input_turns(arguments.rttm, inputs, library.names, print_warning) if arguments.rttm else {}
    return SpeakerOptions(
        closed_set=arguments.closed_set,
        speaker_count=arguments.count,
        speakers=[library.get_stored_name(name) for name in get_speaker_names(arguments)],
        pairs=read_pairs(arguments.pairs, inputs, library, print_warning) if arguments.pairs else {},
        priors=read_priors(arguments.prior, inputs, library, print_warning) if arguments.prior else {},
        only_speaker=None if arguments.only is None else _resolve_label(arguments.only, library, turns),
        turns=turns,
        label_path=arguments.rttm,
    )


def _resolve_label(label: str, library: Library, turns: Mapping[str, Sequence[Turn]]) -> str:
    """Return `label` as `turns` spell it, or unchanged if it is a guest's, or else as `library` spells it."""
    labelled_names = sorted({turn.speaker for file_turns in turns.values() for turn in file_turns})
    if normalize_name(label) in labelled_names:
        return normalize_name(label)
    if labelled_names and label not in library:
        raise SettingsError(f"--only {label} is not a speaker of the labels, which have {', '.join(labelled_names)}")
    if is_guest_label(label) and label not in library:
        return label
    return library.get_stored_name(label)


def _print_results(task: Task, entries: Sequence[JournalEntry]) -> None:
    """Print the columns before "error", and "speakers" if any input has more speakers than those columns show."""
    all_columns = RESULT_COLUMNS[task.command]
    columns = list(all_columns[: all_columns.index("error")])
    speaker_column_count = 2 if task.command == "separate" else 1
    if task.command == "identify" and not task.library:
        columns = ["file", "snr_db"]
        speaker_column_count = 0
    speaker_sets = [{Turn(*fields).speaker for fields in entry["turns"]} for entry in entries]
    if any(len(speakers) > speaker_column_count for speakers in speaker_sets):
        columns.append("speakers")
    rows = [entry["row"] for entry in entries]
    successful_rows = [[row.get(column) for column in columns] for row in rows if not row["error"]]
    if successful_rows:
        print_table(columns, successful_rows)


def _print_next_step(arguments: Namespace, entries: Sequence[JournalEntry]) -> None:
    """Say how to get the turns of `identify` if there is no library, or how to name the guests if they have samples."""
    if not arguments.out:
        if not arguments.library:
            print_message("\nPass -o DIRECTORY for the turns, a timeline and a sample of each speaker.")
        return
    root = arguments.out.absolute()
    if not any(is_guest_sample(root / name) for entry in entries for name in entry["outputs"]):
        return
    rttm_path = arguments.out / "speakers.rttm"
    library_options = ["-l", arguments.library] if arguments.library else []
    words = ["speechmc", "separate", *arguments.inputs, *library_options, "--rttm", rttm_path, "-o", "tracks"]
    if len(arguments.inputs) > _MAX_PRINTED_INPUTS:
        words[2 : 2 + len(arguments.inputs)] = ["INPUT..."]
    print_message(f"\nThe timeline and a sample of each guest are in {format_value(arguments.out / LABEL_DIRECTORY)}.")
    if len(entries) > 1:
        print_message("Guests are numbered within each recording, so guest-1 of two files may be different people.")
    print_message(f"To name, merge or move speakers, edit {format_value(rttm_path)}. Then, for a track per speaker:")
    print_message(f"  {format_value(shlex.join(map(str, words)))}")


def _print_problems(rows: Sequence[Row]) -> None:
    for row in rows:
        if row["error"]:
            print_warning(f"{row['file']}: {row['error']}")
        elif row.get("warning"):
            print_warning(f"{row['file']}: warning: {row['warning']}")
