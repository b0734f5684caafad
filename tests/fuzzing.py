"""The command line that the random tests share: `FIRST_SEED COUNT [TARGET]`."""

import sys
import traceback


def run_seeds(check, what):
    """Calls `check(seed, target)` for each seed, and exits with 1 if any failed."""
    first, count = map(int, sys.argv[1:3])
    target, _, host = (sys.argv[3:] or ["cpu"])[0].partition("-on-")
    if host:
        import cuda_on_cpu

        cuda_on_cpu.stand_in(cuda_on_cpu.CompiledOnCpu())
    failed = []
    for seed in range(first, first + count):
        try:
            check(seed, target)
        except Exception:
            failed.append(seed)
            traceback.print_exc(limit=-3)
    print(f"{len(failed)} of {count} {what} failed: {failed}")
    sys.exit(bool(failed))
