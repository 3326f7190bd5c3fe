"""Our exports draw our images in diffusers, and diffusers' pipelines draw theirs here. Run it as ci/diffusers.

Its arguments are an empty folder, and the names of the cases to run, which by default are all.
"""

import contextlib
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import (
    AutoencoderKL,
    DPMSolverMultistepScheduler,
    PixArtAlphaPipeline,
    PixArtSigmaPipeline,
    PixArtTransformer2DModel,
)
from recording import ROOT, pattern, set_weights
from round_trip_common import compare, run, sample
from transformers import AutoTokenizer, T5Config, T5EncoderModel

T5 = "google-t5/t5-small"
PROMPTS = ["A large RED circle", "a café in İzmir,  \uff46\uff55\uff4c\uff4c of small blue crosses"]
NEGATIVE = "a blurry square"
WIDTH, HEIGHT = 24, 16
TRAINING = [
    "--config=configs/demo_dit.textproto",
    "dit.transformer={num_layers: 2 num_attention_heads: 2 attention_head_dim: 12 caption_channels: 512}",
    "dit.transformer.max_text_len=20",
    "data={url: 'builtin:shapes' image_size: 16}",
    "dit.sampler={steps: 8 cond_scale: 3}",
    "train={global_batch_size: 4 steps: 20 threads: 1}",
    "optimizer={lr: 5e-3}",
    "validation.samples=0",
    "grid.pictures=0",
]
FLOW = "dit.diffusion={prediction: flow flow_shift: 3 logit_normal {}}"
# Each has its overrides, and the arguments of its VAE if it has one.
EXPORTS: dict[str, tuple[list[str], dict[str, Any] | None]] = {
    "epsilon": (["dit.diffusion={learned_variance: true}"], {}),
    "flow": (
        [FLOW, "dit.latent.scale=1.5"],
        {"shift_factor": 0.2, "use_quant_conv": False, "use_post_quant_conv": False},
    ),
    "flow_pixels": ([FLOW, "dit.transformer.use_additional_conditions=true", "dit.sampler.solver=ddim"], None),
    "v_pixels": (
        [
            "dit.diffusion={prediction: v beta_schedule: cosine}",
            "dit.sampler.timestep_spacing=leading",
            "dit.sampler.dynamic_thresholding=true",
        ],
        None,
    ),
}
# Each has its pipeline, and the arguments of its transformer and of its scheduler.
IMPORTS: dict[str, tuple[Any, dict[str, Any], dict[str, Any]]] = {
    "alpha": (PixArtAlphaPipeline, {"sample_size": 128, "out_channels": 10}, {}),
    "sigma_flow": (
        PixArtSigmaPipeline,
        {"sample_size": 8, "out_channels": 5, "interpolation_scale": 0.5},
        {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 2.5},
    ),
}


