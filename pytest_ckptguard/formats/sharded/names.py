"""The earlier path of ``INDEX_SUFFIX``."""

from pytest_ckptguard.formats.sharded.container import INDEX_SUFFIX as INDEX_SUFFIX
