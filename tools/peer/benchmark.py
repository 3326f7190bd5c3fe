"""Times us against the Python originals and diffusers, interleaved. Run it as tools/benchmark. See docs/speed.md."""

import argparse
import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet
from benchmark_cases import CASES, ENCODINGS, GUIDANCE, IMAGE_TOKENS, SAMPLING_STEPS, Case
from PIL import Image
from shards import write_shards

ROOT = Path(__file__).resolve().parent.parent.parent
COMMANDS = ROOT / "bazel-bin/dalle2"
ROWS = 256
# Freed memory is kept. It spares the original a page fault for each page of each step. We set the same ourselves.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(64 << 30)}
# Starts a command from a small process, since a child's peak begins at its parent's size.
PEAK_OF = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print("\\npeak", usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


class Finished(NamedTuple):
    lines: list[tuple[float, str]]  # Each with its seconds since the start.
    peak_mib: float  # Resident on the host.

    def time_of(self, text: str) -> float:
        return next(seconds for seconds, line in self.lines if text in line)

    def numbers(self, pattern: str) -> list[float]:
        return [float(found[1]) for _, line in self.lines if (found := re.search(pattern, line))]


def run_lines(command: list[str], threads: int) -> Finished:
    variables = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": str(threads)}
    start = time.perf_counter()
    wrapped = [sys.executable, "-S", "-c", PEAK_OF, *command]
    with subprocess.Popen(wrapped, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child:
        lines = [(time.perf_counter() - start, line) for line in child.stdout or ()]
    if child.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{''.join(line for _, line in lines)}")
    return Finished(lines[:-1], float(lines[-1][1].split()[1]))


def write_clip(folder: Path, dim: int) -> None:
    """The least that gives a prior its text encodings, which the original gets for nothing."""
    import open_clip
    from safetensors.torch import save_file

    tower = {"layers": 1, "mlp_ratio": 8 / dim}
    vision = {"image_size": 8, "patch_size": 8, "width": 64, "layers": 1}
    config = {"embed_dim": dim, "vision_cfg": vision, "text_cfg": tower | {"width": dim, "vocab_size": 515}}
    folder.mkdir()
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")


class Ours:
    def __init__(self, case: Case, work: Path, threads: int, device: str) -> None:
        from recording import textproto

        self.case, self.work, self.threads, self.on_gpu = case, work, threads, device == "cuda"
        random = np.random.default_rng(0)
        network, data = textproto(case.network), work / "data"
        config = f"train {{ global_batch_size: {case.batch} steps: 1000 }} log {{ every_steps: 1 }} "
        config += f"data {{ url: '{data}' {'' if 'prior' in case.kind else f'image_size: {case.size}'} }} "
        if "prior" in case.kind:
            for name in "img_emb", "text_emb", "metadata":
                (data / name).mkdir(parents=True)
            for name in "img_emb", "text_emb":
                np.save(data / f"{name}/{name}_0.npy", random.normal(size=(ROWS, case.network["dim"])))
            captions = pyarrow.table({"caption": ["a long caption " * 9] * ROWS})
            pyarrow.parquet.write_table(captions, data / "metadata/metadata_0.parquet")
            config += f"prior {{ net {{ {network} }} condition_on_text_encodings: {case.kind == 'prior'} }} "
        else:
            noise = random.integers(0, 256, (ROWS, 32, 32, 3), np.uint8)
            pictures = (Image.fromarray(one).resize((256, 256)) for one in noise)
            write_shards(data, pictures, random.normal(size=(ROWS, 512)), shard_rows=32, captions=["a picture"] * ROWS)
        if case.kind == "prior":
            write_clip(work / "clip", case.network["dim"])
            config += f"encoder {{ clip: '{work}/clip' }}"
        elif case.kind == "dalle":
            vae = f"vae {{ discrete {{ num_tokens: {IMAGE_TOKENS} codebook_dim: 8 num_layers: 1 hidden_dim: 8 }} }}"
            (work / "config").write_text(config + vae)
            self.train("--max_steps=1", run=work / "vae")
            config += f"dalle {{ {network} image_fmap_size: {case.size // 2} }} ema {{ enabled: false }} "
            config += f"encoder {{ vae: '{work}/vae' }}"
        elif case.kind == "dit":
            for shard in range(ROWS // 32):
                encodings = random.normal(size=(32, ENCODINGS, case.network["caption_channels"]))
                np.save(data / f"text_emb_{shard:05d}.npy", encodings.astype(np.float16))
            config += f"dit {{ transformer {{ {network} }} diffusion {{ prediction: flow logit_normal {{}} }} "
            config += "cond_drop_prob: 0 } ema { enabled: false }"
        elif "prior" not in case.kind:
            config += f"decoder {{ unet {{ {network} }} }}"
        (work / "config").write_text(config)
        if case.kind == "sampling":
            self.train("--max_steps=1", run=work / "trained")
            np.save(work / "embeds.npy", random.normal(size=(case.batch, 512)))

    def train(self, *more: str, run: Path) -> Finished:
        command = [f"{COMMANDS}/train", f"--config={self.work}/config", f"--output_dir={run}", *more]
        return run_lines(command, self.threads)

    def profile(self) -> Finished:
        with tempfile.TemporaryDirectory() as run:
            return self.train("--flops_profiler", "--max_steps=3", run=Path(run))

    def measure(self) -> tuple[float, float]:
        """Seconds, and the peak MiB of the GPU if there is one, or else of the host. `sample` logs none of a GPU."""
        case, work = self.case, self.work
        if case.kind == "sampling":
            command = [f"{COMMANDS}/sample", f"--checkpoint={work}/trained", f"--image_embeds={work}/embeds.npy"]
            command += [f"--steps={SAMPLING_STEPS}", f"--cond_scale={GUIDANCE}", f"--out={work}/out.npy"]
            done = run_lines(command, self.threads)
            return done.time_of("Wrote") - done.time_of("Running the"), math.nan if self.on_gpu else done.peak_mib
        with tempfile.TemporaryDirectory() as run:
            done = self.train(f"--max_steps={case.steps}", run=Path(run))
            steps = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
        peak_mib = max(step["peak_device_mib"] for step in steps) if self.on_gpu else done.peak_mib
        if case.kind == "start":
            return done.time_of("step 1/"), peak_mib
        return statistics.median(case.batch / step["samples_per_s"] for step in steps[case.warm_up :]), peak_mib


def spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


class Row(NamedTuple):
    cells: str
    rates: tuple[float, ...] = ()  # GFLOP/s, ours and theirs.
    peak: float = 0  # That of a large matrix product, just after.


def compare(name: str, ours: Ours, options: argparse.Namespace) -> Row:
    case = CASES[name]
    original = [sys.executable, "-B", str(Path(__file__).with_name("benchmark_cases.py")), name, options.device]
    rounds = []
    for _ in range(options.rounds):
        done = run_lines(original, options.threads)
        seconds = statistics.median(done.numbers(r"^seconds (.*)")[case.warm_up :])
        (peak_mib,) = done.numbers(r"^device_mib (.*)") if ours.on_gpu else [done.peak_mib]
        rounds.append((*ours.measure(), done.time_of("seconds ") if case.kind == "start" else seconds, peak_mib))
        print(name, "ours: {:.3f} s, {:.0f} MiB; theirs: {:.3f} s, {:.0f} MiB".format(*rounds[-1]), file=sys.stderr)
    our_s, our_mib, their_s, their_mib = map(statistics.median, zip(*rounds, strict=True))
    speed, memory = spread([r[2] / r[0] for r in rounds]), spread([r[1] / r[3] for r in rounds])
    memory_cells = "not measured |" if math.isnan(our_mib) else f"{our_mib:,.0f} and {their_mib:,.0f} | {memory}"
    cells = f"{name} | {our_s:.2f} and {their_s:.2f} | {speed} | {memory_cells}"
    if case.kind in ("sampling", "start"):
        return Row(cells)
    profile = ours.profile()
    (gflop,), (peak,) = profile.numbers(r"^total +\S+ +(\S+)"), profile.numbers(r"of the (\S+) that")
    if case.kind == "decoder":
        (counted,) = run_lines([*original, "count"], options.threads).numbers(r"^flops (.*)")
        print(f"{name}: we count {gflop} GFLOP a step, and PyTorch {counted / 1e9:.1f}", file=sys.stderr)
    return Row(cells, (gflop / our_s, gflop / their_s), peak)


def print_table(rows: list[Row], options: argparse.Namespace) -> None:
    # The highest, since a shared machine's neighbours can halve any one of them.
    peak = max(row.peak for row in rows)
    print(f"fp32 on the {options.device} device, {options.threads} threads of {processor()}.", end=" ")
    print("Pairs are ours and theirs." + (f" A large matrix product reaches {peak:.0f} GFLOP/s." if peak else ""))
    holder = "Device" if options.device == "cuda" else "Host"
    print(f"\n| Case | Seconds | Times as fast | {holder}'s peak MiB | Share of their memory | Of the peak GFLOP/s |")
    print("|---|---|---|---|---|---|")
    for row in rows:
        print(f"| {row.cells} | {' and '.join(f'{rate / peak:.0%}' for rate in row.rates)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="`--null_gpu --help` describes the null GPU's counts.")
    parser.add_argument("cases", nargs="*", choices=list(CASES), help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--profile", action="store_true", help="only print our profile of each case")
    parser.add_argument("--device", default="cpu", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1 or options.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    rows = []
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory() as work:
            ours = Ours(CASES[name], Path(work), options.threads, options.device)
            if options.profile:
                print("".join(line for _, line in ours.profile().lines))
            else:
                rows.append(compare(name, ours, options))
    if rows:
        print_table(rows, options)


if __name__ == "__main__":
    main()
