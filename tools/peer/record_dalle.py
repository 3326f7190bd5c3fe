"""Records dalle-pytorch's transformer, with its loss, gradients and generation, for the parity tests.

Run it as: tools/peer/python tools/peer/record_dalle.py
"""

import itertools
from typing import Any
from unittest import mock

import torch
from originals import dalle
from recording import gradient_digests, pattern, save, set_weights, textproto

BATCH = 2
SIDE = 8
TOKENS = 9
SMALL = {"dim": 8, "depth": 2, "heads": 2, "dim_head": 14, "num_text_tokens": 11, "text_seq_len": 5}
SMALL |= {"shift_tokens": False, "rotary_emb": False}
ALL_TYPES = ["axial_row", "axial_col", "conv_like", "full"]
CASES: dict[str, dict[str, Any]] = {
    "script_defaults": SMALL | {"sampler": {}},
    "shifted_rotary": SMALL
    | {"depth": 5, "attn_types": ALL_TYPES, "shift_tokens": True, "rotary_emb": True, "sandwich_norm": True}
    | {"null_cond_prob": 0.2, "sampler": {"cond_scale": 2.5, "temperature": 0.7, "filter_thres": 0.8}},
    "reversible_shared": SMALL
    | {"depth": 4, "attn_types": ALL_TYPES[1:3], "reversible": True, "stable": True, "loss_img_weight": 2}
    | {"shared_attn_ids": [0, 1, 0, 2], "shared_ff_ids": [3, 3], "share_input_output_emb": True, "shift_tokens": True}
    | {"sampler": {"filter_thres": 0.1}},
}


def generate(model: Any, text: torch.Tensor, sampler: dict[str, Any], prime: torch.Tensor | None) -> torch.Tensor:
    places = itertools.count(0 if prime is None else SIDE * SIDE * 7 // 16)

    def noise(logits: torch.Tensor) -> torch.Tensor:
        uniform = pattern(f"token.{next(places)}", [BATCH, TOKENS]).abs()
        return torch.nn.functional.pad(-(-uniform.log()).log(), (logits.shape[1] - TOKENS, 0))

    forward = model.forward
    with (
        mock.patch.object(dalle, "gumbel_noise", noise),
        # Its guidance erases the caller's text.
        mock.patch.object(model, "forward", lambda text, *more, **named: forward(text.clone(), *more, **named)),
        mock.patch.multiple(model.vae, decode=lambda tokens: tokens, get_codebook_indices=lambda _: prime),
    ):
        picture = None if prime is None else torch.zeros(BATCH, 3, 2 * SIDE, 2 * SIDE)
        tokens: torch.Tensor = model.generate_images(text, img=picture, **{"filter_thres": 0.9} | sampler)
    return tokens


def record(name: str, config: dict[str, Any]) -> None:
    options = {key: value for key, value in config.items() if key not in ("sampler", "null_cond_prob")}
    model = dalle.DALLE(vae=dalle.DiscreteVAE(2 * SIDE, TOKENS, num_layers=1), **options)
    set_weights(model)
    text = torch.tensor([[3, 10, 1, 0, 0], [7, 7, 2, 5, 9]])
    image = (pattern("image_tokens", [BATCH, SIDE * SIDE]).abs() * TOKENS).long()
    logits = model(text, image)
    loss = model(text, image, return_loss=True)
    loss.backward()
    names, gradients = gradient_digests(model.named_parameters())
    tensors = {"text": text, "image": image, "loss": loss, "gradients": gradients}
    tensors |= {"text_logits": logits[:, :5, :-TOKENS], "image_logits": logits[:, 5:, -TOKENS:]}
    tensors["generated"] = generate(model, text, config["sampler"], None)
    tensors["primed"] = generate(model, text, config["sampler"], image)
    config = config | {"num_image_tokens": TOKENS, "image_fmap_size": SIDE}
    metadata = {"config": textproto(config), "parameters": " ".join(names)}
    save(f"dalle2/model/dalle/testdata/{name}.safetensors", tensors, metadata)


if __name__ == "__main__":
    for case, settings in CASES.items():
        record(case, settings)
