"""Has img2dataset download 300 pictures from a web server on loopback. Every tenth is missing or a web page.

ci/real_data runs it as: tools/peer/python tools/peer/run_img2dataset.py PACKAGES OUT FORMAT
"""

import functools
import http.server
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

COLOURS = ["red", "green", "blue", "yellow", "purple", "white", "orange"]


def main(packages: str, out: str, output_format: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch)
        for i in range(300):
            if i % 10 != 9:
                Image.new("RGB", (80 + i, 100), COLOURS[i % 7]).save(site / f"{i}", ["JPEG", "PNG", "WEBP"][i % 3])
            elif i % 20 == 9:
                (site / f"{i}").write_text("<html>Gone</html>")
        # It would log to Weights & Biases only if it were asked to.
        (site / "wandb.py").touch()
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=scratch)
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            urls = [f"http://127.0.0.1:{server.server_port}/{i}" for i in range(300)]
            captions = [f"something {COLOURS[i % 7]}" if i else None for i in range(300)]
            pq.write_table(pa.table({"url": urls, "caption": captions}), site / "list.parquet")
            flags = {"url_list": site / "list.parquet", "input_format": "parquet", "caption_col": "caption"}
            flags |= {
                "output_folder": out,
                "output_format": output_format,
                "number_sample_per_shard": "100",
                "thread_count": "4",
            }
            variables = {"PYTHONPATH": f"{packages}:{site}", "NO_ALBUMENTATIONS_UPDATE": "1", "no_proxy": "127.0.0.1"}
            command = [
                sys.executable,
                "-B",
                "-m",
                "img2dataset.main",
                *(f"--{key}={value}" for key, value in flags.items()),
            ]
            subprocess.run(command, env=os.environ | variables, check=True)
            server.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
