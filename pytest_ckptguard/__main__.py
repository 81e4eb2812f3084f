"""``python -m pytest_ckptguard`` is the ``ckptguard`` command."""

import sys

from pytest_ckptguard.cli import main

sys.exit(main())
