"""The `dalle2` that pip puts on the PATH. It checks the user's PyTorch, and then becomes bin/dalle2."""

import os
import signal
import sys
from pathlib import Path

from . import pytorch

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2


def main() -> int:
    # An installer may link to the files in its cache, and the loader's $ORIGIN is then in that cache.
    program = (Path(__file__).parent / "bin/dalle2").resolve()
    installation = program.parent.parent
    needed = pytorch.read_build(installation / "share/torch_version.py")
    sites = [installation.parent, *(Path(entry).absolute() for entry in sys.path)]
    try:
        folders = pytorch.library_folders(needed, sites)
    except pytorch.UnusableError as error:
        print(f"dalle2: error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT

    # The programs' run path covers a PyTorch in our own site-packages. Child processes then see no change.
    covered = {installation.parent / "torch", installation.parent / "nvidia"}
    if any(covered.isdisjoint(folder.resolve().parents) for folder in folders):
        ours = [str(folder) for folder in folders]
        theirs = [entry for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry and entry not in ours]
        os.environ["LD_LIBRARY_PATH"] = ":".join(ours + theirs)
    if sys.argv[1:2] == ["launch"]:
        os.environ["DALLE2_LAUNCHER"] = str(Path(sys.argv[0]).absolute())
    # Python ignores these two signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, ["dalle2", *sys.argv[1:]])
    except OSError as error:
        print(f"dalle2: error: cannot run {program}: {error.strerror}.", file=sys.stderr)
        return EXIT_FAILURE
