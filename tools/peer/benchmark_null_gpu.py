"""Counts what a training step in bf16 asks of a GPU, for us and for DALLE2-pytorch, on the null GPU.

Run it as `tools/benchmark --null_gpu`. Both sides use the libraries of PyPI's torch: we from the wheel, and the peer
from the same virtual environment. Nothing is timed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[2] / "ci"))
sys.path.append(str(Path(__file__).resolve().parents[1] / "null_gpu"))

import report
from smoke.benchmark_cases import CASES, Case, our_arguments
from smoke.commands import ROOT, Commands, Failed, require
from smoke.installation import install_wheel
from smoke.peer import started_peer
from smoke.session import Session, Target

# A step's counts are the difference of two runs, over this many steps. Both sides update their EMA at every tenth.
WARM_UP, STEPS = 2, 10


class Step(NamedTuple):
    operations: float
    host_waits: float
    peak_mib: float


def step_between(earlier: Path, later: Path) -> Step:
    before, after = report.read(earlier), report.read(later)
    operations = (report.operations(after) - report.operations(before)) / STEPS
    require(operations > 0, "The null GPU counted nothing.")
    return Step(operations, (report.host_waits(after) - report.host_waits(before)) / STEPS, report.peak_mib(after))


def count_ours(session: Session, arguments: list[str]) -> Step:
    reports = []
    for steps in WARM_UP, WARM_UP + STEPS:
        folder, prefix = session.new_path(), session.new_path(".report")
        # The report is written at the exit, so the run cannot be killed before its checkpoint.
        variables = {"NULL_GPU_REPORT": str(prefix)}
        session.train_in(folder, *arguments, f"--max_steps={steps}", variables=variables, limit=float("inf"))
        shutil.rmtree(folder)
        (written,) = prefix.parent.glob(f"{prefix.name}.*")
        reports.append(written)
    return step_between(*reports)


def compare(session: Session, case: Case) -> tuple[Step, Step, str]:
    """Returns our step, the peer's, and a summary of the peer."""
    arguments = our_arguments(session, case)
    earlier, later = session.new_path(), session.new_path()
    with started_peer(session, case) as peer:
        summary = peer.check_model(session.dry_run(*arguments).parameters())
        # Checking the model took one step.
        peer.call("report_after", steps=WARM_UP - 1, path=str(earlier))
        peer.call("report_after", steps=STEPS, path=str(later))
    return count_ours(session, arguments), step_between(earlier, later), summary


def print_table(results: dict[str, tuple[Step, Step, str]]) -> None:
    (summary,) = {summary for _, _, summary in results.values()}
    print(f"The mean of {STEPS} steps in bf16. The peer is {summary}, in eager mode.\n")
    print("| Case | Batch | Operations: dalle2 | peer | Host waits: dalle2 | peer | Peak MiB: dalle2 | peer |")
    print("|---|---|---|---|---|---|---|---|")
    for name, (ours, theirs, _) in results.items():
        print(
            f"| {name} | {CASES[name].batch} | {ours.operations:,.0f} | {theirs.operations:,.0f} "
            f"| {ours.host_waits:.1f} | {theirs.host_waits:.1f} | {ours.peak_mib:,.0f} | {theirs.peak_mib:,.0f} |"
        )
    print("\nOperations are kernels, library calls and copies. Both sides read the loss at every step.")
    if any(CASES[name].kind == "prior" for name in results):
        print("dalle2's prior also runs a CLIP of one layer on its captions. Nothing else runs a CLIP.")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def built(target: str, pattern: str) -> Path:
    output_of("tools/bazel", "build", "--config=wheel", target)
    (file,) = (ROOT / "bazel-bin").glob(pattern)
    return file.resolve()


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    # A virtual environment's Python is a link, which must not be followed.
    return Path(text).absolute()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/benchmark --null_gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("cases", nargs="*", choices=list(CASES), help="default: all")
    parser.add_argument("--null_gpu", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--wheel", type=existing_file, help="default: it is built")
    parser.add_argument("--library", type=existing_file, help="libnull_gpu.so, for the wheel. Default: it is built")
    parser.add_argument("--python", type=existing_file, help="one with PyPI's torch. Default: tools/peer/pypi_env's")
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="a file for the commands and their output")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    python = str(options.python or output_of("tools/peer/pypi_env"))
    wheel = options.wheel or built("//containers:wheel", "containers/dalle2_trainer-*.whl")
    library = options.library or built("//tools/null_gpu", "tools/null_gpu/libnull_gpu.so")
    with tempfile.TemporaryDirectory() as folder, options.log.open("w") as log:
        work = Path(folder)
        output_of("tools/peer/install_minimal", python, work / "peer")
        dalle2 = install_wheel(python, wheel, work / "site")
        target = Target(dalle2, "null_gpu", library, peer_python=[python], peer_packages=work / "peer")
        session = Session(target, Commands(log), work, out=work)
        results = {}
        try:
            for name in options.cases or CASES:
                results[name] = compare(session, CASES[name])
                print(f"{name}: ours {results[name][0]}, the peer's {results[name][1]}", file=sys.stderr)
            print_table(results)
        except Failed as error:
            sys.exit(f"{error}\n--log=FILE keeps all the output.")


if __name__ == "__main__":
    main()
