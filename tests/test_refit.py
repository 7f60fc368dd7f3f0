"""The command that refits every bundled model. tests/test_scripts.py runs its stages."""

import argparse
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"


class ArgumentsParsedError(Exception):
    """Stops a script once it has accepted its command line."""


@pytest.fixture
def run_refit(monkeypatch, tmp_path):
    """Run refit.py without executing its stages. Return their commands, and its exit message or status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(SCRIPTS)
    Path("encoder.onnx").touch()

    def run_with_options(*options, failing_script=None):
        commands = []

        def record_command(command, check):
            commands.append(command)
            return subprocess.CompletedProcess(command, int(Path(command[1]).name == failing_script))

        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", record_command)
            patch.setattr(sys, "argv", ["refit.py", "corpus", "--encoder", "encoder.onnx", *options])
            try:
                runpy.run_path(str(SCRIPTS / "refit.py"), run_name="__main__")
            except SystemExit as error:
                return commands, error.code
        return commands, None

    return run_with_options


def test_refit_resumes_at_the_stage_that_failed(run_refit):
    first_commands, message = run_refit(failing_script="fit_embedder.py")
    assert "embedder failed" in message
    second_commands, message = run_refit()
    assert message is None
    assert second_commands[0] == first_commands[-1]
    assert run_refit() == ([], None)


def test_refit_refuses_other_options_for_a_finished_stage(run_refit):
    commands, _ = run_refit("--refiner=--steps 5")
    assert [command[-2:] for command in commands].count(["--steps", "5"]) == 1
    assert run_refit("--refiner=--steps 6") == ([], 2)


def test_every_stage_accepts_its_command(run_refit, monkeypatch):
    commands, _ = run_refit()
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse_args(parser)
        raise ArgumentsParsedError

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    for _, script, *arguments in commands:
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        with pytest.raises(ArgumentsParsedError):
            runpy.run_path(script, run_name="__main__")
