"""Marks for tests that some systems cannot run."""

import sys

import pytest


def needs_posix(feature):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"needs POSIX's {feature}")


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads files that only Linux has")
