"""Refit every bundled model in order, and write it to speechmc/data.

    python scripts/refit.py CORPUS --encoder FILE.onnx

Repeat the command to resume: finished stages are skipped, and a network continues from its checkpoint.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from training_data import make_parser

from speechmc.files import write_atomically


class Stage(NamedTuple):
    """One fitting script. It loads the bundled files that earlier stages wrote."""

    script: str
    trains_network: bool = False
    needs_encoder: bool = False


STAGES = {
    "generic": Stage("make_generic_prior.py"),
    "refiner": Stage("fit_refiner.py", trains_network=True),
    "embedder": Stage("fit_embedder.py", trains_network=True),
    "background": Stage("fit_background.py"),
    "calibration": Stage("fit_calibration.py", needs_encoder=True),
    "turns": Stage("fit_turns.py", needs_encoder=True),
    "filter": Stage("fit_filter.py", trains_network=True),
}


def make_command(name: str, arguments: argparse.Namespace) -> list[str]:
    """Return the command line of the stage `name`, given the `arguments` of this script."""
    stage = STAGES[name]
    command = [sys.executable, Path(__file__).with_name(stage.script), arguments.corpus, "--cache", arguments.cache]
    if stage.trains_network:
        command += ["--device", arguments.device, "--run", arguments.run / name]
    if stage.needs_encoder:
        command += ["--encoder", arguments.encoder]
    return [*map(str, command), *shlex.split(getattr(arguments, name))]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--encoder", type=Path, required=True, help="a pretrained speaker encoder, to fit its fusion")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="for the networks")
    parser.add_argument("--run", type=Path, default=Path("runs/refit"), help="keeps the checkpoints and the progress")
    for name, stage in STAGES.items():
        parser.add_argument(f"--{name}", default="", metavar="OPTIONS", help=f"passed to {stage.script}, in quotes")
    arguments = parser.parse_args()
    if not arguments.encoder.is_file():
        parser.error(f"--encoder {arguments.encoder} is not a file")

    for name in STAGES:
        options = getattr(arguments, name)
        marker_path = arguments.run / f"{name}.done"
        if marker_path.exists():
            if (used_options := marker_path.read_text()) != options:
                parser.error(f"{name} finished with --{name}={used_options!r}; repeat that, or use another --run")
            print(f"{name}: already finished", flush=True)
            continue
        command = make_command(name, arguments)
        print(f"{name}: {shlex.join(command)}", flush=True)
        if status := subprocess.run(command, check=False).returncode:
            sys.exit(f"{name} failed with status {status}; repeat the command to resume")
        with write_atomically(marker_path) as temporary_path:
            temporary_path.write_text(options)


if __name__ == "__main__":
    main()
