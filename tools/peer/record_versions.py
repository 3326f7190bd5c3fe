"""Has old versions of DALLE2-pytorch save and run tiny cascades and priors, for dalle2/tests/versions_test.cc.

Run it as: tools/peer/python tools/peer/record_versions.py [FOLDER VERSION...]

With no arguments it records the tests' data, which has a version between any two changes. ci/versions gives it all.
A version's result is left out, with the mark BROKEN, where we leave one of its bugs behind.
"""

import contextlib
import copy
import importlib
import io
import itertools
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerate import Accelerator
from old_versions import import_configs, old_version
from recording import ROOT, pattern, save
from small_files import Windows, deflate

Tensors = dict[str, torch.Tensor]
Options = dict[str, Any]

CASCADES = """0.15.4 0.16.1 0.16.15 0.20.1 0.23.2 0.23.4 0.23.9 0.23.10 0.24.2 0.24.3 0.26.0 1.0.1 1.0.6 1.1.0 1.2.2
    1.4.2 1.5.0 1.6.5 1.9.0 1.10.1 1.10.9 1.11.4 1.12.2 1.12.4 1.15.6"""
PRIORS = """0.15.4 0.16.0 0.16.1 0.19.6 0.23.1 0.23.2 1.1.0 1.6.0 1.6.1 1.8.4 1.10.2 1.10.3 1.10.4 1.10.9 1.12.0
    1.12.2 1.15.6"""
WITH_TRAINER = ("0.15.4", "1.1.0")
DDIM_STEPS = 3
TIMES = torch.tensor([5, 0])

SMALL: Options = {"dim": 8, "dim_mults": [1, 2], "num_resnet_blocks": 0, "resnet_groups": 2, "self_attn": [False, True]}
SMALL |= {"attn_heads": 2, "cond_dim": 4, "image_embed_dim": 6}
SMALL |= {"init_cross_embed_kernel_sizes": [1, 3]}
TEXT = {"cond_on_text_encodings": True, "text_embed_dim": 7, "max_text_len": 6}
# Each version honours those of these that it knows, and ignores the others.
LATER: Options = {"init_cross_embed": False, "init_conv_kernel_size": 3, "pixel_shuffle_upsample": False}
LATER |= dict.fromkeys(["combine_upsample_fmaps", "cosine_sim_cross_attn", "cosine_sim_self_attn"], True)
LATER |= {"nearest_upsample": True}  # The other way round: only versions before 0.21.0 know it.
LATER |= {"self_cond": True, "resnet_weight_standardization": True}
DECODER: Options = {
    "unets": [SMALL | TEXT | {"sparse_attn": True}, SMALL | LATER],
    "image_sizes": [4, 10],
    "clip": None,
    "timesteps": 8,
    "beta_schedule": ["cosine", "cosine"],
    "predict_x_start": [False, True],
    "use_dynamic_thres": True,
}
NET = {"dim": 12, "depth": 2, "heads": 2, "ff_mult": 1, "max_text_len": 7, "num_timesteps": 8}
PRIOR: Options = {"image_embed_dim": 12, "image_size": 4, "timesteps": 8}
TEXT_PRIOR = PRIOR | {"net": NET | {"normformer": True, "norm_in": True}, "cond_drop_prob": 0.2}
TEXT_PRIOR |= {"sampling_clamp_l2norm": True}
NOISE_PRIOR = PRIOR | {"net": NET | {"depth": 1}, "predict_x_start": False, "condition_on_text_encodings": False}


def between(version: str, first: str, end: str) -> bool:
    first_parts, parts, end_parts = ([int(part) for part in text.split(".")] for text in (first, version, end))
    return first_parts <= parts < end_parts


def before(version: str, end: str) -> bool:
    return between(version, "0", end)


@contextlib.contextmanager
def fixed_noise() -> Iterator[None]:
    """Noise is named by its last dimension, and by how many of that size came before it."""
    counts: dict[int, Iterator[int]] = {}

    def noise(shape: torch.Size, **_: Any) -> torch.Tensor:
        return pattern(f"noise.{shape[-1]}.{next(counts.setdefault(shape[-1], itertools.count()))}", shape) * 2

    with (
        mock.patch.object(torch, "randn", noise),
        mock.patch.object(torch, "randn_like", lambda like: noise(like.shape)),
        mock.patch("dalle2_pytorch.dalle2_pytorch.tqdm", lambda items, **_: items),
    ):
        yield


