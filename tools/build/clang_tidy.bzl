"""clang-tidy as cached actions: tools/bazel build --config=tidy //..."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "use_cpp_toolchain")
load("@compiler//:environment.bzl", COMPILER = "PREFIX")
load(":command_line.bzl", "compile_command")

def _clang_tidy_impl(target, ctx):
    if CcInfo not in target or not hasattr(ctx.rule.files, "srcs"):
        return []
    context = target[CcInfo].compilation_context
    extra_inputs = getattr(ctx.rule.attr, "additional_compiler_inputs", [])
    copts = [ctx.expand_location(flag, extra_inputs) for flag in getattr(ctx.rule.attr, "copts", [])]
    copts = [ctx.expand_make_variables("copts", flag, {}) for flag in copts]

    # As system headers, what protoc generates is not searched, which saves a fifth of the time.
    flags = compile_command(ctx, copts, context)[1:]
    flags = ["-isystem" if flag == "-iquote" and after == ctx.bin_dir.path else flag for flag, after in zip(flags, flags[1:] + [""])]
    stamps = []
    for source in ctx.rule.files.srcs:
        if not source.is_source or source.extension != "cc":
            continue
        stamp = ctx.actions.declare_file("%s.%s.tidy" % (ctx.label.name, source.basename))
        ctx.actions.run_shell(
            inputs = depset(
                [source, ctx.file._config, ctx.file._scope],
                transitive = [context.headers] + [extra.files for extra in extra_inputs],
            ),
            outputs = [stamp],
            command = '"$@" > {0} 2>&1 || {{ cat {0}; exit 1; }}'.format(stamp.path),
            arguments = [
                COMPILER + "/bin/clang-tidy",
                "--quiet",
                "--config-file=" + ctx.file._config.path,
                "--load=" + ctx.file._scope.path,
                source.path,
                "--",
            ] + flags,
            use_default_shell_env = True,
            mnemonic = "ClangTidy",
            progress_message = "Linting " + source.short_path,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attrs = {
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_scope": attr.label(default = "//tools/build/tidy:scope.so", allow_single_file = True),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)
