"""Writes the samples of dalle2/tests/filter_test.cc as pyarrow stores them, with float32s, bools and nulls."""

import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FILE = Path(__file__).resolve().parent.parent.parent / "dalle2/tests/testdata/scored.parquet"
SAMPLES = range(120)


def png(i: int) -> bytes:
    out = io.BytesIO()
    Image.new("RGB", (4 + i % 5 * 2, 4 + i % 3 * 4), (i, i, i)).save(out, "PNG")
    return out.getvalue()


if __name__ == "__main__":
    columns = {
        "png": pa.array([png(i) for i in SAMPLES]),
        "caption": pa.array([f"image {i}" for i in SAMPLES]),
        "score": pa.array([i % 10 / 10 if i % 7 else None for i in SAMPLES], pa.float32()),
        "number": pa.array(SAMPLES, pa.int16()),
        "hash": pa.array([2**32 - 1 - i for i in SAMPLES], pa.uint32()),
        "even": pa.array([i % 2 == 0 for i in SAMPLES]),
    }
    pq.write_table(pa.table(columns), FILE, row_group_size=25)
