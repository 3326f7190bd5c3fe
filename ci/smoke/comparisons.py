"""Compares the device's results with a reference. Each function fails, or says how close the two are."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from smoke.commands import require
from smoke.families import STEPS
from smoke.runs import Run

NOT_COMPARED = "It ran to its end. The null GPU has no values to compare."
ADAM_BETA1 = 0.9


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


def _last_gradients(run: Run) -> dict[str, list[float]]:
    """Each parameter's gradient in the last step, from how Adam's first moment changed."""
    before = run.saved("adam_m/", STEPS - 1)
    gradients = {}
    for name, after in run.saved("adam_m/", STEPS).items():
        pairs = zip(before[name], after, strict=True)
        gradients[name.removeprefix("adam_m/")] = [(new - ADAM_BETA1 * old) / (1 - ADAM_BETA1) for old, new in pairs]
    return gradients


def _worst_gradient(run: Run, reference: Run) -> tuple[float, str]:
    """The largest relative distance of any parameter's last gradient, and its name."""
    gradients, expected = _last_gradients(run), _last_gradients(reference)
    require(gradients.keys() == expected.keys(), "The checkpoints have other tensors.")
    # Some gradients are zero but for rounding, such as that of a bias before a norm.
    sizes = [math.hypot(*values) / math.sqrt(len(values)) for values in expected.values() if any(values)]
    floor = 0.1 * statistics.median(sizes)
    distances = {
        name: math.dist(gradients[name], values) / max(math.hypot(*values), floor * math.sqrt(len(values)))
        for name, values in expected.items()
    }
    require(all(map(math.isfinite, distances.values())), "A gradient is not finite.")
    return max((distance, name) for name, distance in distances.items())


def follows(run: Run, fresh: Run, repeated: Run, tolerance: Tolerance) -> str:
    """Compares single steps that start from the same state, since Adam magnifies rounding errors with every step.

    `fresh` started from the same seed, so it has the first loss. That shows little of a U-Net, whose output layer
    starts at zero. `repeated` took the last step again, so it has that loss, each gradient and the validation loss.
    """
    losses, norms = run.values("loss"), run.values("grad_norm")
    require(all(map(math.isfinite, losses + run.values("val_loss"))), "A loss is not finite.")
    loss = largest_difference([losses[0], losses[-1]], [fresh.values("loss")[0], repeated.values("loss")[-1]])
    # fp16 finds its loss scale by skipping steps.
    if run.precision() == "fp16" and not math.isfinite(norms[-1]):
        require(any(map(math.isfinite, norms)), "fp16 skipped every step.")
        found = f"In fp16, losses differ by up to {loss:.1e}. It skipped the last step, so no gradient is compared."
        require(loss <= tolerance.loss, f"{found} The limit is {tolerance.loss:g}.")
        return found
    require(run.precision() == "fp16" or all(map(math.isfinite, norms)), "A gradient's norm is not finite.")
    loss = max(loss, largest_difference(run.values("val_loss"), repeated.values("val_loss")))
    # Clipping would hide a factor that all gradients share, and the norm is logged before it.
    norm = largest_difference(norms[-1:], repeated.values("grad_norm")[-1:])
    gradient, name = max(_worst_gradient(run, repeated), (norm, "their norm"))
    found = f"In {run.precision()}, losses differ by up to {loss:.1e} and gradients by up to {gradient:.1e}"
    found += f" ({name})." if gradient > 0 else "."
    limits = f"The limits are {tolerance.loss:g} and {tolerance.gradients:g}."
    require(loss <= tolerance.loss and gradient <= tolerance.gradients, f"{found} {limits}")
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
