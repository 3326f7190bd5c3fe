"""Writes small checkpoints as the DALL-E 1 and Imagen originals save them, and what those draw, for `convert`'s tests.

Run it after record_text.py, as: tools/peer/python tools/peer/record_dalle_files.py
"""

import math
from typing import Any
from unittest import mock

import torch
from originals import dalle, dalle_tokenizer, imagen, imagen_trainer
from record_vae import VQGAN, openai_vae, round_trip, vqgan_vae, vqgan_yaml
from recording import ROOT, pattern, save, set_weights

FOLDER = ROOT / "dalle2/tests/testdata/dalle"
PROMPT = "a large red circle"


def overlap_weights(module: torch.nn.Module, steps: tuple[int, ...] = (7, 3, 2, 1)) -> None:
    """Makes each parameter a view of few numbers, so that the file of a wide network is small."""
    for name, parameter in module.named_parameters():
        strides = steps[: parameter.ndim]
        values = pattern(name, [sum(stride * size for stride, size in zip(strides, parameter.shape, strict=True))])
        scale = math.sqrt(3 / parameter[0].numel()) if parameter.ndim > 1 else 0.5
        parameter.data = (values * scale).as_strided(parameter.shape, strides)


def write_dalle() -> dict[str, torch.Tensor]:
    vae_params = {"image_size": 8, "num_layers": 1, "num_tokens": 9, "channels": 3, "codebook_dim": 4, "hidden_dim": 4}
    vae = dalle.DiscreteVAE(**vae_params)
    set_weights(vae)
    torch.save({"hparams": vae_params, "weights": vae.state_dict()}, FOLDER / "vae.pt")
    tokenizer = dalle_tokenizer.HugTokenizer(ROOT / "dalle2/text/testdata/words.json")
    hparams: dict[str, Any] = {"num_text_tokens": tokenizer.vocab_size, "text_seq_len": 6, "dim": 8, "depth": 3}
    hparams |= {"heads": 2, "dim_head": 12, "attn_types": ("axial_row", "full"), "ff_dropout": 0.0, "reversible": False}
    hparams |= {"shared_attn_ids": ("a", "b"), "shared_ff_ids": None, "share_input_output_emb": True}
    model = dalle.DALLE(vae=vae, **hparams)
    set_weights(model)
    text = tokenizer.tokenize(PROMPT, 6)
    adam = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 3e-4)
    for _ in range(2):
        adam.zero_grad()
        model(text, pattern("image", [1, 3, 8, 8]).abs(), return_loss=True).backward()
        adam.step()
    saved = {"hparams": hparams, "vae_params": vae_params, "epoch": 0, "version": "1.6.6"}
    saved |= {"vae_class_name": "DiscreteVAE", "weights": model.state_dict(), "opt_state": adam.state_dict()}
    torch.save(saved, FOLDER / "dalle.pt")
    torch.save(saved | {"weights": "look into consolidating", "opt_state": None}, FOLDER / "auxiliary.pt")
    drawn = model.generate_images(text, filter_thres=0.9999)
    return {"dalle": ((drawn + 1) / 2).clamp(0, 1), "moment": adam.state[model.to_logits[0].weight]["exp_avg"]}


def write_pretrained() -> dict[str, torch.Tensor]:
    image = pattern("image", [1, 3, 16, 16]).abs()
    vae = openai_vae(64, 8, 512, 1)
    overlap_weights(vae)
    # The format from before PyTorch 1.6 would also hold the classes' source.
    with mock.patch("torch.serialization.get_source_lines_and_file", lambda _: ([], 0, "")):
        torch.save(vae.enc, FOLDER / "encoder.pkl", _use_new_zipfile_serialization=False)
    torch.save(vae.dec, FOLDER / "decoder.pkl")
    expected = {"openai": round_trip(vae, image)["decoded"]}

    config = vqgan_yaml(VQGAN | {"ch_mult": [1, 1], "attn_resolutions": [8]}, gumbel=False)
    (FOLDER / "vqgan.yaml").write_text(config)
    vae = vqgan_vae(config)
    overlap_weights(vae)
    state = vae.model.state_dict() | {"loss.discriminator.main.0.bias": torch.ones(2)}
    torch.save({"epoch": 3, "callbacks": {dict: {}}, "state_dict": state}, FOLDER / "vqgan.ckpt")
    return expected | {"vqgan": round_trip(vae, image)["decoded"]}


def write_imagen() -> dict[str, torch.Tensor]:
    options = {"dim": 4, "dim_mults": (1,), "attn_heads": 2, "attn_dim_head": 4, "max_text_len": 3}
    options |= {"use_linear_cross_attn": True, "attn_pool_text": False, "init_cross_embed_kernel_sizes": (1, 3)}
    model = imagen.Imagen(imagen.Unet(**options), image_sizes=4, text_embed_dim=4, timesteps=3, pred_objectives="v")
    overlap_weights(model)
    trainer = imagen_trainer.ImagenTrainer(model, use_ema=False)
    trainer.save(str(FOLDER / "imagen.pt"), without_optim_and_sched=True)
    text = pattern("text_encodings", [1, 2, 4])
    with torch.no_grad():
        output = model.unets[0](pattern("noisy", [1, 3, 4, 4]), torch.ones(1), text_embeds=text, text_mask=text.any(2))
    return {"imagen": output}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    tensors = write_dalle() | write_pretrained() | write_imagen()
    save("dalle2/tests/testdata/dalle/expected.safetensors", tensors, {"config": ""})
