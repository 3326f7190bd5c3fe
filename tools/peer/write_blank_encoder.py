"""write_blank_encoder.py clip|t5 FOLDER: CLIP ViT-L/14 or T5 1.1 large with weights of zero, which take no disk.

The names and shapes are those of `transformers`' own models.
"""

import json
import shutil
import struct
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent.parent


def vit_l14() -> Any:
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    text = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision | {"patch_size": 14}, projection_dim=768)
    return transformers.CLIPModel(config)


def t5_large() -> Any:
    config = transformers.T5Config(d_model=1024, d_ff=2816, num_layers=24, num_heads=16, feed_forward_proj="gated-gelu")
    return transformers.T5EncoderModel(config)


def main(kind: str, folder: Path) -> None:
    with torch.device("meta"):
        model = {"clip": vit_l14, "t5": t5_large}[kind]()
    header, size = {}, 0
    for name, tensor in model.named_parameters():
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [size, size + tensor.nbytes]}
        size += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    model.config.save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)
    if kind == "t5":
        shutil.copy(ROOT / "dalle2/tests/testdata/spiece.model", folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
