"""What ``-p ckptguard`` loads.

It only names the real plugin: pytest refuses to register one module under two names, and a project
may list the real one in ``pytest_plugins`` too.
"""

import pytest


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    # For a name in `pytest_plugins`, pytest would search the metadata of every installed package again.
    pluginmanager.import_plugin("pytest_ckptguard.plugin")
