"""Trains a model of DALLE2-pytorch in bf16 with its own trainer, on request. ci/smoke/peer.py starts it.

Its argument is a JSON object with the model's settings. Each line of its input is a JSON object that names a method of
`Worker` and has its arguments, and is answered by one line of JSON.
"""

import ctypes
import json
import os
import sys
import time
from types import ModuleType
from typing import Any

import torch

ENCODINGS = 77
# DALLE2-pytorch imports these for its CLIPs, its prompts, its upsamplers and its VQGAN. No benchmark uses them.
UNUSED_IMPORTS = {
    "coca_pytorch": ["CoCa"],
    "dalle2_pytorch.tokenizer": ["tokenizer"],
    "kornia": [],
    "kornia.augmentation": [],
    "kornia.filters": ["gaussian_blur2d"],
    "vector_quantize_pytorch": ["VectorQuantize"],
    "x_clip": ["CLIP"],
}


class Unavailable:
    def __init__(self, *_: object, **__: object) -> None:
        raise RuntimeError("The benchmark used one of UNUSED_IMPORTS, which are not installed.")


def replace_unused_imports() -> None:
    for name, members in UNUSED_IMPORTS.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(dict.fromkeys(members, Unavailable))


def make_trainer(settings: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the trainer and its network."""
    import dalle2_pytorch as peer
    from accelerate import Accelerator

    device = settings["device"]
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in settings["network"].items()}
    with torch.device(device):
        if settings["kind"] == "decoder":
            model = peer.Decoder(peer.Unet(**arguments), image_size=settings["size"])
            make, network = peer.DecoderTrainer, model.unets[0]
        else:
            network = peer.DiffusionPriorNetwork(**arguments)
            model = peer.DiffusionPrior(network, image_embed_dim=settings["embed_dim"], cond_drop_prob=0.1)
            make = peer.DiffusionPriorTrainer
    # DecoderTrainer's own `amp` does nothing, and Accelerate's default is fp32.
    accelerator = Accelerator(mixed_precision="bf16", cpu=device == "cpu")
    # The model is on the device and the trainer is not. So the EMA's counters stay on the host, which spares the peer
    # two waits a step.
    return make(model.to(device), accelerator, max_grad_norm=0.5), network


def make_batch(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns what a loader would give, on the host, and what a CLIP would give, on the device."""
    rows, width = settings["batch"], settings["embed_dim"]
    loaded, encoded = {"image_embed": torch.randn(rows, width) / width**0.5}, {}
    text = {"text_encodings": torch.randn(rows, ENCODINGS, width)} if settings["reads_text"] else {}
    if settings["kind"] == "decoder":
        loaded |= text | {"image": torch.rand(rows, 3, settings["size"], settings["size"])}
    else:
        encoded = text | {"text_embed": torch.randn(rows, width) / width**0.5}
    if settings["device"] == "cpu":
        return loaded, encoded
    return {key: value.pin_memory() for key, value in loaded.items()}, {k: v.cuda() for k, v in encoded.items()}


class Worker:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.on_gpu = settings["device"] == "cuda"
        self.settings = settings
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.benchmark = settings["autotunes"]
        self.trainer, self.network = make_trainer(settings)
        self.loaded, self.encoded = make_batch(settings)
        self.is_compiled = False

    def describe(self) -> dict[str, Any]:
        """Takes a step, and says how many parameters got a gradient and which types the linear layers gave."""
        from dalle2_pytorch import __version__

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
        return {
            "parameters": sum(sizes.values()),
            "types": sorted(types),
            "summary": f"DALLE2-pytorch {__version__} with PyTorch {torch.__version__} on {device}",
        }

    def step(self) -> float:
        # The prior scales its image embeddings in place, so a CPU needs the copy too.
        device = self.settings["device"]
        batch = {key: value.to(device, non_blocking=True, copy=True) for key, value in self.loaded.items()}
        loss: float = self.trainer(**batch, **self.encoded)
        self.trainer.update()
        return loss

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


def main() -> None:
    settings = json.loads(sys.argv[1])
    # Whatever a library prints goes to the log, and not among the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if settings["packages"]:
        sys.path.insert(0, settings["packages"])
    replace_unused_imports()
    worker = Worker(settings)
    for line in sys.stdin:
        arguments = json.loads(line)
        print(json.dumps(getattr(worker, arguments.pop("method"))(**arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
