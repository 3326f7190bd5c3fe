workspace(name = "dalle2")

load("//containers:efa.bzl", "efa_folder")
load("//third_party/conda:repositories.bzl", "conda_repositories")
load("//third_party/pypi:torch_wheel.bzl", "torch_wheel")

conda_repositories()

torch_wheel(name = "torch_wheel")

efa_folder(name = "efa")

register_toolchains("//tools/build:toolchain")
