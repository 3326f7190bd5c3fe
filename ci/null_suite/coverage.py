"""Every family under every precision and layout, and every command that uses a GPU, runs to its end."""

import functools
import itertools
from pathlib import Path

import report
from smoke import families
from smoke.commands import require
from smoke.families import BITWISE, BITWISE_LAYOUTS, COMMON, FAMILIES, LAYOUTS, Layout
from smoke.runs import Run

from null_suite.runner import Checks, Runner, count

PRECISIONS = ("bf16", "fp32", "fp16")
STEPS = 3
ONE_RANK = Layout("one rank", 1)


def stage_of(family: families.Family) -> str:
    return family.name.replace(" ", "_")


def train_all_families(runner: Runner, folder: Path, layout: Layout, precision: str, **variables: str) -> str:
    """They are the stages of one recipe, since starting a process takes longer than its steps do."""
    stages = [f'stage {{ name: "{stage_of(family)}" config {{ {family.model} }} }}' for family in FAMILIES]
    recipe = runner.new_path(".textproto")
    recipe.write_text(runner.inputs.fill("\n".join([f"all {{ {COMMON} }}", *stages])))
    overrides = [f"train.steps={STEPS}", f"train.precision={precision}", *layout.overrides]
    result = runner.on_gpus(
        layout.ranks, "train", f"--config={recipe}", f"--output_dir={folder}", *overrides, **variables
    )
    for family in FAMILIES:
        run = Run(folder / stage_of(family))
        require(run.values("val_loss") and run.values("step")[-1] == STEPS, f"{family.name} did not reach its end.")
        has_grid = (run.folder / f"samples/step_{STEPS}.png").exists()
        require(has_grid or not family.has_grid, f"{family.name} wrote no grid.")
    convolutions = sum(count(counts, "library", "cuDNN convolution", precision) for counts in result.ranks)
    require(convolutions > 0, f"No convolution ran in {precision}.")
    calls = [report.total(counts, "nccl") for counts in result.ranks]
    require(layout.ranks == 1 or min(calls) > 0, "A rank never called NCCL.")
    return f"{sum(map(report.operations, result.ranks)):,} operations, {sum(calls):,} calls to NCCL."


def layout_checks(runner: Runner) -> Checks:
    def train(layout: Layout, precision: str, **variables: str) -> str:
        return train_all_families(runner, runner.new_path(), layout, precision, **variables)

    for precision in PRECISIONS:
        yield f"all families in {precision}", functools.partial(train, ONE_RANK, precision)
    more = (
        *(
            Layout(f"train.bitwise and {layout.name} on {layout.ranks} ranks", layout.ranks, BITWISE + layout.overrides)
            for layout in BITWISE_LAYOUTS
            if layout.ranks > 1
        ),
        Layout("train.deterministic=false", 1, ("train.deterministic=false",)),
    )
    # Each layout gets one precision, in turn.
    for layout, precision in zip((*LAYOUTS, *more), itertools.cycle(PRECISIONS)):
        yield f"all families with {layout.name}, in {precision}", functools.partial(train, layout, precision)
    yield "all families as on an H100", functools.partial(train, ONE_RANK, "bf16", NULL_GPU_CAPABILITY="90")
    if runner.build == "cuda":
        yield "all families as on a V100", functools.partial(train, ONE_RANK, "fp16", NULL_GPU_CAPABILITY="70")


def resumes_and_samples(runner: Runner) -> str:
    folder = runner.new_path()
    train_all_families(runner, folder, ONE_RANK, "bf16")
    sampled = [family for family in FAMILIES if family.sample]
    for family, precision in zip(sampled, itertools.cycle(PRECISIONS)):
        out = runner.new_path(".npy")
        flags = [f"--checkpoint={folder / stage_of(family)}", f"--out={out}", *family.sample]
        runner.on_gpus(1, "sample", *flags, f"train.precision={precision}")
        require(out.exists(), f"Sampling {family.name} wrote nothing.")
    decoder = folder / stage_of(families.DECODER)
    flags = [runner.inputs.config_flag(families.DECODER), f"--output_dir={decoder}", "parallel.zero_stage=3"]
    require("Resuming" in runner.on_gpus(2, "train", *flags).output, "The run did not resume on two ranks.")
    return f"{len(sampled)} families."


def embeds(runner: Runner, family: families.Family) -> str:
    out = runner.new_path()
    runner.on_gpus(
        2, "embed", runner.inputs.config_flag(family), f"--out={out}", "--layout=ordered", "train.precision=bf16"
    )
    files = list(out.rglob("*.npy"))
    require(files, "embed wrote no .npy file.")
    return f"{len(files)} files."


def scores_and_profiles(runner: Runner) -> str:
    scores = ["evaluate.fid={feature: 192}", "evaluate.inception=$inception", "evaluate.lpips={weights: '$alexnet'}"]
    scores += ["evaluate.clip_score={clip: '$clip'}", "evaluate.fd_dinov2={model: '$dinov2'}", "evaluate.samples=4"]
    scores += [f"evaluate.cache_dir={runner.new_path()}", "data.image_size=32"]
    run = Run(runner.new_path())
    flags = [runner.inputs.config_flag(families.DECODER), f"--output_dir={run.folder}", "--flops_profiler"]
    output = runner.on_gpus(2, "train", *flags, *scores, "train.precision=bf16").output
    require(all(run.values(name) for name in ("fid", "lpips", "fd_dinov2")), "A score is missing.")
    require("Peak memory of the GPU" in output, "The profile lacks the GPU's memory.")
    return ""


def doctor(runner: Runner) -> str:
    command = ["doctor", "--require_gpus", "--nproc=2", f"--output_dir={runner.new_path()}"]
    output = runner.run(*command, status=1).output
    require("computes wrong results" in output, "doctor trusts a GPU that gives only zeros.")
    # The one number that doctor asks the GPU for.
    result = runner.run(*command, variables={"NULL_GPU_ONES": "1", "NULL_GPU_FLOAT": str(16 * 72 * 72)})
    require("over 2 ranks by NCCL" in result.output, "doctor did not time NCCL.")
    require(not report.unmatched_calls(result.ranks), "The ranks made different numbers of calls.")
    return ""


def command_checks(runner: Runner) -> Checks:
    yield "sample, and a resume on other ranks", functools.partial(resumes_and_samples, runner)
    for encoder, family in {"CLIP": families.DECODER, "T5": families.IMAGEN, "a VAE": families.DALLE}.items():
        yield f"embed with {encoder}", functools.partial(embeds, runner, family)
    yield "scores and the profiler", functools.partial(scores_and_profiles, runner)
    yield "doctor", functools.partial(doctor, runner)
