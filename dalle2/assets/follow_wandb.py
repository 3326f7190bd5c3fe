"""Sends a run's metrics, sample grids, amendments and checkpoints to Weights & Biases, from the run's folder.

Run it during the run or after it, on any node that has a network and the wandb package. Each step is sent once.
"""

import argparse
import fcntl
import html
import json
import os
import select
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAUSE_SECONDS = 2
Record = dict[str, Any]


def records(path: Path, offset: int = 0) -> Iterator[tuple[Record, int]]:
    """Each whole line that has a step, and where it ends."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            offset += len(line)
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record, offset


def events(folder: Path, *kinds: str) -> list[Record]:
    return [event for event, _ in records(folder / "events.jsonl") if event.get("event") in kinds]


def last_event(folder: Path, *kinds: str) -> Record:
    found = events(folder, *kinds)
    return found[-1] if found else {}


def changes(folder: Path) -> dict[str, int]:
    """A line for each amendment and branch point, with its step. A restarted job may have recorded one again."""
    lines: dict[str, int] = {}
    for event in events(folder, "amend", "withdraw", "branch"):
        line = f"After step {event['step']}: {event.get('text')}"
        if event["event"] == "withdraw":
            lines.pop(line, None)
        else:
            lines[line] = event["step"]
    return lines


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


class Follower:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        import wandb

        self.wandb, self.folder = wandb, folder
        self.start = last_event(folder, "start")
        self.settings = self.start.get("wandb", {}) | {key: value for key, value in vars(options).items() if value}
        is_stage = (folder.parent / "recipe.textproto").exists()
        stage = f"-{folder.name}" if is_stage else ""
        self.run = wandb.init(
            entity=self.settings.get("entity") or None,
            project=self.settings.get("project", "dalle2"),
            name=(self.settings.get("name") or (folder.parent if is_stage else folder).name) + stage,
            id=self.settings["id"] + stage if self.settings.get("id") else self.start["run_id"],
            resume="allow",
            dir=folder,
            config=self.start.get("config"),
        )
        self.state_file = folder / f".wandb_{self.run.id}_{'offline' if self.run.offline else 'online'}.json"
        self.state = {"step": 0, "uploaded": 0}
        # Offline, `resume` is ignored, and `wandb sync` replaces one folder of a run with the next. So each start
        # writes the whole run again, and then removes the earlier folders.
        own = Path(self.run.dir).parent.resolve()
        self.earlier = [path for path in folder.glob(f"wandb/offline-run-*-{self.run.id}") if path.resolve() != own]
        self.links = own / "checkpoints"
        if not self.run.offline:
            self.earlier = []
            if self.state_file.exists():
                self.state = json.loads(self.state_file.read_text())
            self.state["step"] = self.run.step - 1
        self.offset = 0
        self.changes: dict[str, int] = {}
        self.follow_config()

    def follow_config(self) -> None:
        """Takes the config of the newest start. A section that an amendment has removed becomes None."""
        config = self.start.get("config", {})
        earlier = {key for start in events(self.folder, "start") for key in start.get("config", {})}
        self.run.config.update(dict.fromkeys(earlier) | config, allow_val_change=True)

    def follow_changes(self) -> None:
        if (now := changes(self.folder)) != self.changes:
            self.changes = now
            self.run.summary["amendments"] = list(now)

    def send(self, record: Record) -> None:
        step = record.pop("step")
        if step <= self.state["step"]:
            return
        values = {key: value for key, value in record.items() if value is not None and key != "time"}
        grid = self.folder / f"samples/step_{step}.png"
        if "evaluation_s" in values and grid.exists():
            captions = last_event(self.folder, "captions").get("captions", [])
            values["grid"] = self.wandb.Image(str(grid), caption=" | ".join(captions) or None)
        # A change shows with the first step that is sent after it.
        made = [line for line, after in self.changes.items() if after < step]
        if len(made) > self.state.get("changes", 0):
            text = html.escape("\n".join(made))
            values["changes"] = self.wandb.Html(f"<pre>{text}</pre>")
            self.state["changes"] = len(made)
        self.run.log(values, step=step, commit=True)
        self.state["step"] = step

    def send_metrics(self, to_the_end: bool) -> None:
        # A resume rewrites the lines after its checkpoint.
        if (start := last_event(self.folder, "start")) != self.start:
            self.start, self.offset = start, 0
            self.follow_config()
        self.follow_changes()
        held = None
        for line in records(self.folder / "metrics.jsonl", self.offset):
            if held:
                self.send(held[0])
                self.offset = held[1]
            held = line
        # An evaluation may yet add to the last line.
        if held and (to_the_end or "evaluation_s" in held[0]):
            self.send(held[0])

    def upload_checkpoint(self) -> None:
        numbers = (path.name.removeprefix("step_") for path in self.folder.glob("checkpoints/step_*"))
        step = max((int(number) for number in numbers if number.isdecimal()), default=0)
        if step <= self.state["uploaded"]:
            return
        path = self.folder / f"checkpoints/step_{step}"
        artifact = self.wandb.Artifact(f"checkpoint-{self.run.id}", type="model", metadata={"step": step})
        # By default the client copies the files into the home folder, twice. Hard links cost no space, and last if the
        # run prunes the checkpoint before it is sent.
        linked = self.links / path.name
        try:
            shutil.copytree(path, linked, copy_function=link_or_copy, dirs_exist_ok=True)
        except OSError:
            if path.exists():
                raise
        if path.exists():
            artifact.add_dir(str(linked), policy="immutable", skip_cache=True)
            logged = self.run.log_artifact(artifact, aliases=["latest", path.name])
            self.state["uploaded"] = step
            if self.run.offline:
                return
            logged.wait()
        shutil.rmtree(linked, ignore_errors=True)

    def catch_up(self, to_the_end: bool) -> None:
        self.send_metrics(to_the_end)
        if self.settings.get("upload_checkpoints"):
            self.upload_checkpoint()
        draft = self.state_file.with_suffix(".partial")
        draft.write_text(json.dumps(self.state))
        draft.replace(self.state_file)
        while self.earlier:
            shutil.rmtree(self.earlier.pop(), ignore_errors=True)


def has_ended(folder: Path, options: argparse.Namespace) -> bool:
    """Waits a moment."""
    if options.until_input_ends:
        return bool(select.select([sys.stdin], [], [], PAUSE_SECONDS)[0]) and not os.read(sys.stdin.fileno(), 4096)
    if options.follow:
        time.sleep(PAUSE_SECONDS)
    return not options.follow or bool(last_event(folder, "start", "end").get("done"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent, help="default: this file's")
    parser.add_argument("--follow", action="store_true", help="go on until the run is done")
    parser.add_argument("--upload_checkpoints", action="store_true")
    for key in "entity", "project", "name", "id":
        parser.add_argument(f"--{key}", help=f"in place of tracker.wandb.{key}")
    parser.add_argument("--until_input_ends", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder = options.folder.resolve()
    if "run_id" not in last_event(folder, "start"):
        parser.error(f"{folder} holds no run that has started. Give its --output_dir, or that of one of its stages.")
    os.nice(10)
    # The client keeps its files in wandb/ beside this one, which is not the package.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    with (folder / ".wandb.lock").open("w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # That of the job before may still be at work.
        except OSError as error:
            print(f"Nothing keeps a second follower out: {error}", file=sys.stderr)
        try:
            follower = Follower(folder, options)
        except ModuleNotFoundError as error:
            sys.exit(f"{sys.executable} has no {error.name}. Install wandb, or set tracker.wandb.python.")
        while not has_ended(folder, options):
            follower.catch_up(to_the_end=False)
        end = last_event(folder, "start", "end")
        follower.catch_up(to_the_end=end.get("event") == "end" and not end.get("unevaluated"))
        follower.run.finish()


if __name__ == "__main__":
    main()
