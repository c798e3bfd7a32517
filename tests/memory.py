"""The peak memory of a piece of code, in a process of its own."""

import subprocess
import sys
import textwrap

_PROBE = """
import threading, time, psutil
{warm_up}
_process = psutil.Process()
_base = _peak = _process.memory_info().rss
def _watch():
    global _peak
    while True:
        _peak = max(_peak, _process.memory_info().rss)
        time.sleep(0.001)
threading.Thread(target=_watch, daemon=True).start()
{work}
print(_peak - _base)
"""


def peak_growth(warm_up, work):
    """Bytes by which `work` grows the process, after `warm_up` has imported and compiled."""
    code = _PROBE.format(warm_up=textwrap.dedent(warm_up), work=textwrap.dedent(work))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(done.stdout.split()[-1])
