name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - run: cargo build --locked --bin qwen
      # The tests use a Unix shell and signals.
      - if: runner.os != 'Windows'
        run: cargo test --workspace --locked

  everything:
    runs-on: ubuntu-latest
    container: rust:1.95-bookworm
    steps:
      - run: apt-get update && apt-get install --yes python3-venv procps
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory "$PWD" && rustup component add clippy rustfmt
      - run: .ci/run
