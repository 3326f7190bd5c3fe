"""Runs each release of DALLE-pytorch and imagen-pytorch with the same weights, and compares it with the newest.

It prints the ranges of releases that behave alike. `convert import` accepts those that it finds to be the same.

Run it as: tools/peer/python tools/peer/compare_versions.py
"""

import importlib
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from old_originals import release
from recording import pattern

TOLERANCE = 1e-5
CAPTION = "A large red circle, naïvely drawn."
Results = dict[str, torch.Tensor]

DALLE_CASES: dict[str, dict[str, Any]] = {
    "full": {},
    "axial": {"attn_types": ("axial_row", "axial_col")},
    "conv_like": {"attn_types": ("conv_like",)},
    "reversible": {"reversible": True},
    "stable": {"stable": True},
    "shift_tokens": {"shift_tokens": True},
    "rotary_emb": {"rotary_emb": True},
    "rotary_emb, axial": {"rotary_emb": True, "attn_types": ("axial_row", "axial_col")},
    "sandwich_norm": {"sandwich_norm": True},
    "sharing": {"shared_attn_ids": (0, 0), "shared_ff_ids": (0, 0), "share_input_output_emb": True},
}


class NoSuchOptionError(Exception):
    pass


def releases(project: str, oldest: str, newest: str) -> list[str]:
    listing = subprocess.check_output([sys.executable, "-m", "pip", "index", "versions", "--json", project])
    versions: list[str] = json.loads(listing)["versions"][::-1]
    return versions[versions.index(oldest) : versions.index(newest) + 1]


def set_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """As recording.set_weights, but by names without the levels that only wrappers add. Returns the parameters."""
    parameters = {}
    for name, parameter in module.named_parameters():
        plain = name.replace(".fn", "")
        if plain.startswith("to_logits."):
            is_linear = isinstance(module.get_submodule(name.rpartition(".")[0]), torch.nn.Linear)
            plain = re.sub(r"\d", "linear" if is_linear else "norm", plain)
        plain = re.sub(r"^(text|image)_emb\.linear", "to_logits.linear", plain)
        scale = (3 / parameter[0].numel()) ** 0.5 if parameter.ndim > 1 else 0.5
        parameter.data = pattern(plain, parameter.shape) * scale + (parameter.ndim == 1 and "bias" not in plain)
        parameters[plain] = parameter
    return parameters


def with_gradients(results: Results, loss: torch.Tensor, parameters: Mapping[str, torch.Tensor]) -> Results:
    loss.backward()
    gradients = [value.grad.flatten() for _, value in sorted(parameters.items()) if value.grad is not None]
    shapes = [size for _, value in sorted(parameters.items()) for size in value.shape]
    return {"parameters": torch.tensor(shapes), **results, "loss": loss.detach(), "gradients": torch.cat(gradients)}


def small_vae() -> Any:
    module = importlib.import_module("dalle_pytorch")
    return module.DiscreteVAE(
        image_size=16, num_layers=1, num_tokens=9, codebook_dim=4, hidden_dim=4, num_resnet_blocks=1
    )


def run_vae() -> Results:
    vae = small_vae()
    set_weights(vae)
    logits = vae(pattern("image", [2, 3, 16, 16]).abs(), return_logits=True)
    return {"outputs": torch.cat([logits.flatten(), vae.decode(torch.arange(64).view(1, 64) % 9).flatten()])}


def run_tokenizer() -> Results:
    try:
        tokenize = importlib.import_module("dalle_pytorch.tokenizer").tokenizer.tokenize
    except ModuleNotFoundError:
        tokenize = importlib.import_module("dalle_pytorch.simple_tokenizer").tokenize
    return {"tokens": tokenize(CAPTION, 16)}


