"""Records dalle-pytorch's discrete VAE, OpenAI's dVAE and taming's VQGANs, for the parity tests.

Run it as: tools/peer/python tools/peer/record_vae.py
"""

import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import yaml
from originals import dalle, dalle_vae, openai
from recording import gradient_digests, pattern, save, set_weights, textproto

BATCH = 3
SIZE = 16
SMALL = {"num_tokens": 10, "codebook_dim": 6, "hidden_dim": 5, "temperature": 0.8}
DISCRETE: dict[str, dict[str, Any]] = {
    "plain": SMALL,
    "straight_through": SMALL | {"num_layers": 2, "num_resnet_blocks": 2, "straight_through": True, "channels": 4},
    "reinmax": SMALL
    | {"num_layers": 1, "straight_through": True, "reinmax": True, "smooth_l1_loss": True, "kl_div_loss_weight": 0.01},
}
VQGAN = {
    "ch": 32,
    "ch_mult": [1, 1, 2],
    "z_channels": 6,
    "num_res_blocks": 1,
    "attn_resolutions": [4],
    "resolution": 16,
}


def gumbel_noise(noise: torch.Tensor) -> Any:
    """Makes gumbel_softmax add `noise`, which it takes as minus the logarithm of an exponential draw."""
    return mock.patch.object(torch.Tensor, "exponential_", lambda x: x.copy_((-noise).exp()))


def record_discrete(name: str, options: dict[str, Any]) -> None:
    # Its divergence is a sum over the batch, and ours a mean.
    vae = dalle.DiscreteVAE(SIZE, **options | {"kl_div_loss_weight": options.get("kl_div_loss_weight", 0) / BATCH})
    set_weights(vae)
    image = pattern("image", [BATCH, vae.channels, SIZE, SIZE]).abs()
    side = SIZE >> vae.num_layers
    with gumbel_noise(pattern("gumbel", [BATCH, side, side, vae.num_tokens]).permute(0, 3, 1, 2) * 2):
        loss = vae(image, return_loss=True)
    loss.backward()
    names, gradients = gradient_digests(vae.named_parameters())
    tokens = vae.get_codebook_indices(image)
    decoded = vae.decode(tokens)
    decoded[:, :3] = (decoded[:, :3] + 1) / 2
    tensors = {"encoded": vae(image, return_logits=True), "tokens": tokens, "decoded": decoded.clamp(0, 1)}
    metadata = {"config": textproto({"discrete": options}), "parameters": " ".join(names)}
    save(f"dalle2/model/vae/testdata/{name}.safetensors", tensors | {"loss": loss, "gradients": gradients}, metadata)


def openai_vae(n_hid: int, n_init: int, vocab_size: int, n_blk_per_group: int) -> Any:
    """dalle-pytorch's wrapper, around halves that are not downloaded."""
    common = {"n_hid": n_hid, "vocab_size": vocab_size, "n_blk_per_group": n_blk_per_group, "requires_grad": False}
    halves = [openai.Encoder(**common), openai.Decoder(n_init=n_init, **common)]
    with mock.patch.multiple(
        dalle_vae, download=str, load_model=lambda _: halves.pop(0), get_pkg_version=lambda _: "1"
    ):
        vae = dalle_vae.OpenAIDiscreteVAE()
    vae.num_tokens = vocab_size
    return vae


def vqgan_yaml(options: dict[str, Any], gumbel: bool) -> str:
    params: dict[str, Any] = {"n_embed": 12, "embed_dim": 6 if gumbel else 4}
    params["ddconfig"] = options | {"double_z": False, "in_channels": 3, "out_ch": 3, "dropout": 0.0}
    params["lossconfig"] = {"target": "taming.modules.losses.vqperceptual.DummyLoss"}
    if gumbel:
        params["temperature_scheduler_config"] = {"target": "builtins.dict"}
    target = "taming.models.vqgan." + ("GumbelVQ" if gumbel else "VQModel")
    return str(yaml.dump({"model": {"base_learning_rate": 4.5e-6, "target": target, "params": params}}))


def vqgan_vae(config: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.yaml").write_text(config)
        torch.save({"state_dict": {}}, Path(folder, "model.ckpt"))
        return dalle_vae.VQGanVAE(f"{folder}/model.ckpt", f"{folder}/model.yaml").eval()


def round_trip(vae: Any, image: torch.Tensor) -> dict[str, torch.Tensor]:
    """The Gumbel VQGAN adds noise even here, and ours takes the likeliest token."""
    with gumbel_noise(torch.zeros([])), torch.no_grad():
        tokens = vae.get_codebook_indices(image)
        return {"tokens": tokens, "decoded": vae.decode(tokens)}


def main() -> None:
    for name, options in DISCRETE.items():
        record_discrete(name, options)
    image = pattern("image", [BATCH, 3, SIZE, SIZE]).abs()

    sizes = {"n_hid": 64, "n_init": 8, "vocab_size": 512, "n_blk_per_group": 2}
    vae = openai_vae(**sizes)
    spelt_out = {n + ("eight" if n.endswith("w") else "ias"): p.requires_grad_() for n, p in vae.named_parameters()}
    set_weights(mock.Mock(named_parameters=spelt_out.items))
    tensors = round_trip(vae, image) | {"encoded": vae.enc(openai.map_pixels(image))}
    save("dalle2/model/vae/testdata/openai.safetensors", tensors, {"config": textproto({"openai": sizes})})

    for name, gumbel in ("vqgan", False), ("gumbel_vqgan", True):
        vae = vqgan_vae(vqgan_yaml(VQGAN, gumbel))
        model = vae.model
        set_weights(model)
        encoded = model.quant_conv(model.encoder(image * 2 - 1))
        tensors = round_trip(vae, image) | {"encoded": model.quantize.proj(encoded) if gumbel else encoded}
        config = VQGAN | {"n_embed": 12, "embed_dim": encoded.shape[1], "gumbel": gumbel}
        save(f"dalle2/model/vae/testdata/{name}.safetensors", tensors, {"config": textproto({"vqgan": config})})


if __name__ == "__main__":
    main()
