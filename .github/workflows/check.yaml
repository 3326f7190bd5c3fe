# The tests, formatters and linters, on GitHub's own machines. No step needs a GPU.
name: check

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: check-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # Only Bazel's disk cache is kept. The locked packages install about as fast as a cache of them would download.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/dalle2/disk
          key: bazel-${{ hashFiles('third_party/conda/*.lock') }}-${{ github.sha }}
          restore-keys: bazel-${{ hashFiles('third_party/conda/*.lock') }}-
      - run: .ci/run
