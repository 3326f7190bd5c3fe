workspace(name = "dalle2")

load("//third_party/conda:repositories.bzl", "conda_repositories")

conda_repositories()

register_toolchains("//tools/build:toolchain")
