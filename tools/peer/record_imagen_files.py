"""Writes small files with ImagenTrainer.save, and records what Python does next with them.

Run it as: tools/peer/python tools/peer/record_imagen_files.py
"""

import importlib
import json
from typing import Any
from unittest import mock

import torch
from old_originals import release
from record_dalle_files import overlap_weights
from record_imagen import noises
from recording import ROOT, pattern, save, set_weights

FOLDER = "dalle2/tests/testdata/imagen"
BATCH = 3
TEXT_DIM = 8
ELEMENTS = 16  # Of each parameter, at even distances.

UNET = {"dim": 4, "dim_mults": [1], "attn_heads": 2, "attn_dim_head": 4, "max_text_len": 3, "attn_pool_text": False}
UNET |= {"layer_attns": False, "layer_cross_attns": False, "attend_at_middle": False, "num_resnet_blocks": 0}
UNET |= {"final_resnet_block": False, "init_cross_embed": False, "init_conv_kernel_size": 3}

# An upsampler alone, as imagen-pytorch's README trains one. Step 4 is in the warm-up, is clipped, and moves the EMA.
CONFIG: dict[str, Any] = {
    "type": "original",
    "imagen": {
        "unets": [{"is_null": True}, UNET],
        "image_sizes": [4, 8],
        "text_embed_dim": TEXT_DIM,
        "timesteps": 3,
        "noise_schedules": ["cosine", "linear"],
        "pred_objectives": ["noise", "v"],
        "per_sample_random_aug_noise_level": True,
    },
    "trainer": {
        "lr": [0.1, 0.03],
        "eps": 1e-6,
        "beta1": 0.8,
        "beta2": 0.95,
        "warmup_steps": 6,
        "cosine_decay_max_steps": 10,
        "max_grad_norm": 0.05,
        "ema_update_after_step": 1,
        "ema_update_every": 3,
    },
    "dataset": {"batch_size": BATCH},
    "max_batch_size": BATCH,
}


def take_step(trainer: Any) -> float:
    """With the inputs and the noise of imagen_files_test.cc. Returns the loss."""
    module = importlib.import_module("imagen_pytorch.imagen_pytorch")
    times = iter(["level", "lowres_time"])

    def random_times(*_: Any, **__: Any) -> torch.Tensor:
        return pattern(next(times), [BATCH]).abs()

    with (
        noises(["noise", "lowres_noise"]),
        mock.patch.object(module.GaussianDiffusionContinuousTimes, "sample_random_times", random_times),
        mock.patch.object(module, "prob_mask_like", lambda *_, **__: torch.arange(BATCH) != 1),
    ):
        text = pattern("text_encodings", [BATCH, 2, TEXT_DIM])
        loss: float = trainer(pattern("image", [BATCH, 3, 8, 8]).abs(), text_embeds=text, unet_number=2)
    trainer.update(unet_number=2)
    return loss


def state_of(trainer: Any) -> dict[str, torch.Tensor]:
    """For each kind of state, a row for each parameter in the order of their names."""
    named = sorted(trainer.imagen.unets[1].named_parameters())
    kinds = {
        "weights": [weight for _, weight in named],
        "ema": [trainer.ema_unets[1].ema_model.get_parameter(name) for name, _ in named],
        "adam_m": [trainer.optim1.state[weight]["exp_avg"] for _, weight in named],
        "adam_v": [trainer.optim1.state[weight]["exp_avg_sq"] for _, weight in named],
    }
    return {
        kind: torch.stack([one.flatten()[torch.arange(ELEMENTS) * one.numel() // ELEMENTS] for one in tensors])
        for kind, tensors in kinds.items()
    }


def record_next_step(package: Any) -> dict[str, torch.Tensor]:
    (ROOT / FOLDER / "trainer.json").write_text(json.dumps(CONFIG, indent=1) + "\n")
    path = str(ROOT / FOLDER / "trainer.pt")
    first = package.ImagenTrainer(package.ImagenConfig(**CONFIG["imagen"]).create(), **CONFIG["trainer"])
    set_weights(first.imagen.unets[1])
    for _ in range(3):
        first(torch.rand(BATCH, 3, 8, 8), text_embeds=torch.randn(BATCH, 2, TEXT_DIM), unet_number=2)
        first.update(unet_number=2)
    first.save(path)

    resumed = package.ImagenTrainer(package.ImagenConfig(**CONFIG["imagen"]).create(), **CONFIG["trainer"])
    resumed.load(path)
    before, lr = state_of(resumed), resumed.get_lr(2)
    loss = take_step(resumed)
    after = state_of(resumed)
    # One step moves these too little to show beside their size.
    changes = {kind: after[kind] - before[kind] for kind in ("weights", "ema")}
    return after | changes | {"lr": torch.tensor(lr), "loss": torch.tensor(loss)}


def write_elucidated(package: Any, name: str) -> dict[str, torch.Tensor]:
    """A file with a warm-up and no cosine decay, and what its U-Net computes with guidance."""
    config = package.ElucidatedImagenConfig(
        unets=[UNET | {"dim": 8}], image_sizes=[4], text_embed_dim=TEXT_DIM, num_sample_steps=3, S_churn=0, sigma_max=9
    )
    model = config.create()
    overlap_weights(model, (1, 1, 2, 1))
    trainer = package.ImagenTrainer(model, use_ema=False, lr=0.01, warmup_steps=4)
    # With no gradients, an update moves only the schedule, and the file stays small.
    trainer.update()
    trainer.save(str(ROOT / FOLDER / name))
    with noises(["start"], ["step"] * 3):
        drawn = model.sample(text_embeds=pattern("text_encodings", [1, 2, TEXT_DIM]), cond_scale=3, use_tqdm=False)
    for _ in range(5):
        trainer.update()
    return {"oldest_sample": drawn, "oldest_warm_lr": torch.tensor(trainer.get_lr(1))}


if __name__ == "__main__":
    torch.manual_seed(0)
    (ROOT / FOLDER).mkdir(exist_ok=True)
    with release("imagen-pytorch", "2.1.0") as newest:
        tensors = record_next_step(newest)
    with release("imagen-pytorch", "2.0.0") as oldest:
        tensors |= write_elucidated(oldest, "2.0.0.pt")
    with release("imagen-pytorch", "1.26.3") as refused:
        write_elucidated(refused, "1.26.3.pt")
    save(f"{FOLDER}/expected.safetensors", tensors, {"config": ""})