def text_of(version: str, width: int, mask_name: str) -> Options:
    """As that version's CLIP adapter hands it on. The first sample has padding."""
    encodings = pattern("text_encodings", [2, 5, width])
    mask = torch.arange(5) < torch.tensor([[2], [5]])
    # BROKEN: from 0.20.0 to 0.22.3 padding makes the prior's output NaN, so it gets none.
    if width == 12 and between(version, "0.20.0", "0.23.0"):
        mask[:] = True
    if not before(version, "0.20.0"):
        encodings[~mask] = 0
    return {"text_encodings": encodings} | ({mask_name: mask} if before(version, "0.22.0") else {})


def output_and_gradient(network: torch.nn.Module, name: str, *inputs: torch.Tensor, **more: Any) -> Tensors:
    network.zero_grad()
    output = network(*inputs, **more)
    (output * pattern("output_gradient", output.shape)).sum().backward()
    gradients = [parameter.grad.flatten() for parameter in network.parameters() if parameter.grad is not None]
    return {f"{name}/output": output, f"{name}/gradient_norm": torch.cat(gradients).double().norm()}


def replace_moments(network: torch.nn.Module, optimizer: Any, windows: Windows) -> torch.Tensor:
    """Returns a random projection of each moment. It goes by our names, so it shows a moment in the wrong place."""
    sums = torch.zeros(2, dtype=torch.double)
    for name, parameter in network.named_parameters():
        ours = name.replace("cross_attn.fn.", "cross_attn.").replace(".gamma", ".g")
        if ours == "null_text_embed" and hasattr(network, "learned_query"):
            ours = "null_text_encodings"
        for index, key in enumerate(("exp_avg", "exp_avg_sq")):
            if optimizer.state.get(parameter):
                moment = optimizer.state[parameter][key] = windows.get(key + name, parameter.shape, 0.25, index)
                sums[index] += (moment * pattern(ours, parameter.shape)).double().sum()
    return sums


def save_model(path: Path, model: torch.nn.Module, version: str, config: Options) -> None:
    """As the trackers save a model."""
    torch.save({"version": version, "config": config, "model": model.state_dict()}, path)


def train_cascade(decoder: Any, version: str, windows: Windows) -> tuple[Any, Tensors]:
    loaders = (
        {"dataloaders": {"train": None, "val": None}} if version in ("0.18.0", "1.9.0") else {}
    )  # These insist on them.
    trainer = importlib.import_module("dalle2_pytorch.trainer").DecoderTrainer(decoder, Accelerator(), **loaders)
    trainer.accelerator.unwrap_model = lambda wrapped: wrapped  # Today's refuses an optimizer.
    given = {"image_embed": torch.randn(2, 6)} | text_of(version, 7, "text_mask")
    for number in (1, 2, 2):
        trainer(torch.rand(2, 3, 10, 10), unet_number=number, **given)
        trainer.update(number)
    expected = {}
    for index, (unet, ema) in enumerate(zip(decoder.unets, trainer.ema_unets, strict=True)):
        windows.set_weights(ema.ema_model, "ema")
        expected[f"unet{index + 1}/moments"] = replace_moments(unet, getattr(trainer, f"optim{index}"), windows)
    return trainer, expected


def run_unet(unet: Any, version: str, name: str) -> Tensors:
    size = 10 if unet.lowres_cond else 4
    given: Options = {"image_embed": pattern("image_embed", [2, 6])} | text_of(version, 7, "text_mask")
    if unet.lowres_cond:
        given["lowres_cond_img"] = pattern("lowres", [2, 3, size, size])
    if getattr(unet, "lowres_noise_cond", False):
        given["lowres_noise_level"] = TIMES * 100
    if getattr(unet, "self_cond", False):
        given["self_cond"] = pattern("self_cond", [2, 3, size, size])
    return output_and_gradient(unet, name, pattern("noisy", [2, 3, size, size]), TIMES, **given)


