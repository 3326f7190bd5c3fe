"""The `dalle2` command. This package has no Python API: it finds PyTorch's libraries and starts a C++ program."""
