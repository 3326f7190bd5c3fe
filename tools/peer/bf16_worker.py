"""Trains a model of a Python original in bf16 with its own trainer, on request. ci/smoke/peer.py starts it.

Its argument is a JSON object with the model's settings. Each line of its input is a JSON object that names a method of
`Worker` and has its arguments, and is answered by one line of JSON.
"""

import ctypes
import importlib.metadata
import json
import os
import sys
import time
from typing import Any

import torch
from bf16_trainers import make_trainer


class Worker:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.on_gpu = settings["device"] == "cuda"
        self.settings = settings
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.benchmark = settings["autotunes"]
        self.trainer = make_trainer(settings)
        self.network = self.trainer.network
        self.is_compiled = False

    def describe(self) -> dict[str, Any]:
        """Takes a step, and says how many parameters got a gradient and which types the linear layers gave."""
        types = set()
        layers = [module for module in self.network.modules() if isinstance(module, torch.nn.Linear)]
        hooks = [layer.register_forward_hook(lambda _, __, out: types.add(str(out.dtype))) for layer in layers]
        # A U-Net has parameters that it never uses, such as those for text if it reads none.
        sizes: dict[int, int] = {}
        trainable = [value for value in self.network.parameters() if value.requires_grad]
        hooks += [
            one.register_post_accumulate_grad_hook(lambda p: sizes.update({id(p): p.numel()})) for one in trainable
        ]
        self.step()
        for hook in hooks:
            hook.remove()
        device = torch.cuda.get_device_name() if self.on_gpu else "the CPU"
        package = self.trainer.package
        return {
            "parameters": sum(sizes.values()),
            "types": sorted(types),
            "summary": f"{package} {importlib.metadata.version(package)} with PyTorch {torch.__version__} on {device}",
        }

    def step(self) -> float:
        # The prior scales its image embeddings in place, so a CPU needs the copy too.
        device = self.settings["device"]
        batch = {key: value.to(device, non_blocking=True, copy=True) for key, value in self.trainer.loaded.items()}
        return self.trainer.step(**batch, **self.trainer.encoded)

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def time_steps(self, warm_up: int, steps: int, compiled: bool) -> dict[str, Any]:
        """The compiled and the eager network share their weights and their optimizer, so one process serves both."""
        if compiled and not self.is_compiled:
            self.network.compile(backend=self.settings["backend"])
            self.is_compiled = True
        with torch.compiler.set_stance("default" if compiled else "force_eager"):
            begun = time.perf_counter()
            for _ in range(warm_up):
                self.step()
            self.wait()
            if self.on_gpu:
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            losses = [self.step() for _ in range(steps)]
            self.wait()
            seconds = time.perf_counter() - start
        peak_mib = torch.cuda.max_memory_reserved() / 2**20 if self.on_gpu else None
        # The other side runs next, and needs the memory.
        torch.cuda.empty_cache()
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return {
            "seconds": seconds,
            "warm_up_s": start - begun,
            "losses": losses,
            "peak_mib": peak_mib,
            "graphs": graphs,
        }

    def time_product(self, side: int) -> dict[str, float]:
        """The best rate of a square matrix product in bf16."""
        square = torch.randn(side, side, device=self.settings["device"], dtype=torch.bfloat16)
        repeats, times = 10, []
        for _ in range(3):
            self.wait()
            start = time.perf_counter()
            for _ in range(repeats):
                torch.mm(square, square)
            self.wait()
            times.append((time.perf_counter() - start) / repeats)
        return {"gflop_per_s": 2 * side**3 / min(times) / 1e9}

    def report_after(self, steps: int, path: str) -> dict[str, Any]:
        """Takes steps on the null GPU, and has that write its counts so far."""
        for _ in range(steps):
            self.step()
        ctypes.CDLL(None).NullGpuReport(path.encode())
        return {}

    def count_bytes(self, library: str) -> dict[str, int]:
        """Takes a step under the counter that `dalle2 train --flops_profiler` uses. `library` is libcount_bytes.so."""
        counter = ctypes.CDLL(library)
        counter.StopCounting.restype = ctypes.c_int64
        counter.StartCounting()
        self.step()
        return {"bytes": counter.StopCounting()}


def main() -> None:
    settings = json.loads(sys.argv[1])
    # Whatever a library prints goes to the log, and not among the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if settings["packages"]:
        sys.path.insert(0, settings["packages"])
    worker = Worker(settings)
    for line in sys.stdin:
        arguments = json.loads(line)
        print(json.dumps(getattr(worker, arguments.pop("method"))(**arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
