"""Records diffusers' PixArt transformer, and what its pipelines sample with it, for dalle2/model/dit/dit_test.cc."""

import shutil
import tempfile
from typing import Any, NamedTuple

import torch
from diffusers import DPMSolverMultistepScheduler, PixArtAlphaPipeline, PixArtSigmaPipeline, PixArtTransformer2DModel
from recording import ROOT, gradient_digests, pattern, save, set_weights, textproto
from transformers import T5Tokenizer

SAMPLES, TOKENS, TEXT_DIM = 2, 5, 7
STEPS, GUIDANCE = 5, 2.0
# A pipeline with no VAE takes an image to be this many times as large as its latent.
STRIDE = 8


class Case(NamedTuple):
    transformer: dict[str, Any]  # The keys that have one name on both sides.
    shape: tuple[int, int, int]
    ours: dict[str, Any]
    scheduler: dict[str, Any]


CASES = {
    # As PixArt-alpha at 1024 pixels, on a wide image.
    "alpha": Case(
        {"in_channels": 4, "patch_size": 2, "sample_size": 128, "use_additional_conditions": True},
        (4, 4, 6),
        {"latent": {}, "diffusion": {"learned_variance": True}},
        {},
    ),
    "flow": Case(
        {"in_channels": 5, "patch_size": 1, "sample_size": 3, "interpolation_scale": 0.5, "attention_bias": False},
        (5, 3, 3),
        {"latent": {}, "diffusion": {"prediction": "flow", "flow_shift": 3}},
        {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3},
    ),
    "euler": Case(
        {"in_channels": 3, "patch_size": 3, "sample_size": 6, "norm_eps": 0.01},
        (3, 9, 6),
        {"diffusion": {"prediction": "flow"}, "sampler": {"solver": "ddim"}},
        {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "solver_order": 1, "thresholding": True},
    ),
    "v": Case(
        {"in_channels": 1, "patch_size": 2, "sample_size": 4},
        (1, 4, 4),
        {
            "diffusion": {"prediction": "v", "beta_schedule": "quadratic", "beta_start": 0.00085, "beta_end": 0.012},
            "sampler": {"timestep_spacing": "trailing", "dynamic_thresholding": True},
        },
        {"prediction_type": "v_prediction", "beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
        | {"timestep_spacing": "trailing", "thresholding": True, "sample_max_value": 1e9}
        | {"dynamic_thresholding_ratio": 0.95},
    ),
}


def record(name: str, case: Case) -> None:
    shared = case.transformer | {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 6}
    shared["caption_channels"] = TEXT_DIM
    channels, height, width = case.shape
    out_channels = channels * (2 if case.ours["diffusion"].get("learned_variance") else 1)
    model = PixArtTransformer2DModel(**shared, out_channels=out_channels, cross_attention_dim=12)
    set_weights(model)

    # Padding is masked and not zeroed here, as T5 leaves it.
    text = pattern("text", (SAMPLES, TOKENS, TEXT_DIM))
    mask = torch.arange(TOKENS) < torch.tensor([[TOKENS], [2]])
    noisy = pattern("noisy", (SAMPLES, *case.shape)).requires_grad_()
    size = {
        "resolution": torch.tensor([[height * STRIDE, width * STRIDE]] * SAMPLES).float(),
        "aspect_ratio": torch.full((SAMPLES, 1), height / width),
    }
    output = model(noisy, text, torch.tensor([981.0, 17.5]), size, encoder_attention_mask=mask).sample
    (output * pattern("gradient", output.shape)).sum().backward()
    # Softmax does not see the keys' bias, so its gradient is only rounding noise. The test checks that.
    names, gradients = gradient_digests(one for one in model.named_parameters() if not one[0].endswith("to_k.bias"))

    kind = PixArtAlphaPipeline if model.use_additional_conditions else PixArtSigmaPipeline
    pipeline = kind(None, None, None, model, DPMSolverMultistepScheduler(**case.scheduler))
    pipeline.set_progress_bar_config(disable=True)
    sampled = pipeline(
        negative_prompt=None,
        prompt_embeds=text,
        prompt_attention_mask=mask,
        negative_prompt_embeds=pattern("empty", (1, 1, TEXT_DIM)).expand_as(text),
        negative_prompt_attention_mask=(torch.arange(TOKENS) < 1).expand_as(mask),
        latents=pattern("start", noisy.shape) * 1.7,
        height=height * STRIDE,
        width=width * STRIDE,
        num_inference_steps=STEPS,
        guidance_scale=GUIDANCE,
        use_resolution_binning=False,
        output_type="latent",
    ).images

    sampler = case.ours.get("sampler", {}) | {"steps": STEPS, "cond_scale": GUIDANCE}
    config = textproto(case.ours | {"transformer": shared, "sampler": sampler})
    assert noisy.grad is not None
    tensors = {"output": output, "gradients": gradients, "noisy_gradient": noisy.grad, "sampled": sampled}
    save(f"dalle2/model/dit/testdata/{name}.safetensors", tensors, {"config": config, "parameters": " ".join(names)})


def record_tokenizer() -> None:
    """The tests' spiece.model, as `transformers` saves it."""
    testdata = ROOT / "dalle2/tests/testdata"
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(testdata / "spiece.model", folder)
        T5Tokenizer.from_pretrained(folder, extra_ids=2).save_pretrained(folder)
        shutil.copy(f"{folder}/tokenizer.json", testdata / "t5_tokenizer.json")


if __name__ == "__main__":
    record_tokenizer()
    for item in CASES.items():
        record(*item)
