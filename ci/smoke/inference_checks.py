"""Checks of `dalle2 sample`, `embed` and `evaluate` against the CPU. Each fails, or returns what it found."""

import itertools
import json
import math

from smoke import comparisons
from smoke.commands import require
from smoke.comparisons import NOT_COMPARED
from smoke.families import DECODER, Family
from smoke.inputs import pictures_in
from smoke.runs import find
from smoke.session import Session
from smoke.tensor_files import read_npy

# Of the mean difference, as a share of the values' deviation. `sample` and `embed` use TF32 or 16 bits.
VALUES_TOLERANCE = 0.03
# Scores must be taken in full fp32. TF32 has a relative error of 5e-4 in each product.
SCORES_TOLERANCE = 1e-3
SCORES = ("fid", "kid", "inception_score", "lpips", "clip_score", "fd_dinov2")
_FAST_LEARNING = ("optimizer.lr=1e-2", "validation.samples=0")
_SCORE_SETTINGS = (
    "evaluate.inception=$inception",
    "evaluate.fid={feature: 192}",
    "evaluate.kid={feature: 192 subsets: 2 subset_size: 4}",
    "evaluate.inception_score={splits: 1}",
    "evaluate.lpips={weights: '$alexnet'}",
    "evaluate.clip_score={clip: '$clip'}",
    "evaluate.fd_dinov2={model: '$dinov2'}",
    "evaluate.samples=4",
)


def samples_as_the_cpu(session: Session, family: Family, in_16_bits: bool = False) -> str:
    # A U-Net's output layer starts at zero, and must grow before the network has a say in the result.
    checkpoint = session.train(family, *_FAST_LEARNING, on_cpu=True).folder

    def sample(*overrides: str, on_cpu: bool) -> tuple[float, ...]:
        out = session.new_path(".npy")
        flags = [f"--checkpoint={checkpoint}", f"--out={out}", "--count=4", *family.sample]
        session.run("sample", *flags, "train.threads=1", *overrides, on_cpu=on_cpu)
        return read_npy(out)

    values = sample(session.amp if in_16_bits else "train.precision=fp32", on_cpu=False)
    if not session.target.has_values:
        return NOT_COMPARED
    return comparisons.close_values(values, sample(on_cpu=True), VALUES_TOLERANCE)


def embeds_as_the_cpu(session: Session, family: Family, in_16_bits: bool) -> str:
    """Runs the first of the family's encoders."""

    def embed(*overrides: str, on_cpu: bool) -> list[float]:
        out = session.new_path()
        flags = [session.inputs.config_flag(family), f"--out={out}", "--layout=ordered"]
        session.run("embed", *flags, *overrides, on_cpu=on_cpu)
        files = sorted(out.rglob("*.npy"))
        require(files, "embed wrote no .npy file.")
        return [value for file in files for value in read_npy(file)]

    values = embed(session.amp if in_16_bits else "train.tf32=false", on_cpu=False)
    if not session.target.has_values:
        return NOT_COMPARED
    return comparisons.close_values(values, embed(on_cpu=True), VALUES_TOLERANCE)


def scores_while_training(session: Session) -> str:
    settings = [*_SCORE_SETTINGS, f"evaluate.cache_dir={session.new_path()}"]
    # LPIPS needs 31 pixels.
    run = session.train(DECODER, session.amp, *settings, "data.image_size=32")
    scores = {name: run.values(name)[-1] for name in SCORES}
    if not session.target.has_values:
        return NOT_COMPARED
    found = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
    require(all(map(math.isfinite, scores.values())), f"A score is not finite: {found}.")
    return f"With made-up networks: {found}."


def scores_as_the_cpu(session: Session) -> str:
    """Scores the same two sets of pictures on both devices, so that only the scoring networks can differ."""
    checkpoint = session.train(DECODER, *_FAST_LEARNING, on_cpu=True).folder
    real, generated = session.new_path(), session.new_path()
    session.run("sample", f"--checkpoint={checkpoint}", f"--out={generated}", "--count=4", *DECODER.sample, on_cpu=True)
    real.mkdir()
    for number, (extension, data) in enumerate(itertools.islice(pictures_in(session.inputs.path("pictures")), 4)):
        (real / f"{number:05d}{extension}").write_bytes(data)

    def evaluate(on_cpu: bool) -> list[float]:
        flags = [f"--real={real}", f"--generated={generated}", "--json", "data.image_size=32"]
        flags += [f"evaluate.cache_dir={session.new_path()}", f"data.index_dir={session.new_path()}"]
        output = session.run("evaluate", *flags, *_SCORE_SETTINGS, on_cpu=on_cpu)
        scores = json.loads(find(r"(?s)^\{.*^\}", output)[0])
        return [scores[name] for name in SCORES]

    scores = evaluate(on_cpu=False)
    if not session.target.has_values:
        return NOT_COMPARED
    pairs = zip(SCORES, scores, evaluate(on_cpu=True), strict=True)
    differences = {name: comparisons.largest_difference([score], [expected]) for name, score, expected in pairs}
    found = "They differ by " + ", ".join(f"{value:.1e} ({name})" for name, value in differences.items()) + "."
    require(max(differences.values()) <= SCORES_TOLERANCE, f"{found} The limit is {SCORES_TOLERANCE:g}.")
    return found
