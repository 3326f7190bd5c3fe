"""The first thing to run on a machine with GPUs. docs/gpu_smoke.md describes it.

  ci/gpu_smoke                                  tests a packed folder's wheel, or builds the CUDA tarball and tests that
  ci/gpu_smoke apptainer run --nv dalle2.sif    tests whatever that command runs as `dalle2`
  ci/gpu_smoke --parts=1,sampling               runs only those parts

It exits with 0 if checks passed and none failed, with 3 after a rehearsal in which none failed, and otherwise with 1.
"""

import argparse
import dataclasses
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from smoke import installation, parts
from smoke.commands import ROOT, Commands, Failed, NotRun
from smoke.session import Session, Target
from smoke.table import FAILED, NOT_RUN, Row, Table

# Killing a command and removing its files takes a little more, and the part still ends within eight minutes.
PART_SECONDS = 465


def parse_options() -> argparse.Namespace:
    listing = [f"  {number:2} {part.name:18} {part.summary}" for number, part in enumerate(parts.PARTS, 1)]
    parser = argparse.ArgumentParser(
        prog="ci/gpu_smoke",
        description=__doc__,
        epilog="\n".join(["parts:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--parts", default=f"1-{len(parts.PARTS)}", help="names, numbers or ranges, between commas (default: all)")
    add("--out", type=Path, default=Path("runs/gpu_smoke"), help="for the log and the table (default: %(default)s)")
    add("--part_seconds", type=float, default=PART_SECONDS, help="the time limit of a part (default: %(default)s)")
    add("--pictures", type=Path, help="a folder of tar shards with captions (default: the packed ones, or shapes)")
    add("--peer_python", help="a Python that has DALLE2-pytorch (default: the packed or the pinned one)")
    stand_in = parser.add_argument_group("rehearsals, which never pass").add_mutually_exclusive_group()
    stand_in.add_argument("--cpu", action="store_true", help="the CPU stands in for the GPU")
    stand_in.add_argument("--null_gpu", type=Path, metavar="LIBRARY", help="libnull_gpu.so stands in for it")
    add("--full_size", action="store_true", help="in a rehearsal, use the full-size models")
    add("dalle2", nargs=argparse.REMAINDER, metavar="COMMAND...", help="the command that stands for `dalle2`")
    options = parser.parse_args()
    try:
        options.parts = parts.select(options.parts)
    except ValueError as error:
        parser.error(str(error))
    if options.null_gpu and not options.null_gpu.is_file():
        parser.error(f"--null_gpu: there is no file {options.null_gpu}.")
    if options.pictures and not any(options.pictures.glob("*.tar*")):
        parser.error(f"--pictures: {options.pictures} has no tar shards. `dalle2 convert shards` writes them.")
    if options.pictures is None and installation.PICTURES.exists():
        options.pictures = installation.PICTURES
    return options


def make_target(options: argparse.Namespace, work: Path) -> Target:
    target = Target(
        dalle2=options.dalle2 or installation.default_dalle2(work),
        device="cpu" if options.cpu else "null_gpu" if options.null_gpu else "gpu",
        null_gpu_library=options.null_gpu and options.null_gpu.resolve(),
        scaled_down=bool(options.cpu or options.null_gpu) and not options.full_size,
        pictures=options.pictures,
        peer_python=[options.peer_python] if options.peer_python else [],
    )
    if options.peer_python or not installation.PACKED.exists():
        return target
    packages = installation.unpack_peer(work / "peer")
    return dataclasses.replace(target, peer_python=[sys.executable], peer_packages=packages)


def make_table(options: argparse.Namespace, target: Target) -> Table:
    rehearsal = {"gpu": "", "cpu": "with the CPU standing in for the GPU", "null_gpu": "on the null GPU"}[target.device]
    notes = [
        f"It started at {time.strftime('%Y-%m-%d %H:%M %Z')}, and tests `{shlex.join(target.dalle2)}`.",
        f"The pictures are {target.pictures or 'the built-in shapes'}.",
    ]
    if target.scaled_down:
        notes.append("Scaled-down models stand in for the full-size ones.")
    if target.compile_backend != "inductor":
        notes.append(f"torch.compile uses {target.compile_backend}, which makes no kernels.")
    if left_out := [part.name for part in parts.PARTS if part not in options.parts]:
        notes.append(f"These parts were not selected: {', '.join(left_out)}.")
    return Table(options.out / "table.md", rehearsal, notes)


def run_part(part: parts.Part, session: Session, table: Table, seconds: float) -> None:
    log = session.commands.log

    def say(line: str) -> None:
        for file in sys.stdout, log:
            print(line, file=file, flush=True)

    title = f"{parts.PARTS.index(part) + 1} {part.name}"
    say(f"== Part {title}: {part.summary}")
    begun = time.monotonic()
    session.commands.deadline = begun + seconds
    for name, check in part.checks(session):
        print(f"-- {name}", file=log, flush=True)
        start = time.monotonic()
        try:
            result, finding = table.success, check()
        except NotRun as reason:
            result, finding = NOT_RUN, str(reason)
        except Failed as reason:
            result, finding = FAILED, str(reason)
        except Exception as error:  # Such as output that cannot be parsed. The other checks still run.
            traceback.print_exc(file=log)
            result, finding = FAILED, f"{error!r}. The log has the traceback."
        table.add(Row(title, name, result, time.monotonic() - start, finding))
        say(f"{result:9}  {name}. {finding}")
    say(f"== Part {title} took {time.monotonic() - begun:.0f} s.")


def main() -> int:
    options = parse_options()
    # The commands have process groups of their own, and are killed while the stack unwinds.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    options.out.mkdir(parents=True, exist_ok=True)
    for earlier in "table.md", "samples.png":
        (options.out / earlier).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu_smoke.") as work, (options.out / "log.txt").open("w") as log:
        try:
            target = make_target(options, Path(work))
            # If dalle2 cannot start, it says why here, once and in full.
            subprocess.run([*target.dalle2, "--version"], cwd=ROOT, check=True)
        except (subprocess.CalledProcessError, OSError) as error:
            print(f"dalle2 could not be installed or started: {error}", file=log)
            sys.exit(f"dalle2 could not be installed or started: {error}")
        table = make_table(options, target)
        session = Session(target, Commands(log), Path(work), options.out)
        for part in options.parts:
            if part.needs_peer and not session.target.peer_python:
                python = installation.pinned_peer_python(on_cpu=options.cpu)
                session.target = dataclasses.replace(target, peer_python=python)
            run_part(part, session, table, options.part_seconds)
        last_line, status = table.finish()
        print(last_line, file=log)
    print(f"The table and the log are in {options.out}.\n{last_line}")
    return status


if __name__ == "__main__":
    sys.exit(main())
