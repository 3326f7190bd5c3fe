"""Records diffusers' AutoencoderKL, and REPA's loss on the patch features of transformers' DINOv2.

Run it as: tools/peer/python tools/peer/record_latents.py
"""

import tempfile
from typing import Any

import torch
from diffusers import AutoencoderKL
from record_metrics import relu_weights
from recording import ROOT, gradient_digests, pattern, save, set_weights
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import Dinov2Config, Dinov2Model

FOLDER = "dalle2/tests/testdata/latents"
VAES: dict[str, dict[str, Any]] = {
    "sd": {"block_out_channels": [4, 8], "latent_channels": 4, "norm_num_groups": 2},
    "flux": {
        "block_out_channels": [4, 4, 8],
        "layers_per_block": 2,
        "latent_channels": 5,
        "norm_num_groups": 4,
        "scaling_factor": 0.3611,
        "shift_factor": 0.1159,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    },
    "no_attention": {"block_out_channels": [4], "latent_channels": 2, "norm_num_groups": 1}
    | {"mid_block_add_attention": False},
}


def record_vae(name: str, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Also writes its config.json. The test makes the weights from their names."""
    levels = len(options["block_out_channels"])
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * levels, up_block_types=["UpDecoderBlock2D"] * levels, **options
    ).eval()
    set_weights(vae)
    vae.save_config(ROOT / FOLDER / name)
    scale, shift = vae.config.scaling_factor, vae.config.shift_factor or 0
    posterior = vae.encode(pattern("image", [2, 3, 8, 12]).abs() * 2 - 1).latent_dist
    decoded = vae.decode(pattern("latent", posterior.mean.shape) / scale + shift).sample
    return {
        f"{name}.mean": (posterior.mean - shift) * scale,
        f"{name}.deviation": posterior.std * scale,
        f"{name}.decoded": (decoded / 2 + 0.5).clamp(0, 1),
    }


def record_real_vae() -> None:
    """It is downloaded. The image is not square."""
    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    image = functional.interpolate(pattern("image", [1, 3, 5, 7]).abs(), (40, 56), mode="bilinear")
    posterior = vae.encode(image * 2 - 1).latent_dist
    scale = vae.config.scaling_factor
    decoded = (vae.decode(posterior.mean).sample / 2 + 0.5).clamp(0, 1)
    tensors = {"mean": posterior.mean * scale, "deviation": posterior.std * scale, "decoded": decoded}
    save("dalle2/tests/testdata/hub/sd-vae-ft-mse.safetensors", tensors, {"config": "", "parameters": ""})


def patch_features() -> torch.Tensor:
    """Of two images of 8 by 18 pixels. With repa.image_size=84, DINOv2 sees 4 by 9 patches of them."""
    with tempfile.TemporaryDirectory() as folder:  # Its files have other names than its modules.
        config = Dinov2Config(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=70)
        Dinov2Model(config).save_pretrained(folder)
        save_file(relu_weights(load_file(f"{folder}/model.safetensors")), f"{folder}/model.safetensors")
        dinov2 = Dinov2Model.from_pretrained(folder, use_kernels=False)
    images = pattern("image", [2, 3, 8, 18]).abs()
    images = functional.interpolate(images, (56, 126), mode="bicubic", antialias=True).clamp(0, 1)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    features: torch.Tensor = dinov2((images - mean) / deviation).last_hidden_state[:, 1:]
    return features.mT.unflatten(2, (4, 9))


def record_repa() -> None:
    """A denoiser of two linear layers on tokens of 2 by 3 places, with the paper's projector on the first."""
    with torch.no_grad():
        features = patch_features()
    linear, silu = torch.nn.Linear, torch.nn.SiLU
    projector = torch.nn.Sequential(linear(6, 10), silu(), linear(10, 10), silu(), linear(10, 8))
    model = torch.nn.ModuleDict({"first": linear(3, 6), "second": linear(6, 3), "repa": projector})
    set_weights(model)
    hidden = model["first"](pattern("noisy", [2, 6, 3]))
    target = functional.interpolate(features, (2, 3), mode="bilinear", antialias=True).flatten(2).mT
    cosine = (functional.normalize(projector(hidden), dim=-1) * functional.normalize(target, dim=-1)).sum(-1)
    loss = model["second"](hidden).square().mean((1, 2)) + 0.7 * (1 - cosine.mean(1))
    loss.mean().backward()
    names, gradients = gradient_digests(model.named_parameters())
    metadata = {"config": "weight: 0.7 hidden_dim: 10 feature_dim: 8 image_size: 84", "parameters": " ".join(names)}
    save(f"{FOLDER}/repa.safetensors", {"features": features, "loss": loss, "gradients": gradients}, metadata)


def main() -> None:
    tensors: dict[str, torch.Tensor] = {}
    with torch.no_grad():
        for name, options in VAES.items():
            tensors |= record_vae(name, options)
        record_real_vae()
    save(f"{FOLDER}/vaes.safetensors", tensors, {"config": "", "parameters": ""})
    record_repa()


if __name__ == "__main__":
    main()
