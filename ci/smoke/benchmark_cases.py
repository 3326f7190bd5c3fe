"""The models of the bf16 benchmark, as our configs and as DALLE2-pytorch's arguments, and the data that we read."""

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


@dataclass(frozen=True)
class Case:
    name: str  # Of a file in configs/.
    kind: Literal["decoder", "prior"]
    batch: int
    network: dict[str, Any]  # What that file says. The benchmark fails if the two sides' parameters differ in number.
    embed_dim: int = 768
    clip: str = "$wide_clip"  # The input whose embeddings have that length.
    reads_text: bool = True
    size: int = 64  # Pixels.
    overrides: tuple[str, ...] = ()

    def scaled_down(self) -> "Case":
        """A tiny model of the same family, for rehearsals."""
        changes: dict[str, Any] = {"dim": 32, "depth": 1, "heads": 1}
        section, overrides = "prior.net", []
        if self.kind == "decoder":
            changes = {"dim": 8, "cond_dim": 8, "dim_mults": [1], "self_attn": [False], "num_resnet_blocks": 0}
            changes |= {"attn_heads": 1, "image_embed_dim": 32, "text_embed_dim": 32}
            section, overrides = "decoder.unet", ["data.image_size=8"]
        overrides += [f"{section}.{key}={str(value).lower().strip('[]')}" for key, value in changes.items()]
        network = self.network | changes
        return replace(self, batch=2, network=network, embed_dim=32, clip="$clip", size=8, overrides=tuple(overrides))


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
CASES = {case.name: case for case in (DECODER_SMALL, DECODER_64PX, PRIOR_VIT_L14)}


def _write_shards(case: Case, pictures: Path, folder: Path) -> None:
    """Writes the pictures with long captions, made-up image embeddings and, for a decoder, text encodings."""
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
        if case.kind == "decoder" and case.reads_text:
            write_npy(folder / f"text_emb_{shard:05d}.npy", Normal((SHARD_ROWS, ENCODINGS, case.embed_dim)))


def our_arguments(session: Session, case: Case) -> list[str]:
    """Writes the case's data, and returns the arguments of `dalle2 train`."""
    data = session.new_path()
    _write_shards(case, session.inputs.path("pictures"), data)
    return [
        f"--config=configs/{case.name}.textproto",
        f"data.url={data}",
        "data.splits={train: 1 val: 0 test: 0}",
        # A prior cannot read stored text encodings, so a CLIP of one layer makes them.
        "encoder.clip=" + (case.clip if case.kind == "prior" else ""),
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
