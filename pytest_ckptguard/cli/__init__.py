"""The ``ckptguard`` command. Each subcommand imports what it needs when it runs, so that ``check`` starts quickly."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from pytest_ckptguard.errors import CkptguardError

_PATHS_HELP = "with settings, these narrow the boundary; with none, they are the boundary"


def main(arguments: Sequence[str] | None = None) -> int:
    """0: clean. 1: findings remain, or ``fix`` changed a file. 2: wrong usage."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # source lines may not fit the console's encoding
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        status = _run(options)
        sys.stdout.flush()
    except CkptguardError as error:
        print(f"ckptguard: error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def _run(options: argparse.Namespace) -> int:
    if options.command == "check":
        from pytest_ckptguard.cli.check import check

        return check(options.paths, options.format)
    if options.command == "fix":
        from pytest_ckptguard.cli.fix import fix

        return fix(options.paths, options.error, options.diff)
    if options.command == "init":
        from pytest_ckptguard.cli.init import init

        return init()
    from pytest_ckptguard.faults.table import render_table

    print(render_table(markdown=options.markdown).rstrip("\n"))
    return 0


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"ckptguard {version('pytest-ckptguard')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ckptguard",
        description="Keep the checks of checkpoint loaders alive under python -O.",
        epilog="Exit status: 0 clean; 1 findings remain, or fix changed a file; 2 wrong usage.",
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    check = command("check", "list the asserts, and other code that -O changes, in the boundary")
    check.add_argument("paths", nargs="*", metavar="PATH", help=_PATHS_HELP)
    check.add_argument("--format", choices=("text", "json", "github"), default="text", help="default: text")
    fix = command("fix", "turn the boundary's asserts into raises")
    fix.add_argument("paths", nargs="*", metavar="PATH", help=_PATHS_HELP)
    fix.add_argument("--diff", action="store_true", help="print the changes and write nothing")
    fix.add_argument(
        "--error", default="ValueError", metavar="CLASS", help="a built-in or dotted name (default: ValueError)"
    )
    command("init", "write settings and a starter test for the project in the working folder")
    faults = command("faults", "list the faults that checkpoint tests try")
    faults.add_argument("--markdown", action="store_true", help="print Markdown")
    return parser
