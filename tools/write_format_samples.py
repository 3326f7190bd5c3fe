"""Writes dalle2/io/testdata with NumPy, Pillow and tarfile, so that our readers are tested on others' files.

Run it as: tools/python tools/write_format_samples.py
"""

import collections
import gzip
import io
import json
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

FOLDER = Path(__file__).resolve().parent.parent / "dalle2" / "io" / "testdata"


def write_arrays() -> None:
    values = np.arange(12).reshape(4, 3) / 4 - 1
    for name in ("float16", "float32", "float64", "int64"):
        np.save(FOLDER / f"{name}.npy", values.astype(name))
    np.save(FOLDER / "fortran.npy", np.asfortranarray(values))
    np.save(FOLDER / "fortran_3d.npy", np.asfortranarray(values.reshape(2, 2, 3)))


def write_pictures() -> None:
    """Each is 32x16: orange on the left, and blue or transparent on the right."""
    picture = Image.new("RGB", (32, 16), (240, 120, 20))
    picture.paste((20, 60, 200), (16, 0, 32, 16))
    picture.save(FOLDER / "baseline.jpg", quality=95)
    picture.save(FOLDER / "progressive.jpg", quality=95, progressive=True)
    picture.convert("CMYK").save(FOLDER / "cmyk.jpg", quality=95)
    picture.convert("L").save(FOLDER / "grey.jpg", quality=95)
    picture.quantize(2).save(FOLDER / "palette.png")
    picture.save(FOLDER / "lossless.webp", lossless=True)
    picture.save(FOLDER / "rgb.bmp")
    picture.quantize(2).save(FOLDER / "palette.bmp")
    Image.fromarray(np.asarray(picture.convert("L"), np.uint16) * 257).save(FOLDER / "grey16.png")
    picture.save(FOLDER / "lzw.tiff", compression="tiff_lzw")
    picture.transpose(Image.Transpose.ROTATE_90).save(FOLDER / "turned.tiff", tiffinfo={0x0112: 6})
    picture.quantize(2).save(FOLDER / "animated.gif", save_all=True, append_images=[ImageOps.mirror(picture)])
    # ImageMagick stores EXIF as text.
    exif, notes = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 3
    notes.add_text("Raw profile type exif", f"\nexif\n{len(exif.tobytes()):8d}\n{exif.tobytes().hex()}\n", zip=True)
    picture.rotate(180).save(FOLDER / "exif_in_text.png", pnginfo=notes)
    picture.putalpha(255)
    picture.paste((0, 0, 0, 0), (16, 0, 32, 16))
    picture.save(FOLDER / "transparent.png")
    picture.save(FOLDER / "transparent.tiff", compression="tiff_deflate")
    Image.new("LA", picture.size, (100, 128)).save(FOLDER / "grey_and_alpha.tiff")
    picture.save(FOLDER / "transparent.gif")
    picture.quantize(2).save(FOLDER / "transparent_palette.png")
    picture.save(FOLDER / "transparent.webp", lossless=True)


def write_turned() -> None:
    """A smooth picture with each EXIF orientation, and what Pillow shows for it."""
    y, x = np.mgrid[:40, :56]
    picture = Image.fromarray(np.stack([x * 4, y * 6, 250 - 2 * (x + y)], axis=2).astype(np.uint8))
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        picture.save(FOLDER / f"turned{orientation}.jpg", quality=95, exif=exif, subsampling=0)
        with Image.open(FOLDER / f"turned{orientation}.jpg") as stored:
            ImageOps.exif_transpose(stored).save(FOLDER / f"upright{orientation}.png")


def write_seeds() -> None:
    """For the fuzzers to start from."""
    value = collections.OrderedDict(a=["text", 1.5, (-2, 2**40, None), {3}], b=Path("a"))
    for protocol in (2, 5):
        (FOLDER / f"protocol{protocol}.pickle").write_bytes(pickle.dumps(value, protocol))
    header = json.dumps({"__metadata__": {"a": "b"}, "x": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]}})
    (FOLDER / "small.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(8))


def write_tars() -> None:
    (FOLDER / "caption.gz").write_bytes(gzip.compress(b"picture 0", mtime=0))
    for name, flavour in (("gnu", tarfile.GNU_FORMAT), ("pax", tarfile.PAX_FORMAT)):
        out = io.BytesIO()
        with tarfile.open(fileobj=out, mode="w", format=flavour) as archive:
            folder = tarfile.TarInfo("folder")
            folder.type = tarfile.DIRTYPE
            archive.addfile(folder)
            for member, data in (("folder/" + "long" * 40 + ".txt", b"first"), ("café.txt", b"second")):
                info = tarfile.TarInfo(member)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
        (FOLDER / f"{name}.tar").write_bytes(out.getvalue())
        (FOLDER / f"{name}_gzip.tar").write_bytes(gzip.compress(out.getvalue(), mtime=0))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    write_arrays()
    write_pictures()
    write_turned()
    write_tars()
    write_seeds()
