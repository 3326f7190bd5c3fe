"""What tools/benchmark times: each case as a config of ours, and as the originals' own trainers."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

ENCODINGS = 77
IMAGE_TOKENS = 8192
TEXT_TOKENS = 49408  # CLIP's, as train_dalle.py has it.
SAMPLING_STEPS = 50
GUIDANCE = 2.0


@dataclass(frozen=True)
class Case:
    kind: Literal["decoder", "sampling", "start", "prior", "prior-embeddings", "dalle", "dit"]
    batch: int
    network: dict[str, Any] = field(hash=False)
    size: int = 64  # Pixels.
    steps: int = 7  # In a round.

    @property
    def warm_up(self) -> int:
        return min(self.steps // 3, 2)


SMALL = {
    "dim": 64, "cond_dim": 128, "image_embed_dim": 512, "dim_mults": (1, 2, 4), "num_resnet_blocks": 2, "attn_heads": 4,
    "attn_dim_head": 32, "sparse_attn": True, "memory_efficient": True, "self_attn": (False, True, True),
}  # fmt: skip
OTHER = {"dim": 96, "image_embed_dim": 512, "dim_mults": (1, 2), "num_resnet_blocks": 1, "attn_heads": 4}
PRIOR = {"dim": 512, "depth": 6, "heads": 8, "dim_head": 64, "normformer": True}
DALLE: dict[str, Any] = {"dim": 256, "depth": 4, "heads": 8, "dim_head": 64, "text_seq_len": 256}
DALLE |= {"attn_types": ("axial_row", "axial_col"), "rotary_emb": False, "shift_tokens": False}
DIT = {"num_layers": 6, "num_attention_heads": 6, "attention_head_dim": 64, "caption_channels": 512}
CASES = {
    "decoder-small": Case("decoder", 8, SMALL),
    "prior-text": Case("prior", 16, PRIOR | {"max_text_len": ENCODINGS}),
    "prior-embeddings": Case("prior-embeddings", 64, PRIOR | {"max_text_len": 256}, steps=3),
    "dalle": Case("dalle", 2, DALLE, steps=4),
    "dit": Case("dit", 4, DIT, size=32, steps=4),
    "sampling": Case("sampling", 4, SMALL, steps=1),
    "start": Case("start", 2, {"dim": 16, "image_embed_dim": 512, "dim_mults": (1, 2)}, size=16, steps=1),
    "decoder-other": Case("decoder", 5, OTHER, size=44, steps=4),
    "prior-other": Case("prior", 10, PRIOR | {"dim": 768, "depth": 4, "heads": 12, "max_text_len": ENCODINGS}, steps=4),
    "dalle-other": Case("dalle", 5, DALLE | {"dim": 384, "depth": 3, "text_seq_len": 80}, size=32, steps=4),
    "dit-other": Case("dit", 1, DIT | {"num_layers": 2, "num_attention_heads": 16, "attention_head_dim": 72}, steps=4),
}


def decoder_step(case: Case, device: str) -> Callable[[], object]:
    import torch
    from dalle2_pytorch import Decoder, DecoderTrainer, Unet

    decoder = Decoder(Unet(**case.network), image_size=case.size, sample_timesteps=SAMPLING_STEPS).to(device)
    images = torch.rand(case.batch, 3, case.size, case.size, device=device)
    embeds = torch.randn(case.batch, 512, device=device)
    if case.kind == "sampling":
        return lambda: decoder.sample(image_embed=embeds, cond_scale=GUIDANCE)
    trainer = DecoderTrainer(decoder).to(device)
    return lambda: (trainer(images, image_embed=embeds), trainer.update())


def prior_step(case: Case, device: str) -> Callable[[], object]:
    import torch
    from dalle2_pytorch import DiffusionPrior, DiffusionPriorNetwork, DiffusionPriorTrainer

    dim, reads_text = case.network["dim"], case.kind == "prior"
    network = DiffusionPriorNetwork(**case.network)
    prior = DiffusionPrior(network, image_embed_dim=dim, condition_on_text_encodings=reads_text)
    trainer = DiffusionPriorTrainer(prior.to(device), max_grad_norm=0.5)
    batch = {name: torch.randn(case.batch, dim, device=device) for name in ("text_embed", "image_embed")}
    if reads_text:
        batch["text_encodings"] = torch.randn(case.batch, ENCODINGS, dim, device=device)
    # The prior scales its image embeddings in place.
    return lambda: (trainer(**batch | {"image_embed": batch["image_embed"].clone()}), trainer.update())


def dalle_step(case: Case, device: str) -> Callable[[], object]:
    """As the loop of train_dalle.py, which has no EMA."""
    import torch
    from originals import dalle

    vae = dalle.DiscreteVAE(case.size, num_tokens=IMAGE_TOKENS, codebook_dim=8, num_layers=1, hidden_dim=8)
    model = dalle.DALLE(vae=vae, num_text_tokens=TEXT_TOKENS, **case.network).to(device)
    optimizer = torch.optim.Adam([value for value in model.parameters() if value.requires_grad])
    text = torch.randint(1, TEXT_TOKENS, (case.batch, case.network["text_seq_len"]), device=device)
    images = torch.rand(case.batch, 3, case.size, case.size, device=device)

    def step() -> None:
        model(text, images, return_loss=True).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

    return step


def dit_step(case: Case, device: str) -> Callable[[], object]:
    import torch
    from pixart_trainer import make_pixart_trainer

    _, step = make_pixart_trainer(case.network, case.size, device, torch.float32)
    images = torch.rand(case.batch, 3, case.size, case.size, device=device)
    text = torch.randn(case.batch, ENCODINGS, case.network["caption_channels"], device=device)
    return lambda: step(images=images, text=text)


def run_original(case: Case, device: str, counts: bool) -> None:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    steps = {"prior": prior_step, "prior-embeddings": prior_step, "dalle": dalle_step, "dit": dit_step}
    take = steps.get(case.kind, decoder_step)(case, device)
    if counts:
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            take()
        print("flops", counter.get_total_flops())
        return
    for _ in range(case.steps):
        start = time.perf_counter()
        take()
        torch.zeros((), device=device).item()
        print("\nseconds", time.perf_counter() - start, flush=True)
    if device == "cuda":
        print("device_mib", torch.cuda.max_memory_reserved() / 2**20)


if __name__ == "__main__":
    run_original(CASES[sys.argv[1]], sys.argv[2], counts="count" in sys.argv)
