"""Records dalle2-pytorch's U-Net, losses, gradients, samplers and optimizer for the parity tests.

Run it as: tools/peer/python tools/peer/record_decoder.py

The original is patched in three places, each marked CORRECTED, where we leave one of its bugs behind.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import dalle2_pytorch.dalle2_pytorch as original
import pytorch_warmup
import torch
from dalle2_pytorch.optimizer import get_optimizer
from ema_pytorch import EMA
from recording import gradient_digests, pattern, save, set_weights, textproto

Options = dict[str, Any]

SIZE = 8
TEXT_TOKENS = 5
SMALL = {"dim": 8, "dim_mults": [1, 2], "num_resnet_blocks": 1, "resnet_groups": 2, "attn_heads": 2, "attn_dim_head": 4}
IMAGE = SMALL | {"image_embed_dim": 6}
TEXT = {"cond_on_text_encodings": True, "text_embed_dim": 7}

# Each is a DecoderConfig. Between them they switch every option.
DECODERS: dict[str, Options] = {
    "defaults": {
        "unet": {"dim": 16, "image_embed_dim": 6},
        "diffusion": {},
        "sampler": {"steps": 5, "cond_scale": 2},
    },
    "efficient_text": {
        "unet": IMAGE
        | TEXT
        | {
            "max_text_len": 9,
            "cond_dim": 12,
            "memory_efficient": True,
            "sparse_attn": True,
            "self_attn": [False, True],
        },
        "diffusion": {"timesteps": 24, "beta_schedule": "linear", "prediction": "v", "vb_loss_weight": 0.01},
        "sampler": {"cond_scale": 1.5},
    },
    "cosine_attention": {
        "unet": IMAGE
        | TEXT
        | {"max_text_len": 3, "cosine_sim_self_attn": True, "cosine_sim_cross_attn": True, "attn_dim_head": 32}
        | {"num_image_tokens": 2, "num_time_tokens": 3, "add_image_embeds_to_time": False},
        "diffusion": {"timesteps": 50, "beta_schedule": "quadratic", "prediction": "x_start", "loss_type": "l1"}
        | {"learned_variance_constrain_frac": True, "vb_loss_weight": 0.05},
        "sampler": {"steps": 3, "ddim_eta": 0.7},
    },
    "other_convolutions": {
        "unet": IMAGE
        | {"dim_mults": [1, 2, 3], "num_resnet_blocks": [1, 0, 2], "resnet_groups": [2, 4, 8], "channels": 1}
        | {"init_cross_embed": False, "init_conv_kernel_size": 5, "final_conv_kernel_size": 3}
        | {"cross_embed_downsample": True, "pixel_shuffle_upsample": False, "resnet_weight_standardization": True}
        | {"scale_skip_connection": True, "combine_upsample_fmaps": True},
        "diffusion": {"timesteps": 100, "beta_schedule": "sigmoid", "loss_type": "huber", "learned_variance": False}
        | {"p2_loss_weight_gamma": 0.5, "p2_loss_weight_k": 2},
        "sampler": {"steps": 4, "cond_scale": 3, "dynamic_thresholding": True, "dynamic_thresholding_percentile": 0.8},
    },
    "self_conditioned": {
        "unet": IMAGE
        | {"self_cond": True, "memory_efficient": True, "init_cross_embed_kernel_sizes": [5, 1], "init_dim": 12}
        | {"cross_embed_downsample": True, "cross_embed_downsample_kernel_sizes": [2, 4, 6]},
        "diffusion": {"timesteps": 6, "beta_schedule": "jsd", "prediction": "v", "learned_variance": False},
        "sampler": {"dynamic_thresholding": True, "cond_scale": 2},
    },
    "unconditional": {
        "unet": SMALL | {"dim_mults": [1], "sparse_attn": True},
        "diffusion": {"timesteps": 16},
        "sampler": {},
    },
    # The original can only run this with a batch of one.
    "embedding_is_token": {
        "unet": IMAGE | {"cond_dim": 6},
        "diffusion": {"timesteps": 10, "prediction": "v"},
        "sampler": {"steps": 9},
    },
}

UPSAMPLER = IMAGE | {"lowres_cond": True, "lowres_noise_cond": True, "self_cond": True, "channels_out": 5}

OPTIMIZER = {
    "optimizer": {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 2.0, "warmup_steps": 5, "cosine_decay_steps": 50},
    "ema": {"beta": 0.8, "update_every": 3, "update_after_step": 7},
}


def build_decoder(config: Options) -> original.Decoder:
    diffusion, sampler = dict(config["diffusion"]), config["sampler"]
    prediction = diffusion.pop("prediction", "noise")
    decoder = original.Decoder(
        original.Unet(**config["unet"]),
        image_size=SIZE,
        channels=config["unet"].get("channels", 3),
        unconditional="image_embed_dim" not in config["unet"],
        predict_v=prediction == "v",
        predict_x_start=prediction == "x_start",
        sample_timesteps=sampler.get("steps"),
        ddim_sampling_eta=sampler.get("ddim_eta", 0.0),
        use_dynamic_thres=sampler.get("dynamic_thresholding", False),
        dynamic_thres_percentile=sampler.get("dynamic_thresholding_percentile", 0.95),
        **diffusion,
    )
    if init_dim := config["unet"].get("init_dim"):
        # CORRECTED: the last block expects `dim` channels from the stem, so any other init_dim crashes.
        dim, groups = config["unet"]["dim"], config["unet"]["resnet_groups"]
        block = original.ResnetBlock(2 * init_dim, dim, time_cond_dim=4 * dim, groups=groups)
        decoder.unets[0].final_resnet_block = block
    set_weights(decoder.unets[0])
    return decoder


def conditions(unet: Options, batch: int) -> Options:
    text = None
    if unet.get("cond_on_text_encodings"):
        text = pattern("text_encodings", [batch, TEXT_TOKENS, unet["text_embed_dim"]])
        text[0, 2:] = 0
    embed = pattern("image_embed", [batch, unet["image_embed_dim"]]) if "image_embed_dim" in unet else None
    return {"image_embed": embed, "text_encodings": text}


def fixed_dropout(batch: int) -> Any:
    """Drops the second sample's image embedding and the third's text, wherever dropout is asked for."""
    masks = itertools.cycle([torch.arange(batch) != 1, torch.arange(batch) != 2])

    def mask(shape: tuple[int], probability: float, device: torch.device) -> torch.Tensor:
        fixed = next(masks)
        return fixed if 0 < probability < 1 else torch.full(shape, probability == 1, device=device)

    return mock.patch.object(original, "prob_mask_like", mask)


def record_loss(decoder: original.Decoder, given: Options, shape: list[int]) -> dict[str, torch.Tensor]:
    unet, scheduler = decoder.unets[0], decoder.noise_schedulers[0]
    kind = {"predict_v": decoder.predict_v[0], "predict_x_start": decoder.predict_x_start[0]}
    learned = decoder.learned_variance[0]
    times = torch.tensor([scheduler.num_timesteps // 2, 0, scheduler.num_timesteps - 1, 1][: shape[0]])
    outputs = []

    def network(x: torch.Tensor, t: torch.Tensor, **inputs: Any) -> torch.Tensor:
        if inputs.get("self_cond") is not None:
            # CORRECTED: training feeds back the raw output, and sampling the clipped estimate of x0.
            inputs["self_cond"] = scheduler.predict_start_from_v(x, t, inputs["self_cond"]).clamp(-1, 1)
        outputs.append(unet(x, t, **inputs))
        return outputs[-1]

    # CORRECTED: the variance loss reads the output as noise, whatever it predicts.
    mean_variance = functools.partial(decoder.p_mean_variance, **kind)
    with (
        fixed_dropout(shape[0]),
        mock.patch.object(decoder, "p_mean_variance", mean_variance),
        mock.patch.object(original.random, "random", lambda: 0.0),
    ):
        loss = decoder.p_losses(
            mock.Mock(side_effect=network, self_cond=unet.self_cond),
            (pattern("image", shape) * 0.6 + 0.5).clamp(0, 1),
            times,
            noise=pattern("noise", shape) * 2,
            noise_scheduler=scheduler,
            learned_variance=learned,
            **kind,
            **given,
        )
    loss.backward()
    return {"time": times, "output": outputs[-1], "loss": loss}


def record_sample(decoder: original.Decoder, given: Options, shape: list[int], cond_scale: float) -> torch.Tensor:
    draws: Iterator[torch.Tensor] = (pattern(f"step_noise.{i}", shape) * 2 for i in itertools.count())
    with (
        mock.patch.object(torch, "randn", lambda *_, **__: pattern("start", shape) * 2),
        mock.patch.object(torch, "randn_like", lambda _: next(draws)),
        mock.patch.object(original, "tqdm", lambda items, **_: items),
    ):
        return decoder.sample(batch_size=shape[0], cond_scale=cond_scale, **given)


def record_decoder(name: str, config: Options) -> None:
    decoder = build_decoder(config)
    batch = 1 if name == "embedding_is_token" else 4
    shape = [batch, decoder.channels, SIZE, SIZE]
    given = conditions(config["unet"], batch)
    tensors = record_loss(decoder, given, shape)
    names, tensors["gradients"] = gradient_digests(decoder.unets[0].named_parameters())
    tensors["sample"] = record_sample(decoder, given, shape, config["sampler"].get("cond_scale", 1))
    metadata = {"config": textproto(config | {"normalize_image_embeds": False}), "parameters": " ".join(names)}
    save(f"dalle2/model/unet/testdata/{name}.safetensors", tensors, metadata)


def record_upsampler() -> None:
    unet = original.Unet(**UPSAMPLER, cond_on_image_embeds=True)
    set_weights(unet)
    shape = [2, 3, SIZE, SIZE]
    output = unet(
        pattern("noisy", shape),
        torch.tensor([3, 700]),
        lowres_cond_img=pattern("lowres", shape),
        lowres_noise_level=torch.tensor([200, 10]),
        self_cond=pattern("self_cond", shape),
        **conditions(UPSAMPLER, 2),
    )
    (output * pattern("output_gradient", output.shape)).mean().backward()
    names, gradients = gradient_digests(unet.named_parameters())
    metadata = {"config": textproto(UPSAMPLER), "parameters": " ".join(names)}
    save("dalle2/model/unet/testdata/upsampler.safetensors", {"output": output, "gradients": gradients}, metadata)


def record_optimizer() -> None:
    """40 steps of DecoderTrainer.update's sequence, on a weight and a bias."""
    settings: Options = OPTIMIZER["optimizer"]
    layer = torch.nn.Linear(5, 4)
    set_weights(layer)
    optimizer = get_optimizer(layer.parameters(), lr=settings["lr"], wd=settings["weight_decay"])
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=settings["cosine_decay_steps"])
    warmup = pytorch_warmup.LinearWarmup(optimizer, warmup_period=settings["warmup_steps"])
    ema = EMA(layer, **OPTIMIZER["ema"])
    history: dict[str, list[torch.Tensor]] = {"lr": [], "grad_norm": [], "weights": [], "ema": []}
    for step in range(1, 41):
        for name, parameter in layer.named_parameters():
            parameter.grad = pattern(f"{name}.{step}", parameter.shape) * (0.5 + step % 3)
        history["lr"].append(torch.tensor(optimizer.param_groups[0]["lr"]))
        history["grad_norm"].append(torch.nn.utils.clip_grad_norm_(layer.parameters(), settings["max_grad_norm"]))
        optimizer.step()
        with warmup.dampening():
            decay.step()
        ema.update()
        for key, module in (("weights", layer), ("ema", ema.ema_model)):
            history[key].append(torch.nn.utils.parameters_to_vector(module.parameters()))
    tensors = {key: torch.stack(values) for key, values in history.items()}
    save("dalle2/optim/testdata/adamw_ema.safetensors", tensors, {"config": textproto(OPTIMIZER)})


if __name__ == "__main__":
    for case, options in DECODERS.items():
        record_decoder(case, options)
    record_upsampler()
    record_optimizer()
