"""Times one config in several layouts, in alternating rounds. Each rank has one thread and the same work."""

import argparse
import json
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

WARM_UP_STEPS = 2
MICRO_BATCH = 2
ONE_BUCKET = "2 ranks, one bucket"
LAYOUTS = {
    "1 rank": (1, []),
    "2 ranks": (2, []),
    # Its sum starts when backward has ended, so none of it is hidden.
    ONE_BUCKET: (2, ["parallel.bucket_mib=65536"]),
    "ZeRO-1": (2, ["parallel.zero_stage=1"]),
    "ZeRO-3": (2, ["parallel.zero_stage=3"]),
    "bitwise": (2, ["train.bitwise=true"]),
    "2 pipeline stages": (2, ["parallel.pipeline_stages=2"]),
}


@dataclass
class Timing:
    samples_per_s: float
    gradient_wait_s: float


def time_run(config: str, steps: int, micro_batches: int, ranks: int, options: list[str]) -> Timing:
    batch = micro_batches * MICRO_BATCH * ranks
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "bazel-bin/dalle2/train",
            f"--config={config}",
            f"--output_dir={folder}",
            f"--nproc={ranks}",
            f"train={{steps: {WARM_UP_STEPS + steps} threads: 1 global_batch_size: {batch}}}",
            f"train.micro_batch_size={MICRO_BATCH}",
            "data.url=builtin:shapes",
            "decoder.unet.image_embed_dim=12",
            "log.every_steps=1",
            "validation.samples=0",
            "grid.pictures=0",
            *options,
        ]
        finished = subprocess.run(command, check=False, capture_output=True, text=True)
        if finished.returncode != 0:
            raise SystemExit(finished.stderr)
        lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()[WARM_UP_STEPS:]
    rows = [json.loads(line) for line in lines]
    timing = Timing(*(statistics.median(row[key] for row in rows) for key in ("samples_per_s", "gradient_wait_s")))
    print(f"--nproc={ranks}", *options, timing, flush=True)
    return timing


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="configs/decoder_small.textproto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--micro_batches", type=int, default=2, help="of each rank")
    parser.add_argument("overrides", nargs="*", help="key=value, for every run")
    arguments = parser.parse_args()
    rounds = [
        {
            name: time_run(
                arguments.config, arguments.steps, arguments.micro_batches, ranks, options + arguments.overrides
            )
            for name, (ranks, options) in LAYOUTS.items()
        }
        for _ in range(arguments.rounds)
    ]
    for name in LAYOUTS:
        speed = spread([timings[name].samples_per_s / timings["1 rank"].samples_per_s for timings in rounds])
        wait = spread([1000 * timings[name].gradient_wait_s for timings in rounds])
        print(f"{name}: {speed} times one rank's samples a second; waits {wait} ms for gradients")
    hidden = [1 - timings["2 ranks"].gradient_wait_s / timings[ONE_BUCKET].gradient_wait_s for timings in rounds]
    print(f"share of the gradients' communication that is hidden: {spread(hidden)}")


if __name__ == "__main__":
    main()
