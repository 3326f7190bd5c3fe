"""The null GPU's NCCL waits and compares as it claims to, and a job names the rank whose GPU or NCCL fails."""

import functools
import select
import socket
import subprocess
import sys

from smoke.commands import require
from smoke.families import DECODER

from null_suite.runner import Checks, Runner, count

# One rank of two: it joins, queues an all-reduce of COUNT floats unless that is 0, and waits for its stream.
_RANK = """
import ctypes, sys, time
gpu, rank, count = ctypes.CDLL(sys.argv[1]), int(sys.argv[2]), ctypes.c_size_t(int(sys.argv[3]))
class Id(ctypes.Structure):
    _fields_ = [("text", ctypes.c_char * 128)]
group, data = ctypes.c_void_p(), ctypes.c_void_p()
gpu.cudaMalloc(ctypes.byref(data), ctypes.c_size_t(1024))
gpu.ncclCommInitRank(ctypes.byref(group), 2, Id(b"test"), rank)
print("joined", flush=True)
if count.value:
    gpu.ncclAllReduce(data, data, count, 7, 0, group, None)
    print("queued", flush=True)
    gpu.cudaStreamSynchronize(None)
    print("finished", flush=True)
"""


def first_rank_says(runner: Runner, *counts: int) -> str:
    """Starts a rank for each count, and gives them three seconds."""
    folder = runner.new_path()
    folder.mkdir()
    ranks = [
        subprocess.Popen(
            ["timeout", "3", sys.executable, "-c", _RANK, runner.library, str(rank), str(count)],
            env={"TMPDIR": str(folder), "PATH": "/usr/bin:/bin"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank, count in enumerate(counts)
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    return outputs[0]


def nccl_waits_and_compares(runner: Runner) -> str:
    require("finished" in first_rank_says(runner, 4, 4), "Two equal all-reduces did not finish.")
    require("joined" not in first_rank_says(runner, 4), "A communicator was made without its second rank.")
    alone = first_rank_says(runner, 4, 0)
    require(
        "queued" in alone and "finished" not in alone, "An all-reduce that no peer joined must block only its stream."
    )
    require("calls differ" in first_rank_says(runner, 4, 5), "All-reduces of different sizes met without an error.")
    return ""


def names_the_rank(runner: Runner, variable: str, rank: int, expected: str, *layout: str) -> str:
    flags = [runner.inputs.config_flag(DECODER), f"--output_dir={runner.new_path()}", "--nproc=4", *layout]
    # torchrun sets the last of these, with which c10d would abort.
    variables = {variable: str(rank), "NULL_GPU_FAULT_AFTER": "40", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    overrides = ["train.device=cuda", "train.steps=1000", "parallel.timeout_s=15"]
    output = runner.run("train", *flags, *overrides, status=1, variables=variables).output
    message = expected.format(f"rank {rank} on {socket.gethostname()}")
    require(message in output, f"The output lacks {message!r}, and ends: {output[-600:]}")
    require("Aborted" not in output, "A rank aborted.")
    return ""


def ends_at_the_step_limit(runner: Runner) -> str:
    flags = [runner.inputs.config_flag(DECODER), f"--output_dir={runner.new_path()}", "--nproc=2"]
    overrides = ["train.device=cuda", "train.steps=100000", "validation.samples=0", "watchdog.min_timeout_s=10"]
    variables = {"NULL_GPU_STALL_RANK": "1", "NULL_GPU_FAULT_AFTER": "1000"}
    output = runner.run("train", *flags, *overrides, status=1, variables=variables).output
    for text in (f"rank 1 on {socket.gethostname()} is alive, but its GPU is stuck", "raise watchdog."):
        require(text in output, f"The output lacks {text!r}, and ends: {output[-600:]}")
    return ""


def checks_its_devices(runner: Runner, *layout: str) -> str:
    flags = [runner.inputs.config_flag(DECODER), f"--output_dir={runner.new_path()}", "train.precision=bf16"]
    overrides = ["train.steps=3", "health={every_steps: 1 memory: all digest_every_steps: 1}", *layout]
    output = runner.on_gpus(3, "train", *flags, *overrides).output
    require("The devices passed 4 checks" in output, f"The output ends: {output[-600:]}")
    return ""


def fails_without_a_stack_trace(runner: Runner) -> str:
    flags = [runner.inputs.config_flag(DECODER), f"--output_dir={runner.new_path()}", "--nproc=4"]
    output = runner.run("train", *flags, "train.init_from=/none", "train.device=cuda", status=2).output
    require("train.init_from" in output and "frame #" not in output, f"The output ends: {output[-600:]}")
    return ""


def all_ranks_give_up_a_kernel(runner: Runner) -> str:
    """Only the first GPU fails to find the kernel."""
    folder = runner.new_path()
    flags = [runner.inputs.config_flag(DECODER), f"--output_dir={folder}", "--max_steps=2"]
    result = runner.on_gpus(2, "train", *flags, NULL_GPU_LOST_KERNEL="dalle2_AdamWStep")
    message = "rank 0, the GPU kernel for AdamW could not run"
    require(message in result.output, f"The output lacks {message!r}, and ends: {result.output[-600:]}")
    require(message in (folder / "report.html").read_text(), "The report does not name the kernel.")
    # The other rank's one launch is its check.
    launches = sorted(count(rank, "kernel", "dalle2_AdamWStep") for rank in result.ranks)
    require(launches[-2:] == [0, 1], f"The ranks launched the kernel {launches} times.")
    return ""


def plain_means_no_kernel_of_ours(runner: Runner) -> str:
    flags = [runner.inputs.config_flag(DECODER), f"--output_dir={runner.new_path()}", "train.precision=bf16"]
    (counts,) = runner.on_gpus(1, "train", *flags, "train.kernels=plain").ranks
    require(count(counts, "kernel", "dalle2_") == 0, "A kernel of ours was launched.")
    return ""


def keeps_results_apart(runner: Runner, command: str, folder_flag: str, *more: str) -> str:
    """Neither the null GPU nor a real device goes on with a folder that the other wrote."""
    for first, second, message in ("cpu", "cuda", "holds real results"), ("cuda", "cpu", "written on the null GPU"):
        folder = runner.new_path()
        flags = [command, runner.inputs.config_flag(DECODER), f"{folder_flag}={folder}", *more]
        runner.run(*flags, f"train.device={first}")
        before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        output = runner.run(*flags, f"train.device={second}", status=2).output
        require(message in output, f"The output lacks {message!r}, and ends: {output[-600:]}")
        after = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        require(after == before, "The refused command changed the folder.")
    return ""


def refuses_a_mirror(runner: Runner) -> str:
    flags = [runner.inputs.config_flag(DECODER), f"--output_dir={runner.new_path()}", "train.device=cuda"]
    flags += ["checkpoint.mirror_url=s3://bucket/run"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.getsockname()[1]}"}
        output = runner.run("train", *flags, status=2, variables=variables).output
        connections, _, _ = select.select([server], [], [], 0)
    require("must not reach a mirror" in output, f"The output ends: {output[-600:]}")
    require(not connections, "The run connected to its mirror.")
    return ""


def checks(runner: Runner) -> Checks:
    yield "the null GPU's NCCL waits for peers and compares calls", functools.partial(nccl_waits_and_compares, runner)
    stuck = functools.partial(names_the_rank, runner, "NULL_GPU_STALL_RANK", 2, "{} is alive, but its GPU is stuck")
    yield "a stuck GPU is named", stuck
    yield "a stuck GPU is named in a pipeline", functools.partial(stuck, "parallel.pipeline_stages=4")
    yield "a stuck GPU ends the job at the step limit", functools.partial(ends_at_the_step_limit, runner)
    for layout in ("parallel.zero_stage=0", "parallel.zero_stage=3", "parallel.pipeline_stages=3"):
        yield f"the ranks check their devices with {layout}", functools.partial(checks_its_devices, runner, layout)
    failed = functools.partial(names_the_rank, runner, "NULL_GPU_FAIL_RANK", 1, "NCCL has failed for {}")
    yield "an error of NCCL is named", functools.partial(failed, "parallel.zero_stage=3")
    yield "bad input shows no stack trace", functools.partial(fails_without_a_stack_trace, runner)
    yield "all ranks give up a kernel that fails on one", functools.partial(all_ranks_give_up_a_kernel, runner)
    yield "train.kernels=plain launches no kernel of ours", functools.partial(plain_means_no_kernel_of_ours, runner)
    apart = functools.partial(keeps_results_apart, runner)
    yield "real and null runs stay apart", functools.partial(apart, "train", "--output_dir", "--max_steps=1")
    yield "real and null embeddings stay apart", functools.partial(apart, "embed", "--out", "--layout=ordered")
    yield "a null run has no mirror", functools.partial(refuses_a_mirror, runner)
