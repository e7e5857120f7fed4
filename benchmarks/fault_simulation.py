"""Random flows under random faults, with Perdure's promises checked against the servers' ledgers.

    python benchmarks/fault_simulation.py                 # 1,000 faults
    python benchmarks/fault_simulation.py --replay 17     # the scenario of one seed

The simulation itself is in tests/simulation. The exit status is 1 if an invariant was violated.
"""

import argparse
import asyncio
import itertools
import json
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import use_temporary_home

from simulation.faults import FAULT_KINDS
from simulation.runner import Result, run_simulation


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=1000, help="start no scenario once this many were applied")
    parser.add_argument("--seed", type=int, default=0, help="the first scenario's seed; the others count up from it")
    parser.add_argument("--replay", type=int, nargs="+", metavar="SEED", help="run only these scenarios")
    parser.add_argument("--concurrency", type=int, default=8, help="concurrent scenarios")
    options = parser.parse_args()
    if options.faults < 1 or options.concurrency < 1:
        parser.error("--faults and --concurrency must be at least 1")
    return options


def print_result(result: Result) -> None:
    counts = f"{len(result.ledger.faults)} faults, {len(result.ledger.entries)} requests"
    print(f"Seed {result.seed}: {counts}, {result.elapsed_seconds:.0f} s", file=sys.stderr)
    if result.violations:
        print(result.describe_failure(), file=sys.stderr)


def main() -> None:
    options = parse_options()
    directory = Path(tempfile.mkdtemp(prefix="perdure-simulation-"))
    started = time.monotonic()
    # SIGTERM is handled like Ctrl-C, which stops the Temporal servers that would outlive this process.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with use_temporary_home():
        simulation = run_simulation(
            directory,
            options.replay or itertools.count(options.seed),
            concurrency=options.concurrency,
            fault_count=None if options.replay else options.faults,
            on_result=print_result,
        )
        report = asyncio.run(simulation)
    fault_counts = report.count_faults()
    violations = Counter(violation.invariant for result in report.failures for violation in result.violations)
    summary = {
        "scenarios": len(report.results),
        "faults": fault_counts.total(),
        "faults_by_kind": {kind: fault_counts[kind] for kind in FAULT_KINDS},
        "commands": report.count_commands(),
        "requests": report.count_requests(),
        "violations": violations,
        "failed_seeds": sorted(result.seed for result in report.failures),
        "seconds": round(time.monotonic() - started),
    }
    print(json.dumps(summary, indent=2))
    if report.failures:
        sys.exit(1)
    directory.rmdir()


if __name__ == "__main__":
    main()
