"""Precompiles third-party headers, which cuts the compile time of a LibTorch file about sixfold."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "use_cpp_toolchain")
load(":command_line.bzl", "compile_command")

def _precompiled_header_impl(ctx):
    output = ctx.actions.declare_file(ctx.label.name + ".pch")
    command = compile_command(ctx, ctx.attr.copts)
    command += ["-x", "c++-header", "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"]

    # Read from a pipe, so that the result names no file of a sandbox that is gone.
    ctx.actions.run_shell(
        inputs = ctx.files.headers,
        outputs = [output],
        command = 'grep -hv "#pragma once" %s | "$@"' % " ".join([header.path for header in ctx.files.headers]),
        arguments = command + ["-", "-o", output.path],
        use_default_shell_env = True,
        mnemonic = "CppPrecompile",
        progress_message = "Precompiling %{label}",
    )
    return [DefaultInfo(files = depset([output]))]

precompiled_header = rule(
    implementation = _precompiled_header_impl,
    attrs = {
        "copts": attr.string_list(),
        "headers": attr.label_list(allow_files = [".h"], doc = "They may include third-party headers only."),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)
