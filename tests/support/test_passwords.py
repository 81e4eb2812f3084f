import pytest

from pytest_ckptguard.support.passwords import hide_passwords


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at http://user:made-up@host:80/a@b.", "at http://***@host:80/a@b."),
        ("redis://:made-up@host and s3://a@b.org:made/up@1@host/x", "redis://***@host and s3://***@host/x"),
        ("https://made-up@host", "https://***@host"),
        ("/home/https:/user:made-up@host/model does not exist", "/home/https:/***@host/model does not exist"),
        ('["http://host:80", "me@host"]', None),
        ("http://host:80/a@b http://[::1]:80/a@b", None),
        ("hf://org/name@refs/pr/1 ssh://git@host", None),
    ],
)
def test_only_the_login_of_a_url_is_hidden(text, shown):
    assert hide_passwords(text) == (shown or text)
