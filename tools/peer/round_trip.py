"""Each check gives the Python originals what we trained or wrote, and compares what the two make of it.

ci/round_trip runs it as: tools/peer/python tools/peer/round_trip.py CHECK FOLDER
"""

import functools
import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import open_clip
import torch
import webdataset
from accelerate import Accelerator
from dalle2_pytorch.trainer import DecoderTrainer
from embedding_reader import EmbeddingReader
from PIL import Image
from round_trip_common import compare, export, load_as_documented, run, sample
from safetensors.torch import load_file

UNET = {"dim": 16, "dim_mults": [1, 2], "image_embed_dim": 12, "attn_heads": 2, "sparse_attn": True}
DECODER = {"unets": [UNET], "image_sizes": [8], "sample_timesteps": 10, "predict_v": True, "beta_schedule": ["linear"]}
CAPTIONS = ["a large red circle", "Ein Bär im Café ☕", "a small blue cross!", "a photo of an astronaut riding a horse"]


def train_and_load(out: Path, kind: str, config: dict[str, Any], *flags: str) -> Any:
    (out / "config.json").write_text(json.dumps(config))
    run("train", f"--config={out}/config.json", f"--output_dir={out}/run", "train.steps=30")
    return load_as_documented(export(out / "run", out / f"{kind}.safetensors", *flags))


def sample_from(out: Path, noise: torch.Tensor, *flags: str) -> np.ndarray:
    np.save(out / "noise.npy", noise.numpy())
    return sample(out / "run", f"--init_noise={out}/noise.npy", *flags)


def trained_decoder(out: Path, decoder: dict[str, Any]) -> Any:
    config = {
        "decoder": decoder,
        "data": {"webdataset_base_url": "builtin:shapes", "batch_size": 8},
        "train": {"lr": 2e-3},
    }
    return train_and_load(out, "decoder", config)


def check_decoder(out: Path) -> None:
    model, noise, kinds = trained_decoder(out, DECODER), torch.randn(48, 3, 8, 8), out / "run/data/kinds.npy"
    with mock.patch.object(torch, "randn", lambda *_, **__: noise):
        theirs = model.sample(image_embed=torch.from_numpy(np.load(kinds)), cond_scale=2)
    compare("pictures", sample_from(out, noise, f"--image_embeds={kinds}", "--cond_scale=2"), theirs.clamp(0, 1))


def check_cascade(out: Path) -> None:
    model = trained_decoder(out, DECODER | {"unets": [UNET, UNET], "image_sizes": [8, 16], "beta_schedule": None})
    small, noise = torch.rand(4, 3, 8, 8), torch.randn(4, 3, 16, 16)
    np.save(out / "small.npy", small.numpy())
    with mock.patch.object(torch, "randn", lambda *_, **__: noise):
        theirs = model.sample(image=small, image_embed=torch.zeros(4, 12), start_at_unet_number=2)
    compare("enlarged pictures", sample_from(out, noise, f"--upsample={out}/small.npy"), theirs.clamp(0, 1))


def check_wrappers(out: Path) -> None:
    """An export, as PyTorch's wrappers and the trainer save it again, imports as the same model."""
    model = trained_decoder(out, DECODER)
    flags = [f"--image_embeds={out}/run/data/kinds.npy"]
    expected = torch.from_numpy(sample(out / "run", *flags))
    trainer = DecoderTrainer(model, accelerator=Accelerator())
    compiled: Any = torch.compile(torch.nn.DataParallel(model))
    files = {"trainer": trainer.state_dict(), "compiled": {"epoch": 1, "model_state_dict": compiled.state_dict()}}
    for name, saved in files.items():
        torch.save(saved, out / f"{name}.pt")
        run("convert", "import", f"--from={out}/{name}.pt", f"--config={out}/decoder.json", f"--out={out}/{name}")
        compare(f"pictures from {name}.pt", sample(out / name, *flags), expected)


def real_clip() -> Any:
    folder = Path(run("convert", "fetch", "encoder.clip=ViT-B/32").strip())
    model = open_clip.CLIP(**json.loads((folder / "open_clip_config.json").read_text())["model_cfg"])
    model.load_state_dict(load_file(folder / "open_clip_model.safetensors"))
    return model.eval()


def write_shard(out: Path) -> list[Image.Image]:
    """Smooth pictures of several shapes."""
    random = np.random.default_rng(0)
    sizes = [(224, 224), (300, 225), (100, 131), (640, 480)]
    pictures = [Image.fromarray(random.integers(0, 256, (9, 9, 3), np.uint8)).resize(size) for size in sizes]
    with (out / "00000.tar").open("wb") as file, webdataset.TarWriter(file) as writer:
        for row, (picture, caption) in enumerate(zip(pictures, CAPTIONS, strict=True)):
            writer.write({"__key__": f"{row:09d}", "png": picture, "txt": caption})
    return pictures


