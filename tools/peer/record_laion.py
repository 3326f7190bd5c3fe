"""Has DALLE2-pytorch 1.1.0 write small models as LAION published its large ones, and sample from them.

The files go into dalle2/tests/testdata/laion/hub, in the folders that they have on the hub.
Run it as: tools/peer/python tools/peer/record_laion.py
"""

import importlib
import json
import sys
import tempfile
import zlib
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import open_clip
import torch
from old_versions import import_configs, old_version
from philox import Rng
from recording import ROOT, pattern, save, set_weights

FOLDER = "dalle2/tests/testdata/laion"
HUB = ROOT / FOLDER / "hub"
PROMPTS = ["a red circle", "two dogs"]
SEED = 5
WIDTH = 8  # Of CLIP's embeddings.
SIZES = [8, 16]
CANDIDATES = 2  # The prior's, as in dalle2-laion.

Json = dict[str, Any]

CLIP = {"make": "openai", "model": "ViT-L/14"}
SPLITS = {"train": 0.5, "val": 0.25, "test": 0.25}
# As LAION's configs do, these name data, a checkpoint and a W&B run that only their authors have.
TRACKER = {
    "data_path": "/cluster/tracker",
    "overwrite_data_path": True,
    "log": {"log_type": "wandb", "wandb_entity": "authors", "wandb_project": "dalle2", "wandb_run_id": "abcd1234"},
    "load": {"load_from": "local", "file_path": "/cluster/latest.pth"},
    "save": [{"save_to": "huggingface", "huggingface_repo": "authors/models", "save_type": "model"}],
}
SHARDS = {
    "webdataset_base_url": "pipe:aws s3 cp --quiet s3://authors/data/{}.tar -",
    "num_workers": 12,
    "batch_size": 4,
    "end_shard": 200000,
    "splits": SPLITS,
    "shuffle_train": False,
    "resample_train": True,
    "preprocessing": {"RandomResizedCrop": {"size": [16, 16], "scale": [0.75, 1], "ratio": [1, 1]}, "ToTensor": True},
}
TRAIN = {"epochs": 1000, "epoch_samples": 10**7, "validation_samples": 10**5, "lr": 1e-3, "ema_beta": 0.99}
EVALUATE = {"n_evaluation_samples": 30, "FID": {"feature": 64}, "LPIPS": {"net_type": "vgg", "reduction": "mean"}}
UNET = {"dim": 8, "cond_dim": 4, "resnet_groups": 2, "num_resnet_blocks": 1, "attn_heads": 2, "attn_dim_head": 4}

PRIOR: Json = {
    "prior": {
        "clip": CLIP,
        "net": {"dim": WIDTH, "depth": 2, "num_timesteps": 30, "max_text_len": 6, "dim_head": 4, "heads": 2}
        | {"attn_dropout": 0.05, "ff_dropout": 0.05, "normformer": True},
        "image_embed_dim": WIDTH,
        "image_size": 8,
        "timesteps": 30,
        "sample_timesteps": 6,
        "cond_drop_prob": 0.1,
    },
    "data": {"batch_size": 4, "num_data_points": 5 * 10**8, "splits": SPLITS}
    | {"image_url": "s3://authors/img_emb/", "meta_url": "s3://authors/metadata/"},
    "train": {"epochs": 5, "lr": 1e-3, "ema_update_after_step": 50, "warmup_steps": 5, "eval_timesteps": [6, 30]},
    "tracker": TRACKER,
}
DECODER: Json = {
    "seed": 1,
    "decoder": {
        "unets": [
            UNET
            | {"image_embed_dim": WIDTH, "text_embed_dim": WIDTH, "cond_on_text_encodings": True, "dim_mults": [1, 2]}
            | {"sparse_attn": True, "memory_efficient": True, "self_attn": [False, True]}
        ],
        "clip": CLIP,
        "image_sizes": SIZES[:1],
        "timesteps": 30,
        "beta_schedule": ["cosine"],
        "learned_variance": True,
    },
    "data": SHARDS,
    "train": TRAIN | {"unet_training_mask": [True]},
    "evaluate": EVALUATE,
    "tracker": TRACKER,
}
# The first U-Net only holds the place of the decoder's, and is not trained.
UPSAMPLER: Json = {
    "decoder": {
        "unets": [
            UNET | {"image_embed_dim": WIDTH, "dim_mults": [1], "self_attn": [False]},
            UNET | {"dim_mults": [1, 1], "self_attn": [False, False], "init_cross_embed": False},
        ],
        "image_sizes": SIZES,
        "timesteps": 30,
        "beta_schedule": ["cosine", "linear"],
        "learned_variance": True,
    },
    "data": SHARDS | {"img_embeddings_url": "s3://authors/img_emb/"},
    "train": TRAIN | {"unet_training_mask": [False, True]},
    "evaluate": EVALUATE,
    "tracker": TRACKER,
}


def share_weights(network: torch.nn.Module) -> None:
    """Makes each parameter a view into one of two storages, each from a place of its own. The file is then small."""
    parameters = dict(network.named_parameters())
    values = pattern("values", [max(parameter.numel() for parameter in parameters.values()) + 512]) * 0.3
    gains = pattern("gains", [1024]) * 0.3 + 1
    for name, parameter in parameters.items():
        is_gain = name.endswith(".g") or (name.endswith("weight") and parameter.ndim == 1)
        start = zlib.crc32(name.encode()) % 512
        if not name.endswith("rotary_emb.freqs"):
            parameter.data = (gains if is_gain else values)[start : start + parameter.numel()].view(parameter.shape)


