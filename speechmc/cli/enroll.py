"""`speechmc enroll`."""

from argparse import Namespace
from collections.abc import Sequence

from speechmc.audio.find import find_speaker_files
from speechmc.batching.device import resolve_device
from speechmc.cli.terminal import format_value, print_message, print_table, print_warning, show_progress
from speechmc.config.compose import compose_settings
from speechmc.config.settings import Settings
from speechmc.dsp.stft import RATE
from speechmc.engine.enrollment import EnrollmentBuffer, add_speakers, merge_enrollment
from speechmc.engine.enrollment_validation import CLIP_SECONDS, validate_enrollment
from speechmc.errors import AudioError, SettingsError
from speechmc.files import normalize_name
from speechmc.library import Library, Speaker
from speechmc.library.library import is_guest_label
from speechmc.pipeline.enrollment import (
    EnrollmentSource,
    make_file_sources,
    make_segment_sources,
    read_enrollment_sources,
)
from speechmc.pipeline.inputs import find_inputs
from speechmc.pipeline.labels import read_labels
from speechmc.speakers.pretrained import get_enrolled_encoder_name, open_encoder

_READING_PROGRESS = 0.5  # the fraction of the progress bar for reading the files; the rest is for fitting the models
_ENCODER_ADVICE = """\
That is within the enrollment session. In another session, in noise, about 57% of 2 s clips are identified, and
81% with a pretrained encoder, at about a third of the speed. To add one, enroll again with encoder=wespeaker."""


def run_command(arguments: Namespace) -> int:
    """Add the speakers in `arguments.inputs` to the library. Return 1 if any file or speaker failed, else 0."""
    settings = compose_settings(arguments.overrides)
    device = resolve_device(settings.device)
    sources_by_speaker = _find_labelled_sources(arguments) if arguments.rttm else _find_sources(arguments)
    open_encoder(settings.encoder, Library(), device)  # rejects an invalid encoder before any work
    errors: list[str] = []
    changes: list[str] = []
    with Library.editing(arguments.library) as library, show_progress("Enrolling") as set_progress:
        speakers = {}
        for completed_count, (name, sources) in enumerate(sources_by_speaker.items(), 1):
            existing = library[name] if name in library else None
            try:
                buffer = read_enrollment_sources(sources, device, errors.append, print_warning)
                speakers[name] = merge_enrollment(name, buffer, None if arguments.replace else existing)
                changes.append(_describe_change(name, buffer, existing, is_replaced=arguments.replace))
            except AudioError as error:
                errors.append(str(error))
            set_progress(_READING_PROGRESS * completed_count / len(sources_by_speaker))
        _report_errors(errors, has_speakers=bool(speakers))
        add_speakers(library, speakers, settings)
    _print_validation(library, list(speakers), settings)
    noun = "speaker" if len(library) == 1 else "speakers"
    print_message("\n".join(["", *changes, f"{arguments.library} contains {len(library)} {noun}."]))
    return 1 if errors else 0


def _find_labelled_sources(arguments: Namespace) -> dict[str, list[EnrollmentSource]]:
    """Return the sources of the names in `arguments.rttm` to enroll, and warn of each name that is skipped.

    Labels are usually this program's output with a few edits. An enrolled name in them may be an unchecked
    misidentification, so it is skipped unless the user asks to change enrolled speakers.
    """
    inputs = find_inputs(arguments.inputs)
    file_id = inputs[0].name if len(inputs) == 1 else arguments.rttm.stem
    library = Library.load(arguments.library) if arguments.library.exists() else Library()
    segments = read_labels(arguments.rttm, file_id, library.names)
    sources_by_speaker = {}
    for name, sources in make_segment_sources(inputs, segments).items():
        if is_guest_label(name):
            print_warning(f"skipped {name}; to enroll this speaker, replace the label with a name")
        elif name in library and not (arguments.extend or arguments.replace):
            print_warning(f"skipped {name}, who is already enrolled; to add their labelled speech, pass --extend")
        else:
            sources_by_speaker[name] = sources
    if not sources_by_speaker:
        raise SettingsError(f"{arguments.rttm} names no new speaker, so the library is unchanged")
    return sources_by_speaker


def _find_sources(arguments: Namespace) -> dict[str, list[EnrollmentSource]]:
    if arguments.name is not None:
        return make_file_sources({arguments.name: [item.path for item in find_inputs(arguments.inputs)]})
    sources_by_speaker: dict[str, list[EnrollmentSource]] = {}
    for path in arguments.inputs:
        if path.is_file():
            raise SettingsError(f"{path} is a file; specify its speakers with --name or --rttm")
        for name, sources in make_file_sources(find_speaker_files(path)).items():
            sources_by_speaker.setdefault(normalize_name(name), []).extend(sources)
    return sources_by_speaker


def _describe_change(name: str, buffer: EnrollmentBuffer, existing: Speaker | None, *, is_replaced: bool) -> str:
    """Return a sentence that states how much speech of `buffer` the speaker `name` received."""
    stored_digests = existing.digests if existing and not is_replaced else []
    seconds = sum(len(speech) for digest, speech in buffer.segments.items() if digest not in stored_digests) / RATE
    printable_name = format_value(name)
    if existing is None:
        return f"Enrolled {printable_name} with {seconds:.1f} s of speech."
    if is_replaced:
        return f"Replaced the speech of {printable_name} with {seconds:.1f} s."
    return f"Added {seconds:.1f} s of speech to {printable_name}."


def _report_errors(errors: Sequence[str], *, has_speakers: bool) -> None:
    """Print `errors` as warnings. If no speaker can be enrolled, the last one is raised instead."""
    for message in errors if has_speakers else errors[:-1]:
        print_warning(message)
    if not has_speakers:
        raise AudioError(errors[-1])


def _print_validation(library: Library, names: Sequence[str], settings: Settings) -> None:
    report = validate_enrollment(library, names, settings)
    rows = []
    for name in map(library.get_stored_name, names):
        score = report.scores.get(name)
        recognized = f"{score.correct_count} of {score.clip_count}" if score else None
        confused_with = ", ".join(score.confused_with) if score else ""
        rows.append((name, library[name].seconds, recognized, confused_with))
    print_table(("speaker", "seconds", "recognized", "confused with"), rows)

    for name in report.mixed_enrollments:
        print_warning(f"warning: {name} sounds like two speakers; if so, enroll each separately, with --replace")
    for first, second in report.duplicate_pairs:
        print_warning(
            f"warning: {first} and {second} sound like one speaker; if so, remove one with `speechmc speakers`"
        )

    clip_count = sum(score.clip_count for score in report.scores.values())
    correct_count = sum(score.correct_count for score in report.scores.values())
    if clip_count:
        accuracy = correct_count / clip_count
        print_message(
            f"\n{correct_count} of {clip_count} held-out {CLIP_SECONDS} s clips were recognized ({accuracy:.0%})."
        )
        if not get_enrolled_encoder_name(library):
            print_message(_ENCODER_ADVICE)
