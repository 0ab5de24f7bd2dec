name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    # .ci/run installs Debian's packages, as root.
    container: rust:1.100-bookworm
    timeout-minutes: 120
    env:
      WILLIS_CI_CACHE: /var/cache/willis
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          apt-get update && apt-get install --yes python3-venv
          rustup component add clippy rustfmt
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: |
            /var/cache/willis
            /usr/local/cargo/registry
          key: ci-${{ hashFiles('Cargo.lock') }}
          restore-keys: ci-
      - run: .ci/run
