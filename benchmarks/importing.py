"""Times reading and matching a dump's largest module, without executing it.

python benchmarks/importing.py DUMP
"""

import gc
import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from passlens.compiler.driver.discovery import find_modules, open_source

if __name__ == "__main__":
    gc.set_threshold(200_000, 20, 100)  # the same thresholds as the CLI
    with TemporaryDirectory() as scratch:
        start = time.process_time()
        found = find_modules({sys.argv[1]: Path(sys.argv[1])}, Path(scratch))[0]
        steps = [(snapshot, time.process_time() - start) for snapshot in open_source(found, [], 90).snapshots()]
        size = sum(path.stat().st_size for path in found.files.values())
    largest = max(snapshot.module.instruction_count for snapshot, _ in steps if snapshot.module)
    print(f"{size / 1e6:,.0f} MB, {len(steps)} steps, up to {largest:,} instructions")
    print(f"first step after {steps[0][1]:.2f} s of CPU time, last after {steps[-1][1]:.1f} s")
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:,.0f} MB of peak memory")
