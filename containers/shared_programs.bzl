"""Links the commands against one shared library, so that a package holds their common code once.

One program for all commands is not possible: their `main` files define gflags of the same names.
"""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")

_LIBRARY = "libdalle2.so"

def _objects(linker_inputs):
    return [file for entry in linker_inputs for library in entry.libraries for file in library.pic_objects]

def _link(ctx, name, output_type, objects, flags, inputs = []):
    toolchain = find_cpp_toolchain(ctx)
    return cc_common.link(
        actions = ctx.actions,
        name = "%s/%s" % (ctx.label.name, name),
        cc_toolchain = toolchain,
        feature_configuration = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain),
        compilation_outputs = cc_common.create_compilation_outputs(objects = depset(objects), pic_objects = depset(objects)),
        output_type = output_type,
        user_link_flags = flags + ["-Wl,--build-id=sha1"] + ["-Wl,-rpath," + folder for folder in ctx.attr.run_path],
        additional_inputs = inputs,
    )

def _shared_programs_impl(ctx):
    everything = cc_common.merge_cc_infos(cc_infos = [main[CcInfo] for main in ctx.attr.mains])
    linker_inputs = everything.linking_context.linker_inputs.to_list()
    third_party = [flag for entry in linker_inputs for flag in entry.user_link_flags]
    mains = [main.label for main in ctx.attr.mains]

    common = _objects([entry for entry in linker_inputs if entry.owner not in mains])
    flags = third_party + ["-Wl,-soname," + _LIBRARY, "-Wl,-z,defs", "-Wl,-Bsymbolic-functions"]
    linked = _link(ctx, "dalle2", "dynamic_library", common, flags).library_to_link
    library = linked.resolved_symlink_dynamic_library or linked.dynamic_library

    # LLVM's OpenMP must load before the GNU one of PyTorch's wheel. It then serves both, with one pool of threads.
    flags = ["-Wl,--push-state,--no-as-needed,-lomp,--pop-state", library.path] + third_party
    programs = []
    for main, name in ctx.attr.mains.items():
        own = _objects([entry for entry in linker_inputs if entry.owner == main.label])
        programs.append(_link(ctx, name, "executable", own, flags, [library]).executable)
    return [DefaultInfo(files = depset(programs)), OutputGroupInfo(library = depset([library]))]

shared_programs = rule(
    implementation = _shared_programs_impl,
    doc = "Its files are the programs. The output group `library` has their shared library.",
    attrs = {
        "mains": attr.label_keyed_string_dict(providers = [CcInfo], doc = "Each library with a `main`, and its program's name."),
        "run_path": attr.string_list(doc = "Where the programs and the library look for libraries."),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)
