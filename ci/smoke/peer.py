"""Starts a Python original in a process of its own, tools/peer/bf16_worker.py, and sends it requests."""

import contextlib
import dataclasses
import json
import select
import subprocess
from collections.abc import Iterator
from typing import IO, Any

from smoke.benchmark_cases import Case
from smoke.commands import ROOT, CommandFailed, Commands, output_file, require, text_of
from smoke.session import Session


class Peer:
    def __init__(self, commands: Commands, child: subprocess.Popen[str], output: IO[str]) -> None:
        self._commands, self._child, self._output = commands, child, output

    def call(self, method: str, **arguments: object) -> dict[str, Any]:
        """Calls a method of the worker, under the commands' deadline."""
        requests, answers = self._child.stdin, self._child.stdout
        assert requests is not None and answers is not None
        # If the worker has died, its output says why.
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps({"method": method, **arguments}), file=requests, flush=True)
        self._commands.wait_until(
            lambda: bool(select.select([answers], [], [], 0)[0]) or self._child.poll() is not None
        )
        line = answers.readline() if self._child.poll() is None else ""
        if not line:
            raise CommandFailed(self._child.wait(), text_of(self._output))
        print(f"The peer's {method}{arguments}: {line}", end="", file=self._commands.log, flush=True)
        answer: dict[str, Any] = json.loads(line)
        return answer

    def check_model(self, our_parameters: int) -> str:
        """Takes one step, and fails unless the peer trains our model in bf16. Returns its versions and device."""
        model = self.call("describe")
        require(
            model["parameters"] == our_parameters,
            f"The peer trains {model['parameters']:,} parameters, and we train {our_parameters:,}.",
        )
        require(model["types"] == ["torch.bfloat16"], f"The peer's linear layers gave {model['types']}, not bf16.")
        return str(model["summary"])


@contextlib.contextmanager
def started_peer(session: Session, case: Case) -> Iterator[Peer]:
    target = session.target
    settings = dataclasses.asdict(case) | {
        "device": target.torch_device,
        "packages": str(target.peer_packages or ""),
        "autotunes": target.device == "gpu",
        "backend": target.compile_backend,
    }
    command = [*target.peer_python, str(ROOT / "tools/peer/bf16_worker.py"), json.dumps(settings)]
    with output_file() as output, session.commands.started(command, target.variables, output, piped=True) as child:
        yield Peer(session.commands, child, output)
