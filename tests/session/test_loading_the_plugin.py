import re

import pytest

AUTOLOAD = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": ""}
OTHERS_OFF = ["no:randomly", "no:asyncio", "no:hypothesispytest", "no:pytest_cov", "no:xdist"]


@pytest.mark.parametrize(
    ("plugins", "conftest", "env"),
    [
        (OTHERS_OFF, "", AUTOLOAD),
        (["ckptguard", *OTHERS_OFF], "pytest_plugins = ['pytest_ckptguard.plugin']", AUTOLOAD),
        (["ckptguard", "no:cacheprovider"], "", {}),
        ([], "pytest_plugins = ['pytest_ckptguard']", {}),
        ([], "", {"PYTEST_ADDOPTS": "-p ckptguard --strict-markers"}),
    ],
)
def test_ways_to_load_it(project, plugins, conftest, env):
    project.write({"conftest.py": conftest, "tests/test_a.py": "def test_a(optimized_mode): assert not optimized_mode"})
    assert project.run(plugins=plugins, env=env).outcomes == {"test_a": "passed", "test_a[-O]": "failed"}


def test_switched_off_it_ignores_its_settings(project):
    project.write({"ckptguard.toml": "nonsense", "tests/test_a.py": "def test_a(): pass"})
    assert project.run(plugins=["no:ckptguard", *OTHERS_OFF], env=AUTOLOAD).outcomes == {"test_a": "passed"}


def test_unused_it_changes_nothing_and_imports_nothing_heavy(project):
    project.write({"pyproject.toml": "[tool.other]", "tests/test_a.py": """
        import sys

        def test_a():
            assert not {"numpy", "libcst", "coverage", "psutil", "pytest_ckptguard.settings"} & set(sys.modules)
    """})  # fmt: skip
    results = [project.run("-v", plugins=plugins) for plugins in ([], ["ckptguard"])]
    without, loaded = (re.sub(r"plugins: .*\n|=* 1 passed in .*", "", result.output) for result in results)
    assert (results[1].code, loaded) == (0, without)


def test_loading_it_searches_the_installed_packages_only_for_its_own_name(project):
    project.write({"counter.py": """
        import pytest

        search = pytest.PytestPluginManager.load_setuptools_entrypoints
        names = []

        def counted(self, group, name=None):
            names.append(name)
            return search(self, group, name)

        pytest.PytestPluginManager.load_setuptools_entrypoints = counted
    """, "tests/test_a.py": """
        from counter import names

        def test_a():
            assert names == ["ckptguard"]
    """})  # fmt: skip
    assert project.run(plugins=["counter", "ckptguard"]).outcomes == {"test_a": "passed"}
