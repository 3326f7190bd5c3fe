"""Records imagen-pytorch's U-Net, with its losses, gradients and samplers, for the parity tests.

Run it as: tools/peer/python tools/peer/record_imagen.py
"""

import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from originals import elucidated, imagen
from recording import gradient_digests, pattern, save, set_weights, textproto

BATCH = 3
SIZE = 8
TEXT_DIM = 6
SMALL = {"dim": 8, "dim_mults": [1, 2], "attn_heads": 2, "attn_dim_head": 4, "max_text_len": 7}
SMALL |= {"attn_pool_num_latents": 3, "text_embed_dim": TEXT_DIM}

# Each is an ImagenConfig. Between them they switch every option but cross_embed_downsample, which fails in Python.
CASES: dict[str, dict[str, Any]] = {
    "defaults": {"unet": SMALL, "diffusion": {}, "sampler": {"steps": 5, "cond_scale": 2}},
    "efficient_upsampler": {
        "unet": SMALL
        | {"memory_efficient": True, "num_resnet_blocks": [2, 0], "layer_attns": [False, True], "layer_attns_depth": 2}
        | {"use_linear_attn": True, "use_linear_cross_attn": [True, False], "layer_cross_attns": False, "ff_mult": 1.5}
        | {"combine_upsample_fmaps": True, "init_conv_to_final_conv_residual": True, "max_text_len": 4},
        "diffusion": {"noise_schedule": "linear", "pred_objective": "v", "loss_type": "huber", "min_snr_gamma": 2},
        "upsampler": {"from_size": 4, "nearest": True},
        "sampler": {"steps": 4, "cond_scale": 1.5, "keep_parallel_frac": 0.4, "dynamic_thresholding": False},
    },
    "unconditional": {
        "unet": SMALL
        | {"cond_on_text": False, "attend_at_middle": False, "final_resnet_block": False, "init_cross_embed": False}
        | {"use_global_context_attn": False, "scale_skip_connection": False, "pixel_shuffle_upsample": False}
        | {"final_conv_kernel_size": 1, "channels": 1},
        "diffusion": {"pred_objective": "x_start", "loss_type": "l1", "min_snr_loss_weight": False},
        "sampler": {"steps": 4},
    },
    "elucidated_upsampler": {
        "unet": SMALL
        | {"self_cond": True, "attn_pool_text": False, "cond_dim": 10, "num_time_tokens": 1, "layer_mid_attns_depth": 2}
        | {"learned_sinu_pos_emb_dim": 4},
        "elucidated": {"sigma_max": 10, "s_churn": 1, "s_tmax": 5},
        "upsampler": {"from_size": 4, "nearest": True, "noise_schedule": "cosine", "sample_noise_level": 0.3},
        "sampler": {"steps": 4, "cond_scale": 1.5},
    },
}


def build(config: dict[str, Any]) -> Any:
    unet, sampler, upsampler = config["unet"], config["sampler"], config.get("upsampler", {})
    options: dict[str, Any] = {
        "unets": [imagen.NullUnet()] * bool(upsampler) + [imagen.Unet(**unet)],
        "image_sizes": [4] * bool(upsampler) + [SIZE],
        "text_embed_dim": TEXT_DIM,
        "channels": unet.get("channels", 3),
        "condition_on_text": unet.get("cond_on_text", True),
        "dynamic_thresholding": sampler.get("dynamic_thresholding", True),
        "lowres_noise_schedule": upsampler.get("noise_schedule", "linear"),
        "lowres_sample_noise_level": upsampler.get("sample_noise_level", 0.2),
        "per_sample_random_aug_noise_level": True,
    }
    if "elucidated" in config:
        own = {key.capitalize() if key[1] == "_" else key: value for key, value in config["elucidated"].items()}
        return elucidated.ElucidatedImagen(num_sample_steps=sampler["steps"], **options | own)
    own = {key + "s" * key.endswith(("schedule", "objective")): value for key, value in config["diffusion"].items()}
    if "noise_schedules" in own:
        own["noise_schedules"] = [own["noise_schedules"]] * len(options["unets"])
    return imagen.Imagen(timesteps=sampler["steps"], **options | own)


