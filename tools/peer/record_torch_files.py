"""Writes small weight files in the ways that people save them, for the tests of their reader and of `convert import`.

Run it as: tools/peer/python tools/peer/record_torch_files.py
"""

import safetensors.torch
import torch
from originals import imagen, imagen_trainer
from recording import ROOT, pattern, save

FOLDER = ROOT / "dalle2/compat/testdata"


def write_state_dicts() -> None:
    state = {"a.weight": torch.arange(6.0).view(2, 3), "a.bias": torch.arange(2.0)}
    torch.save(state, FOLDER / "legacy_protocol_4.pt", pickle_protocol=4, _use_new_zipfile_serialization=False)
    torch.save({f"module.{key}": value for key, value in state.items()}, FOLDER / "ddp.pt")
    torch.save({"module": state, "optimizer": None, "global_steps": 7}, FOLDER / "deepspeed.pt")
    safetensors.torch.save_file(state, FOLDER / "safetensors.bin")
    torch.save({"large": torch.zeros(50_000), "small": torch.ones(2)}, FOLDER / "large.pt")
    torch.serialization.set_crc32_options(False)
    torch.save(state, FOLDER / "no_crc.pt")
    torch.serialization.set_crc32_options(True)


def write_lone_upsampler() -> None:
    """As imagen-pytorch's README trains one: after a NullUnet. It has an EMA, and Adam's state after three steps."""
    torch.manual_seed(0)
    options = {"dim": 4, "dim_mults": (1,), "attn_heads": 2, "attn_dim_head": 4, "max_text_len": 3}
    unet = imagen.Unet(**options, attn_pool_text=False, init_cross_embed_kernel_sizes=(1, 3))
    model = imagen.Imagen((imagen.NullUnet(), unet), image_sizes=(2, 4), text_embed_dim=4, timesteps=3)
    trainer = imagen_trainer.ImagenTrainer(model, lr=0.1, ema_update_after_step=0, ema_update_every=1)
    for _ in range(3):
        trainer(pattern("image", [2, 3, 4, 4]).abs(), text_embeds=pattern("text", [2, 2, 4]), unet_number=2)
        trainer.update(unet_number=2)
    trainer.save(str(ROOT / "dalle2/tests/testdata/dalle/upsampler.pt"))
    expected = {}
    for name in "init_conv.convs.0.weight", "mid_block1.block1.project.bias", "final_conv.weight":
        weight = model.unets[1].get_parameter(name)
        moments = trainer.optim1.state[weight]
        expected[f"weights/{name}"] = weight
        expected[f"ema/{name}"] = trainer.ema_unets[1].ema_model.get_parameter(name)
        expected |= {f"adam_m/{name}": moments["exp_avg"], f"adam_v/{name}": moments["exp_avg_sq"]}
    save("dalle2/tests/testdata/dalle/upsampler.safetensors", expected, {"config": ""})


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    write_state_dicts()
    write_lone_upsampler()
