"""Compares the device's results with a reference. Each function fails, or says how close the two are."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from smoke.commands import require
from smoke.runs import Run

NOT_COMPARED = "It ran to its end. The null GPU has no values to compare."


class Tolerance(NamedTuple):
    """Relative differences. A tensor whose gradient is missing, doubled or unrelated differs by 1 or more."""

    loss: float
    gradients: float


FP32 = Tolerance(loss=1e-3, gradients=0.02)
TF32 = Tolerance(loss=1e-2, gradients=0.1)
SIXTEEN_BITS = Tolerance(loss=5e-2, gradients=0.5)


def largest_difference(values: Sequence[float], expected: Sequence[float]) -> float:
    """Relative to each expected value."""
    require(len(values) == len(expected), f"There are {len(values)} values in place of {len(expected)}.")
    require(all(map(math.isfinite, [*values, *expected])), f"A value is not finite: {values} against {expected}.")
    return max(abs(value - other) / max(abs(other), 1e-12) for value, other in zip(values, expected, strict=True))


def _worst_gradient(run: Run, reference: Run) -> tuple[float, str]:
    """The largest relative distance of any parameter's averaged gradient, which is Adam's first moment, and its name.

    A new U-Net's output layer is zero, so its first losses would hide a fault in any other layer.
    """
    moments, expected = run.saved("adam_m/"), reference.saved("adam_m/")
    require(moments.keys() == expected.keys(), "The checkpoints have other tensors.")
    # Some gradients are zero but for rounding, such as that of a bias before a norm.
    sizes = [math.hypot(*values) / math.sqrt(len(values)) for values in expected.values() if any(values)]
    floor = 0.1 * statistics.median(sizes)
    distances = {
        name: math.dist(moments[name], values) / max(math.hypot(*values), floor * math.sqrt(len(values)))
        for name, values in expected.items()
    }
    require(all(map(math.isfinite, distances.values())), "A gradient is not finite.")
    return max((distance, name.removeprefix("adam_m/")) for name, distance in distances.items())


def follows(run: Run, reference: Run, tolerance: Tolerance) -> str:
    """Compares each step's loss, the validation loss, the gradient's norm and each parameter's gradient."""
    norms = run.values("grad_norm")
    skipped = [index for index, norm in enumerate(norms) if not math.isfinite(norm)]
    if skipped and run.precision() == "fp16":
        return _follows_despite_overflow(run, reference, tolerance, skipped)
    loss = max(largest_difference(run.values(key), reference.values(key)) for key in ("loss", "val_loss"))
    # Clipping would hide a factor that all gradients share, and the norm is logged before it.
    norm = largest_difference(norms, reference.values("grad_norm"))
    gradient, name = max(_worst_gradient(run, reference), (norm, "their norm"))
    found = f"In {run.precision()}, losses differ by up to {loss:.1e} and gradients by up to {gradient:.1e}"
    found += f" ({name})." if gradient > 0 else "."
    limits = f"The limits are {tolerance.loss:g} and {tolerance.gradients:g}."
    require(loss <= tolerance.loss and gradient <= tolerance.gradients, f"{found} {limits}")
    return found


def _follows_despite_overflow(run: Run, reference: Run, tolerance: Tolerance, skipped: list[int]) -> str:
    """fp16 finds its loss scale by skipping steps. After the first of those, its weights are not the reference's."""
    losses, comparable = run.values("loss"), skipped[0] + 1
    require(len(skipped) < len(losses), "fp16 skipped every step.")
    require(all(map(math.isfinite, losses + run.values("val_loss"))), "A loss is not finite.")
    loss = largest_difference(losses[:comparable], reference.values("loss")[:comparable])
    found = f"In fp16, losses differ by {loss:.1e} up to step {comparable}, the first of {len(skipped)} skipped."
    require(loss <= tolerance.loss, f"{found} The limit is {tolerance.loss:g}.")
    return found


def same_bits(run: Run, reference: Run) -> None:
    """Compares the logged numbers, which have all their digits, and the last weights, optimizer state and EMA."""
    require(all(map(math.isfinite, reference.values("loss"))), "A loss is not finite.")
    for key in "loss", "grad_norm":
        # As text, a skipped step's NaN equals itself.
        ours, expected = str(run.values(key)), str(reference.values(key))
        require(ours == expected, f"{key} is {ours} in place of {expected}.")
    require(run.saved() == reference.saved(), "The last checkpoints differ.")


def close_values(values: Sequence[float], expected: Sequence[float], tolerance: float) -> str:
    """Compares the mean absolute difference with the reference's standard deviation."""
    require(len(values) == len(expected), f"There are {len(values)} values in place of {len(expected)}.")
    require(all(map(math.isfinite, values)), "A value is not finite.")
    mean = math.fsum(expected) / len(expected)
    deviation = math.sqrt(math.fsum((value - mean) ** 2 for value in expected) / len(expected))
    require(deviation > 0, "The reference's values are all the same.")
    difference = math.fsum(abs(value - other) for value, other in zip(values, expected, strict=True)) / len(values)
    found = f"{len(values):,} values differ on average by {difference / deviation:.1e} of their deviation."
    require(difference <= tolerance * deviation, f"{found} The limit is {tolerance:g}.")
    return found
