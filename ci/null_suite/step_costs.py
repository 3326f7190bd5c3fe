"""What a step queues. Each count is the difference of a longer and a shorter run, so the start and the end cancel."""

import functools

import report
from smoke.commands import require
from smoke.families import DALLE, DECODER, FAMILIES, LATENT_DECODER, Family

from null_suite.runner import Checks, Runner, count

STEPS = 4
_ONLY_STEPS = ("validation.samples=0", "grid.pictures=0", "log.every_steps=1000", "ema.enabled=false")


def counts_of_a_step(runner: Runner, family: Family, *overrides: str) -> report.Counts:
    def run(steps: int) -> report.Counts:
        flags = [runner.inputs.config_flag(family), f"--output_dir={runner.new_path()}", f"train.steps={steps}"]
        return runner.on_gpus(1, "train", *flags, *_ONLY_STEPS, "train.precision=bf16", *overrides).ranks[0]

    difference = run(2 + STEPS) - run(2)
    return report.Counts({key: total // STEPS for key, total in difference.items()})


def never_waits(runner: Runner, family: Family) -> str:
    step = counts_of_a_step(runner, family)
    require(report.host_waits(step) == 0, f"The host waits {report.host_waits(step)} times in a step.")
    require(count(step, "copy", "pageable") == 0, "A step copies from or to pageable memory.")
    require(count(step, "library", "cuDNN", "NCHW") == 0, "A convolution is not channels-last.")
    if family is DALLE:
        sorts = count(step, "kernel", "Sort") + count(step, "kernel", "indexing_backward")
        require(sorts == 0, f"A step has {sorts} kernels that sort an index, or add by a sorted one.")
    if family is LATENT_DECODER:
        require(count(step, "library", "cuDNN convolution fp32") == 0, "The VAE runs in fp32.")
    return f"{report.operations(step):,} operations."


def batches_its_launches(runner: Runner) -> str:
    step = counts_of_a_step(runner, DECODER, "parallel.bucket_mib=0")
    updates = count(step, "kernel", "dalle2_AdamWStep")
    require(updates == 1, f"AdamW is {updates} launches.")
    copies = count(step, "copy", "device to device")
    require(copies < 50, f"A step has {copies} copies on the device, as if each gradient had its own.")
    return f"AdamW is one launch, and there are {copies} plain copies."


def attention_keeps_its_heads(runner: Runner) -> str:
    """With a block for each sample and head, four times the heads must give four times the blocks."""
    blocks = []
    for heads in 2, 8:
        only_self_attention = ("decoder.unet.image_embed_dim=", "decoder.unet.cond_on_text_encodings=false")
        overrides = ("train.precision=fp32", f"decoder.unet.attn_heads={heads}", "decoder.sampler.cond_scale=1")
        step = counts_of_a_step(runner, DECODER, *only_self_attention, *overrides)
        blocks.append(count(step, "blocks", "fmha_cutlassB"))
    require(0 < 2 * blocks[0] < blocks[1], f"Attention's backward pass has {blocks} thread blocks for 2 and 8 heads.")
    return f"{blocks} thread blocks for 2 and 8 heads."


def offloads_through_pinned_memory(runner: Runner, place: str) -> str:
    step = counts_of_a_step(runner, DECODER, f"parallel.offload={place}")
    # The one that remains is the decision to skip or clip.
    pageable = count(step, "copy", "pageable")
    stalls = count(step, "sync", "Stream")
    require(
        pageable <= 1 and stalls <= 1, f"A step has {pageable} pageable copies, and drains its stream {stalls} times."
    )
    return f"{count(step, 'copy', 'device to pinned')} downloads."


def checks(runner: Runner) -> Checks:
    for family in FAMILIES:
        yield f"a step of {family.name} never waits for the GPU", functools.partial(never_waits, runner, family)
    yield "gradients and AdamW take few launches", functools.partial(batches_its_launches, runner)
    yield "attention keeps its heads", functools.partial(attention_keeps_its_heads, runner)
    for place in "cpu", "disk":
        yield f"offload={place} uses pinned memory", functools.partial(offloads_through_pinned_memory, runner, place)
