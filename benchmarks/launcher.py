"""Runs a command, and writes its wall time and peak memory as JSON: launcher.py RESULT_FILE COMMAND...

On Linux, a child's peak RSS starts from its parent's. So the measured command is a child of this small process.
"""

import json
import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start_time = time.perf_counter()
    exit_code = subprocess.call(sys.argv[2:])
    seconds = time.perf_counter() - start_time
    with open(sys.argv[1], "w") as result_file:
        json.dump([seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024], result_file)
    sys.exit(exit_code)
