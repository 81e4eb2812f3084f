import pytest
from skip_report import SkipReport, allowed_reasons

FILES = {
    "test_one": "import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip('not today')",
    "test_two": "import pytest\npytest.importorskip('absent')",
    "test_three": "import pytest\n@pytest.mark.xfail\ndef test_c(): raise ValueError",
}


@pytest.mark.parametrize(
    ("allowed", "status"), [(None, 0), (["today", "import 'absent'"], 0), (["today"], 1), (["absent"], 1)]
)
def test_skips_are_listed_and_one_that_is_not_allowed_fails_the_run(allowed, status, pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(**FILES)
    result = pytester.runpytest_inprocess("-p", "no:unraisableexception", plugins=[SkipReport(allowed)])
    result.stdout.fnmatch_lines(["1 file(s): could not import 'absent'", "1 test(s): not today"])
    assert result.ret == status


def test_a_run_without_a_list_is_a_usage_error(pytestconfig):
    file = pytestconfig.rootpath / ".ci" / "allowed-skips.toml"
    assert allowed_reasons(file, "linux")
    with pytest.raises(pytest.UsageError, match="has only everywhere, linux"):
        allowed_reasons(file, "lnux")
