"""Runs each contender on each workload, checks that every call was made once, and prints medians with ratios."""

import argparse
import json
import os
import platform
import sys
from dataclasses import asdict
from importlib.metadata import distributions
from itertools import product
from pathlib import Path

from benchmarks.harness import compile_source
from benchmarks.peers import report
from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.measure import MeasurementError, Workload, take_sample

from perdure_flow.errors import SetupError

WORKLOADS = ["steps-streamed", "load-streamed", "steps-plain", "load-plain"]
PACKAGES = {"perdure", "temporalio", "dbos", "openai", "langgraph", "langchain-openai", "pydantic-ai-slim"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    # The stock server is slow, and no target refers to it.
    default_contenders = [name for name in CONTENDERS if name != "temporal-stock"]
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=default_contenders)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=5, help="default %(default)s")
    parser.add_argument(
        "--enough", type=float, default=60, help="total seconds after which a contender is not repeated (%(default)s)"
    )
    parser.add_argument("--flows", type=int, default=1000, help="three-call flows under load (%(default)s)")
    parser.add_argument("--concurrency", type=int, default=100, help="concurrent flows under load (%(default)s)")
    parser.add_argument("--step-flows", type=int, default=20, help="ten-call flows, one at a time (%(default)s)")
    parser.add_argument("--tokens", type=int, default=400, help="in each response under load (%(default)s)")
    parser.add_argument(
        "--step-tokens", type=int, default=400, help="in each response of a ten-call flow (%(default)s)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every sample")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="write a chart")
    options = parser.parse_args()
    if min(options.repeats, options.concurrency, options.tokens, options.step_tokens) < 1:
        parser.error("counts must be at least 1")
    if options.flows < 2 * options.concurrency or options.step_flows < 2:
        parser.error("the first flows are the warm-up: --flows needs twice --concurrency, and --step-flows 2")
    for path in filter(None, (options.json, options.svg)):
        if not path.parent.is_dir():
            parser.error(f"the directory {path.parent} does not exist")
    return options


def build_workload(name: str, options: argparse.Namespace) -> Workload:
    stream = name.endswith("streamed")
    if name.startswith("steps"):
        return Workload(options.step_flows, 1, 10, 0, options.step_tokens, stream)
    return Workload(options.flows, options.concurrency, 3, 0.2, options.tokens, stream)


def main() -> int:
    options = parse_options()
    compile_source()
    workloads = {name: build_workload(name, options) for name in options.workloads}
    samples: report.Samples = {workload: {name: [] for name in options.contenders} for workload in workloads}
    failures: dict[tuple[str, str], str] = {}
    # Contenders alternate, so that a change in the machine's speed affects all of them.
    for _, workload, name in product(range(options.repeats), workloads, options.contenders):
        call_count = workloads[workload].flow_count * workloads[workload].step_count
        elapsed_seconds = sum(call_count / sample.overall_calls_per_second for sample in samples[workload][name])
        if (workload, name) in failures or elapsed_seconds > options.enough:
            continue
        try:
            sample = take_sample(CONTENDERS[name], workloads[workload])
            samples[workload][name].append(sample)
            print(f"{workload}, {name}: {sample.steady_calls_per_second:.1f} calls/s", file=sys.stderr)
        except (MeasurementError, SetupError) as error:
            failures[workload, name] = str(error)
            samples[workload][name] = []
            print(f"{workload}, {name} failed: {error}", file=sys.stderr)
    metrics = list(report.compute_metrics(samples))
    print(report.format_table(options.contenders, metrics))
    print(f"\nMedians of up to {options.repeats}. In brackets: speed relative to the fastest peer.")
    if options.svg:
        options.svg.write_text(report.render_chart(options.contenders, metrics), encoding="utf-8")
    if options.json:
        record = {
            "machine": {"system": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()},
            "versions": {package.name: package.version for package in distributions() if package.name in PACKAGES},
            "workloads": workloads,
            "metrics": metrics,
            "samples": samples,
            "failures": {", ".join(key): message for key, message in failures.items()},
        }
        options.json.write_text(json.dumps(record, indent=2, default=asdict) + "\n", encoding="utf-8")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
