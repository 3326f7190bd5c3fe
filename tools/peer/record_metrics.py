"""Records what torchmetrics, torch-fidelity and transformers make of made-up weights and pictures."""

import math
import tempfile
from typing import Any
from unittest import mock

import torch
from recording import pattern, save
from safetensors.torch import load_file, save_file
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchmetrics.functional.image.lpips import _NoTrainLpips
from torchmetrics.image import FrechetInceptionDistance, InceptionScore, KernelInceptionDistance
from torchvision import models
from transformers import Dinov2Config, Dinov2Model

FOLDER = "dalle2/metrics/testdata"
BACKBONES = {"alex": models.alexnet, "vgg": models.vgg16, "squeeze": models.squeezenet1_1}


def relu_weights(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """As BindReluWeights."""
    weights = {}
    for name, old in state.items():
        values = pattern(name, old.shape)
        if name.endswith("weight") and old.ndim > 1:
            values = values * math.sqrt(3 / old[0].numel())
        else:
            values = values * 0.3 + name.endswith("weight")
        weights[name] = values * 1.4 if old.ndim > 1 else values + name.endswith("running_var")
    return weights


def inception(layers: list[str]) -> Any:
    with mock.patch("torch.load"), mock.patch.object(FeatureExtractorInceptionV3, "load_state_dict"):
        network = FeatureExtractorInceptionV3("inception", layers, feature_extractor_weights_path="none")
    network.load_state_dict(relu_weights(network.state_dict()))
    return network


def backbone(net: str) -> Any:
    network = BACKBONES[net]()
    network.load_state_dict(relu_weights(dict(network.features.state_dict(prefix="features."))), strict=False)
    return network


def pictures(name: str, side: int) -> torch.Tensor:
    return ((pattern(name, (2, 3, side, side)) + 1) * 127.5).round() / 255


def record_statistics() -> dict[str, torch.Tensor]:
    results = {}
    for rows in 12, 50:
        real, drawn = pattern("real", (rows, 20)).double(), pattern("drawn", (rows, 20)).double() * 2 + 0.2
        features = torch.nn.Identity()
        features.num_features = 20
        for name, metric in {
            "fid": FrechetInceptionDistance(features),
            "kid": KernelInceptionDistance(features, subsets=2, subset_size=rows),
            "kid_2": KernelInceptionDistance(features, subsets=2, subset_size=rows, degree=2, gamma=0.3, coef=2.0),
        }.items():
            metric.update(real, real=True)
            metric.update(drawn, real=False)
            results[f"{name}_{rows}"] = metric.compute() if name == "fid" else metric.compute()[0]
        score = InceptionScore(features, splits=4)
        score.update(drawn)
        with mock.patch("torch.randperm", torch.arange):
            results[f"inception_score_{rows}"] = torch.stack(score.compute())
    return results


def record_networks() -> dict[str, torch.Tensor]:
    layers = ["64", "192", "768", "2048", "logits_unbiased"]
    features = inception(layers)((pictures("a", 35) * 255).round().byte())
    results = {f"inception_{values.shape[1]}": values for values in features}
    for net in BACKBONES:
        with mock.patch("torchmetrics.functional.image.lpips._get_tv_model_features") as load:
            load.return_value = backbone(net).features
            lpips = _NoTrainLpips(net=net)
        results[f"lpips_{net}"] = lpips(pictures("a", 36), pictures("b", 36), normalize=True).flatten()
    with tempfile.TemporaryDirectory() as folder:  # Its files have other names than its modules.
        config = Dinov2Config(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=70)
        Dinov2Model(config).save_pretrained(folder)
        save_file(relu_weights(load_file(f"{folder}/model.safetensors")), f"{folder}/model.safetensors")
        dinov2 = Dinov2Model.from_pretrained(folder, use_kernels=False)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    results["dinov2"] = dinov2((pictures("a", 224) - mean) / deviation).pooler_output
    return results


if __name__ == "__main__":
    with torch.no_grad():
        save(f"{FOLDER}/metrics.safetensors", record_statistics() | record_networks(), {"config": "", "parameters": ""})