def tiny_clip(original: ModuleType) -> Any:
    """TinyClip of dalle2/tests/runs.h, in the original's adapter."""
    vision = {"image_size": 8, "patch_size": 4, "width": WIDTH, "head_width": WIDTH, "layers": 1}
    model = open_clip.CLIP(WIDTH, vision, {"width": WIDTH, "heads": 1, "layers": 1, "context_length": 6}).eval()
    set_weights(model)
    with mock.patch.dict(sys.modules, clip=SimpleNamespace(load=lambda _: (model, SimpleNamespace(transforms=[None])))):
        return original.OpenAIClipAdapter()


def place(name: str) -> Path:
    (HUB / name).parent.mkdir(parents=True, exist_ok=True)
    print(f"Writing {FOLDER}/hub/{name}")
    return HUB / name


def write_bare(model: torch.nn.Module, name: str, config: Json, config_name: str) -> None:
    torch.save(model.state_dict(), place(name))
    place(config_name).write_text(json.dumps(config, indent=2) + "\n")


def write_with_tracker(original: ModuleType, decoder: torch.nn.Module, config: Any, name: str) -> torch.nn.Module:
    """Saves {version, config, model} as train_decoder.py has its tracker do. Returns the EMA, which is that model."""
    trainer = original.DecoderTrainer(decoder)
    share_weights(trainer.unets[0])
    trackers = importlib.import_module("dalle2_pytorch.trackers")
    with tempfile.TemporaryDirectory() as folder:
        tracker = trackers.Tracker(folder, dummy_mode=True)
        tracker.add_logger(trackers.ConsoleLogger(folder))
        tracker.init(config, {})
        tracker.add_save_metadata("config", config.dict())
        tracker._save_state_dict(trainer, "model", place(name))
    unet: torch.nn.Module = trainer.unets[0]
    return unet


def noise(shape: tuple[int, ...], purpose: str, *index: int) -> torch.Tensor:
    """What `dalle2 sample --seed=SEED` draws for the stage that has this shape."""
    rng = Rng(SEED).fork("sample")
    if len(shape) == 2:
        rng, index = rng.fork("prior"), index or (0,)
    elif shape[-1] != SIZES[0]:
        rng = rng.fork(shape[-1])
    rng = rng.fork(purpose)
    for number in index:
        rng = rng.fork(number)
    return rng.normal(len(PROMPTS), [shape[0] // len(PROMPTS), *shape[1:]]).reshape(shape)


def step_noise(like: torch.Tensor) -> torch.Tensor:
    caller = sys._getframe(1).f_locals
    return noise(tuple(like.shape), "step", caller["time"] if "time" in caller else int(caller["t"][0]))


def sample(original: ModuleType, prior: Any, decoder: Any) -> dict[str, torch.Tensor]:
    """With the guidance of dalle2-laion's example, and once more with the steps and guidance of the test's config."""
    prior.clip = decoder.clip = tiny_clip(original)
    tokens = open_clip.tokenize(PROMPTS, context_length=6)
    with (
        mock.patch.object(torch, "randn", lambda shape, **_: noise(shape, "start")),
        mock.patch.object(torch, "randn_like", step_noise),
        mock.patch("dalle2_pytorch.dalle2_pytorch.tqdm", lambda items, **_: items),
    ):
        results = {"prior": prior.sample(tokens, num_samples_per_batch=CANDIDATES)}
        given = {"image_embed": results["prior"], "text": tokens, "cond_scale": [1.7, 1]}
        results["unet1"] = decoder.sample(**given, stop_at_unet_number=1)
        results["unet2"] = decoder.sample(**given)
        decoder.sample_timesteps = (5, 3)
        embeddings = prior.sample(tokens, num_samples_per_batch=CANDIDATES, timesteps=4, cond_scale=2)
        results["fewer_steps"] = decoder.sample(image_embed=embeddings, text=tokens, cond_scale=[2.5, 2])
    return results


def without_clip(config: Any) -> Any:
    return config.copy(update={"clip": None})


def record(original: ModuleType) -> None:
    configs = import_configs("dalle2_pytorch.train_configs")
    prior = without_clip(configs.TrainDiffusionPriorConfig(**PRIOR).prior).create()
    share_weights(prior.net)
    write_bare(prior, "laion/DALLE2-PyTorch/prior/latest.pth", PRIOR, "laion/DALLE2-PyTorch/prior/prior_config.json")

    config = configs.TrainDecoderConfig(**DECODER)
    decoder = without_clip(config.decoder).create()
    first_unet = write_with_tracker(original, decoder, config, "laion/DALLE2-PyTorch/decoder/v1.0.2/latest.pth")

    cascade = configs.TrainDecoderConfig(**UPSAMPLER).decoder.create()
    cascade.unets[0] = torch.nn.Identity()  # As train_decoder.py does with a U-Net that it does not train.
    share_weights(cascade.unets[1])
    folder = "Veldrovive/upsamplers/working"
    write_bare(cascade, f"{folder}/latest.pth", UPSAMPLER, f"{folder}/decoder_config.json")

    cascade.unets[0] = first_unet
    save(f"{FOLDER}/samples.safetensors", sample(original, prior, cascade), {"config": ""})


if __name__ == "__main__":
    torch.set_num_threads(1)
    with old_version("dalle2-pytorch", "1.1.0") as package:
        record(package)
