"""Runs schedules on two servers of one cluster while they are killed and Temporal is restarted.

    python benchmarks/schedule_chaos.py

Two schedules fire every second, with `overlap: allow` and `overlap: queue`. Every time from the first to the last must
have exactly one completed run, and the queued runs must not overlap. The exit status is 1 otherwise.
"""

import argparse
import json
import sys
import time

from harness import use_temporary_home

from support.schedule_chaos import run_schedule_chaos


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    start_time = time.monotonic()
    with use_temporary_home() as directory:
        results = run_schedule_chaos(directory, options.faults, seed=options.seed)
    print(json.dumps({"faults": options.faults, **results, "seconds": round(time.monotonic() - start_time)}))
    has_wrong_runs = any(counts[name] for counts in results.values() for name in ("lost", "repeated", "incomplete"))
    sys.exit(has_wrong_runs or results["queue"]["overlapping"] > 0)


if __name__ == "__main__":
    main()
