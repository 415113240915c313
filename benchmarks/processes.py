"""Time and peak memory of a whole process. Import it before torch: a child's peak starts from its parent's size."""

import os
import subprocess
import sys
import tempfile
import time


def measured(*command: object) -> tuple[float, float]:
    """Seconds, and peak resident gigabytes."""
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read().decode()[-2000:]}")
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
