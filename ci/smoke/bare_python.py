"""Fails if this Python has a package that PyPI's torch, torchvision and transformers do not bring with them."""

import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

HOST_PACKAGES = ("pip", "torch", "torchvision", "transformers")
# Before Python 3.12, every new virtual environment has it.
ALSO_ALLOWED = {"setuptools"}


def main() -> None:
    # Each entry is a package and one of its extras, or no extra.
    waiting = [(name, "") for name in HOST_PACKAGES]
    required = set()
    while waiting:
        name, extra = entry = waiting.pop()
        if entry in required:
            continue
        required.add(entry)
        for requirement in map(Requirement, metadata.requires(name) or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                waiting += [(canonicalize_name(requirement.name), one) for one in ("", *requirement.extras)]
    installed: set[str] = {canonicalize_name(package.name) for package in metadata.distributions()}
    if others := installed - {name for name, _ in required} - ALSO_ALLOWED:
        sys.exit(f"{sys.executable} also has {', '.join(sorted(others))}.")


if __name__ == "__main__":
    main()
