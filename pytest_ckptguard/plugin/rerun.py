"""The start of a command that runs part of this run again."""

import sys

from pytest_ckptguard.files import display_path
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.reports.causes import quote
from pytest_ckptguard.results import Run

# Without these the same test would not be found, imported or set up in the same way.
_KEPT_WITH_VALUE = ("-c", "--config-file", "--rootdir", "--confcutdir", "--import-mode", "-o", "--override-ini", "-p")
_KEPT = ("--ckptguard-exhaustive", "--disable-plugin-autoload", "--noconftest")


def run_for_commands(state: State) -> Run:
    """An empty run, which knows how to name a command."""
    config = state.config
    words = ["pytest", "-p", "ckptguard"]
    arguments = map(str, config.invocation_params.args)
    for argument in arguments:
        if argument in _KEPT or ("=" in argument and argument.partition("=")[0] in _KEPT_WITH_VALUE):
            words.append(argument)
        elif argument in _KEPT_WITH_VALUE and (value := next(arguments, "ckptguard")) != "ckptguard":
            words += [argument, value]
    if getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "") == "pytest.__main__":
        words[:1] = ["python", "-m", "pytest"]  # which also puts the working folder on the import path
    here = config.invocation_params.dir
    folder = display_path(config.rootpath, here)
    return Run(
        settings_folder="." if here.is_relative_to(state.settings.root) else display_path(state.settings.root, here),
        command=" ".join(map(quote, words)),
        test_prefix="" if folder == "." else f"{folder}/",
    )
