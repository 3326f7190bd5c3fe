"""Checks the scores against the programs that they stand in for. Run it as ci/watching."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import lpips
import numpy as np
import open_clip
import torch
import transformers
from PIL import Image
from record_metrics import BACKBONES, backbone, inception
from recording import ROOT, set_weights
from safetensors.torch import load_file
from torchmetrics.image import FrechetInceptionDistance, InceptionScore, KernelInceptionDistance
from torchmetrics.multimodal import CLIPScore

COMMANDS = ROOT / "bazel-bin/dalle2"
COUNT = 10
SIDE = 224  # At which neither side resizes for CLIP or DINOv2.


def write_pictures(folder: Path, seed: int) -> torch.Tensor:
    random = np.random.default_rng(seed)
    folder.mkdir()
    pictures = []
    for i in range(COUNT):
        grain = 2 + i + 6 * seed
        pictures.append(Image.fromarray(random.integers(0, 256, (grain, grain, 3), np.uint8)).resize((SIDE, SIDE)))
        pictures[-1].save(folder / f"{i}.png")
        (folder / f"{i}.txt").write_text(f"a blur of {i} colours")
    return torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2)


def clip_score(folder: Path, pictures: torch.Tensor) -> float:
    tower = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 14}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=tower, vision_config=tower, projection_dim=6))
    set_weights(model)
    model.visual_projection.weight.data.abs_()  # The score is never below 0.
    model.text_projection.weight.data.abs_()
    model.save_pretrained(folder)
    normal = transformers.CLIPImageProcessor()

    def process(images: Any = None, text: Any = None, **_: Any) -> Any:
        if images is not None:
            return normal(images, return_tensors="pt")
        tokens = open_clip.tokenize(text)
        return {"input_ids": tokens, "attention_mask": tokens != 0}

    # torchmetrics expects the tensors that transformers 4 returned.
    for name in "get_image_features", "get_text_features":
        usual = getattr(model, name)
        setattr(model, name, lambda *inputs, method=usual: method(*inputs).pooler_output)
    metric = CLIPScore(lambda: (model, process))
    metric.update(pictures, [f"a blur of {i} colours" for i in range(COUNT)])
    return float(metric.compute())


class Dinov2(torch.nn.Module):  # type: ignore[misc]
    num_features = 384

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small", use_kernels=False)

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
        return self.model((pictures / 255 - mean) / deviation).pooler_output


def expect(name: str, ours: float, theirs: float) -> None:
    print(f"differs by {abs(ours / theirs - 1):.1e}: {name} is {ours:.6g}")
    assert abs(ours / theirs - 1) < 1e-4, theirs


def check_scores(work: Path) -> None:
    real, drawn = write_pictures(work / "real", 0), write_pictures(work / "drawn", 1)
    torch.save(inception(["64"]).state_dict(), work / "inception.pth")

    def evaluate(*more: str) -> Any:
        folders = [f"--real={work}/real", f"--generated={work}/drawn", f"data.index_dir={work}"]
        networks = [f"evaluate.inception={work}/inception.pth", f"evaluate.cache_dir={work}/cache"]
        return json.loads(subprocess.check_output([COMMANDS / "evaluate", "--json", *folders, *networks, *more]))

    def distance(metric: Any) -> Any:
        metric.update(real, real=True)
        metric.update(drawn, real=False)
        return metric.compute()

    def layer(name: str) -> Any:
        network = inception([name])
        network.forward = lambda pictures, forward=network.forward: forward(pictures)[0]
        network.num_features = int(name) if name.isdecimal() else 1008
        return network

    score = InceptionScore(layer("logits_unbiased"), splits=1)
    score.update(drawn)
    theirs = {
        "fid": distance(FrechetInceptionDistance(layer("2048"))),
        "kid": distance(KernelInceptionDistance(layer("192"), subsets=2, subset_size=COUNT))[0],
        "inception_score": score.compute()[0],
        "fd_dinov2": distance(FrechetInceptionDistance(Dinov2())),
        "clip_score": clip_score(work / "clip", drawn),
    }
    options = [f"--metrics={','.join(theirs)}", "evaluate.kid.feature=192", "evaluate.inception_score.splits=1"]
    for ranks in 1, 2:
        shutil.rmtree(work / "cache", ignore_errors=True)
        ours = evaluate(*options, f"evaluate.clip_score.clip={work}/clip", f"--nproc={ranks}")
        for name, value in theirs.items():
            expect(f"{name} on {ranks} ranks", ours[name], float(value))

    cache = next((work / "cache").glob("*.safetensors"))
    features, expected = load_file(cache)["dinov2"], Dinov2()(real)
    nearest = (features[:, None] - expected).abs().amax(2).amin(0).max() / expected.abs().max()
    print(f"differs by {nearest:.1e}: the features of the real DINOv2")
    assert nearest < 1e-4

    for net, make in BACKBONES.items():
        network = backbone(net)
        torch.save(network.features.state_dict(prefix="features."), work / "lpips.pth")
        with mock.patch(f"lpips.pretrained_networks.tv.{make.__name__}", return_value=network):
            value = lpips.LPIPS(net=net, verbose=False)(real / 255, drawn / 255, normalize=True).mean()
        ours = evaluate("--metrics=lpips", f"evaluate.lpips={{net_type: {net} weights: '{work}/lpips.pth'}}")
        expect(f"lpips with {net}", ours["lpips"], float(value))


def write_networks(work: Path) -> None:
    torch.save(inception(["64"]).state_dict(), work / "inception.pth")


if __name__ == "__main__":
    checks = {"scores": check_scores, "networks": write_networks}
    with torch.no_grad():
        checks[sys.argv[1]](Path(sys.argv[2]))
