"""Counts what a training step in bf16 asks of a GPU, for us and for the Python originals, on the null GPU.

Run it as `tools/benchmark --null_gpu`. Both sides use the libraries of PyPI's torch: we from the wheel, and the peer
from the same virtual environment. Nothing is timed.
"""

import argparse
import math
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
from smoke.commands import ROOT, CommandFailed, Commands, Failed, require
from smoke.installation import install_wheel
from smoke.peer import started_peer
from smoke.runs import find
from smoke.session import Session, Target

# A step's counts are the difference of two runs, over this many steps. Both sides update their EMA at every tenth.
WARM_UP, STEPS = 2, 10
MOST_FILE_BYTES = 32 << 20


class Step(NamedTuple):
    operations: float
    host_waits: float
    peak_mib: float
    moved_bytes: int  # In a step that does not update the EMA.


def step_between(earlier: Path, later: Path, moved_bytes: int) -> Step:
    before, after = report.read(earlier), report.read(later)
    operations = (report.operations(after) - report.operations(before)) / STEPS
    require(operations > 0, "The null GPU counted nothing.")
    host_waits = (report.host_waits(after) - report.host_waits(before)) / STEPS
    return Step(operations, host_waits, report.peak_mib(after), moved_bytes)


def train_unsaved(session: Session, arguments: list[str], steps: int, **variables: str) -> str:
    """The report is written at the exit, so the run cannot be killed. It ends when its checkpoint meets the limit."""
    folder = session.new_path()
    try:
        return session.train_in(folder, *arguments, f"--max_steps={steps}", variables=variables, limit=math.inf).output
    except CommandFailed as error:
        if "File too large" not in error.output:
            raise
        return error.output
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def our_report(session: Session, arguments: list[str], steps: int) -> Path:
    prefix = session.new_path(".report")
    output = train_unsaved(session, arguments, steps, NULL_GPU_REPORT=str(prefix))
    require("plain form" not in output, "A kernel failed its check.")
    (written,) = prefix.parent.glob(f"{prefix.name}.*")
    return written


def count_ours(session: Session, arguments: list[str]) -> Step:
    profile = train_unsaved(session, [*arguments, "--flops_profiler"], WARM_UP)
    moved_bytes = int(find(r"and moves ([\d,]+) bytes", profile)[1].replace(",", ""))
    earlier, later = (our_report(session, arguments, steps) for steps in (WARM_UP, WARM_UP + STEPS))
    return step_between(earlier, later, moved_bytes)


def count_theirs(session: Session, case: Case, our_parameters: int, counter: Path) -> tuple[Step, str]:
    """Also returns a summary of the peer."""
    earlier, later = session.new_path(), session.new_path()
    with started_peer(session, case) as peer:
        summary = peer.check_model(our_parameters)
        # Checking the model took one step.
        peer.call("report_after", steps=WARM_UP - 1, path=str(earlier))
        peer.call("report_after", steps=STEPS, path=str(later))
        moved_bytes = peer.call("count_bytes", library=str(counter))["bytes"]
    return step_between(earlier, later, moved_bytes), summary


def compare(session: Session, case: Case, counter: Path) -> tuple[Step, Step, str]:
    """Returns our step, the peer's, and a summary of the peer."""
    arguments = our_arguments(session, case)
    theirs, summary = count_theirs(session, case, session.dry_run(*arguments).parameters(), counter)
    return count_ours(session, arguments), theirs, summary


def print_table(results: dict[str, tuple[Step, Step, str]]) -> None:
    print(f"The mean of {STEPS} steps in bf16. Each cell has ours, the peer's, and ours as a share of that.\n")
    print("| Case | Batch | Operations queued | GB moved outside products | Peak MiB | Host waits |")
    print("|---|---|---|---|---|---|")
    for name, (ours, theirs, _) in results.items():
        pairs = (
            (ours.operations, theirs.operations, ",.0f"),
            (ours.moved_bytes / 1e9, theirs.moved_bytes / 1e9, ",.2f"),
            (ours.peak_mib, theirs.peak_mib, ",.0f"),
        )
        cells = " | ".join(f"{one:{form}} / {other:{form}} = {one / other:.2f}" for one, other, form in pairs)
        print(f"| {name} | {CASES[name].batch} | {cells} | {ours.host_waits:.0f} / {theirs.host_waits:.0f} |")
    print("\nOperations are kernels, library calls and copies. Both sides read the loss at every step.")
    if any(CASES[name].kind == "prior" for name in results):
        print("dalle2's prior also runs a CLIP of one layer on its captions. Nothing else runs a CLIP.")
    for summary in dict.fromkeys(summary for _, _, summary in results.values()):
        print(f"A peer is {summary}, in eager mode.")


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
    counter = built("//tools/peer:libcount_bytes.so", "tools/peer/libcount_bytes.so")
    with tempfile.TemporaryDirectory() as folder, options.log.open("w") as log:
        work = Path(folder)
        output_of("tools/peer/install_minimal", python, work / "peer", "--all")
        dalle2 = ["prlimit", f"--fsize={MOST_FILE_BYTES}", *install_wheel(python, wheel, work / "site")]
        target = Target(dalle2, "null_gpu", library, peer_python=[python], peer_packages=work / "peer")
        session = Session(target, Commands(log), work, out=work)
        results = {}
        try:
            for name in options.cases or CASES:
                results[name] = compare(session, CASES[name], counter)
                print(f"{name}: ours {results[name][0]}, the peer's {results[name][1]}", file=sys.stderr)
            print_table(results)
        except Failed as error:
            sys.exit(f"{error}\n--log=FILE keeps all the output.")


if __name__ == "__main__":
    main()