def run_dalle(options: dict[str, Any]) -> Results:
    dalle = importlib.import_module("dalle_pytorch").DALLE
    known = set(dalle.__init__.__code__.co_varnames)
    if not known >= set(options):
        raise NoSuchOptionError
    off = dict.fromkeys(known & {"shift_tokens", "rotary_emb"}, False)
    sizes = {"dim": 8, "depth": 2, "heads": 2, "dim_head": 12, "num_text_tokens": 11, "text_seq_len": 5}
    model = dalle(vae=small_vae(), **sizes | off | options)
    parameters = {name: value for name, value in set_weights(model).items() if not name.startswith("vae.")}
    text = torch.tensor([[3, 1, 4, 0, 0], [2, 7, 1, 8, 2]])
    tokens = (pattern("tokens", [2, 64]).abs() * 9).long()
    logits = model(text, tokens)
    return with_gradients({"outputs": logits[logits > -1e30]}, model(text, tokens, return_loss=True), parameters)


def small_imagen(kind: str) -> Any:
    module = importlib.import_module("imagen_pytorch")
    options = {"dim": 8, "dim_mults": (1, 2), "attn_heads": 2, "attn_dim_head": 4, "max_text_len": 4}
    options |= {"layer_attns": (False, True), "use_linear_attn": True}
    unets = module.Unet(**options), module.Unet(**options, memory_efficient=True)
    steps = {"timesteps" if kind == "Imagen" else "num_sample_steps": 3}
    return getattr(module, kind)(unets, image_sizes=(4, 8), text_embed_dim=6, **steps).eval()


def run_imagen(kind: str) -> Results:
    model = small_imagen(kind)
    parameters = set_weights(model)
    image, text = pattern("image", [2, 3, 8, 8]).abs(), pattern("text", [2, 3, 6])
    results = {"outputs": model.unets[0](image, torch.ones(2), text_embeds=text, text_mask=text.any(2))}
    if any(".groupnorm." in name for name in parameters):
        return with_gradients(results, results["outputs"].mean(), parameters)
    torch.manual_seed(0)
    loss = model(image, text_embeds=text, unet_number=1) + model(image, text_embeds=text, unet_number=2)
    results = with_gradients(results, loss, parameters)
    results["samples"] = model.sample(text_embeds=text, use_tqdm=False)
    # The newest release guides plainly if it is told to keep the part that is parallel to the prediction.
    plainly = {"keep_parallel_frac": 1} if hasattr(sys.modules["imagen_pytorch.imagen_pytorch"], "project") else {}
    guide = partial(model.unets[0].forward_with_cond_scale, image, torch.ones(2), text_embeds=text, cond_scale=3)
    return results | {"guidance at keep_parallel_frac=1": guide(**plainly), "default guidance": guide()}


def verdict(run: Callable[[], Results], newest: Results) -> str:
    """Names the first result that differs."""
    try:
        results = run()
    except NoSuchOptionError:
        return "no such option"
    except Exception as error:
        return f"fails with {type(error).__name__}"
    for name, value in results.items():
        expected = newest[name]
        if value.shape != expected.shape or (value - expected).abs().max() > TOLERANCE * expected.abs().max():
            return f"the same, but for its {name}" if name in ("gradients", "default guidance") else f"other {name}"
    return "the same"


def compare(project: str, versions: list[str], cases: Mapping[str, Callable[[], Results]]) -> None:
    with release(project, versions[-1]):
        newest = {name: run() for name, run in cases.items()}
    verdicts = {}
    for version in versions:
        try:
            with release(project, version):
                verdicts[version] = {name: verdict(run, newest[name]) for name, run in cases.items()}
        except Exception as error:
            verdicts[version] = dict.fromkeys(cases, f"cannot be imported: {error}")
    print(f"{project}, {len(versions)} releases against {versions[-1]}")
    for name in cases:
        print(f"  {name}")
        results = {version: verdicts[version][name] for version in versions}
        for result, group in itertools.groupby(versions, results.get):
            alike = list(group)
            print(f"    {alike[0]} to {alike[-1]}: {result}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers = {name: partial(run_dalle, options) for name, options in DALLE_CASES.items()}
    others = {"DiscreteVAE": run_vae, "tokenizer": run_tokenizer}
    compare("dalle-pytorch", releases("dalle-pytorch", "0.2.0", "1.6.6"), others | transformers)
    kinds = {kind: partial(run_imagen, kind) for kind in ("Imagen", "ElucidatedImagen")}
    compare("imagen-pytorch", releases("imagen-pytorch", "1.0.0", "2.1.0"), kinds)
