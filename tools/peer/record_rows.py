"""Writes a folder of embeddings as clip-retrieval lays it out, with NumPy and pyarrow, for the tests of its reader.

Run it as: tools/peer/python tools/peer/record_rows.py
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from recording import ROOT

FOLDER = ROOT / "dalle2/tests/testdata/rows"

if __name__ == "__main__":
    for kind in ("img_emb", "text_emb", "metadata"):
        (FOLDER / kind).mkdir(parents=True, exist_ok=True)
    # As text, 10 would come before 2.
    for number, rows, dtype, codec in ((2, range(40), "f2", "snappy"), (10, range(40, 300), "f4", "zstd")):
        np.save(FOLDER / f"img_emb/img_emb_{number}.npy", np.array([[i, 1, 0, 0] for i in rows], dtype))
        np.save(FOLDER / f"text_emb/text_emb_{number}.npy", np.array([[0, 0, 1, i] for i in rows], dtype))
        columns = {
            "image_path": [f"{i:09d}" for i in rows],
            "caption": [None if i == 21 else f"café {i}" for i in rows],
        }
        path = FOLDER / f"metadata/metadata_{number}.parquet"
        pq.write_table(pa.table(columns), path, row_group_size=37, compression=codec)
