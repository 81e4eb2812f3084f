# Copy to .github/workflows/ckptguard.yml.
name: ckptguard

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: Python ${{ matrix.python }}, ${{ matrix.mode }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false # a gap in one mode must not hide the result of the other
      matrix:
        python: ["3.10", "3.12", "3.14"]
        mode: [normal, optimized]
        include:
          - python: "3.13"
            mode: both # only a run of both modes can compare what the valid checkpoint loads as
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}

      # pytest-ckptguard is not on PyPI. List it in your project's "test" extra by the URL of its repository:
      #   "pytest-ckptguard @ git+https://<host>/<owner>/pytest-ckptguard@<commit>"
      - name: Install
        run: python -m pip install -e ".[test]"

      # Plain python in every leg: the plugin starts python -O itself, and keeps the tests' own asserts alive there.
      - name: Test
        run: >-
          python -m pytest -p ckptguard
          --ckptguard-mode=${{ matrix.mode }}
          --ckptguard-report=ckptguard.md
          --ckptguard-report=ckptguard.html

      - name: Add the report to the job summary
        if: ${{ !cancelled() && hashFiles('ckptguard.md') != '' }}
        run: cat ckptguard.md >> "$GITHUB_STEP_SUMMARY"

      - name: Upload the HTML report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: ckptguard-${{ matrix.python }}-${{ matrix.mode }}
          path: ckptguard.html
