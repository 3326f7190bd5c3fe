"""dalle-pytorch loads a DALL-E and a VAE that we trained and exported, as its generate.py does, and draws the same.

ci/round_trip runs it as: tools/peer/python tools/peer/round_trip_dalle.py FOLDER
"""

import sys
from pathlib import Path

import torch
from originals import dalle, dalle_tokenizer
from round_trip_common import compare, export, load_as_documented, run, sample

PROMPT = "a large red circle"


def main(folder: Path) -> None:
    options = ["train.steps=20", "validation.samples=0", "grid.pictures=0", "ema.enabled=false"]
    options += ["dalle.rotary_emb=true", "dalle.shared_ff_ids=0,1", "dalle.share_input_output_emb=true"]
    run("train", "--config=configs/demo_dalle1.textproto", f"--output_dir={folder}/run", *options)
    ours = sample(folder / "run", f"--prompt={PROMPT}", "--temperature=0")
    model = load_as_documented(export(folder / "run", folder / "dalle.pt"))
    text = dalle_tokenizer.tokenizer.tokenize(PROMPT, model.text_seq_len)
    compare("pictures", ours, ((model.generate_images(text, filter_thres=0.99999) + 1) / 2).clamp(0, 1))

    # The VAE alone, in both forms, is the one that drew those.
    alone = torch.load(export(folder / "run/vae", folder / "vae.pt"))
    from_checkpoint = dalle.DiscreteVAE(**alone["hparams"])
    from_checkpoint.load_state_dict(alone["weights"])
    tokens = torch.arange(model.image_seq_len).view(1, -1) % model.num_image_tokens
    for vae in (from_checkpoint, load_as_documented(export(folder / "run/vae", folder / "vae.safetensors"))):
        assert torch.equal(vae.decode(tokens), model.vae.decode(tokens))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
