"""Has dalle2-pytorch train, save and sample a tiny decoder, for dalle2/tests/convert_test.cc.

Run it as: tools/peer/python tools/peer/record_checkpoint.py
"""

import json
from typing import Any
from unittest import mock

import torch
from dalle2_pytorch import DecoderTrainer
from dalle2_pytorch.train_configs import DecoderConfig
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


def main() -> None:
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
    for name, parameter in decoder.unets[0].named_parameters():
        if state := trainer.optim0.state.get(parameter):
            expected[f"adam_m/{name}"] = state["exp_avg"].abs().sum()
            expected[f"adam_v/{name}"] = state["exp_avg_sq"].sum()
    save(f"{FOLDER}/expected.safetensors", expected, {"config": ""})


if __name__ == "__main__":
    main()
