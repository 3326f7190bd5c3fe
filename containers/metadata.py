"""The image's configuration and labels, and the software bill of materials."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from contents import INSTALLATION

Packages = list[dict[str, str]]


@dataclass(frozen=True)
class Source:
    commit: str
    time: str  # The commit's, for the time of the build would make each build differ.

    @staticmethod
    def from_status(path: Path) -> "Source":
        """Reads what tools/workspace_status printed."""
        status = dict(line.partition(" ")[::2] for line in path.read_text().splitlines())
        time = datetime.fromtimestamp(int(status["STABLE_COMMIT_TIME"]), UTC)
        return Source(status["STABLE_COMMIT"], time.strftime("%Y-%m-%dT%H:%M:%SZ"))


def encode(document: Any) -> bytes:
    return json.dumps(document, indent=1, sort_keys=True).encode() + b"\n"


def bill_of_materials(source: Source, variant: str, packages: Packages) -> bytes:
    """SPDX 2.3."""
    unstated = {"downloadLocation": "NOASSERTION", "filesAnalyzed": False}
    entries: list[dict[str, Any]] = [{"SPDXID": "SPDXRef-dalle2", "name": "dalle2", "versionInfo": source.commit}]
    for number, package in enumerate(packages):
        url = "pkg:conda/{name}@{version}?build={build}&channel=conda-forge".format(**package)
        entry = {
            "SPDXID": f"SPDXRef-package-{number}",
            "name": package["name"],
            "versionInfo": package["version"],
            "checksums": [{"algorithm": "SHA256", "checksumValue": package["sha256"]}],
            # Not all of conda-forge's licence names are SPDX expressions.
            "licenseComments": package["license"] or "not stated",
            "externalRefs": [
                {"referenceCategory": "PACKAGE-MANAGER", "referenceType": "purl", "referenceLocator": url}
            ],
        }
        entries.append(entry)
    relations = [("SPDXRef-DOCUMENT", "DESCRIBES", "SPDXRef-dalle2")]
    relations += [("SPDXRef-dalle2", "DEPENDS_ON", entry["SPDXID"]) for entry in entries[1:]]
    return encode(
        {
            "spdxVersion": "SPDX-2.3",
            "dataLicense": "CC0-1.0",
            "SPDXID": "SPDXRef-DOCUMENT",
            "name": f"dalle2-{variant}",
            "documentNamespace": f"urn:dalle2:{variant}:{source.commit}",
            "creationInfo": {"created": source.time, "creators": ["Tool: dalle2-pack"]},
            "packages": [entry | unstated for entry in entries],
            "relationships": [
                {"spdxElementId": one, "relationshipType": kind, "relatedSpdxElement": other}
                for one, kind, other in relations
            ],
        }
    )


def image_config(source: Source, variant: str, packages: Packages, layers: dict[str, str]) -> bytes:
    """`layers` maps each layer's name to the digest of its uncompressed tar, lowest first."""
    variables = [f"PATH=/{INSTALLATION}/bin:/usr/bin"]
    if variant == "cuda":
        # These ask NVIDIA's container toolkit for the driver, and name the places where Kubernetes and Debian hosts put
        # it. Apptainer appends its own. Our libraries are found through the programs' run paths, before any of them.
        variables += ["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=compute,utility"]
        variables += ["LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/lib/x86_64-linux-gnu"]
    labels = {
        "org.opencontainers.image.title": "dalle2",
        "org.opencontainers.image.revision": source.commit,
        "org.opencontainers.image.created": source.time,
        "dalle2.variant": variant,
        "dalle2.sbom": f"/{INSTALLATION}/share/sbom.spdx.json",
        "dalle2.packages": " ".join("{name}={version}={build}".format(**package) for package in packages),
    }
    return encode(
        {
            "architecture": "amd64",
            "os": "linux",
            "created": source.time,
            "config": {
                "Entrypoint": [f"/{INSTALLATION}/bin/dalle2"],
                "Env": variables,
                "Labels": labels,
                "WorkingDir": "/work",
            },
            "rootfs": {"type": "layers", "diff_ids": list(layers.values())},
            "history": [{"created": source.time, "created_by": f"dalle2 layer: {name}"} for name in layers],
        }
    )
