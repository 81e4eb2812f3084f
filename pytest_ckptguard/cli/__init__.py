"""The ``ckptguard`` command.

Each subcommand is a module of this package, with ``add_arguments(parser)`` and ``run(options)``, which returns the
exit status. Only the chosen one is imported, so that ``check`` starts quickly.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.support.text import printable_block

COMMANDS = {
    "run": "try every case on a loader or a program, with no settings and no test",
    "init": "write settings and a starter test for the project in the working folder",
    "check": "list the asserts, and other code that -O changes, in the boundary",
    "fix": "turn the boundary's asserts into raises",
    "snapshot": "record the configs, names, dtypes and shapes of a real model",
    "learn": "write a contract for each family",
    "validate": "check real checkpoints",
    "vendor": "copy the validator into a project, as a package",
    "faults": "list the faults that checkpoint tests try",
}
_EXIT_STATUSES = """\
exit status:
  0  all is well
  1  a gap, a finding or a malformed checkpoint; fix changed a file; or the command could not do its job
  2  wrong usage
  3  validate found nothing malformed, but could not check a checkpoint's weights"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # source lines may not fit the console's encoding
    arguments = sys.argv[1:] if arguments is None else arguments
    chosen = arguments[0] if arguments else None
    parser = _parser(chosen)
    # Before Python 3.13, argparse cannot take options between a positional argument and "--".
    end = arguments.index("--") if chosen == "run" and "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:end])
    options.program = arguments[end + 1 :]
    if options.version:
        print(f"ckptguard {import_module('importlib.metadata').version('pytest-ckptguard')}")
        return 0
    if options.command is None:
        parser.print_help(sys.stderr)
        return 2
    # By default SIGTERM ends Python on the spot, and temporary files stay.
    on_terminate = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        status: int = import_module(f"{__name__}.{options.command}").run(options)
        sys.stdout.flush()
    except CkptguardError as error:
        print(printable_block(f"ckptguard: error: {error}", indent=""), file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
    return status


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ckptguard",
        description="Check that model loaders refuse malformed checkpoints, under python and python -O.",
        epilog=_EXIT_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if name == chosen:
            import_module(f"{__name__}.{name}").add_arguments(command)
    return parser
