"""CPU against GPU: every sampler and filter, diarization, whole sweeps and the peers, eager, compiled and replayed.

    python benchmarks/devices.py [--seconds 450] [--campplus CAMPPLUS.onnx]

It needs only the bundled corpus. With no GPU, it counts kernel launches and memory traffic instead of timing CUDA. The
most important cases run first, and devices.csv and devices.md in --out are rewritten after each. The exit status is 1
if a case fails or times out, or if the SI-SDR of a workload depends on the device or the mode.
"""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from common import describe_environment, make_parser
from device_suite.cases import METHODS, Case, Mode, list_cases
from device_suite.measurement import prepare_case
from device_suite.plots import write_plots
from device_suite.row import Row, Status
from device_suite.scheduler import Limits, run_cases
from device_suite.tables import format_row, write_csv, write_markdown
from device_suite.workloads import SCORED_FILE_COUNT

_MAX_SI_SDR_DIFFERENCE_DB = 1
_REPORTING_SECONDS = 5  # of the time budget, reserved for the plots


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/devices"), help="the output directory")
    parser.add_argument("--seconds", type=float, default=450, help="the time budget; cases beyond it are skipped")
    parser.add_argument("--timeout", type=float, default=60, help="for one case, in seconds")
    parser.add_argument("--long-timeout", type=float, default=240, help="for compiling or counting one case")
    parser.add_argument("--compile-workers", type=int, default=3, help="the number of cases that compile in parallel")
    parser.add_argument("--campplus", type=Path, help="the ONNX file of the peer CAM++")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--modes", nargs="+", choices=[str(mode) for mode in Mode], default=list(Mode))
    parser.add_argument("--only", choices=["cpu", "cuda", "counts"], help="run one kind of case")
    arguments = parser.parse_args()
    if arguments.only == "cuda" and not torch.cuda.is_available():
        parser.error("--only cuda needs a GPU, and torch finds none")
    if arguments.compile_workers < 1:
        parser.error(f"--compile-workers must be at least 1, got {arguments.compile_workers}")
    return arguments


def select_cases(arguments: argparse.Namespace) -> list[Case]:
    """Return the cases that the options --methods, --modes and --only of `arguments` select."""
    return [
        case
        for case in list_cases(has_gpu=torch.cuda.is_available() and arguments.only != "counts")
        if case.workload.method in arguments.methods
        and case.mode in arguments.modes
        and arguments.only in (None, "counts" if case.is_counted else case.device)
    ]


def find_disagreements(rows: Sequence[Row]) -> list[str]:
    """Return the workloads whose SI-SDR on the same files differs between any two of `rows`."""
    si_sdr_values = defaultdict(list)
    for row in rows:
        if row.si_sdr_db is not None:
            si_sdr_values[row.case.workload.name, min(row.case.size, SCORED_FILE_COUNT)].append(row.si_sdr_db)
    spreads = {key: torch.tensor(values).max() - min(values) for key, values in si_sdr_values.items()}
    return sorted({name for (name, _), spread in spreads.items() if not spread <= _MAX_SI_SDR_DIFFERENCE_DB})  # or NaN


def main() -> None:
    start_time = time.monotonic()
    arguments = parse_arguments()
    cases = select_cases(arguments)
    environment = describe_environment(arguments.threads)
    if torch.cuda.is_available():
        environment = f"{torch.cuda.get_device_name()}; {environment}"
    print(f"{environment}; {len(cases)} cases", flush=True)
    rows: list[Row] = []

    def record_row(row: Row) -> None:
        rows.append(row)
        rows.sort(key=lambda item: cases.index(item.case))
        write_csv(rows, arguments.out / "devices.csv")
        write_markdown(rows, environment, arguments.out / "devices.md")
        if row.status is not Status.SKIPPED:
            print(f"{time.monotonic() - start_time:4.0f} s  {format_row(row)}", flush=True)

    limits = Limits(
        total_seconds=arguments.seconds - _REPORTING_SECONDS - (time.monotonic() - start_time),
        case_timeout=arguments.timeout,
        long_timeout=arguments.long_timeout,
        compile_worker_count=arguments.compile_workers,
    )
    run_cases(cases, partial(prepare_case, arguments), limits, record_row)
    write_plots(rows, environment, arguments.out)
    statuses = [row.status for row in rows]
    print(", ".join(f"{statuses.count(status)} {status}" for status in Status), f"in {arguments.out}")
    if disagreements := find_disagreements(rows):
        sys.exit(f"the SI-SDR of {', '.join(disagreements)} varies by more than {_MAX_SI_SDR_DIFFERENCE_DB} dB")
    if Status.FAILED in statuses or Status.TIMED_OUT in statuses:
        sys.exit(1)


if __name__ == "__main__":
    main()
