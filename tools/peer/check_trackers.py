"""Reads what runs leave for TensorBoard and W&B with those programs' own packages. Run it as ci/watching."""

import json
import os
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from tensorboard.plugins.text.text_plugin import TextPlugin
from wandb.proto.wandb_internal_pb2 import Record
from werkzeug.test import Client

COMMANDS = Path(__file__).resolve().parents[2] / "bazel-bin/dalle2"
SHORT_RUN = [
    "--config=configs/shapes_decoder.textproto",
    "log.every_steps=1",
    "grid.pictures=2",
    "validation.samples=8",
]


def wandb_records(run: Path) -> Iterator[Any]:
    """From the client's logs, which are in LevelDB's blocks."""
    for path in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        data, place, whole = path.read_bytes(), 7, b""
        while place + 7 <= len(data):
            if -place % 32768 < 7:
                place += -place % 32768
            length, kind = struct.unpack_from("<HB", data, place + 4)
            whole += data[place + 7 : place + 7 + length]
            place += 7 + length
            if kind in (1, 4):
                yield Record.FromString(whole)
                whole = b""


def check_wandb(run: Path) -> None:
    """That it has all of a run's metrics once, its grids, and a checkpoint."""
    subprocess.run([sys.executable, run / "follow_wandb.py"], check=True)  # It waits for the run's own follower.
    records = list(wandb_records(run))
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    histories = [record.history for record in records if record.HasField("history")]
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [history.step.num for history in histories] == [line["step"] for line in lines]
    for history, line in zip(histories, lines, strict=True):
        sent = {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in history.item}
        assert all(
            sent[key] == value for key, value in line.items() if key not in ("step", "time") and key[-2:] != "_s"
        )
        assert any(key.startswith("grid") for key in sent) == (run / f"samples/step_{line['step']}.png").exists()
    assert len(list(run.glob("wandb/offline-run-*"))) == 1, "`wandb sync` would replace one folder with the next"
    checkpoint = min(path.stat().st_size for path in run.glob("checkpoints/step_*/*.safetensors"))
    for name in "WANDB_DATA_DIR", "WANDB_CACHE_DIR":
        copies = [path for path in Path(os.environ[name]).rglob("*") if path.stat().st_size >= checkpoint]
        assert not copies, copies
    assert list(run.glob("wandb/offline-run-*/files/media/images/grid_*.png"))
    assert any(f"step_{lines[-1]['step']}" in record.artifact.aliases for record in records)


def check_trackers(work: Path) -> None:
    cadences = ["train.steps=600", "checkpoint.every_steps=140", "grid.every_steps=50", "validation.every_steps=25"]
    wandb = f"tracker.wandb={{python: '{sys.executable}' upload_checkpoints: true}}"
    command = [f"{COMMANDS}/train", *SHORT_RUN, f"--output_dir={work}", *cadences, "data.image_size=8", wandb]
    with subprocess.Popen(command) as first:
        while not (work / "samples/step_150.png").exists() and first.poll() is None:
            time.sleep(0.01)
        time.sleep(2.5)  # For both trackers to take in steps that will be taken again.
        first.send_signal(signal.SIGKILL)
    assert first.returncode == -signal.SIGKILL
    subprocess.run(command, check=True)

    events = EventAccumulator(str(work / "tensorboard"), {"scalars": 0, "images": 0}, purge_orphaned_data=False)
    events.Reload()
    losses = [json.loads(line)["loss"] for line in (work / "metrics.jsonl").read_text().splitlines()]
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == list(enumerate(losses, 1))
    assert [event.step for event in events.Scalars("val/loss_ema")] == list(range(25, 601, 25))
    assert [event.step for event in events.Images("samples")] == list(range(50, 601, 50))
    assert events.Images("samples")[-1].encoded_image_string == (work / "samples/step_600.png").read_bytes()
    check_wandb(work)