def check_embeddings(out: Path, name: str, model: Any, size: int) -> None:
    """They are stored as float16."""
    pixels = torch.stack([open_clip.image_transform(size, is_train=False)(picture) for picture in write_shard(out)])
    folder = out / f"{Path(name).name}.embeddings"
    run("embed", "--layout=ordered", f"--out={folder}", f"data.url={out}/00000.tar", f"encoder.clip={name}")
    text = model.encode_text(open_clip.tokenize(CAPTIONS, model.context_length), normalize=True)
    compare("text embeddings", np.load(folder / "text_emb_00000.npy"), text, 1e-3)
    compare("image embeddings", np.load(folder / "img_emb_00000.npy"), model.encode_image(pixels, normalize=True), 2e-3)


def check_prior(out: Path) -> None:
    """From prompts to embeddings in fp32, through the real CLIP's text tower."""
    write_shard(out)
    net = {"dim": 512, "depth": 2, "heads": 2, "max_text_len": 77, "normformer": True}
    prior = {
        "net": net,
        "clip": {"model": "ViT-B/32"},
        "image_embed_dim": 512,
        "image_size": 224,
        "cond_drop_prob": 0.1,
    }
    data = {"image_url": f"{out}/00000.tar", "batch_size": 2, "splits": {"train": 1, "val": 0, "test": 0}}
    with mock.patch.dict("sys.modules", clip=mock.Mock(load=lambda _: (real_clip(), mock.MagicMock()))):
        model = train_and_load(out, "prior", {"prior": prior, "data": data}, "--with_clip")
    noise = torch.randn(4, 2, 512)
    with (
        mock.patch.object(torch, "randn", lambda *_, **__: noise.flatten(0, 1)),
        mock.patch.object(model, "p_sample_loop_ddim", functools.partial(model.p_sample_loop_ddim, eta=0)),
    ):
        theirs = model.sample(open_clip.tokenize(CAPTIONS), cond_scale=2, timesteps=8)
    (out / "prompts.txt").write_text("\n".join(CAPTIONS))
    flags = [f"--prompts={out}/prompts.txt", "--prior_steps=8", "--prior_cond_scale=2", "prior.sampler.ddim_eta=0"]
    compare("predicted embeddings", sample_from(out, noise, *flags), theirs)


def check_clip(out: Path) -> None:
    """One that we trained, and then the same in the form of OpenAI's own files."""
    shape = ["clip.vision={width: 64 layers: 2 patch_size: 6}", "clip.text={width: 64 layers: 1 context_length: 8}"]
    run("train", "--stage=clip", f"--output_dir={out}", "train.steps=30", "clip.quick_gelu=true", *shape)
    model = load_as_documented(export(out / "clip", out / "clip.safetensors"))
    check_embeddings(out, f"{out}/clip", model, 24)
    torch.jit.trace(model, (torch.zeros(1, 3, 24, 24), open_clip.tokenize("a", 8)), check_trace=False).save(
        out / "ViT.pt"
    )
    check_embeddings(out, f"{out}/ViT.pt", model, 24)


def check_real_clip(out: Path) -> None:
    check_embeddings(out, "ViT-B/32", real_clip(), 224)


def check_rows(out: Path) -> None:
    run("train", "--stage=clip", f"--output_dir={out}", "train.steps=30")
    source = [f"data.url={out}/clip/data", f"encoder.clip={out}/clip"]
    run("embed", f"--out={out}/rows", "--nproc=2", *source)
    run("embed", f"--out={out}/ordered", "--layout=ordered", *source)
    kinds = (out / "clip/data/kinds.txt").read_text().splitlines()
    for kind in ("img_emb", "text_emb"):
        reader = EmbeddingReader(
            f"{out}/rows/{kind}",
            "parquet_npy",
            meta_columns=["image_path", "caption"],
            metadata_folder=f"{out}/rows/metadata",
        )
        ((embeddings, table),) = reader(batch_size=2000, start=900, end=2900, show_progress=False)
        assert reader.count == 3840
        assert list(table["caption"]) == [kinds[row % 48] for row in range(900, 2900)]
        files = [np.load(out / f"ordered/{kind}_{shard:05d}.npy") for shard in range(4)]
        assert (embeddings == [files[int(key[:5])][int(key[5:])] for key in table["image_path"]]).all()


if __name__ == "__main__":
    with torch.no_grad():
        globals()[f"check_{sys.argv[1]}"](Path(sys.argv[2]))
