import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import intattn
from tests.platforms import needs_posix

PROGRAM = """
import numpy as np
from intattn import rows
from intattn.reference import backend
from tests.platforms import needs_posix

print(backend.__file__)
print(*rows.prob_v_row(np.array([2, 3], np.int32), np.array([[1, -4], [5, 6]], np.int8), tier="numba"))
"""


@pytest.mark.parametrize("writable", [True, False])
@needs_posix("HOME")
def test_the_numba_tier_caches_where_it_can_and_runs_where_it_cannot(writable, tmp_path):
    package, home = tmp_path / "intattn", tmp_path / "home"
    shutil.copytree(Path(intattn.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    # A file where a folder should be stops even root, which permissions would not.
    (package / "reference" / "__pycache__").touch()
    if not writable:
        home.touch()
    # -S keeps an editable install's import hook from hiding the copy.
    environment = {"HOME": str(home), "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    printed = subprocess.check_output([sys.executable, "-S", "-c", PROGRAM], cwd=tmp_path, env=environment, text=True)
    assert printed.splitlines() == [str(package / "reference" / "backend.py"), "17 10"]
    assert any(tmp_path.rglob("*.nbi")) == writable
