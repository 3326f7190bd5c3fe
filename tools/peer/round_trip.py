"""Trains a decoder here and exports it. dalle2-pytorch must load it with strict=True, and draw the same pictures.

Run it as ci/round_trip.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from dalle2_pytorch.train_configs import DecoderConfig
from recording import ROOT
from safetensors.torch import load_file

UNET = {"dim": 16, "dim_mults": [1, 2], "image_embed_dim": 12, "attn_heads": 2, "sparse_attn": True}
DECODER = {"unets": [UNET], "image_sizes": [8], "sample_timesteps": 10, "predict_v": True, "beta_schedule": ["linear"]}
CONFIG = {"decoder": DECODER, "data": {"webdataset_base_url": "builtin:shapes", "batch_size": 8}, "train": {"lr": 2e-3}}


def run(command: str, *arguments: str) -> None:
    subprocess.run([ROOT / "bazel-bin/dalle2" / command, *arguments], check=True)


def largest_difference(out: Path) -> float:
    (out / "decoder.json").write_text(json.dumps(CONFIG))
    noise = torch.randn(48, 3, 8, 8)
    np.save(out / "noise.npy", noise.numpy())
    run("train", f"--config={out}/decoder.json", f"--output_dir={out}", "--max_steps=30")
    inputs = [f"--image_embeds={out}/data/kinds.npy", f"--init_noise={out}/noise.npy", "--cond_scale=2"]
    run("sample", f"--checkpoint={out}", f"--out={out}/ours.npy", *inputs)
    run("convert", "export", f"--checkpoint={out}", f"--out={out}/decoder.safetensors")

    decoder = DecoderConfig(**DECODER).create()
    decoder.load_state_dict(load_file(out / "decoder.safetensors"), strict=True)
    with mock.patch.object(torch, "randn", lambda *_, **__: noise):
        theirs = decoder.sample(image_embed=torch.from_numpy(np.load(out / "data/kinds.npy")), cond_scale=2)
    return float(np.abs(theirs.clamp(0, 1).numpy() - np.load(out / "ours.npy")).max())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        difference = largest_difference(Path(folder))
    print(f"The pictures differ by at most {difference:.1e}.")
    sys.exit(0 if difference < 1e-4 else 1)
