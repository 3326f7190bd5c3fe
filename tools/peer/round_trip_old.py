"""Models of old versions of DALLE2-pytorch come in and go out again, to the version that the export requires.

ci/round_trip runs it as: tools/peer/python tools/peer/round_trip_old.py CHECK FOLDER
"""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import record_versions
import torch
from old_versions import import_configs, old_version
from recording import ROOT, pattern, set_weights
from round_trip_common import SAMPLING, compare, export, load_as_documented, noise_from, run, sample
from safetensors.torch import load_file

PROJECT = "dalle2-pytorch"
TIMESTEPS = 8
UNET = {"dim": 8, "dim_mults": [1, 2], "image_embed_dim": 12, "attn_heads": 2, "self_attn": [False, True]}
DECODER: dict[str, Any] = {"unets": [UNET | {"sparse_attn": True}, UNET], "image_sizes": [8, 16]}
DECODER |= {"timesteps": TIMESTEPS, "beta_schedule": ["cosine", "cosine"], "predict_x_start": True}
PRIOR: dict[str, Any] = {"net": {"dim": 12, "depth": 2, "heads": 2, "max_text_len": 3}, "timesteps": TIMESTEPS}
PRIOR |= {"image_embed_dim": 12, "image_size": 8, "condition_on_text_encodings": False}
SHORT = ["--max_steps=5", "train.batch_size_per_rank=4", "validation.samples=0", "grid.pictures=0"]


@contextlib.contextmanager
def exported(checkpoint: Path, kind: str, *flags: str) -> Iterator[tuple[Any, str]]:
    """The model in the version that its config requires, and that version."""
    file = export(checkpoint, checkpoint.parent / f"{kind}.safetensors", *flags)
    version = json.loads(file.with_suffix(".json").read_text())["requires"].removeprefix(f"{PROJECT}==")
    with old_version(PROJECT, version):
        import_configs("dalle2_pytorch.train_configs")  # As if pydantic 1 were installed.
        yield load_as_documented(file), version


def import_and_train(folder: Path, version: str, kind: str, options: dict[str, Any], *data: str) -> Path:
    with old_version(PROJECT, version):
        configs = import_configs("dalle2_pytorch.train_configs")
        model = (configs.DecoderConfig if kind == "decoder" else configs.DiffusionPriorConfig)(**options).create()
    for network in model.unets if kind == "decoder" else [model.net]:
        set_weights(network)
    out = folder / f"{kind}-{version}"
    torch.save({"version": version, "config": {kind: options}, "model": model.state_dict()}, f"{out}.pth")
    run("convert", "import", f"--from={out}.pth", f"--out={out}", *data, *SHORT[1:])
    run("train", f"--output_dir={out}", SHORT[0])
    return out


def check_fine_tuned(folder: Path) -> None:
    """Python's own sampler gets the noise that ours draws."""
    embeds = pattern("embeds", [8, 12])
    for kind in ("img_emb", "text_emb"):
        (folder / kind).mkdir()
        np.save(folder / kind / f"{kind}_0.npy", embeds.numpy())
    given = folder / "text_emb/text_emb_0.npy"
    times = range(TIMESTEPS - 1, -1, -1)
    for version in ("0.15.4", "1.1.0"):
        out = import_and_train(folder, version, "decoder", DECODER, "data.url=builtin:shapes")
        sources = []
        for stage in (SAMPLING, SAMPLING.fork(16)):
            sources += [stage.fork("start"), *(stage.fork("step").fork(time) for time in times)]
        with exported(out, "decoder") as (model, required), noise_from(sources):
            theirs = model.sample(image_embed=embeds)
        compare(f"pictures of {version}, in {required}", sample(out, f"--image_embeds={given}"), theirs.clamp(0, 1))

        data = [f"data.url={folder}/img_emb", f"data.text_embeddings_url={folder}/text_emb"]
        out = import_and_train(folder, version, "prior", PRIOR, *data)
        stage = SAMPLING.fork("prior")
        sources = [stage.fork("start").fork(0), *(stage.fork("step").fork(time) for time in times)]
        with exported(out, "prior") as (model, required), noise_from(sources):
            theirs = model.p_sample_loop(embeds.shape, {"text_embed": embeds}) / model.image_embed_scale
        compare(f"embeddings of {version}, in {required}", sample(out, f"--text_embeds={given}", "--best_of=1"), theirs)


def without_guidance(net: torch.nn.Module) -> Callable[..., Any]:
    def forward(*inputs: torch.Tensor, cond_scale: float, **more: Any) -> Any:
        return net(*inputs, **more)

    return forward


def check_recorded(folder: Path) -> None:
    """Each file of versions_test gives the outputs and the DDPM samples that its own version recorded."""
    for file in sorted((ROOT / "dalle2/tests/testdata/versions").glob("*.pth")):
        run("convert", "import", f"--from={file}", f"--out={folder / file.stem}")
        kind = "decoder" if file.stem.startswith("cascade") else "prior"
        with exported(folder / file.stem, kind, "--no_ema") as (model, version):
            if kind == "decoder":
                results = record_versions.sample_cascade(model, version)
                for number, unet in enumerate(model.unets, 1):
                    results |= record_versions.run_unet(unet, version, f"unet{number}")
            else:
                text = {"text_embed": pattern("text_embed", [2, 12])}
                if model.condition_on_text_encodings:
                    text |= record_versions.text_of(version, 12, "mask")
                # Guidance did nothing in some versions. Their priors are exported as unguided, which is the same.
                if not model.can_classifier_guidance:
                    model.net.forward_with_cond_scale = without_guidance(model.net)
                    model.can_classifier_guidance = True
                results = record_versions.run_prior(model.net, text, "prior")
                results |= record_versions.sample_prior(model, version, text)
        recorded = load_file(file.with_suffix(".safetensors"))
        names = [name for name in results if name.endswith(("/output", "/ddpm"))]
        scaled = [(results[name].detach() - recorded[name]) / recorded[name].abs().max() for name in names]
        worst = max(float(difference.abs().max()) for difference in scaled)
        print(f"{file.stem}, in {version}: {worst:.1e}")
        assert worst < 1e-4


if __name__ == "__main__":
    # From 0.23.0 to 0.23.7 the prior changes a mask that its backward pass needs.
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        globals()[f"check_{sys.argv[1]}"](Path(sys.argv[2]))
