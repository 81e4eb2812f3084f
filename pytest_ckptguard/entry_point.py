"""What ``-p ckptguard`` loads.

It only names the real plugin: pytest refuses to register one module under two names, and a project
may list the real one in ``pytest_plugins`` too.
"""

pytest_plugins = ["pytest_ckptguard.plugin"]