def sample_cascade(decoder: Any, version: str) -> Tensors:
    expected = {}
    given = {"image_embed": pattern("image_embed", [2, 6]), "cond_scale": 1.5} | text_of(version, 7, "text_mask")
    for sampler, stage in itertools.product(("ddpm", "ddim"), (1, 2)):
        if sampler == "ddpm" and version == "0.25.0":
            continue  # BROKEN: it crashes.
        # BROKEN: DDIM came in 0.19.0. It took the noise with a wrong sign from an estimate of x0 before 0.25.2.
        if sampler == "ddim" and before(version, "0.19.0" if stage == 1 else "0.25.2"):
            continue
        decoder.sample_timesteps = [DDIM_STEPS if sampler == "ddim" else None] * 2
        with fixed_noise():
            expected[f"unet{stage}/{sampler}"] = decoder.sample(stop_at_unet_number=stage, **given)
    return expected


def training_lowres(decoder: Any) -> torch.Tensor:
    """The upsampler's small image in training, if the coin for the blur shows 0.75."""
    conditioner = decoder.lowres_conds[1] if hasattr(decoder, "lowres_conds") else decoder.to_lowres_cond
    conditioner.use_noise = False
    with mock.patch("random.random", lambda: 0.75):
        image = (pattern("image", [2, 3, 10, 10]) > 0).float()
        small = conditioner.train()(image, target_image_size=10, downsample_image_size=4)
    return (small[0] if isinstance(small, tuple) else small) * 2 - 1


def record_cascade(version: str, path: Path, with_trainer: bool) -> Tensors:
    options = copy.deepcopy(DECODER)
    if version == "1.4.3":
        del options["unets"][0]["sparse_attn"]  # It crashes.
    if between(version, "0.21.0", "0.23.6"):
        del options["unets"][1]["pixel_shuffle_upsample"]  # Likewise.
    # The schedule of that noise adds 40 kB to a file.
    if version == "0.26.0" or (with_trainer and not before(version, "0.25.0")):
        options["use_noise_for_lowres_cond"] = True
    config = import_configs("dalle2_pytorch.train_configs").DecoderConfig(**options)
    if between(version, "0.19.0", "0.19.3"):
        config.sample_timesteps = DECODER["timesteps"]  # They crash without.
    if version == "0.19.0":
        del config.sampling_timesteps  # Its Decoder does not take its own config's key.
    decoder, windows = config.create(), Windows()
    trainer, expected = train_cascade(decoder, version, windows) if with_trainer else (None, {})
    for index, unet in enumerate(decoder.unets):
        windows.set_weights(unet, "live")
        expected |= run_unet(unet, version, f"unet{index + 1}")
    if trainer is None:
        save_model(path, decoder, version, {"decoder": config.dict()})
    else:
        trainer.save(path, config={"decoder": config.dict()})
        for index, ema in enumerate(trainer.ema_unets):
            expected |= run_unet(ema.ema_model, version, f"unet{index + 1}/ema")
    expected |= sample_cascade(decoder, version)
    return expected | {"unet2/lowres": training_lowres(decoder)}


def train_prior(prior: Any, text: Options, windows: Windows) -> tuple[Any, Tensors]:
    trainer = importlib.import_module("dalle2_pytorch.trainer").DiffusionPriorTrainer(prior, accelerator=Accelerator())
    for _ in range(3):
        given = {("text_mask" if key == "mask" else key): value.clone() for key, value in text.items()}
        trainer(image_embed=torch.randn(2, 12), **given)
        trainer.update()
    windows.set_weights(trainer.ema_diffusion_prior.ema_model.net, "ema")
    return trainer, {"prior/moments": replace_moments(prior.net, trainer.optimizer, windows)}


def run_prior(net: Any, text: Options, name: str) -> Tensors:
    given = copy.deepcopy(text)
    if getattr(net, "self_cond", False):
        given["self_cond"] = pattern("self_cond", [2, 12])
    return output_and_gradient(net, name, pattern("noisy", [2, 12]), TIMES, **given)


