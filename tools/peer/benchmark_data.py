"""Times our loader. Run it as tools/benchmark_data.

shards: interleaved with dalle2-pytorch's, on 256 px JPEGs with embeddings, cropped at random to 64 px. Each side is
        pinned to its cores, and the time to the first batch is left out.
folder: a folder of 100,000 files against one of 7 million. They are hard links, half pictures and half captions.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from benchmark import ALLOCATOR, ROOT, processor, spread
from PIL import Image
from shards import write_shards

BATCH = 64
CROP = "data.random_crop={min_scale: 0.75 min_ratio: 1 max_ratio: 1}"


def run(command: list[str], threads: int) -> tuple[str, float]:
    """The command's output, and its peak resident memory in MiB."""
    variables = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, env=variables, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status != 0:
            sys.exit(f"{command[0]} failed:\n{errors.read()}")
        return output.read(), usage.ru_maxrss / 1024


def picture(random: np.random.Generator) -> bytes:
    """About 19.5 kB."""
    out = io.BytesIO()
    Image.fromarray(random.integers(0, 256, (40, 40, 3), np.uint8)).resize((256, 256)).save(out, "JPEG", quality=84)
    return out.getvalue()


def run_original(folder: Path, workers: int, batches: int) -> None:
    sys.modules["clip"] = mock.Mock()  # Only the prior's loader needs it, and it does not import with a new setuptools.
    from dalle2_pytorch.dataloaders import create_image_embedding_dataloader
    from torchvision import transforms

    crop = transforms.Compose([transforms.RandomResizedCrop(64, (0.75, 1), (1, 1)), transforms.ToTensor()])
    urls = [str(path) for path in sorted(folder.glob("*.tar"))]
    loader = iter(
        create_image_embedding_dataloader(
            urls,
            workers,
            BATCH,
            img_embeddings_url=f"{folder}/emb",
            index_width=4,
            img_preproc=crop,
            resample_shards=True,
            shuffle_shards=False,
        )
    )
    next(loader)
    start = time.perf_counter()
    for _ in range(batches):
        next(loader)
    print(BATCH * batches / (time.perf_counter() - start))


def measure_ours(folder: Path, cores: list[int], batches: int, *overrides: str) -> tuple[dict[str, float], float]:
    command = [
        "taskset",
        "-c",
        ",".join(map(str, cores)),
        f"{ROOT}/bazel-bin/dalle2/inspect",
        "--json",
        f"--batches={batches}",
    ]
    output, peak_mib = run(
        [*command, f"data.url={folder}", "data.image_size=64", f"data.threads={len(cores)}", CROP, *overrides], 1
    )
    return json.loads(output), peak_mib


def shards(folder: Path, rounds: int) -> None:
    random = np.random.default_rng(0)
    pictures = [picture(random) for _ in range(8000)]
    write_shards(folder, pictures, random.normal(size=(8000, 512)), shard_rows=1000)
    (folder / "emb").mkdir()
    for path in folder.glob("*.npy"):
        path.rename(folder / "emb" / path.name)
    print(f"JPEGs of {statistics.mean(map(len, pictures)) / 1000:.1f} kB, on {processor()}")
    cores = sorted(os.sched_getaffinity(0))[:2]
    options = [f"data.image_embeddings_url={folder}/emb", "data.splits={train: 1 val: 0 test: 0}"]
    original = ["taskset", "-c", str(cores[0]), sys.executable, "-B", __file__, "original", f"--folder={folder}"]
    ratios, scaling = [], []
    for number in range(rounds):
        theirs = float(run(original, 1)[0])
        one, two = (measure_ours(folder, cores[:count], 1000 * count, *options)[0]["samples_per_s"] for count in (1, 2))
        print(
            f"round {number + 1}  dalle2-pytorch {theirs:.0f}  dalle2 {one:.0f}, "
            f"and on two cores {two:.0f} pictures a second"
        )
        ratios.append(one / theirs)
        scaling.append(two / one)
    print(f"on one core, ours over theirs:  {spread(ratios)}")
    print(f"two cores over one:             {spread(scaling)}")


def link_files(folder: Path, count: int) -> None:
    folder.mkdir()
    random = np.random.default_rng(0)
    root = os.open(folder, os.O_RDONLY)
    for i in range(count // 2):
        first = i - i % 50000  # A file can have only so many names.
        for extension in ("jpg", "txt"):
            if i == first:
                (folder / f"{i:09d}.{extension}").write_bytes(picture(random) if extension == "jpg" else b"a caption")
            else:
                os.link(f"{first:09d}.{extension}", f"{i:09d}.{extension}", src_dir_fd=root, dst_dir_fd=root)
    os.close(root)


def folders(scratch: Path, rounds: int, largest: int) -> None:
    sizes = (100_000, largest)
    for size in sizes:
        link_files(scratch / str(size), size)
    time.sleep(2)  # A folder that has only just changed is not trusted to stay so.
    cores = sorted(os.sched_getaffinity(0))[:2]
    speeds: list[float] = []
    for number in range(rounds + 1):
        (small, small_mib), (large, large_mib) = (
            measure_ours(scratch / str(size), cores, 300, f"data.index_dir={scratch}/indexes") for size in sizes
        )
        print(
            f"{'first' if number == 0 else 'later'} start: {large['first_batch_s']:.1f} s to the first batch,",
            f"{(large_mib - small_mib) * 2**20 / (sizes[1] - sizes[0]):.0f} bytes of peak memory a file,",
            f"{small['samples_per_s']:.0f} and {large['samples_per_s']:.0f} pictures a second",
        )
        speeds.append(large["samples_per_s"] / small["samples_per_s"])
    print(f"speed at {sizes[1]:,} files over that at {sizes[0]:,}: {spread(speeds[1:])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["shards", "folder", "original"], metavar="shards|folder")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--files", type=int, default=7_000_000, help="in the large folder")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case == "original":
        run_original(options.folder, workers=1, batches=200)
        return
    with tempfile.TemporaryDirectory() as scratch:
        if options.case == "shards":
            shards(Path(scratch), options.rounds)
        else:
            folders(Path(scratch), options.rounds, options.files)


if __name__ == "__main__":
    main()
