"""Writes frozen networks with made-up weights, in the formats of the pretrained ones, for a host with no network.

Each function fills a new folder, and returns the path that the config's key takes.
"""

import json
import string
import struct
from pathlib import Path

from smoke.tensor_files import Normal, near, weight, write_safetensors

LETTERS = string.ascii_lowercase + string.digits
Tensors = dict[str, Normal]


def _linear(name: str, outputs: int, *inputs: int, gain: float = 1) -> Tensors:
    return {f"{name}.weight": weight(outputs, *inputs, gain=gain), f"{name}.bias": near(0, outputs)}


def _norm(name: str, width: int) -> Tensors:
    return {f"{name}.weight": near(1, width), f"{name}.bias": near(0, width)}


def _clip_layer(name: str, width: int, mlp_width: int) -> Tensors:
    return {
        **_norm(f"{name}.ln_1", width),
        f"{name}.attn.in_proj_weight": weight(3 * width, width),
        f"{name}.attn.in_proj_bias": near(0, 3 * width),
        **_linear(f"{name}.attn.out_proj", width, width),
        **_norm(f"{name}.ln_2", width),
        **_linear(f"{name}.mlp.c_fc", mlp_width, width),
        **_linear(f"{name}.mlp.c_proj", width, mlp_width),
    }


def _clip_head(norm: str, projection: str, inputs: int, outputs: int) -> Tensors:
    """The two means give all embeddings a common direction. Without it the CLIP score could be clamped to 0."""
    matrix = Normal((inputs, outputs), mean=3 / inputs, deviation=inputs**-0.5)
    return {f"{norm}.weight": near(1, inputs), f"{norm}.bias": near(0.5, inputs), projection: matrix}


def write_clip(folder: Path, width: int, context_length: int) -> Path:
    """For encoder.clip: one layer in each tower. `width` is that of the embeddings and of the text encodings."""
    # The tokenizer has each byte within a word and at its end, one merge, and the tokens for the start and the end.
    vocabulary = 2 * 256 + 1 + 2
    vision = {"image_size": 16, "patch_size": 8, "width": 64, "layers": 1, "mlp_ratio": 1}
    text = {"width": width, "heads": max(width // 64, 1), "layers": 1, "mlp_ratio": 0.125}
    text |= {"context_length": context_length, "vocab_size": vocabulary}
    config = {"model_cfg": {"embed_dim": width, "vision_cfg": vision, "text_cfg": text}}
    tensors = {
        "visual.conv1.weight": weight(64, 3, 8, 8),
        "visual.class_embedding": near(0, 64),
        "visual.positional_embedding": weight(5, 64),
        **_norm("visual.ln_pre", 64),
        **_clip_layer("visual.transformer.resblocks.0", 64, 64),
        **_clip_head("visual.ln_post", "visual.proj", 64, width),
        "token_embedding.weight": Normal((vocabulary, width)),
        "positional_embedding": weight(context_length, width),
        **_clip_layer("transformer.resblocks.0", width, width // 8),
        **_clip_head("ln_final", "text_projection", width, width),
        "logit_scale": Normal(()),
    }
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    write_safetensors(folder / "open_clip_model.safetensors", tensors)
    return folder


def _sentencepiece_model(pieces: list[tuple[str, int]]) -> bytes:
    """The Protobuf encoding of a ModelProto that has only its pieces, each with a text, a score and a type."""
    model = b""
    for text, kind in pieces:
        word = text.encode()
        piece = bytes([0x0A, len(word)]) + word + b"\x15" + struct.pack("<f", -1) + bytes([0x18, kind])
        model += bytes([0x0A, len(piece)]) + piece
    return model


def write_t5(folder: Path, width: int) -> Path:
    """For encoder.t5: one layer of version 1.1, whose tokens are single letters."""
    normal, unknown, control = 1, 2, 3
    pieces = [("<pad>", control), ("</s>", control), ("<unk>", unknown)]
    pieces += [(letter, normal) for letter in "\N{LOWER ONE EIGHTH BLOCK}" + LETTERS]
    config = {"vocab_size": len(pieces), "d_model": width, "num_heads": 2, "d_kv": 32, "d_ff": 64, "num_layers": 1}
    attention, feed_forward = "encoder.block.0.layer.0", "encoder.block.0.layer.1"
    tensors = {
        "shared.weight": Normal((len(pieces), width)),
        f"{attention}.layer_norm.weight": near(1, width),
        f"{attention}.SelfAttention.relative_attention_bias.weight": Normal((32, 2)),
        # T5 does not scale its logits, so its queries start small.
        f"{attention}.SelfAttention.q.weight": weight(64, width, gain=1 / 32),
        f"{attention}.SelfAttention.k.weight": weight(64, width),
        f"{attention}.SelfAttention.v.weight": weight(64, width),
        f"{attention}.SelfAttention.o.weight": weight(width, 64),
        f"{feed_forward}.layer_norm.weight": near(1, width),
        f"{feed_forward}.DenseReluDense.wi_0.weight": weight(64, width),
        f"{feed_forward}.DenseReluDense.wi_1.weight": weight(64, width),
        f"{feed_forward}.DenseReluDense.wo.weight": weight(width, 64),
        "encoder.final_layer_norm.weight": near(1, width),
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"feed_forward_proj": "gated-gelu"}))
    (folder / "spiece.model").write_bytes(_sentencepiece_model(pieces))
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


def write_tokenizer(folder: Path) -> Path:
    """For encoder.tokenizer: a BPE of single letters, with numbers below 40."""
    model = {"vocab": {letter: number for number, letter in enumerate(LETTERS, 1)}, "merges": []}
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}))
    return folder


