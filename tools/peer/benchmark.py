"""Times whole training steps of configs/decoder_small.textproto against dalle2-pytorch, interleaved.

Run it as tools/benchmark. Both sides run on the same LibTorch with the same threads and allocator settings, and both
clip, step AdamW and update the EMA. Ours also reads and decodes its batches from shards, while the original gets one
batch that is already in memory. Each round starts both afresh; the first steps of each are not timed.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from shards import write_shards

ROOT = Path(__file__).resolve().parent.parent.parent
WARM_UP_STEPS = 2
BATCH = 8
# Freed memory is kept. It spares the original a page fault for each page of each step. We set the same ourselves.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(64 << 30)}


class Measurement(NamedTuple):
    step_seconds: float
    peak_mib: float


def run_original(steps: int) -> None:
    """Prints each step's seconds."""
    import torch
    from dalle2_pytorch import Decoder, DecoderTrainer, Unet

    unet = Unet(
        dim=64,
        cond_dim=128,
        image_embed_dim=512,
        dim_mults=(1, 2, 4),
        num_resnet_blocks=2,
        attn_heads=4,
        attn_dim_head=32,
        sparse_attn=True,
        memory_efficient=True,
        self_attn=(False, True, True),
    )
    trainer = DecoderTrainer(Decoder(unet, image_size=64))
    images, embeds = torch.rand(BATCH, 3, 64, 64), torch.randn(BATCH, 512)
    for _ in range(steps):
        start = time.perf_counter()
        trainer(images, image_embed=embeds)
        trainer.update()
        print(time.perf_counter() - start)


def run(command: list[str], threads: int) -> tuple[str, float]:
    """The command's output, and its peak resident memory in MiB."""
    variables = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, env=variables, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status != 0:
            sys.exit(f"{command[0]} failed:\n{errors.read()}")
        return output.read(), usage.ru_maxrss / 1024


def measure_original(steps: int, threads: int) -> Measurement:
    output, peak = run([sys.executable, "-B", __file__, "--original", f"--steps={steps}"], threads)
    return Measurement(statistics.median(map(float, output.split()[WARM_UP_STEPS:])), peak)


def measure_ours(train: Path, data: Path, steps: int, threads: int) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(train), f"--config={ROOT}/configs/decoder_small.textproto", f"--output_dir={folder}"]
        _, peak = run([*command, f"--max_steps={steps}", f"data.url={data}", "log.every_steps=1"], threads)
        lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()[WARM_UP_STEPS:]
    return Measurement(statistics.median(BATCH / json.loads(line)["samples_per_s"] for line in lines), peak)


def write_data(folder: Path) -> None:
    random = np.random.default_rng(0)
    pictures = (Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).resize((256, 256)) for _ in range(256))
    write_shards(folder, pictures, random.normal(size=(256, 512)), shard_rows=64)


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, default=ROOT / "bazel-bin/dalle2/train")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=8, help=f"in each round, of which {WARM_UP_STEPS} are not timed")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--original", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps <= WARM_UP_STEPS or options.rounds < 1:
        parser.error(f"--steps must be above {WARM_UP_STEPS}, and --rounds at least 1")
    if options.original:
        run_original(options.steps)
        return

    print(f"decoder-small, fp32, batch {BATCH}, {options.threads} threads on {processor()}")
    speed, memory = [], []
    with tempfile.TemporaryDirectory() as data:
        write_data(Path(data))
        for number in range(options.rounds):
            theirs = measure_original(options.steps, options.threads)
            ours = measure_ours(options.train, Path(data), options.steps, options.threads)
            speed.append(theirs.step_seconds / ours.step_seconds)
            memory.append(ours.peak_mib / theirs.peak_mib)
            for name, result in (("dalle2-pytorch", theirs), ("dalle2", ours)):
                print(f"round {number + 1}  {name:15} {result.step_seconds:.3f} s a step  {result.peak_mib:5.0f} MiB")
    print(f"speed, ours over theirs:        {spread(speed)}")
    print(f"peak memory, ours over theirs:  {spread(memory)}")


if __name__ == "__main__":
    main()
