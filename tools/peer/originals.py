"""Imports the DALL-E 1 and Imagen originals, which need help beside today's libraries and without a network."""

import importlib
import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

sys.modules["pytorch_lightning.utilities.distributed"] = importlib.import_module("pytorch_lightning.utilities")
for unused in "pkg_resources", "youtokentome", "datasets.utils.file_utils":
    sys.modules[unused] = mock.Mock()
sys.modules["torch._six"] = mock.Mock(string_classes=str)

dalle: Any = importlib.import_module("dalle_pytorch.dalle_pytorch")
dalle_vae: Any = importlib.import_module("dalle_pytorch.vae")
dalle_tokenizer: Any = importlib.import_module("dalle_pytorch.tokenizer")
openai: Any = importlib.import_module("dall_e")
taming: Any = importlib.import_module("taming.models.vqgan")

# It asks the hub for T5's width when it is imported.
with mock.patch("transformers.T5Config.from_pretrained", lambda _: SimpleNamespace(d_model=768)):
    imagen: Any = importlib.import_module("imagen_pytorch.imagen_pytorch")
    elucidated: Any = importlib.import_module("imagen_pytorch.elucidated_imagen")
    imagen_trainer: Any = importlib.import_module("imagen_pytorch.trainer")
