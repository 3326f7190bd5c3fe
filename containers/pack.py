"""The steps of //containers:image and //containers:tarball. containers/package.bzl runs them."""

import argparse
import gzip
import hashlib
import shutil
from compression import zstd
from pathlib import Path
from typing import Any

import archive
import contents
import metadata

OCI = "application/vnd.oci.image"
Options = argparse.Namespace


def environments(options: Options) -> contents.Environments:
    return contents.Environments(options.libraries, options.runtime, options.assets, options.cuda_compat)


def variant(options: Options) -> str:
    return "cuda" if options.cuda_compat else "cpu"


def write_needed(options: Options) -> None:
    """Only this short list, and not the programs, decides the library layers. So a code change leaves them alone."""
    names = {name for path in options.inputs for name in contents.needed(path)}
    our_own = {path.name for path in options.inputs}
    options.out.write_text("\n".join(sorted(names - our_own)))


def program_layer(options: Options) -> contents.Tree:
    tree: contents.Tree = {}
    for pair in options.install:
        name, _, path = pair.partition("=")
        tree[name] = Path(path).read_bytes() if name.startswith("share/") else contents.File(Path(path))
    source = metadata.Source.from_status(options.status)
    packages = contents.packages(environments(options))
    return tree | {"share/sbom.spdx.json": metadata.bill_of_materials(source, variant(options), packages)}


def layer_tree(options: Options, root: str) -> contents.Tree:
    if options.name == "system":
        return contents.system_layer(options.runtime)
    if options.name == "program":
        return contents.under(root, program_layer(options))
    if options.name == "compat":
        return contents.under(root, contents.compat_layer(options.cuda_compat))
    if options.name == "efa":
        tree = contents.copy_of(options.efa)
        if not any("libnccl-net" in name for name in tree):
            raise SystemExit(f"DALLE2_EFA_DIR is {options.efa}, which holds no libnccl-net*.so. Name /opt/amazon.")
        return contents.under(f"{root}/efa", tree)
    names = options.inputs[0].read_text().split()
    return contents.under(root, contents.library_layer(options.name, names, environments(options)))


def write_layer(options: Options) -> None:
    """Writes a gzipped layer, and beside it the digest of what is inside."""
    digest = hashlib.sha256()
    with options.out.open("wb") as file, gzip.GzipFile("", "wb", 1, file, mtime=0) as out:
        for chunk in archive.members(layer_tree(options, contents.INSTALLATION)):
            out.write(chunk)
            digest.update(chunk)
        out.write(archive.END)
        digest.update(archive.END)
    Path(f"{options.out}.digest").write_text(f"sha256:{digest.hexdigest()}")


def write_frame(options: Options) -> None:
    """A layer's part of the tarball. Zstandard frames can be joined as they are."""
    with zstd.open(options.out, "wb", level=3) as out:
        for chunk in archive.members(layer_tree(options, "dalle2")):
            out.write(chunk)


def write_tarball(options: Options) -> None:
    with options.out.open("wb") as out:
        for path in options.inputs:
            with path.open("rb") as frame:
                shutil.copyfileobj(frame, out)
        out.write(zstd.compress(archive.END))


def write_image(options: Options) -> None:
    """An OCI archive that also has Docker's manifest.json, so that Docker, podman and Apptainer all load it."""
    blobs: dict[str, bytes | Path] = {}

    def add(kind: str, blob: bytes | Path) -> dict[str, Any]:
        if isinstance(blob, bytes):
            digest, size = hashlib.sha256(blob).hexdigest(), len(blob)
        else:
            with blob.open("rb") as file:
                digest, size = hashlib.file_digest(file, "sha256").hexdigest(), blob.stat().st_size
        blobs[f"blobs/sha256/{digest}"] = blob
        return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": size}

    source = metadata.Source.from_status(options.status)
    digests = {path.name.split(".")[0]: Path(f"{path}.digest").read_text() for path in options.inputs}
    packages = contents.packages(environments(options))
    config = add("config.v1+json", metadata.image_config(source, variant(options), packages, digests))
    layers = [add("layer.v1.tar+gzip", path) for path in options.inputs]
    config_name, *layer_names = blobs
    tag = f"dalle2:{variant(options)}"
    manifest = {"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json", "config": config, "layers": layers}
    names = {"org.opencontainers.image.ref.name": tag, "io.containerd.image.name": f"docker.io/library/{tag}"}
    listed = add("manifest.v1+json", metadata.encode(manifest))
    listed["annotations"] = names
    files: dict[str, bytes | Path] = {
        "oci-layout": metadata.encode({"imageLayoutVersion": "1.0.0"}),
        "index.json": metadata.encode({"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": [listed]}),
        "manifest.json": metadata.encode([{"Config": config_name, "RepoTags": [tag], "Layers": layer_names}]),
    }
    with options.out.open("wb") as out:
        out.write(archive.header("blobs", contents.Folder()) + archive.header("blobs/sha256", contents.Folder()))
        for name, blob in (files | blobs).items():
            data = blob if isinstance(blob, bytes) else blob.read_bytes()
            out.writelines([archive.header(name, b"", len(data)), data, archive.padding(len(data))])
        out.write(archive.END)
    options.out.with_suffix(".digest").write_text(listed["digest"] + "\n")


STEPS = {
    "needed": write_needed,
    "layer": write_layer,
    "frame": write_frame,
    "image": write_image,
    "tarball": write_tarball,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=STEPS)
    parser.add_argument("inputs", type=Path, nargs="*")
    for flag in ("--out", "--libraries", "--runtime", "--assets", "--cuda_compat", "--efa", "--status"):
        parser.add_argument(flag, type=Path)
    parser.add_argument("--name")
    parser.add_argument("--install", action="append", default=[], metavar="NAME=FILE")
    arguments = parser.parse_intermixed_args()
    STEPS[arguments.step](arguments)
