"""The project's C++ rules. They choose the precompiled header, and `foo` means foo.h and foo.cc unless told."""

load("@libraries//:environment.bzl", LIBRARIES = "PREFIX")

# A test's own code is not worth optimising: the time goes into the libraries.
TEST_COPTS = ["-O0"]

_TORCH = ["//dalle2/base:torch", "//third_party:torch"]

def _library(name, deps, test, copts = [], **kwargs):
    uses_torch = any([target in deps for target in _TORCH])
    header = "//tools/build:%s%s_pch" % ("torch" if uses_torch else "common", "_test" if test else "")
    native.cc_library(
        name = name,
        deps = deps + ["//third_party:absl"] + (["//third_party:gtest"] if test else []),
        additional_compiler_inputs = [header],
        copts = copts + (TEST_COPTS if test else []) + ["-include-pch", "$(location %s)" % header],
        testonly = test,
        **kwargs
    )

def dalle2_library(name, srcs = None, hdrs = None, deps = [], testonly = False, **kwargs):
    """A library. List //dalle2/base:torch in `deps` wherever LibTorch's headers are reached."""
    _library(
        name = name,
        srcs = [name + ".cc"] if srcs == None else srcs,
        hdrs = [name + ".h"] if hdrs == None else hdrs,
        deps = deps,
        test = testonly,
        **kwargs
    )

def dalle2_test(name, srcs = None, deps = [], **kwargs):
    """A GoogleTest program."""
    _library(name = name + "_lib", srcs = srcs or [name + ".cc"], deps = deps, test = True, alwayslink = True)
    native.cc_test(name = name, deps = [name + "_lib", "//third_party:run_path"], **kwargs)

def dalle2_proto(name, imports = [], **kwargs):
    """The C++ library NAME_proto of NAME.proto.

    Args:
      name: ends in `_proto`.
      imports: the dalle2_proto targets of the files that it imports, directly or not.
      **kwargs: passed to the library.
    """
    stem = name.removesuffix("_proto")
    native.filegroup(name = name + "_source", srcs = [stem + ".proto"], **kwargs)
    native.genrule(
        name = name + "_generate",
        srcs = [stem + ".proto"] + [target + "_source" for target in imports],
        outs = [stem + ".pb.cc", stem + ".pb.h"],
        cmd = "%s/bin/protoc -I. --cpp_out=$(BINDIR) $(location %s.proto)" % (LIBRARIES, stem),
    )
    dalle2_library(
        name = name,
        srcs = [stem + ".pb.cc"],
        hdrs = [stem + ".pb.h"],
        copts = ["-w"],
        deps = imports + ["//third_party:protobuf"],
        **kwargs
    )
