"""Records `tokenizers`' BPEs, dalle-pytorch's use of CLIP's, and the T5s of `transformers`, small and real.

Run it as: tools/peer/python tools/peer/record_text.py
"""

import io
import json
from typing import Any

import originals
import sentencepiece
import torch
import transformers
from recording import ROOT, save, set_weights
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

CAPTIONS = [
    "a large red circle",
    "  Two   dogs, one cat & 1,024 birds -- it's the owner's!  ",
    "Caf\u00e9 cafe\u0301 \ufb01ne \u039f\u0394\u039f\u03a3 stra\u00dfe \uff21\u00a0b\tc\nd",
    "\u4e00\u53ea\u732b on a mat \U0001f408 snake_case $5+3",
    "the redcircle is not a small blue square " * 8,
    "",
]
CORPUS = [*CAPTIONS[:2], CAPTIONS[4], "cafe fine strasse yellow purple white green triangle cross mat 0123456789"]
LENGTH = 48


def bpes() -> dict[str, Any]:
    """The model's options, the normaliser and the pre-tokeniser of each."""
    n, p = normalizers, pre_tokenizers
    plain = [n.NFKD(), n.StripAccents(), n.Lowercase(), n.Strip(), n.Replace("&", "and"), n.Replace(Regex(" +"), " ")]
    splits = [p.WhitespaceSplit(), p.Digits(True), p.Punctuation("removed"), p.Split(Regex("r?e"), "isolated")]
    return {
        "bytes": ({}, None, p.ByteLevel()),
        "words": ({"unk_token": "[UNK]", "fuse_unk": True}, n.NFC(), p.Whitespace()),
        "bert": ({"unk_token": "[UNK]", "end_of_word_suffix": "</w>"}, n.BertNormalizer(), p.BertPreTokenizer()),
        "sequences": ({"continuing_subword_prefix": "##"}, n.Sequence(plain), p.Sequence(splits)),
    }


def record_bpes() -> None:
    folder = ROOT / "dalle2/text/testdata"
    wrappers = originals.dalle_tokenizer
    expected = {"captions": CAPTIONS, "clip": wrappers.tokenizer.tokenize(CAPTIONS, LENGTH, True).tolist()}
    for name, (options, normalizer, splitter) in bpes().items():
        tokenizer = Tokenizer(models.BPE(**options))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
        affixes = {key: value for key, value in options.items() if key.endswith("fix")}
        alphabet = pre_tokenizers.ByteLevel.alphabet() if name == "bytes" else []
        common = {"special_tokens": ["[PAD]", "[UNK]"], "initial_alphabet": alphabet, "show_progress": False}
        tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=len(alphabet) + 120, **common | affixes))
        tokenizer.add_tokens(["redcircle"])
        tokenizer.save(str(folder / f"{name}.json"), pretty=False)
        expected[name] = wrappers.HugTokenizer(folder / f"{name}.json").tokenize(CAPTIONS, LENGTH, True).tolist()
    (folder / "bpe_tokens.json").write_text(json.dumps(expected) + "\n")


def encode(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model.eval()(tokens, tokens != 0).last_hidden_state * (tokens != 0)[..., None]


def record_small_t5s() -> None:
    for name, kind in ("original", "relu"), ("v1_1", "gated-gelu"):
        sizes = {"vocab_size": 50, "d_model": 8, "d_kv": 3, "d_ff": 10, "num_layers": 2, "num_heads": 2}
        model = transformers.T5EncoderModel(transformers.T5Config(feed_forward_proj=kind, **sizes))
        set_weights(model)
        tokens = torch.arange(300).view(2, 150) * 7 % 49 + 1
        tokens[0, 9:] = 0
        tensors = {"tokens": tokens, "encodings": encode(model, tokens)}
        save(f"dalle2/model/t5/testdata/{name}.safetensors", tensors, {"config": ""})
    pieces = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    options = {"vocab_size": 50, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=pieces, **ids | options)
    (ROOT / "dalle2/tests/testdata/spiece.model").write_bytes(pieces.getvalue())


def record_real_t5s() -> None:
    """Every 16th dimension of each token."""
    for name in "google-t5/t5-small", "google/flan-t5-small":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokens = tokenizer(CAPTIONS, padding="max_length", max_length=LENGTH, truncation=True, return_tensors="pt")
        encodings = encode(transformers.T5EncoderModel.from_pretrained(name, use_kernels=False), tokens.input_ids)
        tensors = {"tokens": tokens.input_ids, "encodings": encodings[..., ::16]}
        metadata = {"config": "", "captions": json.dumps(CAPTIONS)}
        save(f"dalle2/tests/testdata/hub/{name.split('/')[1]}.safetensors", tensors, metadata)


if __name__ == "__main__":
    record_bpes()
    record_small_t5s()
    record_real_t5s()
