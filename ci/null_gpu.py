"""Runs the shipped CUDA builds on the null GPU. Run it as ci/null_gpu. docs/gpu.md says what that can show."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The null GPU's own report.py.
sys.path.append(str(Path(__file__).resolve().parent.parent / "tools/null_gpu"))

from null_suite import coverage, faults, memory, step_costs
from null_suite.runner import Runner
from smoke.commands import CommandFailed, Failed

PARTS = {
    "layouts": coverage.layout_checks,
    "commands": coverage.command_checks,
    "costs": step_costs.checks,
    "faults": faults.checks,
    "memory": memory.checks,
}


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def install(build: str, folder: Path) -> tuple[list[str], Path]:
    """Builds a package and unpacks it as a user would. Returns its `dalle2` command, and the null GPU."""
    package = "//containers:tarball" if build == "cuda" else "//containers:wheel"
    output_of("tools/bazel", "build", f"--config={build}", package, "//tools/null_gpu")
    library = Path(shutil.copy("bazel-bin/tools/null_gpu/libnull_gpu.so", folder))
    if build == "cuda":
        output_of("tar", "--zstd", "-xf", "bazel-bin/containers/dalle2.tar.zst", "-C", folder)
        return [str(folder / "dalle2/bin/dalle2")], library
    python = output_of("tools/peer/pypi_env")
    (wheel,) = Path("bazel-bin/containers").glob("dalle2_trainer-*.whl")
    output_of(python, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", folder / "site", wheel)
    return ["env", f"PYTHONPATH={folder / 'site'}", str(folder / "site/bin/dalle2")], library


def run_part(part: str, runner: Runner, only: str) -> list[bool]:
    outcomes = []
    for name, check in PARTS[part](runner):
        if only not in name:
            continue
        start = time.monotonic()
        try:
            found = check()
            outcomes.append(True)
        except Failed as error:
            print(error.output[-3000:] if isinstance(error, CommandFailed) else "", end="")
            found = str(error)
            outcomes.append(False)
        verdict = "ok    " if outcomes[-1] else "FAILED"
        print(f"{verdict}  {runner.build}: {name} ({time.monotonic() - start:.0f} s). {found}", flush=True)
        runner.remove_outputs()
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), help="default: all")
    parser.add_argument("--build", choices=["cuda", "wheel"], help="default: both")
    parser.add_argument("--only", default="", help="run only the checks whose names hold this text")
    parser.add_argument("--built", nargs=2, metavar=("DALLE2", "LIBRARY"), help="test these, and build nothing")
    options = parser.parse_args()
    if options.built and not options.build:
        parser.error("--built needs --build, to say which build it is")
    outcomes = []
    for build in [options.build] if options.build else ["cuda", "wheel"]:
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            dalle2, library = (options.built[:1], Path(options.built[1])) if options.built else install(build, work)
            with (work / "log").open("w") as log:
                runner = Runner(build, dalle2, library, work, log)
                for part in options.parts or PARTS:
                    outcomes += run_part(part, runner, options.only)
    print(f"{outcomes.count(True)} passed, {outcomes.count(False)} failed")
    sys.exit(0 if outcomes and all(outcomes) else 1)


if __name__ == "__main__":
    main()
