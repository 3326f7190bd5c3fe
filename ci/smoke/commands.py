"""Runs commands under a deadline, and copies their output into the log."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TextIO

ROOT = Path(__file__).resolve().parent.parent.parent
POLL_SECONDS = 0.02


class Failed(Exception):
    """A check found something wrong."""


class NotRun(Exception):
    """This host cannot run a check."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


def reason_in(output: str) -> str:
    """The line of a failed command's output that most likely says why it failed."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if "error:" in line.lower() or line.startswith("FAILED")]
    return (errors or lines or ["it printed nothing"])[-1][:300]


class CommandFailed(Failed):
    def __init__(self, status: int, output: str) -> None:
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        super().__init__(f"A command ended with {ending}: {reason_in(output)}")
        self.output = output


class Commands:
    def __init__(self, log: TextIO) -> None:
        self.log = log
        self.deadline = float("inf")  # On time.monotonic's clock.

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def wait_until(self, done: Callable[[], bool], limit: float = float("inf")) -> None:
        """Fails after `limit` seconds, or at the deadline."""
        start = time.monotonic()
        while not done():
            require(self.seconds_left() > 0, "The part's time was up, so a command was killed.")
            require(time.monotonic() - start < limit, f"A command was killed after {limit:.0f} s.")
            time.sleep(POLL_SECONDS)

    @contextlib.contextmanager
    def started(
        self, command: Sequence[str], variables: Mapping[str, str], output: IO[str], piped: bool = False
    ) -> Iterator[subprocess.Popen[str]]:
        """Starts a command that writes to the file `output`. At the end, kills it and all that it started.

        With `piped`, its standard input and output are pipes, and only its errors go to the file.
        """
        require(self.seconds_left() > 0, "The part's time was up before this could start.")
        settings = [f"{name}={value}" for name, value in variables.items()]
        print("$", shlex.join([*settings, *command]), file=self.log, flush=True)
        stdin, stdout = (subprocess.PIPE, subprocess.PIPE) if piped else (subprocess.DEVNULL, output.fileno())
        environment = os.environ | dict(variables)
        child = subprocess.Popen(
            command,
            stdin=stdin,
            stdout=stdout,
            stderr=output,
            cwd=ROOT,
            env=environment,
            text=True,
            start_new_session=True,
        )
        try:
            yield child
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            print(text_of(output), file=self.log, flush=True)

    def run(
        self,
        command: Sequence[str],
        variables: Mapping[str, str] | None = None,
        limit: float = float("inf"),
        until: Callable[[], bool] = lambda: False,
    ) -> str:
        """Returns the command's output. Once `until` is true, the command is killed and counts as a success."""
        with output_file() as output, self.started(command, variables or {}, output) as child:
            self.wait_until(lambda: child.poll() is not None or until(), limit)
            if child.returncode:
                raise CommandFailed(child.returncode, text_of(output))
            return text_of(output)


def output_file() -> IO[str]:
    return tempfile.TemporaryFile("a+", errors="replace")


def text_of(output: IO[str]) -> str:
    output.seek(0)
    return output.read()
