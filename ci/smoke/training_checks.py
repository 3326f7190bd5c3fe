"""Checks of `dalle2 doctor` and `dalle2 train`. Each fails, or returns what it found."""

import json
import math
import shutil

from smoke import comparisons
from smoke.commands import NotRun, require
from smoke.comparisons import FP32, NOT_COMPARED, SIXTEEN_BITS, Tolerance
from smoke.families import BITWISE, DECODER, STEPS, Family, FullSize, Layout
from smoke.runs import find
from smoke.session import Session

NO_TF32 = "train.tf32=false"
# --device_gib keeps this share of a device free for what --dry_run does not count.
MEMORY_TOLERANCE = 0.15


def doctor_finds_the_gpu(session: Session) -> str:
    version = session.commands.run([*session.target.dalle2, "--version"])
    found = find(r"^\w+ +GPUs +(.*)", session.doctor(ranks=1))[1]
    return f"doctor says: {found.rstrip('.')}. The build is {' '.join(version.split())}."


def kernels_agree(session: Session, *under: str) -> str:
    """`under` is a command that starts `doctor`."""
    if session.target.device == "cpu":
        return "A CPU has none of them."
    if not session.target.has_values:
        return NOT_COMPARED
    if under and not shutil.which(under[0]):
        raise NotRun(f"{under[0]} is not on the PATH.")
    verdict, found = find(r"^(\w+) +kernels +(.*)", session.doctor(ranks=1, under=under)).groups()
    require(verdict == "ok", found)
    return f"doctor says: {found}."


def doctor_times_an_all_reduce(session: Session) -> str:
    session.need_gpus(2)
    return find(r"^ok +all-reduce +(.* over \d+ ranks .*)", session.doctor(ranks=session.gpus))[1]


def follows_the_cpu(session: Session, family: Family, tolerance: Tolerance, *overrides: str) -> str:
    run = session.train(family, *overrides)
    if not session.target.has_values:
        return NOT_COMPARED
    repeated = session.repeat_last_step(run, family, on_cpu=True)
    return comparisons.follows(run, session.train(family, on_cpu=True), repeated, tolerance)


def resumes_exactly(session: Session, family: Family, *overrides: str) -> str:
    folder, config = session.new_path(), session.inputs.config_flag(family)
    session.train_in(folder, config, *overrides, f"--max_steps={STEPS // 2 - 1}")
    resumed = session.train_in(folder, config, *overrides)
    require("Resuming from" in resumed.output, "The second start did not resume.")
    if not session.target.has_values:
        return NOT_COMPARED
    unbroken = session.train(family, *overrides)
    comparisons.same_bits(resumed, unbroken)
    return f"In {resumed.precision()}, the losses and the last checkpoint are the unbroken run's, bit for bit."


def learns(session: Session) -> str:
    """Trains for long enough that a wrong gradient would show, and keeps the grid for a person to look at."""
    steps = 60 if session.target.scaled_down else 300
    arguments = ["--config=configs/decoder_small.textproto", "data.url=$pictures", "encoder.clip=$clip", session.amp]
    arguments += ["decoder.unet.image_embed_dim=32", "decoder.diffusion.prediction=v", "ema.enabled=false"]
    arguments += [f"train.steps={steps}", "log.every_steps=1", "validation.samples=32"]
    if session.target.scaled_down:
        arguments += ["decoder.unet.dim=8", "decoder.unet.num_resnet_blocks=0", "decoder.sampler.steps=3"]
        arguments += ["decoder.unet.dim_mults=1", "decoder.unet.self_attn=false", "decoder.unet.init_cross_embed=false"]
        arguments += ["data.image_size=8", "optimizer.lr=1e-2", "train.threads=1"]
    else:
        arguments += ["train.global_batch_size=32", "optimizer.lr=3e-4", "optimizer.warmup_steps=30"]
    run = session.train_in(session.new_path(), *arguments, limit=240)
    grid = run.folder / f"samples/step_{steps}.png"
    require(grid.exists(), "The run wrote no grid.")
    if not session.target.has_values:
        return NOT_COMPARED
    shutil.copyfile(grid, session.out / "samples.png")
    first, last = run.values("loss")[0], run.values("val_loss")[-1]
    found = f"The first step's loss is {first:.3f}, and the validation loss after {steps} steps is {last:.3f}."
    require(last < 0.75 * first, f"{found} It should have fallen by a quarter.")
    return f"{found} samples.png has the grid."


def profiles(session: Session) -> str:
    trace = session.new_path(".json")
    run = session.train(DECODER, session.amp, "--flops_profiler", f"--trace={trace}")
    forward, backward = map(float, find(r"^total +\S+ +\S+ +(\S+) +(\S+)", run.output).groups())
    require(forward > 0 and backward > 0, "The profile gives the blocks no time.")
    kinds = {event["cat"] for event in json.loads(trace.read_text())["traceEvents"]}
    require({"forward", "backward", "optimizer"} <= kinds, f"The trace has only {sorted(kinds)}.")
    peak = float(find(r"of the (\S+) that a large matrix product", run.output)[1])
    return f"Forward takes {forward} ms and backward {backward} ms. A large product reaches {peak:,.0f} GFLOP/s."


def follows_one_rank(session: Session, family: Family, layout: Layout, in_16_bits: bool = False) -> str:
    session.need_gpus(layout.ranks)
    run = session.train(family, session.amp if in_16_bits else NO_TF32, f"--nproc={layout.ranks}", *layout.overrides)
    if not session.target.has_values:
        return NOT_COMPARED
    tolerance = SIXTEEN_BITS if in_16_bits or layout.rounds_to_16_bits else FP32
    repeated = session.repeat_last_step(run, family, NO_TF32)
    return comparisons.follows(run, session.train(family, NO_TF32), repeated, tolerance)


def has_the_bits_of_one_rank(session: Session, layout: Layout) -> str:
    session.need_gpus(layout.ranks)
    run = session.train(DECODER, *BITWISE, f"--nproc={layout.ranks}", *layout.overrides)
    if not session.target.has_values:
        return NOT_COMPARED
    comparisons.same_bits(run, session.train(DECODER, *BITWISE))
    return "The losses and the last checkpoint are those of one rank, bit for bit."


def takes_the_predicted_memory(session: Session, config: FullSize) -> str:
    arguments = [f"--config=configs/{config.config}.textproto", *config.overrides, "data.url=$pictures"]
    arguments += [f"--stage={config.stage}"] if config.stage else []
    if session.target.scaled_down:
        arguments += [*config.scaled_down, "train.global_batch_size=2", "train.micro_batch_size=1", "train.threads=1"]
    predicted = session.dry_run(*arguments).device_mib()
    if session.target.device != "cpu" and predicted > (1 - MEMORY_TOLERANCE) * session.gpu_mib:
        raise NotRun(f"--dry_run says that it needs {predicted:,.0f} MiB, which is too much for this GPU.")
    run = session.first_steps(3, *arguments, stage=config.stage)
    require(all(map(math.isfinite, run.values("loss"))), "A loss is not finite.")
    if session.target.device == "cpu":
        return f"--dry_run says {predicted:,.0f} MiB. A CPU has no device memory to compare."
    peak = max(run.values("peak_device_mib"))
    found = f"--dry_run says {predicted:,.0f} MiB, and the peak is {peak:,.0f} MiB."
    if session.target.scaled_down:
        return f"{found} They are not compared for a scaled-down model."
    require(abs(predicted - peak) <= MEMORY_TOLERANCE * peak, f"{found} They differ by over {MEMORY_TOLERANCE:.0%}.")
    return found
