"""Records dalle2-pytorch's prior, with its losses, gradients and samplers, for the parity tests.

Run it as: tools/peer/python tools/peer/record_prior.py
"""

import itertools
from typing import Any
from unittest import mock

import dalle2_pytorch.dalle2_pytorch as original
import torch
from record_decoder import Options
from recording import gradient_digests, pattern, save, set_weights, textproto

BATCH = 4
DIM = 12
SMALL = {"dim": DIM, "depth": 2, "heads": 3, "dim_head": 4, "max_text_len": 7}
GUIDED = {"text_cond_drop_prob": 0.2, "image_cond_drop_prob": 0.3}

# Each is a PriorConfig. Between them they switch every option but dropout, which draws other masks there.
PRIORS: dict[str, Options] = {
    "defaults": {"net": {"dim": DIM, "depth": 2}, "diffusion": {}, "sampler": {"steps": 6}},
    "shared_prefix": GUIDED
    | {
        "net": SMALL | {"max_text_len": 150, "depth": 3, "norm_in": True, "normformer": True, "num_timesteps": 12},
        "condition_on_text_encodings": False,
        "diffusion": {"timesteps": 12, "loss_type": "huber"},
        "training_clamp_l2norm": True,
        "sampler": {"cond_scale": 1.5, "best_of": 3, "init_image_embed_l2norm": True, "sampling_clamp_l2norm": True},
    },
    "many_tokens": GUIDED
    | {
        "net": SMALL | {"num_time_embeds": 2, "num_image_embeds": 3, "num_text_embeds": 2, "max_text_len": 3},
        "image_embed_scale": 2.5,
        "diffusion": {"timesteps": 50, "prediction": "v", "beta_schedule": "linear", "loss_type": "l1"},
        "sampler": {"steps": 49, "ddim_eta": 0.3, "cond_scale": 1.2, "best_of": 1, "sampling_final_clamp_l2norm": True},
    },
    "plain_noise": {
        "net": SMALL | {"rotary_emb": False, "norm_out": False, "final_proj": False, "ff_mult": 1, "depth": 1},
        "diffusion": {"timesteps": 100, "prediction": "noise", "beta_schedule": "sigmoid"},
        "sampler": {"steps": 5},
    },
    "self_conditioned": {
        "net": SMALL | {"self_cond": True, "max_text_len": 0},
        "condition_on_text_encodings": False,
        "diffusion": {"timesteps": 8},
        "sampler": {},
    },
}


def build(config: Options) -> original.DiffusionPrior:
    diffusion = dict(config["diffusion"])
    prediction = diffusion.pop("prediction", "x_start")
    own = {key: value for key, value in config.items() if key not in ("net", "diffusion", "sampler")}
    switches = {key: value for key, value in config["sampler"].items() if key.endswith("l2norm")}
    prior = original.DiffusionPrior(
        original.DiffusionPriorNetwork(**config["net"]),
        image_embed_dim=DIM,
        predict_x_start=prediction != "noise",
        predict_v=prediction == "v",
        **diffusion | own | switches,
    )
    set_weights(prior.net)
    return prior


def record_loss(prior: original.DiffusionPrior, text: Options) -> dict[str, torch.Tensor]:
    steps = prior.noise_scheduler.num_timesteps
    times = torch.tensor([steps // 2, 0, steps - 1, 1])
    # The second sample loses its text and the third its embedding, wherever dropout is asked for.
    masks = itertools.cycle([torch.arange(BATCH) != 1, torch.arange(BATCH) != 2])
    outputs = []

    def mask(shape: tuple[int], probability: float, device: torch.device) -> torch.Tensor:
        return next(masks) if probability < 1 else torch.ones(shape, dtype=torch.bool, device=device)

    hook = prior.net.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    with (
        mock.patch.object(original, "prob_mask_like", mask),
        mock.patch.object(original.random, "random", lambda: 0.0),
        mock.patch.object(prior.noise_scheduler, "sample_random_times", lambda _: times),
        mock.patch.object(torch, "randn_like", lambda x: pattern("noise", x.shape) * 2),
    ):
        loss = prior(image_embed=pattern("image_embed", [BATCH, DIM]) / 2, **text)
    hook.remove()
    loss.backward()
    return {"time": times, "output": outputs[-1], "loss": loss}


def record_sample(prior: original.DiffusionPrior, text: Options, sampler: Options) -> torch.Tensor:
    draws = itertools.count()
    ddim = prior.p_sample_loop_ddim

    def embed_text(rows: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return text["text_embed"][rows], text["text_encodings" if "text_encodings" in text else "text_embed"][rows]

    prior.clip = mock.Mock(embed_text=embed_text)
    with (
        mock.patch.object(torch, "randn", lambda shape, **_: pattern("start", shape) * 2),
        mock.patch.object(torch, "randn_like", lambda x: pattern(f"step.{next(draws)}", x.shape) * 2),
        mock.patch.object(original, "tqdm", lambda items, **_: items),
        mock.patch.object(prior, "p_sample_loop_ddim", lambda *a, **k: ddim(*a, **k, eta=sampler.get("ddim_eta", 1))),
    ):
        best: torch.Tensor = prior.sample(
            torch.arange(BATCH), sampler.get("best_of", 2), sampler.get("cond_scale", 1), sampler.get("steps")
        )
    return best


def record(name: str, config: Options) -> None:
    prior = build(config)
    text = {"text_embed": pattern("text_embed", [BATCH, DIM])}
    if prior.condition_on_text_encodings:
        text["text_encodings"] = pattern("text_encodings", [BATCH, 5, DIM])
        text["text_encodings"][0, 2:] = 0
    tensors = record_loss(prior, text)
    names, tensors["gradients"] = gradient_digests(item for item in prior.net.named_parameters() if item[1].numel())
    tensors["sample"] = record_sample(prior, text, config["sampler"])
    metadata = {"config": textproto(config | {"normalize_embeds": False}), "parameters": " ".join(names)}
    save(f"dalle2/model/prior/testdata/{name}.safetensors", tensors, metadata)


if __name__ == "__main__":
    for case, options in PRIORS.items():
        record(case, options)
