"""diffusers has no trainer, so this is its examples' plain loop: flow matching, clipping and AdamW, with no EMA."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers import PixArtTransformer2DModel


def make_pixart_trainer(
    network: dict[str, Any], size: int, device: str, precision: torch.dtype
) -> tuple[Any, Callable[..., float]]:
    """Returns the transformer, which works on pixels, and a step that returns the loss."""
    width = network["num_attention_heads"] * network["attention_head_dim"]
    with torch.device(device):
        model = PixArtTransformer2DModel(
            **network, in_channels=3, out_channels=3, sample_size=size, cross_attention_dim=width
        ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(images: torch.Tensor, text: torch.Tensor) -> float:
        x0 = images * 2 - 1
        noise = torch.randn_like(x0)
        time = torch.randn(len(x0), device=device).sigmoid()
        noisy = x0.lerp(noise, time.view(-1, 1, 1, 1))
        mask = torch.ones(text.shape[:2], device=device)
        with torch.autocast(device, precision, enabled=precision != torch.float32):
            output = model(noisy, text, time * 1000, encoder_attention_mask=mask).sample
        loss = (output.float() - (noise - x0)).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return model, step
