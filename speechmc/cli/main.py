"""The entry point of the `speechmc` command."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module

from speechmc.cli.arguments import parse_arguments
from speechmc.errors import SpeechMCError

_EXIT_USAGE_ERROR = 2
_EXIT_INTERRUPTED = 130  # 128 + SIGINT, as in shells


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, which defaults to `sys.argv[1:]`.

    Returns:
        The exit status: 0 if every file succeeded, 1 if some failed, 2 for a usage error, and 130 after Ctrl-C.
    """
    try:
        arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
        module = import_module(f"speechmc.cli.{_get_module_name(arguments)}")  # deferred, so --help imports no torch
        return module.run_command(arguments)
    except BrokenPipeError:  # the reader of an audio stream has exited
        sys.stdout = sys.stderr
        return 0
    except (SpeechMCError, OSError) as error:
        message = " ".join(str(error).splitlines())
        print(f"speechmc: error: {message}", file=sys.stderr)
        return _EXIT_USAGE_ERROR
    except KeyboardInterrupt as interrupt:
        advice = interrupt.args[0] if interrupt.args else "run the same command to resume"
        print(f"speechmc: interrupted; {advice}", file=sys.stderr)
        return _EXIT_INTERRUPTED


def _get_module_name(arguments: Namespace) -> str:
    if arguments.is_pipe:
        return "pipe"
    if arguments.command in ("identify", "enhance", "separate"):
        return "recordings"
    return arguments.command
