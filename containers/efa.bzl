"""The folder with aws-ofi-nccl and libfabric that --repo_env=DALLE2_EFA_DIR=DIR adds to the packages."""

def _efa_folder_impl(ctx):
    folder = ctx.getenv("DALLE2_EFA_DIR", "")
    listing = ""
    if folder:
        if not folder.startswith("/") or not ctx.path(folder).is_dir:
            fail("DALLE2_EFA_DIR is %s. It must be the absolute path of a folder, such as /opt/amazon." % folder)
        ctx.watch_tree(folder)
        listing = ctx.execute(["sh", "-c", 'ls -lR --full-time "$0"/ | sha256sum', folder]).stdout.strip()
    ctx.file("BUILD.bazel", "")
    ctx.file("folder.bzl", "FOLDER = %r\nLISTING = %r\n" % (folder, listing))

efa_folder = repository_rule(implementation = _efa_folder_impl)
