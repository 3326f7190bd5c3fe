"""Records dalle2-pytorch's upsamplers and its inpainting for the parity tests.

Run it as: tools/peer/python tools/peer/record_cascade.py
"""

import collections
import sys
from typing import Any
from unittest import mock

import dalle2_pytorch.dalle2_pytorch as original
import torch
from record_decoder import SMALL, TEXT, Options, conditions
from recording import gradient_digests, pattern, save, set_weights, textproto

SHAPE = [2, 3, 12, 12]
FROM_SIZE = 6
CROP = (3, 1)  # Top and left.

# Each is the DecoderConfig of a cascade's second stage.
UPSAMPLERS: dict[str, Options] = {
    "cascade_blur": {
        "unet": SMALL,
        "upsampler": {"blur_sigma": 0.8, "blur_kernel_size": 5, "crop_size": 8},
        "diffusion": {"timesteps": 30, "beta_schedule": "linear", "learned_variance": False},
        "sampler": {"steps": 4, "ddim_eta": 0.5},
    },
    "cascade_noise": {
        "unet": SMALL | TEXT | {"lowres_noise_cond": True, "max_text_len": 4},
        "upsampler": {"downsample_first": False, "sample_noise_level": 0.3},
        "diffusion": {"timesteps": 5},
        "sampler": {"cond_scale": 1.5},
    },
}
# The functions that ask for noise, by what our samplers call it.
PURPOSES = {"q_sample": "known", "q_sample_from_to": "back", "noise_image": "lowres"}


def build(config: Options) -> original.Decoder:
    upsampler, diffusion, sampler = config["upsampler"], config["diffusion"], config["sampler"]
    decoder = original.Decoder(
        [original.Unet(**SMALL, image_embed_dim=6), original.Unet(**config["unet"])],
        image_sizes=[FROM_SIZE, SHAPE[-1]],
        timesteps=diffusion["timesteps"],
        beta_schedule=["cosine", diffusion.get("beta_schedule", "cosine")],
        learned_variance=[True, diffusion.get("learned_variance", True)],
        sample_timesteps=sampler.get("steps"),
        ddim_sampling_eta=sampler.get("ddim_eta", 0.0),
        text_cond_drop_prob=1e-9,
        random_crop_sizes=[None, upsampler.get("crop_size")],
        use_noise_for_lowres_cond=config["unet"].get("lowres_noise_cond", False),
        lowres_downsample_first=upsampler.get("downsample_first", True),
        lowres_noise_sample_level=upsampler.get("sample_noise_level", 0.2),
        blur_sigma=upsampler.get("blur_sigma", 0.6),
        blur_kernel_size=upsampler.get("blur_kernel_size", 3),
    )
    set_weights(decoder.unets[1])
    return decoder


def fixed_crop(size: tuple[int, int], **_: Any) -> Any:
    return mock.Mock(side_effect=lambda x, **_: x[..., CROP[0] :, CROP[1] :][..., : size[0], : size[1]])


def record_loss(decoder: original.Decoder, given: Options) -> dict[str, torch.Tensor]:
    times = iter([torch.tensor([3, 1]), torch.tensor([200, 10])])  # The U-Net's, and then the small picture's.
    with (
        mock.patch.object(torch, "randint", lambda *_, **__: next(times)),
        mock.patch.object(torch, "randn_like", lambda x: pattern("noise", x.shape) * 2),
        mock.patch.object(original.random, "random", lambda: 0.0),
        mock.patch.object(original.K, "RandomCrop", fixed_crop),
    ):
        image = (pattern("image", SHAPE) * 0.6 + 0.5).clamp(0, 1)
        loss, lowres = decoder(image, unet_number=2, return_lowres_cond_image=True, **given)
    loss.backward()
    return {"loss": loss, "lowres": lowres * 2 - 1}


def record_sample(decoder: original.Decoder, given: Options, cond_scale: float, **inpainting: Any) -> torch.Tensor:
    counts: collections.Counter[str] = collections.Counter()

    def noise(x: torch.Tensor) -> torch.Tensor:
        frame = sys._getframe(1)
        while frame.f_code.co_name in ("<lambda>", "default") and frame.f_back:
            frame = frame.f_back
        purpose = PURPOSES.get(frame.f_code.co_name, "step")
        counts[purpose] += 1
        return pattern(f"{purpose}.{counts[purpose] - 1}", x.shape) * 2

    with (
        mock.patch.object(torch, "randn", lambda shape, **_: pattern("start", shape) * 2),
        mock.patch.object(torch, "randn_like", noise),
        mock.patch.object(original, "tqdm", lambda items, **_: items),
    ):
        small = pattern("small", [*SHAPE[:2], FROM_SIZE, FROM_SIZE]).abs()
        pictures: torch.Tensor = decoder.sample(
            image=small, start_at_unet_number=2, cond_scale=cond_scale, **given, **inpainting
        )
    return pictures


def record(name: str, config: Options) -> None:
    decoder = build(config)
    given = conditions(config["unet"] | {"image_embed_dim": 6}, SHAPE[0])
    tensors = record_loss(decoder, given)
    names, tensors["gradients"] = gradient_digests(decoder.unets[1].named_parameters())
    cond_scale = config["sampler"].get("cond_scale", 1)
    tensors["sample"] = record_sample(decoder, given, cond_scale)
    known = {
        "inpaint_image": pattern("inpaint", [2, 3, 24, 24]).abs(),
        "inpaint_mask": pattern("keep", [2, 24, 24]) > 0,
    }
    tensors["inpainted"] = record_sample(decoder, given, cond_scale, inpaint_resample_times=3, **known)
    ours = config | {"upsampler": config["upsampler"] | {"from_size": FROM_SIZE, "nearest": True}}
    save(
        f"dalle2/model/unet/testdata/{name}.safetensors",
        tensors,
        {"config": textproto(ours), "parameters": " ".join(names)},
    )


if __name__ == "__main__":
    for case, options in UPSAMPLERS.items():
        record(case, options)
