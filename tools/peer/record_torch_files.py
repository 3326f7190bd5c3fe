"""Writes small weight files in the ways that people save them, for the tests of their reader and of `convert import`.

Run it as: tools/peer/python tools/peer/record_torch_files.py
"""

from typing import Any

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


def cascade(scale: float) -> torch.nn.Module:
    """It has the parameter by which a cascade's state_dict is known, and one more."""
    unet = torch.nn.Module()
    unet.null_text_embed = torch.nn.Parameter(torch.arange(6.0).view(2, 3) * scale)
    unet.bias = torch.nn.Parameter(torch.arange(2.0) * scale)
    return torch.nn.ModuleDict({"unets": torch.nn.ModuleList([unet])})


def write_wrapped() -> None:
    """Each file holds cascade(1), and some hold cascade(2) as well."""
    state, other = cascade(1).state_dict(), cascade(2).state_dict()
    inner: Any = cascade(1)
    inner.unets[0] = torch.nn.DataParallel(inner.unets[0])
    compiled: Any = torch.compile(torch.nn.DataParallel(inner))
    optimizer = torch.optim.Adam(inner.parameters()).state_dict()
    lightning = torch.nn.ModuleDict({"decoder": cascade(1), "probe": torch.nn.Linear(1, 1)})
    average = torch.nn.ModuleDict({"ema_model": cascade(2).get_submodule("unets.0")})
    trainer = torch.nn.ModuleDict({"decoder": cascade(1), "ema_unets": torch.nn.ModuleList([average])})
    trainer.register_buffer("steps", torch.tensor([7]))
    files = {
        "compiled": compiled.state_dict(),
        "tutorial": {"epoch": 3, "model_state_dict": state, "optimizer_state_dict": optimizer, "loss": torch.ones(())},
        "no_version": {"model": {key: value.half() for key, value in state.items()}, "hparams": {"dim": 4}},
        "lightning": {"state_dict": lightning.state_dict(), "global_step": 7, "pytorch-lightning_version": "2.1.0"},
        "nested": {"run": {"net": state, "version": "1.1.0"}},
        "with_ema": {"ema_state_dict": other, "state_dict": state},
        "trainer": trainer.state_dict(),
        "two_dicts": {"teacher": state, "student": other},
        "two_models": torch.nn.ModuleDict({"teacher": cascade(1), "student": cascade(2)}).state_dict(),
        "zero_3": {"module": {key: torch.empty(0) for key in state}, "ds_version": "0.9.0"},
    }
    for name, saved in files.items():
        torch.save(saved, FOLDER / f"{name}.pt")
    halved = {f"module.{key}": value.bfloat16() for key, value in state.items()}
    safetensors.torch.save_file(halved, FOLDER / "bf16.safetensors", {"version": "1.1.0", "config": '{"decoder": {}}'})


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
    write_wrapped()
    write_lone_upsampler()