def ask_tensorboard(logdir: Path, plugin: Any, route: str, **query: str) -> Any:
    """What a plugin's back end answers to TensorBoard's page."""
    multiplexer = plugin_event_multiplexer.EventMultiplexer(tensor_size_guidance={"text": 0, "scalars": 0})
    multiplexer.AddRunsFromDirectory(str(logdir)).Reload()
    context = TBContext(data_provider=data_provider.MultiplexerDataProvider(multiplexer, str(logdir)))
    response = Client(plugin(context).get_plugin_apps()[route]).get(query_string=query)
    assert response.status_code == 200, response.text
    return response.json


def check_changed_tensorboard(work: Path) -> None:
    request = json.dumps({"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 10})
    rows = ask_tensorboard(work, HParamsPlugin, "/session_groups", request=request)["sessionGroups"]
    assert [row["name"] for row in rows] == ["branch/tensorboard", "parent/tensorboard"]
    keys = ["model", "optimizer.lr", "train.global_batch_size", "optimizer.weight_decay", "ema.enabled"]
    assert [[row["hparams"][key] for key in keys] for row in rows] == [
        ["decoder", 0.002, 8, 0.01, True],
        ["decoder", 0.002, 16, 0.01, True],
    ]
    assert rows[0]["hparams"]["decoder.unet.dim_mults"] == "[1, 2]"
    assert not any(key.startswith("prior.") for key in rows[0]["hparams"])
    for row in rows:
        last = json.loads((work / row["name"] / "../metrics.jsonl").read_text().splitlines()[-1])
        assert {value["name"]["tag"]: value["value"] for value in row["metricValues"]}["train/loss"] == last["loss"]

    amended, branched = ask_tensorboard(work, TextPlugin, "/text", run="branch/tensorboard", tag="changes")
    assert amended["step"] == 4 and "optimizer.lr: 0.004, now 0.002" in amended["text"]
    assert branched["step"] == 8 and "<code>Branched from" in branched["text"] and "16, now 8" in branched["text"]
    events = EventAccumulator(str(work / "branch/tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/samples")] == [*range(16, 129, 16), *range(136, 161, 8)]


def check_changed_wandb(work: Path) -> None:
    for name in "parent", "branch":
        subprocess.run([sys.executable, work / name / "follow_wandb.py"], check=True)
    ids = [
        {record.run.run_id for record in wandb_records(work / name) if record.HasField("run")}
        for name in ("parent", "branch")
    ]
    assert ids[0] == {"given"} and len(ids[1]) == 1 and ids[1] != ids[0], ids
    records = list(wandb_records(work / "branch"))

    def last_values(updates: Iterator[Any]) -> dict[str, Any]:
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for each in updates for item in each.update}

    config = last_values(record.run.config if record.HasField("run") else record.config for record in records)
    assert (config["optimizer"]["lr"], config["train"]["global_batch_size"]) == (0.002, 8)
    lines = last_values(record.summary for record in records)["amendments"]
    assert [line.split(":")[0] for line in lines] == ["After step 4", "After step 8", "After step 8"], lines
    histories = [record.history for record in records if record.HasField("history")]
    assert [history.step.num for history in histories] == list(range(1, 13))
    shown = [
        each.step.num for each in histories if any("changes" in (item.key, *item.nested_key) for item in each.item)
    ]
    assert shown == [5, 9], shown


def check_changes(work: Path) -> None:
    """A run whose learning rate is amended, and a branch of it with another batch size."""
    settings = [
        "train.steps=12",
        "data.image_size=8",
        "checkpoint.every_steps=4",
        "tracker.wandb={live: false id: 'given'}",
    ]
    parent = [f"{COMMANDS}/train", *SHORT_RUN, *settings, f"--output_dir={work}/parent"]
    subprocess.run([*parent, "--max_steps=4"], check=True)
    subprocess.run([*parent, "--amend", "optimizer.lr=0.002"], check=True)
    branch = [f"--from={work}/parent/checkpoints/step_8", f"--output_dir={work}/branch", "train.global_batch_size=8"]
    subprocess.run([f"{COMMANDS}/train", *branch], check=True)
    check_changed_tensorboard(work)
    check_changed_wandb(work)


if __name__ == "__main__":
    assert os.environ["WANDB_MODE"] == "offline"
    checks = {"trackers": check_trackers, "changes": check_changes, "wandb": check_wandb}
    checks[sys.argv[1]](Path(sys.argv[2]))
