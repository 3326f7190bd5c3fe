"""The originals' own trainers in bf16, and batches for them. bf16_worker.py runs them."""

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch

Settings = dict[str, Any]  # A Case of ci/smoke/benchmark_cases.py, and the device.

ENCODINGS = 77
MAX_GRAD_NORM = 0.5
# The originals import these for their CLIPs, prompts, augmentations, data sets and VQGANs. No benchmark uses them.
UNUSED_IMPORTS = {
    "coca_pytorch": ["CoCa"],
    "dalle2_pytorch.tokenizer": ["tokenizer"],
    "dalle_pytorch.vae": ["OpenAIDiscreteVAE", "VQGanVAE"],
    "imagen_pytorch.data": ["cycle"],
    "kornia": [],
    "kornia.augmentation": [],
    "kornia.filters": ["gaussian_blur2d"],
    "pkg_resources": ["get_distribution"],
    "vector_quantize_pytorch": ["VectorQuantize"],
    "x_clip": ["CLIP"],
}


class Unavailable:
    def __init__(self, *_: object, **__: object) -> None:
        raise RuntimeError("The benchmark used one of UNUSED_IMPORTS, which are not installed.")


class Trainer(NamedTuple):
    package: str
    network: Any
    step: Callable[..., float]  # It takes a batch's tensors by name, and returns the loss.
    loaded: dict[str, Any]  # What a loader would give.
    encoded: dict[str, Any]  # What a CLIP would give, which is on the device already.


def _arguments(settings: Settings) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in settings["network"].items()}


def _images(settings: Settings) -> torch.Tensor:
    return torch.rand(settings["batch"], 3, settings["size"], settings["size"])


def _embeddings(settings: Settings, *tokens: int) -> Any:
    return torch.randn(settings["batch"], *tokens, settings["embed_dim"]) / settings["embed_dim"] ** 0.5


def _text(settings: Settings) -> dict[str, Any]:
    return {"text_encodings": _embeddings(settings, ENCODINGS)} if settings["reads_text"] else {}


def _step_of(trainer: Any, **options: Any) -> Callable[..., float]:
    def step(**batch: Any) -> float:
        images = [batch.pop("images")] if "images" in batch else []
        loss: float = trainer(*images, **batch, **options)
        trainer.update(**options)
        return loss

    return step


def _accelerated(make: Any, model: Any, device: str) -> Callable[..., float]:
    from accelerate import Accelerator

    # DecoderTrainer's own `amp` does nothing, and Accelerate's default is fp32.
    accelerator = Accelerator(mixed_precision="bf16", cpu=device == "cpu")
    # The model is on the device and the trainer is not. So the EMA's counters stay on the host, which spares the peer
    # two waits a step.
    return _step_of(make(model.to(device), accelerator, max_grad_norm=MAX_GRAD_NORM))


def _decoder(settings: Settings) -> Trainer:
    from dalle2_pytorch import Decoder, DecoderTrainer, Unet

    with torch.device(settings["device"]):
        model = Decoder(Unet(**_arguments(settings)), image_size=settings["size"])
    loaded = _text(settings) | {"image_embed": _embeddings(settings), "image": _images(settings)}
    return Trainer(
        "DALLE2-pytorch", model.unets[0], _accelerated(DecoderTrainer, model, settings["device"]), loaded, {}
    )


def _prior(settings: Settings) -> Trainer:
    from dalle2_pytorch import DiffusionPrior, DiffusionPriorNetwork, DiffusionPriorTrainer

    with torch.device(settings["device"]):
        network = DiffusionPriorNetwork(**_arguments(settings))
        model = DiffusionPrior(network, image_embed_dim=settings["embed_dim"], cond_drop_prob=0.1)
    step = _accelerated(DiffusionPriorTrainer, model, settings["device"])
    encoded = _text(settings) | {"text_embed": _embeddings(settings)}
    return Trainer("DALLE2-pytorch", network, step, {"image_embed": _embeddings(settings)}, encoded)


def _imagen(settings: Settings) -> Trainer:
    # It asks the hub for T5's width when it is imported.
    with mock.patch("transformers.T5Config.from_pretrained", lambda _: SimpleNamespace(d_model=768)):
        from imagen_pytorch import Imagen, ImagenTrainer, NullUnet, Unet

    width = settings["embed_dim"]
    earlier = [settings["from_size"]] if settings["from_size"] else []
    with torch.device(settings["device"]):
        unet = Unet(**_arguments(settings), text_embed_dim=width, lowres_cond=bool(earlier))
        unets = [NullUnet()] * len(earlier) + [unet]
        model = Imagen(unets, image_sizes=[*earlier, settings["size"]], text_embed_dim=width, pred_objectives="v")
    trainer = ImagenTrainer(model, precision="bf16", max_grad_norm=MAX_GRAD_NORM, verbose=False)
    loaded = {"images": _images(settings), "text_embeds": _embeddings(settings, ENCODINGS)}
    return Trainer("imagen-pytorch", model.unets[-1], _step_of(trainer, unet_number=len(unets)), loaded, {})


def _dalle(settings: Settings) -> Trainer:
    """As the loop of train_dalle.py, under autocast."""
    with mock.patch("pkg_resources.get_distribution"):
        from dalle_pytorch import DALLE, DiscreteVAE

    device, text_tokens = settings["device"], 49408
    with torch.device(device):
        vae = DiscreteVAE(settings["size"], num_tokens=8192, codebook_dim=8, hidden_dim=8, num_layers=3)
        model = DALLE(vae=vae, num_text_tokens=text_tokens, **_arguments(settings)).to(device)
    optimizer = torch.optim.Adam([value for value in model.parameters() if value.requires_grad])

    def step(text: torch.Tensor, images: torch.Tensor) -> float:
        with torch.autocast(device, torch.bfloat16):
            loss = model(text, images, return_loss=True, null_cond_prob=0.1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    text = torch.randint(1, text_tokens, (settings["batch"], model.text_seq_len))
    return Trainer("DALLE-pytorch", model, step, {"text": text, "images": _images(settings)}, {})


def _dit(settings: Settings) -> Trainer:
    from pixart_trainer import make_pixart_trainer

    model, step = make_pixart_trainer(_arguments(settings), settings["size"], settings["device"], torch.bfloat16)
    return Trainer(
        "diffusers", model, step, {"images": _images(settings), "text": _embeddings(settings, ENCODINGS)}, {}
    )


def make_trainer(settings: Settings) -> Trainer:
    # diffusers needs none of these, and would take a stand-in for the real package.
    unused = {} if settings["kind"] == "dit" else UNUSED_IMPORTS
    for name, members in unused.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(dict.fromkeys(members, Unavailable))
    makers = {"decoder": _decoder, "prior": _prior, "imagen": _imagen, "dalle": _dalle, "dit": _dit}
    trainer = makers[settings["kind"]](settings)
    if settings["device"] == "cpu":
        return trainer
    return trainer._replace(
        loaded={name: tensor.pin_memory() for name, tensor in trainer.loaded.items()},
        encoded={name: tensor.cuda() for name, tensor in trainer.encoded.items()},
    )
