import os
import subprocess
import sys

_MODULE = """
from dfactor.ops.jit import kernel

@kernel
def double(x):
    return 2 * x
"""
_USE = "import loops; assert loops.double(2) == 4; print(len(loops.double.stats.cache_misses))"


def compilations(folder, before="", **environment):
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | environment
    command = [sys.executable, "-c", before + _USE]
    return int(subprocess.check_output(command, cwd=folder, env=environment))


def test_a_read_only_install_lends_what_it_has_compiled(tmp_path):
    (tmp_path / "loops.py").write_text(_MODULE)
    assert compilations(tmp_path) == 1
    # File modes do not bind root, who may be running this.
    read_only = "import os; os.access = lambda path, mode: mode != os.W_OK; "
    assert compilations(tmp_path, read_only, NUMBA_CACHE_DIR=str(tmp_path / "own")) == 0