def sample_prior(prior: Any, version: str, text: Options) -> Tensors:
    forward = prior.net.forward
    fed_back: list[torch.Tensor] = []

    def watched(x: torch.Tensor, *inputs: torch.Tensor, **more: Any) -> Any:
        if not any(key.endswith("drop_prob") for key in more):
            fed_back.append(
                torch.stack([x, torch.zeros_like(x) if more.get("self_cond") is None else more["self_cond"]])
            )
        # BROKEN: before 0.22.0 the unconditional pass wipes the caller's mask for all later steps. It gets a copy.
        return forward(x, *inputs, **copy.deepcopy(more))

    prior.net.forward = watched
    samplers: Options = {"ddpm": {}, "ddim": {"timesteps": DDIM_STEPS}}
    # BROKEN: DDIM returned its start before 0.19.5, had a wrong sign for x0 before 0.25.2, and crashed for noise later.
    if before(version, "0.25.2" if prior.predict_x_start else "0.19.5"):
        del samplers["ddim"]
    if not prior.predict_x_start and between(version, "1.10.5", "1.11.2"):
        del samplers["ddim"]
    expected = {}
    for sampler, options in samplers.items():
        with fixed_noise():
            embeds = prior.p_sample_loop((2, 12), text, cond_scale=1.5 if prior.predict_x_start else 1, **options)
        expected[f"prior/{sampler}"] = embeds / (prior.image_embed_scale if before(version, "1.6.5") else 1)
        if getattr(prior.net, "self_cond", False):
            expected[f"prior/{sampler}/inputs"] = torch.stack(fed_back)
        fed_back.clear()
    return expected


def record_prior(version: str, path: Path, with_trainer: bool, options: Options) -> Tensors:
    options = copy.deepcopy(options)
    text = {"text_embed": pattern("text_embed", [2, 12])}
    if options.get("condition_on_text_encodings", True):
        text |= text_of(version, 12, "mask")
        if not before(version, "1.6.1"):
            options["net"]["self_cond"] = True
    config = import_configs("dalle2_pytorch.train_configs").DiffusionPriorConfig(**options)
    prior, windows = config.create(), Windows()
    if with_trainer and "text_encodings" in text:
        # The rotary-embedding-torch of those days kept its frequencies as a buffer, and today's as a parameter.
        rotary = prior.net.causal_transformer.layers[0][0].rotary_emb
        frequencies = rotary.freqs.data
        del rotary.freqs
        rotary.register_buffer("freqs", frequencies)
    trainer, expected = train_prior(prior, text, windows) if with_trainer else (None, {})
    windows.set_weights(prior.net, "live")
    if trainer is None:
        save_model(path, prior, version, {"prior": config.dict()})
    else:
        trainer.save(path, config={"prior": config.dict()})
        expected |= run_prior(trainer.ema_diffusion_prior.ema_model.net, text, "prior/ema")
    return expected | run_prior(prior.net, text, "prior") | sample_prior(prior, version, text)


def record(folder: Path, version: str, kinds: list[str], with_trainer: bool) -> None:
    with (
        old_version("dalle2-pytorch", version),
        contextlib.redirect_stdout(io.StringIO()),
        # From 0.23.0 to 0.23.7 the prior changes a mask that its backward pass needs.
        torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved),
    ):
        for kind in kinds:
            torch.manual_seed(0)
            path = folder / f"{kind}-{version}.pth"
            if kind == "cascade":
                expected = record_cascade(version, path, with_trainer)
            else:
                expected = record_prior(version, path, with_trainer, TEXT_PRIOR if kind == "prior" else NOISE_PRIOR)
            deflate(path)
            save(str(path.with_suffix(".safetensors")), expected, {"config": ""})
    print(f"Recorded {version}")


def main(arguments: list[str]) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    folder = Path(arguments[0]).resolve() if arguments else ROOT / "dalle2/tests/testdata/versions"
    folder.mkdir(exist_ok=True)
    for version in arguments[1:]:
        record(folder, version, ["cascade", "prior", "noise_prior"], with_trainer=True)
    if arguments:
        return
    for kinds, versions in ((["cascade"], CASCADES), (["prior", "noise_prior"], PRIORS)):
        for version in versions.split():
            record(folder, version, kinds, with_trainer=version in WITH_TRAINER)


if __name__ == "__main__":
    main(sys.argv[1:])
