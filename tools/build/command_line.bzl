"""The toolchain's own compiler flags, for actions that must agree with its compilations."""

load("@bazel_tools//tools/build_defs/cc:action_names.bzl", "ACTION_NAMES")
load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain")

def compile_command(ctx, copts, context = None):
    """Returns the compiler and its flags, without the names of the source and the output.

    Args:
      ctx: a rule's or an aspect's context, with the C++ toolchain and the `cpp` fragment.
      copts: flags to add.
      context: the CompilationContext whose include paths and defines apply, if any.

    Returns:
      A list of strings.
    """
    toolchain = find_cpp_toolchain(ctx)
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    context = context or cc_common.create_compilation_context()
    variables = cc_common.create_compile_variables(
        cc_toolchain = toolchain,
        feature_configuration = features,
        user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + copts,
        quote_include_directories = context.quote_includes,
        system_include_directories = context.system_includes,
        preprocessor_defines = depset(transitive = [context.defines, context.local_defines]),
        use_pic = True,
    )
    action = {"action_name": ACTION_NAMES.cpp_compile, "feature_configuration": features}
    flags = cc_common.get_memory_inefficient_command_line(variables = variables, **action)
    return [cc_common.get_tool_for_action(**action)] + list(flags)
