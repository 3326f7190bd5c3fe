"""Writes a small checkpoint with each of several old releases of DALLE-pytorch, and records what that release draws.

Run it after record_text.py, as: tools/peer/python tools/peer/record_old_dalle_files.py
"""

from typing import Any

import torch
from old_originals import release
from originals import dalle_tokenizer
from record_dalle_files import PROMPT
from recording import ROOT, pattern, save, set_weights

FOLDER = "dalle2/tests/testdata/old_dalle"

# The oldest release that is accepted, and the oldest with each other way of naming the parameters.
ACCEPTED: dict[str, dict[str, Any]] = {
    "0.9.1": {"attn_types": ("axial_col",)},
    "0.12.1": {"stable": True, "reversible": True},
    "1.0.3": {"shift_tokens": True, "rotary_emb": True},
}
# The newest that is refused for each reason.
REFUSED: dict[str, dict[str, Any]] = {
    "0.8.3": {},
    "1.0.2": {"rotary_emb": True},
    "1.4.2": {"attn_types": ("conv_like",)},
}


def write(package: Any, version: str, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    """As that release's train_dalle.py saves: with Adam's state from 0.12.5 on, and with a version from 1.2.0 on."""
    tokenizer = dalle_tokenizer.HugTokenizer(ROOT / "dalle2/text/testdata/words.json")
    vae_params = {"image_size": 8, "num_layers": 1, "num_tokens": 9, "codebook_dim": 4, "hidden_dim": 2}
    hparams = {"num_text_tokens": tokenizer.vocab_size, "text_seq_len": 6, "dim": 4, "depth": 1, "heads": 2}
    hparams |= {"dim_head": 12} | options
    model = package.DALLE(vae=package.DiscreteVAE(**vae_params), **hparams)
    set_weights(model.requires_grad_())
    model.vae.requires_grad_(False)
    text = tokenizer.tokenize(PROMPT, 6)
    saved = {"hparams": hparams, "vae_params": vae_params}
    expected = {}
    if version == "1.0.3":
        adam = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 3e-4)
        model(text, pattern("image", [1, 3, 8, 8]).abs(), return_loss=True).backward()
        adam.step()
        saved["opt_state"] = adam.state_dict()
        weight = model.get_parameter("transformer.layers.layers.0.0.fn.fn.fn.to_qkv.weight")
        expected["moment"] = adam.state[weight]["exp_avg"]
    stamp = {"version": version} if version == "1.4.2" else {}
    torch.save(saved | stamp | {"weights": model.state_dict()}, ROOT / FOLDER / f"{version}.pt")
    # The loss depends on every weight of the transformer, as the likeliest tokens need not.
    with torch.no_grad():
        expected[f"{version}.loss"] = model.eval()(text, torch.arange(16).view(1, 16) % 9, return_loss=True)
    expected[f"{version}.image"] = ((model.generate_images(text, filter_thres=0.9999) + 1) / 2).clamp(0, 1)
    return expected | {"text": text}


if __name__ == "__main__":
    (ROOT / FOLDER).mkdir(exist_ok=True)
    tensors: dict[str, torch.Tensor] = {}
    for name, settings in (ACCEPTED | REFUSED).items():
        with release("dalle-pytorch", name) as old:
            results = write(old, name, settings)
        tensors |= results if name in ACCEPTED else {}
    save(f"{FOLDER}/expected.safetensors", tensors, {"config": ""})