def noises(*names: Iterator[str] | list[str]) -> Any:
    order = itertools.chain(*names)

    def draw(shape: Any, **_: Any) -> torch.Tensor:
        return pattern(next(order), shape.shape if isinstance(shape, torch.Tensor) else shape) * 2

    return mock.patch.multiple(torch, randn=draw, randn_like=draw)


def record_loss(model: Any, config: dict[str, Any], image: torch.Tensor, text: Any) -> torch.Tensor:
    unet = model.unets[-1]
    lowres = ["lowres_noise"] * ("upsampler" in config)
    order = [*lowres, "level", "noise"] if "elucidated" in config else ["noise", *lowres]
    times = iter(["lowres_time"] if "elucidated" in config else ["level", "lowres_time"])
    forward = unet.forward

    def bounded(*inputs: Any, self_cond: Any = None, **named: Any) -> Any:
        """Ours is conditioned on a clipped estimate in training, as both are in sampling."""
        return forward(*inputs, self_cond=None if self_cond is None else self_cond.clamp(-1, 1), **named)

    def random_times(*_: Any, **__: Any) -> torch.Tensor:
        return pattern(next(times), [BATCH]).abs()

    with (
        noises(order),
        mock.patch.object(unet, "forward", bounded),
        mock.patch.object(imagen.GaussianDiffusionContinuousTimes, "sample_random_times", random_times),
        mock.patch.object(imagen, "prob_mask_like", lambda *_, **__: torch.arange(BATCH) != 1),
        mock.patch.object(elucidated, "random", lambda: 0),
    ):
        loss: torch.Tensor = model(image, unet=unet, text_embeds=text, unet_number=len(model.unets))
    return loss


def record_sample(model: Any, config: dict[str, Any], image: torch.Tensor, text: Any) -> torch.Tensor:
    unet, sampler = model.unets[-1], config["sampler"]
    guided = unet.forward_with_cond_scale

    def told_right(*inputs: Any, lowres_noise_times: Any, **named: Any) -> Any:
        """The elucidated sampler passes the small picture's time, where training passed its log-SNR."""
        if "elucidated" in config:
            lowres_noise_times = model.lowres_noise_schedule.get_condition(lowres_noise_times)
        return guided(*inputs, lowres_noise_times=lowres_noise_times, **named)

    order = ["lowres.0"] * ("upsampler" in config) + ["start"]
    with (
        noises(order, (f"step.{i}" for i in itertools.count())),
        mock.patch.object(unet, "forward_with_cond_scale", told_right),
    ):
        drawn: torch.Tensor = model.sample(
            text_embeds=text,
            batch_size=BATCH,
            cond_scale=sampler.get("cond_scale", 1),
            cfg_keep_parallel_frac=sampler.get("keep_parallel_frac", 0),
            start_at_unet_number=len(model.unets),
            start_image_or_video=image,
            use_tqdm=False,
        )
    return drawn


def record(name: str, config: dict[str, Any]) -> None:
    model = build(config).eval()  # Linear attention's dropout draws other masks there.
    unet = model.unets[-1]
    set_weights(unet)
    image = pattern("image", [BATCH, model.channels, SIZE, SIZE]).abs()
    text = pattern("text_encodings", [BATCH, 5, TEXT_DIM])
    text[0, 2:] = 0
    given = text if unet.cond_on_text else None
    outputs = []
    hook = unet.final_conv.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    loss = record_loss(model, config, image, given)
    hook.remove()
    loss.backward()
    names, gradients = gradient_digests(unet.named_parameters())
    tensors = {"output": outputs[-1], "loss": loss, "gradients": gradients}
    tensors["sample"] = record_sample(model, config, image, given)
    metadata = {"config": textproto(config), "parameters": " ".join(names)}
    save(f"dalle2/model/imagen/testdata/{name}.safetensors", tensors, metadata)


if __name__ == "__main__":
    for case, settings in CASES.items():
        record(case, settings)
