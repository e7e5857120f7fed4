"""Times a map of model calls in which one item fails, and then its rerun. The model responds at once.

python benchmarks/rerun.py [--items 10000]
"""

import argparse
import json
import subprocess
import time
from pathlib import Path
from typing import Any

from harness import LLM_NODE, PERDURE_COMMAND, time_command, use_temporary_home, write_flow

from support.model_server import ModelServer, RecordedRequest, ScriptedResponse

GOAL_RATIO = 0.2


def measure_rerun(directory: Path, title: str, item_count: int, failing_item: int, **map_fields: Any) -> None:
    failing_prompts = {f"item {failing_item}"}

    def respond(request: RecordedRequest) -> ScriptedResponse:
        return ScriptedResponse(request.prompt, status=400 if request.prompt in failing_prompts else 200)

    with ModelServer(respond) as model:
        each = {
            "type": "map",
            "over": "{{ inputs.numbers }}",
            "concurrency": 100,
            "nodes": {"say": {**LLM_NODE, "prompt": "item {{ item }}"}},
            "outputs": {"text": "{{ say.text }}"},
            **map_fields,
        }
        inputs = {"numbers": {"type": "array", "default": list(range(item_count))}}
        flow = write_flow(directory, model.url, {"each": each}, inputs=inputs, outputs={"texts": "{{ each.results }}"})
        start_time = time.perf_counter()
        subprocess.run([*PERDURE_COMMAND, "run", flow, "--id", flow.stem, "--quiet"], capture_output=True)
        run_seconds = time.perf_counter() - start_time
        run_call_count = len(model.requests)

        failing_prompts.clear()
        start_time = time.perf_counter()
        rerun = subprocess.run([*PERDURE_COMMAND, "rerun", flow.stem, "--json"], capture_output=True, check=True)
        rerun_seconds = time.perf_counter() - start_time
        rerun_call_count = len(model.requests) - run_call_count
    assert json.loads(rerun.stdout)["outputs"]["texts"] == [{"text": f"item {item}"} for item in range(item_count)]
    print(
        f"{title:<28}run {run_seconds:.1f} s, {run_call_count:,} calls; rerun {rerun_seconds:.1f} s,"
        f" {rerun_call_count:,} calls; ratio {rerun_seconds / run_seconds:.2f} (goal: under {GOAL_RATIO:g})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=10_000)
    item_count = parser.parse_args().items
    with use_temporary_home() as directory:
        time_command("run", write_flow(directory, "http://127.0.0.1", {"start": {"type": "set", "value": 1}}))
        measure_rerun(directory, "the last item fails the run", item_count, item_count - 1)
        measure_rerun(directory, "max_failures tolerates one", item_count, item_count // 2, max_failures=1)


if __name__ == "__main__":
    main()
