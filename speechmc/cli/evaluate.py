"""`speechmc evaluate`: a Hydra application."""

import errno
import os
import secrets
import shlex
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from speechmc.cli.summaries import print_summary
from speechmc.cli.terminal import print_message, print_table, print_warning, show_progress
from speechmc.config.compose import (
    CONFIG_MODULE,
    DIRECTORY_KEYS,
    build_settings,
    quote_path_override,
    register_schemas,
    translate_hydra_errors,
)
from speechmc.config.evaluation import Evaluation
from speechmc.errors import SettingsError, SpeechMCError

_ERROR_FILE_NAME = "refused.txt"  # a multirun job writes its error here, since a launcher would print a traceback


class Multirun(Callback):
    """Records the directory of each completed multirun.

    Hydra turns an error in a callback into a warning, so `run_command` compares the jobs afterwards.
    """

    completed_directories: ClassVar[list[Path]] = []

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        """Record the sweep directory of `config`, on rank 0 only."""
        if int(os.environ.get("RANK", 0)) == 0:
            self.completed_directories.append(Path(config.hydra.sweep.dir))


class _JobError(BaseException):
    """Propagates a user error through Hydra, which would print additional lines for an `Exception`."""


def run_command(arguments: Namespace) -> int:
    """Run the sweep or multirun that `arguments.hydra_arguments` describes, and return the exit status."""
    register_schemas()
    user_arguments = arguments.hydra_arguments
    with _create_run_name() as run_name, translate_hydra_errors():
        quoted_arguments = [quote_path_override(argument) for argument in user_arguments]
        directory_overrides = {
            key: f"{key}=runs/{run_name}"
            for key in DIRECTORY_KEYS
            if not any(argument.startswith(f"{key}=") for argument in quoted_arguments)
        }
        try:
            _run_hydra(_insert_overrides(quoted_arguments, list(directory_overrides.values())))
        except KeyboardInterrupt:
            raise KeyboardInterrupt(
                f"to resume: {_format_resume_command(user_arguments, directory_overrides)}"
            ) from None
    while Multirun.completed_directories:
        _report_multirun(Multirun.completed_directories.pop())
    return 0


def run_job(config: DictConfig) -> None:
    """Run the Hydra job of `config`. A launcher may call this in another process or on another machine."""
    directory = Path(HydraConfig.get().runtime.output_dir)
    error_path = directory / _ERROR_FILE_NAME
    try:
        with translate_hydra_errors():
            settings = build_settings(config, Evaluation)
        error_path.unlink(missing_ok=True)
        with _suppress_write_errors_of_threads():
            run_and_report = _run_and_report_calibration if settings.task == "sbc" else _run_and_report_sweep
            run_and_report(settings, directory)
    except (SpeechMCError, OSError) as error:
        message = str(error)
        if _is_disk_full_error(error):
            message = f"the disk is full; free some space, and resume the sweep in {directory}"
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            with suppress(OSError):  # on a full disk, the error ends the multirun instead
                error_path.write_text(message, "utf-8", errors="backslashreplace")
                return
        with suppress(OSError):
            directory.rmdir()  # succeeds only if nothing was written
        raise _JobError(message) from error


def _is_disk_full_error(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def _suppress_write_errors_of_threads() -> Iterator[None]:
    """Print no traceback if a thread finds the disk full. TensorBoard's writer raises it again in the caller."""
    original_hook = threading.excepthook

    def handle_exception(arguments: threading.ExceptHookArgs) -> None:
        if not _is_disk_full_error(arguments.exc_value):
            original_hook(arguments)

    threading.excepthook = handle_exception
    try:
        yield
    finally:
        threading.excepthook = original_hook


def _insert_overrides(arguments: Sequence[str], overrides: Sequence[str]) -> list[str]:
    """Insert `overrides` before the first override in `arguments`, since Hydra requires them to be contiguous."""
    indices = (index for index, argument in enumerate(arguments) if "=" in argument and not argument.startswith("-"))
    first_index = next(indices, 0)
    return [*arguments[:first_index], *overrides, *arguments[first_index:]]


def _run_hydra(arguments: Sequence[str]) -> None:
    original_argv = sys.argv
    sys.argv = ["speechmc evaluate", *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise errors, which `main` prints in one line
    try:
        hydra.main(f"pkg://{CONFIG_MODULE}", "evaluate", version_base="1.3")(run_job)()
    except _JobError as error:
        raise SettingsError(*error.args) from None
    finally:
        sys.argv = original_argv


def _format_resume_command(arguments: Sequence[str], directory_overrides: dict[str, str]) -> str:
    """Return the command line of `arguments`, with the override that selects the same run directory again."""
    run_key, multirun_key = DIRECTORY_KEYS
    key = multirun_key if "-m" in arguments or "--multirun" in arguments else run_key
    command = ["speechmc", "evaluate", *arguments]
    if key in directory_overrides:
        command.append(directory_overrides[key])
    return shlex.join(command)


def _report_multirun(directory: Path) -> None:
    from speechmc.cli.compare import report_comparison
    from speechmc.evaluation.sbc import TABLE_NAME

    error_path = min(directory.glob(f"*/{_ERROR_FILE_NAME}"), default=None)
    if error_path is not None:
        raise SettingsError(f"{error_path.parent}: {error_path.read_text('utf-8')}")
    if any(directory.glob(f"*/{TABLE_NAME}")):  # calibrations have no trials to compare
        return
    print_message()
    report_comparison([directory], directory / "comparison")


def _run_and_report_sweep(settings: Evaluation, directory: Path) -> None:
    from speechmc.evaluation.sweep import run_sweep
    from speechmc.pipeline.processes import join_process_group

    with join_process_group() as processes:
        if processes.is_main:
            print_message(f"To watch: tensorboard --logdir {directory}")
        with show_progress("Evaluating", enabled=processes.is_main) as set_progress:
            summary_rows = run_sweep(settings, directory, processes, set_progress, print_warning)
    if processes.is_main:
        print_summary(summary_rows)
        print_message(f"\nsummary.csv, trials.csv and figures/ are in {directory}")


def _run_and_report_calibration(settings: Evaluation, directory: Path) -> None:
    from speechmc.evaluation import sbc

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise SettingsError("task=sbc runs in one process; start it without torchrun")
    print_message(f"To watch: tensorboard --logdir {directory}")
    with show_progress("Calibrating") as set_progress:
        rows = sbc.run_calibration(settings, directory, set_progress)
    print_table(sbc.COLUMNS, [[row[column] for column in sbc.COLUMNS] for row in rows], decimals=5)
    print_message(f"\n{sbc.TABLE_NAME}, ranks.csv and figures/ are in {directory}")


@contextmanager
def _create_run_name() -> Iterator[str]:
    """Yield a name that is unique among concurrent runs, and identical in all processes of one torchrun."""
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"
    if "LOCAL_RANK" not in os.environ:
        yield name
        return
    from speechmc.pipeline.processes import join_process_group

    with join_process_group() as processes:
        yield processes.all_gather(name)[0]
