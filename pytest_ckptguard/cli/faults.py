"""``ckptguard faults`` prints the catalogue."""

import argparse

from pytest_ckptguard.checkpoints.faults.table import render_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--markdown", action="store_true", help="print Markdown")


def run(options: argparse.Namespace) -> int:
    print(render_table(markdown=options.markdown).rstrip("\n"))
    return 0
