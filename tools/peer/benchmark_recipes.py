"""Trains each recipe on Fashion-MNIST for the same number of FLOPs, and plots fd_dinov2 along the way.

Run it as tools/benchmark_recipes. It fails unless some recipe reaches the baseline's final score in half the FLOPs.
The same command resumes. The images are by Zalando Research (MIT licence), from Debian's dataset-fashion-mnist.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from fashion_mnist import SOURCE, read_training_set
from matplotlib.figure import Figure
from shards import write_shards
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoTokenizer, Dinov2Model, T5EncoderModel

ROOT = Path(__file__).resolve().parent.parent.parent
TRAIN = ROOT / "bazel-bin/dalle2/train"
CLASS_NAMES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
T5 = "google-t5/t5-small"
TOKENS = 5  # Of the longest caption.
IMAGES = 20000
SHARD_ROWS = 1000
BATCH = 32
REPA_PIXELS = 56
SHARES = np.array([0.25, 0.5, 0.75, 1])  # Of the FLOPs, at which each run is scored.

COMMON = f"""
data {{ image_size: 16 splits {{ train: 0.95 val: 0.05 test: 0 }} }}
train {{ global_batch_size: {BATCH} threads: 1 }}
optimizer {{ lr: 2e-3 warmup_steps: 20 }}
ema {{ beta: 0.9 update_after_step: 0 }}
validation {{ samples: 0 }}
grid {{ pictures: 0 }}
evaluate {{ samples: 128 fd_dinov2 {{}} }}
"""
DECODER = """decoder={
  unet { dim: 16 dim_mults: [1, 2] attn_heads: 2 image_embed_dim: 512 channels: 1 }
  sampler { steps: 20 }
}"""
# A shift below 1 spends less on the noisiest times, which suits tiny images.
FLOW = "prediction: flow flow_shift: 0.5 logit_normal {}"
TRANSFORMER = f"""dit={{
  transformer {{
    num_layers: 3 num_attention_heads: 3 attention_head_dim: 32 in_channels: 1 patch_size: 4
    caption_channels: 512 max_text_len: {TOKENS}
  }}
  diffusion {{ {FLOW} }}
  sampler {{ steps: 20 solver: ddim }}
  cond_drop_prob: 0
}}"""
# The first is the baseline.
RECIPES = {
    "defaults": [DECODER],
    "min-snr": [DECODER, "decoder.diffusion.min_snr_gamma=5"],
    "repa": [DECODER, f"decoder.repa={{hidden_dim: 128 image_size: {REPA_PIXELS}}}"],
    "flow": [DECODER, f"decoder.diffusion={{{FLOW}}}"],
    "dit-flow": [TRANSFORMER],
}


class Result(NamedTuple):
    steps: int
    scores: np.ndarray  # [seeds, SHARES]


def write_data(source: Path, folder: Path) -> None:
    """The transformer reads T5's encodings of the caption. The decoder reads their mean, in place of an embedding."""
    images, labels = read_training_set(source)
    labels = labels[:IMAGES]
    tokens = AutoTokenizer.from_pretrained(T5)(
        CLASS_NAMES, padding="max_length", max_length=TOKENS, return_tensors="pt"
    )
    with torch.no_grad():
        encodings = T5EncoderModel.from_pretrained(T5)(**tokens).last_hidden_state
    encodings = (encodings * tokens.attention_mask[..., None]).numpy()
    means = encodings.sum(axis=1) / tokens.attention_mask.sum(dim=1, keepdim=True).numpy()
    partial = folder.with_suffix(".partial")
    write_shards(partial, images[:IMAGES], means[labels], SHARD_ROWS, [CLASS_NAMES[label] for label in labels])
    for shard, rows in enumerate(labels.reshape(-1, SHARD_ROWS)):
        np.save(partial / f"text_emb_{shard:05d}.npy", encodings[rows].astype(np.float16))
    partial.rename(folder)


def train(out: Path, *arguments: str) -> str:
    command = [str(TRAIN), f"--config={out}/common.textproto", f"data.url={out}/data", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"dalle2 train failed:\n{done.stderr}")
    return done.stdout


def dinov2_gflop() -> float:
    model = Dinov2Model.from_pretrained("facebook/dinov2-small", attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, REPA_PIXELS, REPA_PIXELS))
    return float(counter.get_total_flops()) / 1e9


