"""Runs `inspect` on a folder of PNG files, and checks its count, each skip and its memory against Pillow's view.

ci/real_data runs it as: tools/python tools/check_clipart.py FOLDER
"""

import json
import resource
import subprocess
import sys
from pathlib import Path

from PIL import Image

INSPECT = Path(__file__).resolve().parent.parent / "bazel-bin/dalle2/inspect"
MOST_PIXELS = 100_000_000


def main(folder: Path) -> None:
    command = [str(INSPECT), "--json", f"data.url={folder}", "data.image_size=256"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    Image.MAX_IMAGE_PIXELS = None
    files = sorted(folder.rglob("*.png"))
    too_large = set()
    for path in files:
        with Image.open(path) as picture:
            if picture.width * picture.height > MOST_PIXELS:
                too_large.add(str(path))
    assert list(report["skipped"]) == ["oversized pictures"], report["skipped_names"]
    assert {line.split(": ")[0] for line in report["skipped_names"]["oversized pictures"]} == too_large
    assert report["samples"] == len(files) - len(too_large), (report["samples"], len(files))
    assert peak_mib < 1024, peak_mib
    print(f"{report['samples']} pictures, {len(too_large)} of over 100 megapixels skipped, {peak_mib:.0f} MiB at most.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
