"""Packs the programs and their libraries, with no container daemon and no base image."""

load("@assets//:environment.bzl", ASSETS = "PREFIX")
load("@cuda_compat//:environment.bzl", CUDA_COMPAT = "PREFIX")
load("@efa//:folder.bzl", EFA = "FOLDER", EFA_LISTING = "LISTING")
load("@libraries//:environment.bzl", LIBRARIES = "PREFIX")
load("@runtime//:environment.bzl", RUNTIME = "PREFIX")
load("@tools//:environment.bzl", TOOLS = "PREFIX")

# Those that change least come first, and the programs last: a code change moves only that layer.
_LAYERS = (
    (["compat", "cuda", "cublas", "cudnn"] if CUDA_COMPAT else []) +
    ["mkl", "torch", "libraries"] +
    (["efa"] if EFA else []) +
    ["program"]
)

def _run(ctx, step, outputs, inputs = [], flags = [], more_inputs = [], key = ""):
    arguments = ["-E", "-s", "-B", ctx.file._pack.path, step, "--out", outputs[0].path]
    arguments += ["--libraries", LIBRARIES, "--runtime", RUNTIME, "--assets", ASSETS] + (["--cuda_compat", CUDA_COMPAT] if CUDA_COMPAT else [])
    ctx.actions.run(
        executable = TOOLS + "/bin/python",
        arguments = arguments + flags + [file.path for file in inputs],
        inputs = inputs + more_inputs + ctx.files._scripts + [ctx.file._pack],
        outputs = outputs,
        env = {"INPUTS_OUTSIDE_BAZEL": key},
        # A copy of gigabytes for each build would fill the disk cache, and take as long as packing does.
        # The sandbox would hide a user's EFA folder under /tmp.
        execution_requirements = {"no-cache": "1", "no-sandbox": "1"},
        mnemonic = "Pack",
        progress_message = "Packing " + outputs[0].basename,
    )

def _package_impl(ctx):
    is_image = ctx.attr.format == "image"
    library = ctx.attr.programs[OutputGroupInfo].library.to_list()[0]
    needed = ctx.actions.declare_file(ctx.label.name + "_parts/needed.txt")
    _run(ctx, "needed", [needed], ctx.files.programs + [library, ctx.file.dispatcher])

    installed = {"bin/dalle2": ctx.file.dispatcher, "lib/" + library.basename: library}
    installed.update({"libexec/" + file.basename: file for file in ctx.files.programs})
    installed.update({"share/" + file.short_path: file for file in ctx.files.data})
    status = ["--status", ctx.info_file.path]

    parts = []
    digests = []
    for layer in (["system"] if is_image else []) + _LAYERS:
        part = ctx.actions.declare_file("%s_parts/%s.tar.%s" % (ctx.label.name, layer, "gz" if is_image else "zst"))
        digest = [ctx.actions.declare_file(part.basename + ".digest", sibling = part)] if is_image else []
        common = {"outputs": [part] + digest, "step": "layer" if is_image else "frame"}
        if layer == "program":
            flags = ["--install=%s=%s" % (name, file.path) for name, file in installed.items()]
            _run(ctx, flags = ["--name", layer] + status + flags, more_inputs = installed.values() + [ctx.info_file], **common)
        elif layer == "efa":
            _run(ctx, flags = ["--name", layer, "--efa", EFA], key = EFA_LISTING, **common)
        else:
            _run(ctx, inputs = [needed], flags = ["--name", layer], **common)
        parts.append(part)
        digests += digest

    outputs = [ctx.outputs.out] + ([ctx.actions.declare_file("image.digest")] if is_image else [])
    _run(ctx, ctx.attr.format, outputs, parts, status, digests + [ctx.info_file])
    return [DefaultInfo(files = depset(outputs))]

dalle2_package = rule(
    implementation = _package_impl,
    attrs = {
        "data": attr.label_list(allow_files = True, doc = "They go into share/, under their own paths."),
        "dispatcher": attr.label(allow_single_file = True, doc = "It becomes bin/dalle2."),
        "format": attr.string(values = ["image", "tarball"], mandatory = True),
        "out": attr.output(mandatory = True),
        "programs": attr.label(doc = "A shared_programs target. They go into libexec/, and their library into lib/."),
        "_pack": attr.label(default = ":pack.py", allow_single_file = True),
        "_scripts": attr.label_list(default = [":archive.py", ":contents.py", ":metadata.py"], allow_files = True),
    },
)
