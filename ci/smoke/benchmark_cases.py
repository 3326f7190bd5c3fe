"""The models of the bf16 benchmark, as our configs and as the originals' arguments, and the data that we read."""

import io
import itertools
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from smoke.inputs import pictures_in
from smoke.session import Session
from smoke.tensor_files import Normal, write_npy

SHARDS, SHARD_ROWS = 8, 64
# The peer gets this many text encodings for each sample, so our captions fill as many tokens.
ENCODINGS = 77
CAPTION = b"a long caption " * 9


# By kind: the key of the message whose fields have the names of the original's arguments.
_SECTIONS = {"decoder": "decoder.unet", "prior": "prior.net", "imagen": "imagen.unet", "dalle": "dalle"}
_SECTIONS["dit"] = "dit.transformer"


@dataclass(frozen=True)
class Case:
    name: str  # Of a file in configs/.
    kind: Literal["decoder", "prior", "imagen", "dalle", "dit"]
    batch: int
    network: dict[str, Any]  # What that file says. The benchmark fails if the two sides' parameters differ in number.
    embed_dim: int = 768
    clip: str = "$wide_clip"  # The input whose embeddings have that length.
    reads_text: bool = True
    size: int = 64  # Pixels.
    from_size: int = 0  # Of an upsampler's input.
    stage: str = ""
    overrides: tuple[str, ...] = ()

    def changed(self, batch: int, size: int = 0, **changes: Any) -> "Case":
        """The same config with other arguments of the network."""
        overrides = [f"data.image_size={size}"] if size else []
        for key, value in changes.items():
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            overrides.append(f"{_SECTIONS[self.kind]}.{key}={text.lower()}")
        network = self.network | changes
        return replace(self, batch=batch, size=size or self.size, network=network, overrides=tuple(overrides))

    def scaled_down(self) -> "Case":
        """A tiny decoder or prior, for rehearsals."""
        if self.kind == "prior":
            return replace(self.changed(2, dim=32, depth=1, heads=1), embed_dim=32, clip="$clip")
        changes: dict[str, Any] = {"dim": 8, "cond_dim": 8, "dim_mults": [1], "self_attn": [False]}
        changes |= {"num_resnet_blocks": 0, "attn_heads": 1, "image_embed_dim": 32, "text_embed_dim": 32}
        return replace(self.changed(2, 8, **changes), embed_dim=32, clip="$clip")


_UNET = {"sparse_attn": True, "memory_efficient": True}
DECODER_SMALL = Case(
    "decoder_small",
    "decoder",
    batch=8,
    network=_UNET
    | {"dim": 64, "cond_dim": 128, "image_embed_dim": 512, "dim_mults": [1, 2, 4], "num_resnet_blocks": 2}
    | {"attn_heads": 4, "attn_dim_head": 32, "self_attn": [False, True, True]},
    embed_dim=512,
    reads_text=False,
)
DECODER_64PX = Case(
    "decoder_64px",
    "decoder",
    batch=32,
    network=_UNET
    | {"dim": 256, "cond_dim": 512, "image_embed_dim": 768, "dim_mults": [1, 2, 3, 4], "num_resnet_blocks": 4}
    | {"attn_heads": 8, "attn_dim_head": 64, "self_attn": [False, True, True, True]}
    | {"text_embed_dim": 768, "cond_on_text_encodings": True},
)
PRIOR_VIT_L14 = Case(
    "prior_vit_l14",
    "prior",
    batch=320,
    network={"dim": 768, "depth": 12, "heads": 12, "max_text_len": ENCODINGS, "num_timesteps": 1000}
    | {"attn_dropout": 0.05, "ff_dropout": 0.05, "normformer": True},
)
IMAGEN_BASE = Case(
    "imagen_256px",
    "imagen",
    batch=8,
    network={"dim": 512, "dim_mults": [1, 2, 3, 4], "num_resnet_blocks": 3}
    | {"layer_attns": [False, True, True, True], "layer_cross_attns": [False, True, True, True]},
    embed_dim=1024,
    stage="base",
)
IMAGEN_UPSAMPLER = replace(
    IMAGEN_BASE,
    network={"dim": 128, "num_resnet_blocks": [2, 4, 8, 8], "memory_efficient": True}
    | {"layer_attns": [False, False, False, True], "layer_cross_attns": [False, False, False, True]},
    size=256,
    from_size=64,
    stage="upsampler",
)
_DALLE_LAYERS = ["axial_row", "axial_col", "axial_row", "axial_row"] * 6
_DALLE_LAYERS[-1] = "conv_like"
DALLE_256PX = Case(
    "dalle_256px",
    "dalle",
    batch=4,
    network={"dim": 1664, "depth": 24, "heads": 26, "attn_types": _DALLE_LAYERS}
    | {"sandwich_norm": True, "shift_tokens": True, "rotary_emb": True},
    reads_text=False,
    size=256,
    stage="dalle",
)
# On pixels, of which an image of 64 has as many as one of 512 has latents.
DIT_512PX = Case(
    "dit_512px",
    "dit",
    batch=8,
    network={"num_layers": 28, "num_attention_heads": 16, "attention_head_dim": 72, "caption_channels": 4096},
    embed_dim=4096,
)
CASES = {
    "decoder_small": DECODER_SMALL,
    "decoder_64px": DECODER_64PX,
    "prior_vit_l14": PRIOR_VIT_L14,
    "imagen_base": IMAGEN_BASE,
    "imagen_upsampler": IMAGEN_UPSAMPLER,
    "dalle_256px": DALLE_256PX,
    "dit_512px": DIT_512PX,
    # Other widths, depths and sizes.
    "decoder_other": DECODER_64PX.changed(12, 96, dim=160, num_resnet_blocks=2, attn_heads=6),
    "prior_other": PRIOR_VIT_L14.changed(100, depth=5, heads=20, dim_head=32),
    "imagen_other": IMAGEN_BASE.changed(6, 96, dim=192, num_resnet_blocks=2),
    "dalle_other": DALLE_256PX.changed(6, dim=640, depth=5, heads=10, attn_types=["full", "axial_row", "axial_col"]),
    "dit_other": DIT_512PX.changed(20, 40, num_layers=12, num_attention_heads=12, attention_head_dim=64),
}


