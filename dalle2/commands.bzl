"""The commands. Each is //dalle2:NAME in a checkout, and `dalle2 NAME` in the image and the tarball."""

COMMANDS = [
    "convert",
    "doctor",
    "embed",
    "evaluate",
    "inspect",
    "launch",
    "sample",
    "train",
]
