"""Makes the pictures and the frozen networks that configs name as $NAME, each when it is first needed."""

import shutil
import string
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path

from smoke import tiny_encoders
from smoke.families import COMMON, DECODER, VAE, Family

# dalle_256px's grid and vocabulary, from a VAE that takes next to no memory.
_WIDE_VAE = "vae.discrete={num_tokens: 8192 codebook_dim: 8 hidden_dim: 8 num_layers: 3}"
_ONE_STEP = ("train.steps=1", "train.global_batch_size=1", "validation.samples=0", "grid.pictures=0")


def pictures_in(shards: Path) -> Iterator[tuple[str, bytes]]:
    """Each picture's extension and bytes."""
    for shard in sorted(shards.glob("*.tar*")):
        with tarfile.open(shard) as archive:
            for member in archive:
                extension = Path(member.name).suffix
                if extension in (".jpg", ".png") and (file := archive.extractfile(member)):
                    yield extension, file.read()


class Inputs:
    def __init__(self, folder: Path, pictures: Path | None, train_on_cpu: Callable[..., object]) -> None:
        """Without a folder of shards as `pictures`, the program's built-in shapes stand in for them."""
        self._folder = folder
        self._pictures = pictures
        self._train_on_cpu = train_on_cpu
        self._made: dict[str, Path] = {}
        self._makers: dict[str, Callable[[Path], Path]] = {
            "pictures": self._write_pictures,
            "picture": self._write_one_picture,
            "clip": lambda path: tiny_encoders.write_clip(path, width=32, context_length=16),
            "wide_clip": lambda path: tiny_encoders.write_clip(path, width=768, context_length=77),
            "t5": lambda path: tiny_encoders.write_t5(path, width=32),
            "wide_t5": lambda path: tiny_encoders.write_t5(path, width=1024),
            "vae": lambda path: self._train(path, VAE),
            "wide_vae": lambda path: self._train(path, VAE, _WIDE_VAE, "data.image_size=256"),
            "tokenizer": tiny_encoders.write_tokenizer,
            "dinov2": tiny_encoders.write_dinov2,
            "alexnet": tiny_encoders.write_alexnet,
            "inception": tiny_encoders.write_inception,
        }
        folder.mkdir()

    def path(self, name: str) -> Path:
        if name not in self._made:
            # An earlier attempt may have run out of time.
            shutil.rmtree(self._folder / name, ignore_errors=True)
            self._made[name] = self._makers[name](self._folder / name)
        return self._made[name]

    def fill(self, text: str) -> str:
        """Replaces each $NAME by its path."""
        template = string.Template(text)
        names = [name for name in template.get_identifiers() if name in self._makers]
        return template.safe_substitute({name: self.path(name) for name in names})

    def config_flag(self, family: Family, common: str = COMMON) -> str:
        file = self._folder / f"{family.name.replace(' ', '_')}.textproto"
        file.write_text(self.fill(common + family.model))
        return f"--config={file}"

    def _train(self, folder: Path, family: Family, *overrides: str, common: str = COMMON) -> Path:
        self._train_on_cpu(self.config_flag(family, common), f"--output_dir={folder}", *_ONE_STEP, *overrides)
        return folder

    def _write_pictures(self, folder: Path) -> Path:
        if self._pictures:
            # A container sees the work folder, but perhaps not the pictures' own.
            return Path(shutil.copytree(self._pictures, folder))
        return self._train(folder, DECODER, common=COMMON.replace("$pictures", "builtin:shapes")) / "data"

    def _write_one_picture(self, path: Path) -> Path:
        extension, data = next(pictures_in(self.path("pictures")))
        path.with_suffix(extension).write_bytes(data)
        return path.with_suffix(extension)
