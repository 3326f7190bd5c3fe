"""For ci/import_memory: a checkpoint of LAION's decoder at its real size, with made-up values.

large_decoder.py write FILE          has DALLE2-pytorch 1.1.0 save it, and prints the number of parameters
large_decoder.py compare FILE RUN    compares each of its tensors with what `dalle2 convert import` made of it
"""

import json
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from old_versions import import_configs, old_version
from recording import ROOT
from safetensors import safe_open

STEP = 1000
# ci/laion_decoder.json has the form of LAION's config, and is small. These are the published sizes.
SIZES = {
    "dim": 256,
    "cond_dim": 512,
    "image_embed_dim": 768,
    "text_embed_dim": 768,
    "dim_mults": [1, 2, 3, 4],
    "num_resnet_blocks": 4,
    "attn_heads": 8,
    "attn_dim_head": 64,
    "self_attn": [False, True, True, True],
}
SHIFTS = 1 << 20


def write(file: Path) -> None:
    settings = json.loads((ROOT / "ci/laion_decoder.json").read_text())
    settings["decoder"]["unets"][0] |= SIZES
    settings["decoder"] |= {"image_sizes": [64], "timesteps": 1000}
    with old_version("dalle2-pytorch", "1.1.0") as original:
        config = import_configs("dalle2_pytorch.train_configs").TrainDecoderConfig(**settings)
        decoder = config.decoder.copy(update={"clip": None}).create()
        parameters = dict(decoder.unets[0].named_parameters())
        largest = max(parameter.numel() for parameter in parameters.values())
        pool = np.random.default_rng(0).random(largest + SHIFTS, np.float32)

        def values(name: str, like: torch.Tensor) -> torch.Tensor:
            """A storage of its own, which torch.save writes out, on memory that all tensors share."""
            start = zlib.crc32(name.encode()) % SHIFTS
            return torch.from_numpy(pool[start : start + like.numel()]).view(like.shape)

        for name, parameter in parameters.items():
            parameter.data = values(name, parameter)
        trainer = original.DecoderTrainer(decoder)
        for name, parameter in trainer.unets[0].named_parameters():
            parameter.data = values(f"ema.{name}", parameter)
        for name, parameter in parameters.items():
            moments = {key: values(f"{key}.{name}", parameter) for key in ("exp_avg", "exp_avg_sq")}
            trainer.optim0.state[parameter] = {"step": torch.tensor(float(STEP)), **moments}
        trainer.steps += STEP
        trainer.ema_unets[0].step += STEP
        trainer.ema_unets[0].initted.fill_(True)
        trainer.save(file, config=config.dict())
    print(sum(parameter.numel() for parameter in parameters.values()))


def tensors_of(saved: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Under the names that they have in a checkpoint of ours."""
    weights = {name.removeprefix("unets.0."): value for name, value in saved["model"].items() if "unets.0." in name}
    # The optimizer numbers the parameters that decay, and then the others.
    in_optimizer = sorted(weights, key=lambda name: weights[name].ndim < 2)
    tensors = {}
    for index, name in enumerate(in_optimizer):
        ours = name.replace("cross_attn.fn.", "cross_attn.")
        tensors[f"weights/{ours}"] = weights[name]
        tensors[f"ema/{ours}"] = saved["ema"][f"0.ema_model.{name}"]
        tensors[f"adam_m/{ours}"] = saved["optim0"]["state"][index]["exp_avg"]
        tensors[f"adam_v/{ours}"] = saved["optim0"]["state"][index]["exp_avg_sq"]
    return tensors


def compare(file: Path, run: Path) -> None:
    expected = tensors_of(torch.load(file, mmap=True))
    for part in (run / f"checkpoints/step_{STEP}").glob("*.safetensors"):
        with safe_open(part, "pt") as stored:
            for name in filter(lambda name: not name.startswith("trainer/"), stored.keys()):
                assert torch.equal(stored.get_tensor(name).flatten(), expected.pop(name).flatten()), name
    assert not expected, f"The checkpoint lacks {list(expected)}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "write":
        write(Path(sys.argv[2]))
    else:
        compare(Path(sys.argv[2]), Path(sys.argv[3]))
