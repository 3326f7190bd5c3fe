workspace(name = "dalle2")

load("//containers:efa.bzl", "efa_folder")
load("//third_party/conda:repositories.bzl", "conda_repositories")

conda_repositories()

efa_folder(name = "efa")

register_toolchains("//tools/build:toolchain")