def step_gflop(out: Path, recipe: str) -> float:
    """Of the forward and the backward pass, and of REPA's DINOv2."""
    plan = train(out, *RECIPES[recipe], "train.steps=1", "--dry_run")
    (own,) = re.findall(r"computation: (\S+) GFLOP a sample", plan)
    return BATCH * (float(own) + (dinov2_gflop() if recipe == "repa" else 0))


def score(out: Path, recipe: str, steps: int, seed: int) -> list[float]:
    run = out / f"{recipe}_{steps}_{seed}"
    length = [f"train.steps={steps}", f"evaluate.every_steps={steps // len(SHARES)}"]
    train(out, *RECIPES[recipe], *length, f"seed={seed}", f"evaluate.cache_dir={out}/features", f"--output_dir={run}")
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    scores = [line["fd_dinov2"] for line in lines if "fd_dinov2" in line]
    print(f"{recipe}, seed {seed}: {np.round(scores)}", file=sys.stderr, flush=True)
    return scores


def share_to_reach(result: Result, target: float) -> float:
    """The first share of the FLOPs from which on the mean over the seeds is at least as good. It may be infinite."""
    means = result.scores.mean(axis=0)
    return min((share for i, share in enumerate(SHARES) if means[i:].max() <= target), default=np.inf)


def print_table(results: dict[str, Result], target: float) -> None:
    shares = " | ".join(f"At {share:.0%}" for share in SHARES)
    print(f"| Recipe | Steps | {shares} | Reaches {target:,.0f} by |")
    print("|---" * (len(SHARES) + 3) + "|")
    for recipe, result in results.items():
        cells = " | ".join(f"{at.mean():,.0f} ({at.min():,.0f} to {at.max():,.0f})" for at in result.scores.T)
        share = share_to_reach(result, target)
        print(f"| {recipe} | {result.steps:,} | {cells} | {f'{share:.0%}' if share <= 1 else 'never'} |")


def plot(results: dict[str, Result], target: float, tflop: float, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for (recipe, result), marker in zip(results.items(), "osD^v", strict=False):
        (line,) = axes.plot(SHARES * tflop, result.scores.mean(axis=0), marker=marker, label=recipe)
        lowest, highest = result.scores.min(axis=0), result.scores.max(axis=0)
        axes.fill_between(SHARES * tflop, lowest, highest, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.axhline(target, color="black", linestyle=":", label="the defaults' final score")
    axes.set(xlabel="Training TFLOP", ylabel="fd_dinov2 (lower is better)", title="Fashion-MNIST at 16 pixels")
    figure.legend(loc="outside right upper")
    figure.savefig(path, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser("tools/benchmark_recipes", description=__doc__)
    parser.add_argument("recipes", nargs="*", choices=list(RECIPES), help="beside the defaults. Default: all")
    parser.add_argument("--source", type=Path, default=SOURCE)
    parser.add_argument("--out", type=Path, default=Path("runs/recipes"))
    parser.add_argument("--steps", type=int, default=800, help="of the baseline, whose FLOPs every run gets")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if options.steps < 100 or options.seeds < 1:
        parser.error("--steps must be at least 100, and --seeds at least 1")
    out: Path = options.out
    if not (out / "data").exists():
        write_data(options.source, out / "data")
    (out / "common.textproto").write_text(COMMON)

    recipes = dict.fromkeys(["defaults", *(options.recipes or RECIPES)])
    costs = {recipe: step_gflop(out, recipe) for recipe in recipes}
    budget = options.steps * costs["defaults"]
    steps = {recipe: round(budget / cost / len(SHARES)) * len(SHARES) for recipe, cost in costs.items()}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        # The transformer's shape and the shift were chosen with seed 0.
        seeds = range(1, options.seeds + 1)
        runs = {recipe: [pool.submit(score, out, recipe, steps[recipe], seed) for seed in seeds] for recipe in recipes}
    results = {recipe: Result(steps[recipe], np.array([run.result() for run in runs[recipe]])) for recipe in recipes}

    target = results["defaults"].scores[:, -1].mean()
    print_table(results, target)
    plot(results, target, budget / 1000, out / "recipes.png")
    print(f"\nEach run has {budget / 1000:.2f} TFLOP. The plot is {out}/recipes.png.")
    if not any(share_to_reach(result, target) <= 0.5 for name, result in results.items() if name != "defaults"):
        sys.exit("No recipe reaches the defaults' final score in half their FLOPs.")


if __name__ == "__main__":
    main()
