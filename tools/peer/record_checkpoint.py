"""Has dalle2-pytorch train, save and sample a tiny decoder, cascade and prior, for dalle2/tests/convert_test.cc.

Run it as: tools/peer/python tools/peer/record_checkpoint.py
"""

import functools
import json
from typing import Any
from unittest import mock

import torch
from dalle2_pytorch import DecoderTrainer, DiffusionPriorTrainer
from dalle2_pytorch.train_configs import DecoderConfig, DiffusionPriorConfig
from recording import ROOT, pattern, save, set_weights

FOLDER = "dalle2/tests/testdata/python"
UNET = {"dim": 4, "dim_mults": [1], "num_resnet_blocks": 0, "resnet_groups": 2, "attn_heads": 1, "attn_dim_head": 2}
CONFIG: dict[str, Any] = {
    "decoder": {
        "unets": [UNET | {"cond_dim": 2, "image_embed_dim": 12, "init_cross_embed": False, "init_conv_kernel_size": 1}],
        "image_sizes": [4],
        "timesteps": 10,
        "sample_timesteps": 4,
        "predict_v": True,
    },
    "data": {"webdataset_base_url": "shards/{}.tar", "batch_size": 2},
    "train": {"lr": 0.005, "cond_scale": 2},
}


CASCADE = CONFIG | {
    "decoder": CONFIG["decoder"]
    | {"unets": CONFIG["decoder"]["unets"] * 2, "image_sizes": [4, 8], "timesteps": 30, "sample_timesteps": [4, 3]}
    | {"use_noise_for_lowres_cond": True},
    "train": {"lr": [0.005, 0.002], "unet_training_mask": [False, True]},
}
NET = {"dim": 12, "depth": 2, "heads": 2, "dim_head": 4, "ff_mult": 1, "max_text_len": 3, "num_timesteps": 20}
PRIOR: dict[str, Any] = {
    "prior": {"net": NET, "image_embed_dim": 12, "image_size": 4, "timesteps": 20, "sample_timesteps": 5}
    | {"cond_drop_prob": 0.2, "condition_on_text_encodings": False},
    "data": {
        "image_url": "img_emb",
        "meta_url": "text_emb",
        "batch_size": 2,
        "splits": {"train": 1, "val": 0, "test": 0},
    },
    "train": {"lr": 0.005},
}


def moments(network: torch.nn.Module, optimizer: Any) -> dict[str, torch.Tensor]:
    sums = {}
    for name, parameter in network.named_parameters():
        if state := optimizer.state.get(parameter):
            sums[f"adam_m/{name}"] = state["exp_avg"].abs().sum()
            sums[f"adam_v/{name}"] = state["exp_avg_sq"].sum()
    return sums


def record_cascade() -> None:
    (ROOT / FOLDER / "cascade.json").write_text(json.dumps(CASCADE, indent=1) + "\n")
    decoder = DecoderConfig(**CASCADE["decoder"]).create()
    for unet in decoder.unets:
        set_weights(unet)
    trainer = DecoderTrainer(decoder, lr=0.005)
    for number in (1, 2, 2):
        trainer(torch.rand(8, 3, 8, 8), image_embed=torch.randn(8, 12), unet_number=number)
        trainer.update(number)
    trainer.save(ROOT / FOLDER / "cascade.pth")
    save(f"{FOLDER}/cascade.safetensors", moments(decoder.unets[1], trainer.optim1), {"config": ""})


def record_prior() -> None:
    (ROOT / FOLDER / "prior.json").write_text(json.dumps(PRIOR, indent=1) + "\n")
    prior = DiffusionPriorConfig(**PRIOR["prior"]).create()
    set_weights(prior.net)
    # Users' files hold a frozen CLIP, whose parameters come first in the optimizer.
    net = prior.net
    del prior.net, prior.clip
    prior.clip, prior.net = torch.nn.Linear(2, 2).requires_grad_(False), net
    trainer = DiffusionPriorTrainer(prior, lr=0.005, warmup_steps=2)
    for _ in range(5):
        trainer(text_embed=torch.randn(8, 12), image_embed=torch.randn(8, 12))
        trainer.update()
    trainer.save(ROOT / FOLDER / "prior.pth")
    expected = moments(prior.net, trainer.optimizer)
    for name, model in (("ema_sample", trainer.ema_diffusion_prior.ema_model), ("live_sample", prior)):
        with (
            mock.patch.object(torch, "randn", lambda shape, **_: pattern("start", shape) * 2),
            mock.patch.object(model, "p_sample_loop_ddim", functools.partial(model.p_sample_loop_ddim, eta=0)),
        ):
            text = {"text_embed": pattern("text_embed", [2, 12])}
            expected[name] = model.p_sample_loop((2, 12), text_cond=text, cond_scale=2, timesteps=5)
    save(f"{FOLDER}/prior.safetensors", expected, {"config": ""})


def record_decoder() -> None:
    torch.manual_seed(0)
    folder = ROOT / FOLDER
    folder.mkdir(exist_ok=True)
    (folder / "decoder.json").write_text(json.dumps(CONFIG, indent=1) + "\n")
    decoder = DecoderConfig(**CONFIG["decoder"]).create()
    set_weights(decoder.unets[0])
    trainer = DecoderTrainer(decoder, lr=0.005)
    for _ in range(5):
        trainer(torch.rand(8, 3, 4, 4), image_embed=torch.randn(8, 12))
        trainer.update()
    # train_decoder.py adds values of its own.
    trainer.save(
        folder / "trainer.pth", epoch=0, sample=40, validation_losses=[1.5], config=DecoderConfig(**CONFIG["decoder"])
    )
    torch.save({"model": {"unets.0.to_out.bias": torch.zeros(6)}, "version": "1.4.0"}, folder / "old_version.pth")

    expected = {}
    with mock.patch.object(torch, "randn", lambda shape, **_: pattern("start", shape) * 2):
        for name, live in (("ema_sample", False), ("live_sample", True)):
            pictures = trainer.sample(image_embed=pattern("image_embed", [2, 12]), cond_scale=2, use_non_ema=live)
            expected[name] = pictures.clamp(0, 1)
    expected |= moments(decoder.unets[0], trainer.optim0)
    save(f"{FOLDER}/expected.safetensors", expected, {"config": ""})


if __name__ == "__main__":
    record_decoder()
    record_cascade()
    record_prior()