def _write_shards(case: Case, pictures: Path, folder: Path) -> None:
    """Writes the pictures with long captions, made-up image embeddings and, for a U-Net, text encodings."""
    folder.mkdir()
    endless = itertools.cycle(pictures_in(pictures))
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard:05d}.tar", "w") as archive:
            for row in range(SHARD_ROWS):
                for extension, data in next(endless), (".txt", CAPTION):
                    member = tarfile.TarInfo(f"{shard:05d}{row:04d}{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
        write_npy(folder / f"img_emb_{shard:05d}.npy", Normal((SHARD_ROWS, case.embed_dim)))
        if case.kind != "prior" and case.reads_text:
            write_npy(folder / f"text_emb_{shard:05d}.npy", Normal((SHARD_ROWS, ENCODINGS, case.embed_dim)))


def our_arguments(session: Session, case: Case) -> list[str]:
    """Writes the case's data, and returns the arguments of `dalle2 train`."""
    data = session.new_path()
    _write_shards(case, session.inputs.path("pictures"), data)
    by_kind = {
        "decoder": ["encoder.clip="],
        # A prior cannot read stored text encodings, so a CLIP of one layer makes them.
        "prior": [f"encoder.clip={case.clip}"],
        "imagen": ["encoder.t5=", "parallel.zero_stage=0"],
        # The peer's loop keeps no EMA, and drops no caption.
        "dit": [
            "dit.latent=",
            "encoder=",
            "data.buckets=",
            f"data.image_size={case.size}",
            "parallel.zero_stage=0",
            "ema.enabled=false",
            "dit.cond_drop_prob=0",
            "dit.sampler.cond_scale=1",
        ],
        # DALLE-pytorch's training script keeps no EMA.
        "dalle": [
            "encoder.vae=$wide_vae",
            "encoder.tokenizer=$tokenizer",
            "ema.enabled=false",
            "parallel.zero_stage=0",
        ],
    }
    return [
        f"--config=configs/{case.name}.textproto",
        *([f"--stage={case.stage}"] if case.stage else []),
        f"data.url={data}",
        "data.splits={train: 1 val: 0 test: 0}",
        *by_kind[case.kind],
        f"train.global_batch_size={case.batch}",
        f"train.micro_batch_size={case.batch}",
        "train.steps=1000",
        "train.precision=bf16",
        "validation.samples=0",
        "grid.pictures=0",
        # The peer's trainers read the loss at every step.
        "log.every_steps=1",
        *case.overrides,
    ]
