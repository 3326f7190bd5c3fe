"""What the recorders share with dalle2/testing/recording.h.

Inputs and weights are a function of their names that both sides compute, so a recording holds only results.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parent.parent.parent
DIGEST_ELEMENTS = 16


def _mix(x: np.ndarray) -> np.ndarray:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def pattern(name: str, shape: Sequence[int]) -> torch.Tensor:
    """Uniform in [-1, 1)."""
    key = np.zeros(1, np.uint64)
    for byte in name.encode():
        key = _mix(key ^ np.uint64(byte))
    bits = _mix(key + np.arange(math.prod(shape), dtype=np.uint64)) >> np.uint64(40)
    return torch.from_numpy(bits.astype(np.float32) / 2**23 - 1).reshape(tuple(shape))


def set_weights(module: torch.nn.Module) -> None:
    """Makes every weight non-zero, at a scale that keeps activations near 1.

    The output layer is smaller. At full scale the original's learned variance overflows, and its samples are so chaotic
    that it differs from itself by 1e-3 when its weights move by one rounding error. Its bias of 1 puts a learned
    variance near a trained model's. Near 0 the likelihood at t = 0 is a step function, with no useful gradient.
    """
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            continue
        values = pattern(name, parameter.shape) * (0.1 if name.startswith("to_out.") else 1)
        if name.endswith("weight") and parameter.ndim > 1:
            parameter.data = values * math.sqrt(3 / parameter[0].numel())
        else:
            parameter.data = values * 0.3 + (1 if name.endswith(("weight", ".g")) or name == "to_out.bias" else 0)


def gradient_digests(parameters: Iterable[tuple[str, torch.Tensor]]) -> tuple[list[str], torch.Tensor]:
    """The names of those that have a gradient, sorted, and a row for each.

    A row is the gradient's root mean square, a random projection of all of it, and elements at even distances.
    """
    gradients = {name: value.grad.flatten().double() for name, value in parameters if value.grad is not None}
    rows = []
    for name, gradient in sorted(gradients.items()):
        root = math.sqrt(len(gradient))
        projection = gradient @ pattern(f"{name}.projection", gradient.shape).double()
        elements = gradient[torch.arange(DIGEST_ELEMENTS) * len(gradient) // DIGEST_ELEMENTS]
        rows.append(torch.cat([torch.stack([gradient.norm(), projection]) / root, elements]))
    return sorted(gradients), torch.stack(rows).float()


def textproto(fields: Mapping[str, Any]) -> str:
    def value(item: object) -> str:
        if isinstance(item, Mapping):
            return "{ " + textproto(item) + " }"
        if isinstance(item, list | tuple):
            return "[" + ", ".join(map(value, item)) + "]"
        return str(item).lower()

    return " ".join(f"{key}: {value(item)}" for key, item in fields.items())


def save(path: str, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]) -> None:
    assert all(tensor.isfinite().all() for tensor in tensors.values()), path
    (ROOT / path).parent.mkdir(exist_ok=True)
    save_file({key: value.detach().float().contiguous() for key, value in tensors.items()}, ROOT / path, metadata)
    print(f"Wrote {path}")
