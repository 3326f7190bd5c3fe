"""dalle-pytorch loads a DALL-E and a VAE that we trained and exported, as its generate.py does, and draws the same.

ci/round_trip runs it as: tools/peer/python tools/peer/round_trip_dalle.py FOLDER
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from originals import dalle, dalle_tokenizer
from recording import ROOT

PROMPT = "a large red circle"


def run(command: str, *arguments: str) -> None:
    subprocess.run([ROOT / "bazel-bin/dalle2" / command, *arguments], check=True)


def main(folder: Path) -> None:
    options = ["train.steps=20", "validation.samples=0", "grid.pictures=0", "ema.enabled=false"]
    options += ["dalle.rotary_emb=true", "dalle.shared_ff_ids=0,1", "dalle.share_input_output_emb=true"]
    run("train", "--config=configs/demo_dalle1.textproto", f"--output_dir={folder}/run", *options)
    run("sample", f"--checkpoint={folder}/run", f"--prompt={PROMPT}", "--temperature=0", f"--out={folder}/ours.npy")
    run("convert", "export", f"--checkpoint={folder}/run", f"--out={folder}/dalle.pt")
    run("convert", "export", f"--checkpoint={folder}/run/vae", f"--out={folder}/vae.pt")

    alone = torch.load(folder / "vae.pt")
    dalle.DiscreteVAE(**alone["hparams"]).load_state_dict(alone["weights"])
    saved = torch.load(folder / "dalle.pt")
    model = dalle.DALLE(vae=dalle.DiscreteVAE(**saved["vae_params"]), **saved["hparams"])
    model.load_state_dict(saved["weights"])
    text = dalle_tokenizer.tokenizer.tokenize(PROMPT, model.text_seq_len)
    theirs = ((model.generate_images(text, filter_thres=0.99999) + 1) / 2).clamp(0, 1).numpy()
    difference = np.abs(theirs - np.load(folder / "ours.npy")).max()
    print(f"differs by {difference:.1e}")
    sys.exit(0 if difference < 1e-4 else 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
