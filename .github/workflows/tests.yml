name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  UV_TORCH_BACKEND: cpu

jobs:
  linux:
    name: every check, on Linux
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run

  other-systems:
    name: ${{ matrix.system }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.system }}-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [macos, windows]
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        run: python -m pip install -e ".[test,test-libraries]"
      - name: Test
        run: python -m pytest -n auto
        env:
          ALLOWED_SKIPS: ${{ matrix.system }}
