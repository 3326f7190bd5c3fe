"""Prints the C++ source of dalle2/assets/assets.h, from the environment of third_party/conda/assets.lock."""

import gzip
import html.entities
import sys
from pathlib import Path

CLIP_MERGES = 48894  # The file has more, which CLIP does not use.


def definition(name: str, data: bytes) -> str:
    text = "".join(f"\\{byte:03o}" for byte in data)
    return f'std::string_view dalle2::{name}() {{ return {{"{text}", {len(data)}}}; }}'


def main(prefix: Path, follower: Path) -> None:
    (vocabulary,) = prefix.rglob("bpe_simple_vocab_16e6.txt.gz")
    merges = gzip.decompress(vocabulary.read_bytes()).split(b"\n")[1 : 1 + CLIP_MERGES]
    entities = "".join(f"{name}\0{text}\0" for name, text in sorted(html.entities.html5.items()))
    print('#include "dalle2/assets/assets.h"')
    print(definition("ClipMerges", b"\n".join(merges)))
    print(definition("HtmlEntities", entities.encode()))
    print(definition("LabelFont", (prefix / "fonts/DejaVuSans.ttf").read_bytes()))
    for net in "alex", "vgg", "squeeze":
        (file,) = prefix.rglob(f"lpips_models/{net}.pth")
        print(definition(f"LpipsOf{net.title()}", file.read_bytes()))
    print(definition("WandbScript", follower.read_bytes()))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
