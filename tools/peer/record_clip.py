"""Records open_clip's towers, loss and tokenizer, and what open_clip and transformers make of their own folders.

Run it as: tools/peer/python tools/peer/record_clip.py
"""

import json
import random
from typing import Any
from unittest import mock

import open_clip
import torch
import transformers
from dalle2_pytorch.dalle2_pytorch import OpenAIClipAdapter
from PIL import Image
from recording import ROOT, gradient_digests, pattern, save, set_weights, textproto

SIZE = 12
CAPTIONS = ["a red circle", "", "Wow!!! (a caption that is far too long to fit)", "café ☕"]
MODEL: dict[str, Any] = {
    "embed_dim": 10,
    "vision_cfg": {"image_size": SIZE, "width": 8, "layers": 2, "head_width": 4, "patch_size": 4, "mlp_ratio": 2.5},
    "text_cfg": {"width": 6, "layers": 2, "heads": 3, "context_length": 9},
}
CONFIG = {
    "embed_dim": 10,
    "vision": {"width": 8, "layers": 2, "heads": 2, "patch_size": 4, "mlp_width": 20},
    "text": {"width": 6, "layers": 2, "heads": 3, "context_length": 9},
}
TOKENIZER = open_clip.SimpleTokenizer()

WORDS = (
    "a photo of the dog's DOG'S they're I'LL we'd it’s “quoted” ‘x’ 3.14 2024 ½ ² Ⅷ ٣ #tag @you e-mail a_b (x) [y] {z} ... "
    "!!! ?! $5 €10 100% https://example.org/a?b=c&d=e &amp; &lt;b&gt; &amp;amp; &#233; &#x1F600; &eacute; &nbsp; AT&T "
    "<b>bold</b> café cafe\u0301 naïve Ångström STRASSE straße İstanbul ΟΔΟΣ привет Ёлка 日本語の写真 猫 한국어 שלום مرحبا "
    "हिन्दी ไทย ﬁne ﬂow ＷＩＤＥ ｶﾀｶﾅ 😀 👩‍👩‍👧 🇩🇪 ❤️ cafÃ© â€™s Ã¼ber â€œx â€” © ™ ° — – … \t \n \r\n \u00a0 \u2003 \u3000 "
    "\u200b \ufeff \x07 \x1b[31m supercalifragilisticexpialidocious aaaaaaaaaaaaaaaa trending artstation 8k f/1.8 'S 'tis"
).split(" ")


def record_tokens() -> None:
    """Made-up captions: words in many scripts, with markup and damage, and random letters."""
    draw = random.Random(0)
    blocks = [(0x21, 0x7E), (0x391, 0x3A1), (0x410, 0x44F), (0x3041, 0x3096), (0x4E00, 0x9FA5), (0x1F600, 0x1F64F)]

    def word() -> str:
        if draw.random() < 0.8:
            return draw.choice(WORDS)
        block = draw.choice(blocks)
        return "".join(chr(draw.randint(*block)) for _ in range(draw.randint(1, 5)))

    captions = [" ".join(word() for _ in range(draw.randint(1, 5))) for _ in range(3000)] + [" ".join(WORDS[:30] * 3)]
    path = ROOT / "dalle2/text/testdata/clip_tokens.jsonl"
    path.parent.mkdir(exist_ok=True)
    rows = (
        [text, ids[1 : ids.index(TOKENIZER.eot_token_id)]]
        for text, ids in zip(captions, TOKENIZER(captions).tolist(), strict=True)
    )
    path.write_text("".join(json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows))


def normalized(pictures: torch.Tensor, mean: Any = open_clip.OPENAI_DATASET_MEAN) -> torch.Tensor:
    return (pictures - torch.tensor(mean)[:, None, None]) / torch.tensor(open_clip.OPENAI_DATASET_STD)[:, None, None]


def record_training(name: str, quick_gelu: bool) -> None:
    model = open_clip.CLIP(**MODEL, quick_gelu=quick_gelu)
    set_weights(model)
    tokens = TOKENIZER(CAPTIONS, 9)
    image, text, scale = model(normalized(pattern("image", [4, 3, SIZE, SIZE]).abs()), tokens)
    loss = open_clip.ClipLoss()(image, text, scale)
    loss.backward()
    names, gradients = gradient_digests(model.named_parameters())
    with mock.patch.dict("sys.modules", clip=mock.Mock(load=lambda _: (model, mock.MagicMock()))):
        encodings = OpenAIClipAdapter().embed_text(tokens).text_encodings
    tensors = {"tokens": tokens, "image_embed": image, "text_embed": text, "text_encodings": encodings, "loss": loss}
    metadata = {"config": textproto(CONFIG | {"quick_gelu": quick_gelu}), "parameters": " ".join(names)}
    save(f"dalle2/model/clip/testdata/{name}.safetensors", tensors | {"gradients": gradients}, metadata)


def record_folder(name: str, model: torch.nn.Module, files: dict[str, Any], embeds: list[torch.Tensor]) -> None:
    """The weights are a function of their names, so the test writes the folder from their shapes."""
    shapes = {key: list(value.shape) for key, value in model.named_parameters()}
    image, text = (torch.nn.functional.normalize(embed) for embed in embeds)
    metadata = {"config": "", "folder": json.dumps({"files": files, "shapes": shapes, "captions": CAPTIONS})}
    save(f"dalle2/tests/testdata/clip/{name}.safetensors", {"image_embed": image, "text_embed": text}, metadata)


def record_folders() -> None:
    folder = ROOT / "dalle2/tests/testdata/clip"
    folder.mkdir(exist_ok=True)
    pictures = []
    for i, shape in enumerate([(12, 12), (17, 23), (21, 14), (7, 9)]):
        pictures.append(Image.fromarray((pattern(f"picture{i}", [*shape, 3]).abs() * 255).byte().numpy()))
        pictures[-1].save(folder / f"{i}.png")
    mean = [0.5, 0.4, 0.3]
    pixels = torch.stack(
        [open_clip.image_transform(SIZE, is_train=False, mean=tuple(mean))(picture) for picture in pictures]
    )
    tokens = TOKENIZER(CAPTIONS, 9)

    model = open_clip.CLIP(**MODEL)
    set_weights(model)
    files = {"open_clip_config.json": {"model_cfg": MODEL, "preprocess_cfg": {"mean": mean}}}
    record_folder("open_clip", model, files, [model.encode_image(pixels), model.encode_text(tokens)])

    tower = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 14}
    config = transformers.CLIPConfig(
        text_config=tower | {"hidden_size": 6, "max_position_embeddings": 9},
        vision_config=tower | {"hidden_size": 8, "image_size": SIZE, "patch_size": 6},
        projection_dim=10,
    )
    other = transformers.CLIPModel(config)
    set_weights(other)
    output = other(input_ids=tokens, pixel_values=pixels)
    configs = {"config.json": json.loads(config.to_json_string()), "preprocessor_config.json": {"image_mean": mean}}
    record_folder("transformers", other, configs, [output.image_embeds, output.text_embeds])


if __name__ == "__main__":
    record_tokens()
    record_training("gelu", quick_gelu=False)
    record_training("quick_gelu", quick_gelu=True)
    record_folders()
