"""Command-line parsing. This module imports nothing heavy, so that `--help` is fast."""

import argparse
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from speechmc.errors import SettingsError

_OVERRIDE_PATTERN = re.compile(r"\+{0,2}[A-Za-z_][\w.@/]*=")
_OVERRIDE_HELP = (
    "Settings follow as Hydra overrides, such as: device=cuda seed=1 sampler.chains=8 max_attenuation_db=12"
)
_COMMAND_SUMMARIES = {
    "demo": "run enrollment, enhancement and separation on the bundled speech",
    "enroll": "enroll speakers from clean speech",
    "speakers": "list or remove enrolled speakers",
    "identify": "find who speaks when, and name the enrolled speakers",
    "enhance": "remove noise, and identify speakers",
    "separate": "write a denoised track for each speaker",
    "evaluate": "sweep SNRs, noises and methods over a corpus",
    "compare": "compare runs of evaluate",
}
_COMMANDS_WITHOUT_INPUTS = ("demo", "speakers")
_OPTION_DEFAULTS = dict.fromkeys(
    ("speaker", "speakers", "prior", "pairs", "rttm", "only")
)  # only some commands have these


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message} (see {self.prog} --help)")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse `argv`, which excludes the program name.

    Returns:
        The command's options, with `command`, `is_pipe`, `inputs` (the positional arguments that are paths) and
        `overrides` (the others). Hydra parses the arguments of `evaluate`, which are returned as `hydra_arguments`.
    """
    command = _parse_command(argv)
    if command == "evaluate":
        return argparse.Namespace(command=command, hydra_arguments=list(argv[1:]), is_pipe=False)

    parser = _build_parser(command)
    arguments = parser.parse_intermixed_args(argv[1:], argparse.Namespace(command=command, **_OPTION_DEFAULTS))
    names = arguments.speakers or []
    trailing_overrides = [name for name in names if _OVERRIDE_PATTERN.match(name)]  # consumed by --speakers
    positionals = [*arguments.positionals, *trailing_overrides]
    arguments.speakers = [name for name in names if name not in positionals]
    arguments.overrides = [value for value in positionals if _is_override(value)]
    arguments.inputs = [Path(value) for value in positionals if value not in arguments.overrides]
    if command in _COMMANDS_WITHOUT_INPUTS and arguments.inputs:
        parser.error(f"unrecognized argument: {arguments.inputs[0]}")
    if command not in _COMMANDS_WITHOUT_INPUTS and not arguments.inputs:
        parser.error("at least one input is required")

    if command == "separate" and arguments.rttm and (arguments.count is not None or arguments.closed_set):
        parser.error("--rttm states the speakers, so it cannot be combined with --count or --closed-set")

    reads_stdin = "-" in positionals
    writes_stdout = str(getattr(arguments, "out", "")) == "-"
    arguments.is_pipe = command == "enhance" and reads_stdin and writes_stdout and len(arguments.inputs) == 1
    if (reads_stdin or writes_stdout) and not arguments.is_pipe:
        parser.error("the only supported form of pipe is: speechmc enhance - -o -")
    return arguments


def get_speaker_names(arguments: argparse.Namespace) -> list[str]:
    """Return the names that `arguments` has in `--speaker` or `--speakers`."""
    return arguments.speakers if arguments.speaker is None else [arguments.speaker]


def _is_override(value: str) -> bool:
    return _OVERRIDE_PATTERN.match(value) is not None and not Path(value).exists()


def _parse_command(argv: Sequence[str]) -> str:
    listing = "\n".join(f"  {name:10}{summary}" for name, summary in _COMMAND_SUMMARIES.items())
    parser = _ArgumentParser(
        "speechmc",
        description="Monte Carlo speaker identification, speech enhancement and separation.",
        epilog=f"commands:\n{listing}\n\nStart with: speechmc demo",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"speechmc {version('speechmc')}")
    parser.add_argument("command", choices=_COMMAND_SUMMARIES, metavar="COMMAND", help="see below; each takes --help")
    return parser.parse_args(argv[:1] if argv else ["--help"]).command


def _build_parser(command: str) -> argparse.ArgumentParser:
    description = _COMMAND_SUMMARIES[command].capitalize() + "."
    parser = _ArgumentParser(f"speechmc {command}", description=description, epilog=_OVERRIDE_HELP)
    if command == "compare":
        _add_compare_options(parser)
    elif command == "demo":
        _add_demo_options(parser)
    elif command == "speakers":
        _add_speakers_options(parser)
    elif command == "enroll":
        _add_enroll_options(parser)
    else:
        _add_recording_options(parser, command)
    return parser


def _add_compare_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = None
    parser.add_argument("positionals", nargs="*", metavar="RUN", help="the directory of an evaluate run or multirun")
    parser.add_argument("-o", "--out", type=Path, required=True, help="the output directory")


def _add_demo_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("positionals", nargs="*", metavar="OVERRIDE", help="see below")
    parser.add_argument(
        "-o", "--out", type=Path, default=Path("runs/demo"), help="the output directory (default: %(default)s)"
    )


def _add_speakers_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("positionals", nargs="*", metavar="OVERRIDE", help="see below")
    parser.add_argument("-l", "--library", type=Path, required=True, help="the library file")
    parser.add_argument(
        "--remove", action="append", default=[], metavar="NAME", help="delete this speaker and their speech"
    )


def _add_input_options(parser: argparse.ArgumentParser, *, requires_library: bool) -> None:
    parser.add_argument(
        "positionals", nargs="*", metavar="INPUT", help="a file, or a directory to search; then any overrides"
    )
    parser.add_argument("-l", "--library", type=Path, required=requires_library, help="the library file")


def _add_enroll_options(parser: argparse.ArgumentParser) -> None:
    parser.description = "Enroll speakers from a directory with a subdirectory per speaker, or from labelled files."
    _add_input_options(parser, requires_library=True)
    labels = parser.add_mutually_exclusive_group()
    labels.add_argument("--name", help="the name of the only speaker in the inputs")
    labels.add_argument("--rttm", type=Path, metavar="FILE", help="speaker turns, as RTTM or Audacity labels")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--extend", action="store_true", help="with --rttm, also add speech to enrolled speakers")
    modes.add_argument("--replace", action="store_true", help="discard these speakers' existing enrollment speech")


def _add_recording_options(parser: argparse.ArgumentParser, command: str) -> None:
    _add_input_options(parser, requires_library=False)
    parser.add_argument("-o", "--out", type=Path, required=command != "identify", help="the output directory")
    parser.add_argument(
        "--trace", action="store_true", help="log traces, spectrograms and audio to TensorBoard under OUT"
    )
    identities = parser.add_mutually_exclusive_group()
    identities.add_argument("--speakers", nargs="+", metavar="NAME", help="the names of all speakers, if known")
    parser.add_argument("--count", type=int, metavar="N", help="the number of speakers, if known")
    parser.add_argument("--closed-set", action="store_true", help="exclude speakers who are not enrolled")
    if command == "separate":
        identities.add_argument("--pairs", type=Path, metavar="CSV", help="a table of file,speaker_a,speaker_b")
        identities.add_argument(
            "--rttm", type=Path, metavar="FILE", help="make the tracks from these turns: RTTM or Audacity labels"
        )
        parser.add_argument("--only", metavar="NAME", help="write only this speaker's track")
    else:
        identities.add_argument("--prior", type=Path, metavar="CSV", help="a table of file,speaker,probability")
    if command == "enhance":
        parser.description = "Remove noise, and identify speakers. With - as INPUT and OUT, stream WAV through a pipe."
        identities.add_argument("--speaker", metavar="NAME", help="the name of the only speaker, if known")
