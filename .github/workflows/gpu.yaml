# The tests that need a GPU, on a runner of your own.
#
# To turn it on, register a Linux runner with the label `gpu`, and set the repository variable GPU_RUNNER to true.
# The runner needs an NVIDIA driver, micromamba on its PATH, and 30 GB of disk. Its cache lasts from one job to the next.
#
# A job can do all that the runner's user can, so no pull request starts this workflow: push a branch instead.
# A pull request from a fork can still add a workflow of its own that names the runner. In the repository's settings for
# Actions, require approval for all outside contributors, or limit the runner's group to this workflow.
name: gpu

on:
  push:
    branches: ["**"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gpu:
    # Without such a runner the job would wait in the queue for a day, and then fail.
    if: vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, x64, gpu]
    timeout-minutes: 180
    env:
      AWS_EC2_METADATA_DISABLED: "true"
      WANDB_MODE: offline
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: nvidia-smi
      - run: tools/bazel test --config=cuda --config=gpu //...
      - run: ci/gpu_smoke
        if: ${{ !cancelled() }}
      - run: tools/bazel shutdown
        if: ${{ always() }}