def small_vae(**arguments: Any) -> Any:
    """It has five channels for each two pixels."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return AutoencoderKL(**blocks, block_out_channels=[8, 16], latent_channels=5, norm_num_groups=4, **arguments)


def export_and_load(checkpoint: Path, folder: Path) -> tuple[Any, str]:
    """Loads it by the lines of docs/dit.md. Also returns the call that the export logs."""
    command = [f"{ROOT}/bazel-bin/dalle2/convert", "export", "--format=diffusers", f"--checkpoint={checkpoint}"]
    done = subprocess.run([*command, f"--out={folder}/exported/dit"], stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 0, done.stderr
    (lines,) = re.findall(r"```python\n(.*?)\n(?:prompt|image) = ", (ROOT / "docs/dit.md").read_text(), re.DOTALL)
    names: dict[str, Any] = {}
    with contextlib.chdir(folder):
        exec(lines, names)
    (call,) = re.findall(r"pipe\(prompt, .*\)", done.stderr)
    return names["pipe"], call


def compare_images(what: str, checkpoint: Path, pipe: Any, call: str, negative: str = "") -> None:
    stride = pipe.vae_scale_factor
    noise = pattern(what, (len(PROMPTS), pipe.transformer.config.in_channels, HEIGHT // stride, WIDTH // stride)) * 1.7
    np.save(f"{checkpoint}.noise.npy", noise.numpy())
    flags = [f"--prompt={prompt}" for prompt in PROMPTS] + [f"--negative_prompt={negative}"] * bool(negative)
    ours = sample(checkpoint, *flags, f"--size={WIDTH}x{HEIGHT}", f"--init_noise={checkpoint}.noise.npy")
    pipe.set_progress_bar_config(disable=True)
    changes = {"height": HEIGHT, "width": WIDTH, "latents": noise, "negative_prompt": negative, "output_type": "pt"}
    theirs = eval(call, {"pipe": lambda prompt, **given: pipe(prompt, **given | changes), "prompt": PROMPTS}).images
    # An image that is all clipped would prove nothing.
    assert ((theirs > 0.01) & (theirs < 0.99)).float().mean() > 0.3
    compare(what, ours, theirs)


def check_export(name: str, folder: Path) -> None:
    overrides, vae = EXPORTS[name]
    if vae is not None:
        small_vae(**vae).save_pretrained(folder / "vae")
        overrides = [f"encoder.vae={folder}/vae", "dit.latent.stride=2", "dit.transformer.in_channels=5", *overrides]
    run("train", *TRAINING, *overrides, f"--output_dir={folder}/run")
    pipe, call = export_and_load(folder / "run", folder)
    compare_images(f"{name}, exported", folder / "run", pipe, call)
    run("convert", "import", f"--from={folder}/exported/dit", f"--out={folder}/back", "dit.sampler.steps=8")
    call = re.sub(r"guidance_scale=\d+", "guidance_scale=4.5", call).replace("length=20", "length=120")
    compare_images(f"{name}, imported again", folder / "back", pipe, call, NEGATIVE)


def check_import(name: str, folder: Path) -> None:
    kind, sizes, scheduler = IMPORTS[name]
    tokenizer = AutoTokenizer.from_pretrained(T5)
    t5 = T5EncoderModel(T5Config(d_model=16, d_kv=4, d_ff=20, num_layers=1, feed_forward_proj="gated-gelu")).eval()
    heads = {"num_attention_heads": 2, "attention_head_dim": 12, "cross_attention_dim": 24}
    transformer = PixArtTransformer2DModel(**sizes, **heads, num_layers=2, in_channels=5, caption_channels=16)
    set_weights(transformer)
    pipe = kind(tokenizer, t5, small_vae(), transformer, DPMSolverMultistepScheduler(**scheduler))
    pipe.save_pretrained(folder / "pipeline", max_shard_size="50KB")
    run("convert", "import", f"--from={folder}/pipeline", f"--out={folder}/run")
    call = "pipe(prompt, use_resolution_binning=False, clean_caption=False)"
    compare_images(f"{name}, imported", folder / "run", pipe, call)

    tuning = [f"--config={folder}/run/resolved_config.textproto", f"train.init_from={folder}/run", "train.steps=3"]
    tuning += ["data.url=builtin:shapes", "data.image_size=16", "validation.samples=0", "grid.pictures=0"]
    run("train", *tuning, "optimizer.lr=1e-2", f"--output_dir={folder}/tuned")
    tuned, call = export_and_load(folder / "tuned", folder)
    assert not torch.equal(tuned.transformer.proj_out.weight, transformer.proj_out.weight)
    compare_images(f"{name}, fine-tuned and exported", folder / "tuned", tuned, call, NEGATIVE)


if __name__ == "__main__":
    for case in sys.argv[2:] or [*EXPORTS, *IMPORTS]:
        torch.manual_seed(0)
        (check_export if case in EXPORTS else check_import)(case, Path(sys.argv[1]) / case)
