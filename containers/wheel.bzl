"""Packs the programs as a Python wheel that runs on the libraries of PyPI's torch."""

load("@assets//:environment.bzl", ASSETS = "PREFIX")
load("@compiler//:environment.bzl", COMPILER = "PREFIX")
load("@libraries//:environment.bzl", LIBRARIES = "PREFIX")
load("@runtime//:environment.bzl", RUNTIME = "PREFIX")
load("@tools//:environment.bzl", TOOLS = "PREFIX")
load("@torch_wheel//:environment.bzl", TORCH_WHEEL = "PREFIX")

def _wheel_impl(ctx):
    if not TORCH_WHEEL:
        fail("Build %s with --config=wheel." % ctx.label)
    library = ctx.attr.programs[OutputGroupInfo].library.to_list()[0]
    installed = {"bin/dalle2": ctx.file.dispatcher, "lib/" + library.basename: library}
    installed.update({"libexec/" + file.basename: file for file in ctx.files.programs})
    installed.update({"share/" + file.short_path: file for file in ctx.files.data})
    installed.update({file.basename: file for file in ctx.files.launcher})

    # The programs use no Python API, so one wheel serves every Python 3. The toolchain's glibc is 2.28.
    out = ctx.actions.declare_file("dalle2_trainer-%s-py3-none-manylinux_2_28_x86_64.whl" % ctx.attr.version)
    arguments = ["-E", "-s", "-B", ctx.file._pack.path, "--out", out.path, "--status", ctx.info_file.path]
    arguments += ["--libraries", LIBRARIES, "--runtime", RUNTIME, "--assets", ASSETS, "--torch_wheel", TORCH_WHEEL]
    arguments += ["--strip", COMPILER + "/bin/llvm-strip"]
    arguments += ["--install=%s=%s" % (name, file.path) for name, file in installed.items()]
    ctx.actions.run(
        executable = TOOLS + "/bin/python",
        arguments = arguments,
        inputs = installed.values() + ctx.files._scripts + [ctx.file._pack, ctx.info_file],
        outputs = [out],
        # Each commit gives another wheel, and they would fill the disk cache.
        execution_requirements = {"no-cache": "1"},
        mnemonic = "Pack",
        progress_message = "Packing " + out.basename,
    )
    return [DefaultInfo(files = depset([out]))]

dalle2_wheel = rule(
    implementation = _wheel_impl,
    attrs = {
        "data": attr.label_list(allow_files = True, doc = "They go into share/, under their own paths."),
        "dispatcher": attr.label(allow_single_file = True, doc = "It becomes bin/dalle2."),
        "launcher": attr.label_list(allow_files = [".py"], doc = "The modules of the Python package."),
        "programs": attr.label(doc = "A shared_programs target. They go into libexec/, and their library into lib/."),
        "version": attr.string(mandatory = True),
        "_pack": attr.label(default = ":pack_wheel.py", allow_single_file = True),
        "_scripts": attr.label_list(
            default = [":archive.py", ":contents.py", ":icu_data.py", ":metadata.py", ":wheel_format.py"],
            allow_files = True,
        ),
    },
)
