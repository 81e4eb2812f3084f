"""The ``ckptguard`` command.

Each subcommand is a module of this package, with ``add_arguments(parser)`` and ``run(options)``, which returns the
exit status. Only the chosen one is imported, so that ``check`` starts quickly.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from pytest_ckptguard.errors import CkptguardError

COMMANDS = {
    "init": "write settings and a starter test for the project in the working folder",
    "check": "list the asserts, and other code that -O changes, in the boundary",
    "fix": "turn the boundary's asserts into raises",
    "faults": "list the faults that checkpoint tests try",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # source lines may not fit the console's encoding
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _parser(chosen=arguments[0] if arguments else None)
    options = parser.parse_args(arguments)
    if options.version:
        print(f"ckptguard {import_module('importlib.metadata').version('pytest-ckptguard')}")
        return 0
    if options.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        status: int = import_module(f"{__name__}.{options.command}").run(options)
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


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ckptguard",
        description="Keep the checks of checkpoint loaders alive under python -O.",
        epilog="Exit status: 0 clean; 1 findings remain, or fix changed a file; 2 wrong usage.",
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if name == chosen:
            import_module(f"{__name__}.{name}").add_arguments(command)
    return parser
