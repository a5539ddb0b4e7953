"""Runs a command, and writes its elapsed time, CPU time and peak memory to a file.

measure.py FILE COMMAND...

Times are in seconds, and memory is in KiB. The Java benchmark needs this script because
Java can measure only a process that is still running.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

start = time.monotonic()
code = subprocess.call(sys.argv[2:])
seconds = time.monotonic() - start
used = resource.getrusage(resource.RUSAGE_CHILDREN)
cpu_seconds = used.ru_utime + used.ru_stime
Path(sys.argv[1]).write_text(f"{seconds} {cpu_seconds} {used.ru_maxrss}")
sys.exit(code)