def write_dinov2(folder: Path) -> Path:
    """For evaluate.fd_dinov2.model and REPA: one layer."""
    width, layer = 32, "encoder.layer.0"
    config = {"model_type": "dinov2", "hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 1}
    tensors = {
        "embeddings.cls_token": weight(1, 1, width),
        "embeddings.position_embeddings": weight(1, 1 + 16 * 16, width),
        **_linear("embeddings.patch_embeddings.projection", width, 3, 14, 14),
        **_linear(f"{layer}.mlp.fc1", 4 * width, width),
        **_linear(f"{layer}.mlp.fc2", width, 4 * width),
        **_norm("layernorm", width),
    }
    for name in "attention.query", "attention.key", "attention.value", "output.dense":
        tensors |= _linear(f"{layer}.attention.{name}", width, width)
    for number in 1, 2:
        tensors |= _norm(f"{layer}.norm{number}", width)
        tensors[f"{layer}.layer_scale{number}.lambda1"] = near(1, width)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


def write_alexnet(folder: Path) -> Path:
    """For evaluate.lpips.weights. Its sizes are fixed."""
    tensors: Tensors = {}
    inputs = 3
    for index, outputs, side in (0, 64, 11), (3, 192, 5), (6, 384, 3), (8, 256, 3), (10, 256, 3):
        tensors |= _linear(f"features.{index}", outputs, inputs, side, side, gain=2)
        inputs = outputs
    folder.mkdir()
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


def write_inception(folder: Path) -> Path:
    """For evaluate.inception. Its sizes are fixed, so it takes 91 MiB."""
    tensors = {"fc.weight": weight(1008, 2048)}

    def branch(name: str, inputs: int, *filters: tuple[int, int, int]) -> None:
        """Adds convolutions that follow one another. Each filter is its outputs, its height and its width."""
        for number, (outputs, height, width) in enumerate(filters, 1):
            unit = name if len(filters) == 1 else f"{name}_{number}"
            tensors[f"{unit}.conv.weight"] = weight(outputs, inputs, height, width, gain=2)
            tensors.update(_norm(f"{unit}.bn", outputs))
            tensors[f"{unit}.bn.running_mean"] = near(0, outputs)
            tensors[f"{unit}.bn.running_var"] = near(1, outputs)
            inputs = outputs

    branch("Conv2d_1a_3x3", 3, (32, 3, 3))
    branch("Conv2d_2a_3x3", 32, (32, 3, 3))
    branch("Conv2d_2b_3x3", 32, (64, 3, 3))
    branch("Conv2d_3b_1x1", 64, (80, 1, 1))
    branch("Conv2d_4a_3x3", 80, (192, 3, 3))
    for block, inputs, pooled in ("Mixed_5b", 192, 32), ("Mixed_5c", 256, 64), ("Mixed_5d", 288, 64):
        branch(f"{block}.branch1x1", inputs, (64, 1, 1))
        branch(f"{block}.branch5x5", inputs, (48, 1, 1), (64, 5, 5))
        branch(f"{block}.branch3x3dbl", inputs, (64, 1, 1), (96, 3, 3), (96, 3, 3))
        branch(f"{block}.branch_pool", inputs, (pooled, 1, 1))
    branch("Mixed_6a.branch3x3", 288, (384, 3, 3))
    branch("Mixed_6a.branch3x3dbl", 288, (64, 1, 1), (96, 3, 3), (96, 3, 3))
    for block, inner in ("Mixed_6b", 128), ("Mixed_6c", 160), ("Mixed_6d", 160), ("Mixed_6e", 192):
        branch(f"{block}.branch1x1", 768, (192, 1, 1))
        branch(f"{block}.branch7x7", 768, (inner, 1, 1), (inner, 1, 7), (192, 7, 1))
        branch(f"{block}.branch7x7dbl", 768, (inner, 1, 1), (inner, 7, 1), (inner, 1, 7), (inner, 7, 1), (192, 1, 7))
        branch(f"{block}.branch_pool", 768, (192, 1, 1))
    branch("Mixed_7a.branch3x3", 768, (192, 1, 1), (320, 3, 3))
    branch("Mixed_7a.branch7x7x3", 768, (192, 1, 1), (192, 1, 7), (192, 7, 1), (192, 3, 3))
    for block, inputs in ("Mixed_7b", 1280), ("Mixed_7c", 2048):
        branch(f"{block}.branch1x1", inputs, (320, 1, 1))
        branch(f"{block}.branch3x3_1", inputs, (384, 1, 1))
        branch(f"{block}.branch3x3dbl", inputs, (448, 1, 1), (384, 3, 3))
        for fork in "branch3x3_2", "branch3x3dbl_3":
            branch(f"{block}.{fork}a", 384, (384, 1, 3))
            branch(f"{block}.{fork}b", 384, (384, 3, 1))
        branch(f"{block}.branch_pool", inputs, (192, 1, 1))
    folder.mkdir()
    write_safetensors(folder / "model.safetensors", tensors)
    return folder
