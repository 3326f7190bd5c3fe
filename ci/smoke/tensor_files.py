"""Writes made-up tensors as safetensors and .npy files, and reads both, with no NumPy."""

import array
import ast
import functools
import json
import math
import random
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

# A tensor's values repeat after this many, which makes large tensors cheap. It is prime, so that rows differ.
PERIOD = 8191


class Normal(NamedTuple):
    """A tensor of normally distributed values."""

    shape: tuple[int, ...]
    mean: float = 0
    deviation: float = 1


def weight(*shape: int, gain: float = 1) -> Normal:
    """A matrix or a filter, as [outputs, inputs, ...], that multiplies the variance of its input by `gain`."""
    return Normal(shape, deviation=math.sqrt(gain / math.prod(shape[1:])))


def near(mean: float, length: int) -> Normal:
    """A bias, or a norm's scale."""
    return Normal((length,), mean, deviation=0.05)


@functools.cache
def _period(mean: float, deviation: float, code: str) -> bytes:
    generator = random.Random(0)
    return struct.pack(f"<{PERIOD}{code}", *(generator.gauss(mean, deviation) for _ in range(PERIOD)))


def _values(name: str, tensor: Normal, code: str) -> bytes:
    """The name chooses where in the period the tensor starts. `code` is the element's type for `struct`."""
    start, count, width = zlib.crc32(name.encode()) % PERIOD, math.prod(tensor.shape), struct.calcsize(code)
    repeated = _period(tensor.mean, tensor.deviation, code) * (count // PERIOD + 2)
    return repeated[start * width : (start + count) * width]


def write_safetensors(file: Path, tensors: Mapping[str, Normal]) -> None:
    header, offset = {}, 0
    for name, tensor in tensors.items():
        end = offset + 4 * math.prod(tensor.shape)
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as out:
        out.write(struct.pack("<Q", len(text)) + text)
        out.writelines(_values(name, tensor, "f") for name, tensor in tensors.items())


def read_safetensors(file: Path) -> dict[str, "array.array[float]"]:
    """Each tensor's values. All must be float32, as they are in a checkpoint."""
    data = file.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header, body = json.loads(data[8 : 8 + length]), data[8 + length :]
    header.pop("__metadata__", None)
    return {name: array.array("f", body[slice(*entry["data_offsets"])]) for name, entry in header.items()}


def write_npy(file: Path, tensor: Normal) -> None:
    """Writes float16, as `dalle2 embed` does."""
    header = repr({"descr": "<f2", "fortran_order": False, "shape": tensor.shape}).ljust(117) + "\n"
    start = b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode()
    file.write_bytes(start + _values(file.name, tensor, "e"))


def read_npy(file: Path) -> tuple[float, ...]:
    """All the values of a float16 or float32 array, in order."""
    data = file.read_bytes()
    (length,) = struct.unpack_from("<H", data, 8)
    header = ast.literal_eval(data[10 : 10 + length].decode())
    code = {"<f2": "e", "<f4": "f"}[header["descr"]]
    return struct.unpack_from(f"<{math.prod(header['shape'])}{code}", data, 10 + length)
