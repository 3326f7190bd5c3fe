"""Provides what is tested: a packed folder's wheel and peer, or in a checkout the CUDA tarball and the pinned peer."""

import subprocess
import sys
import zipfile
from pathlib import Path

from smoke.commands import ROOT

# ci/gpu_pack writes these. A checkout does not have them.
PACKED = ROOT / "packed"
PICTURES = PACKED / "pictures"
PEER_ARCHIVE = PACKED / "peer.zip"


def install_wheel(python: str, wheel: Path, folder: Path) -> list[str]:
    """Leaves that Python's own packages as they are. Returns the command that stands for `dalle2`."""
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]
    subprocess.run(
        [*pip, "--no-index", "--no-deps", "--root-user-action=ignore", "--target", folder, wheel], check=True
    )
    return ["env", f"PYTHONPATH={folder}", python, str(folder / "bin/dalle2")]


def default_dalle2(work: Path) -> list[str]:
    if PACKED.exists():
        (wheel,) = PACKED.glob("*.whl")
        return install_wheel(sys.executable, wheel, work / "site")
    subprocess.run(["tools/bazel", "build", "--config=cuda", "//containers:tarball"], cwd=ROOT, check=True)
    subprocess.run(["tar", "--zstd", "-xf", "bazel-bin/containers/dalle2.tar.zst", "-C", work], cwd=ROOT, check=True)
    return [str(work / "dalle2/bin/dalle2")]


def unpack_peer(folder: Path) -> Path:
    with zipfile.ZipFile(PEER_ARCHIVE) as archive:
        archive.extractall(folder)
    return folder


def pinned_peer_python(on_cpu: bool) -> list[str]:
    """The first call downloads several GB. Returns no command if that fails."""
    python = ["env", f"DALLE2_PEER={'peer' if on_cpu else 'peer_cuda'}", str(ROOT / "tools/peer/python")]
    return python if subprocess.run([*python, "-c", ""], check=False).returncode == 0 else []
