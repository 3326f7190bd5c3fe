"""The commands. Each is //dalle2:NAME in a checkout, and `dalle2 NAME` in the image, the tarball and the wheel."""

COMMANDS = [
    "convert",
    "doctor",
    "embed",
    "evaluate",
    "inspect",
    "launch",
    "restarts",
    "sample",
    "train",
    "verify",
]
