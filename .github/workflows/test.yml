name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    name: cargo xtask ${{ matrix.task }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # A container cannot load br_netfilter, which the cluster needs on its own kernel.
        task: [test, cluster --vm]
    container:
      # The VM boots Debian 12's kernels, and the tests make namespaces and load BPF programs.
      image: rust:1.95.0-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          # The tests of upgrading build an earlier release.
          fetch-depth: 0
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: cargo xtask ${{ matrix.task }}
