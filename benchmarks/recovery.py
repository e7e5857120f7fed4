"""Takes a large map through an outage, an expired key and a bug, with the CLI, and counts the work at the servers.

python benchmarks/recovery.py --items 10000 --outage-seconds 300
"""

import argparse
import json
import subprocess
import time
from collections import Counter
from pathlib import Path

from harness import PERDURE_COMMAND, use_temporary_home

from support.model_server import ModelServer, RecordedRequest, ScriptedResponse
from support.web_server import run_web_server

RUN_ID = "recovery"


class Provider:
    """Has an outage after a quarter of the items, and rejects the old key after half of them."""

    def __init__(self, item_count: int, outage_seconds: float) -> None:
        self.paid_prompts: Counter[str] = Counter()
        self.error_counts: Counter[int] = Counter()
        self.recovery_delay_seconds: float | None = None
        self._item_count = item_count
        self._outage_seconds = outage_seconds
        self._outage_end: float | None = None

    def respond(self, request: RecordedRequest) -> ScriptedResponse:
        paid_count = len(self.paid_prompts)
        if self._outage_end is None and paid_count >= self._item_count // 4:
            self._outage_end = request.time + self._outage_seconds
        status = 200
        if self._outage_end is not None and request.time < self._outage_end:
            status = 503
        elif paid_count >= self._item_count // 2 and request.headers["authorization"] == "Bearer old-key":
            status = 401
        if status != 200:
            self.error_counts[status] += 1
            return ScriptedResponse(status=status)
        if self._outage_end is not None and self.recovery_delay_seconds is None:
            self.recovery_delay_seconds = request.time - self._outage_end
        self.paid_prompts[request.prompt] += 1
        return ScriptedResponse(request.prompt)


def write_map_flow(path: Path, model_url: str, effects_url: str, item_count: int, last_step: str) -> None:
    send = {"type": "http", "method": "POST", "url": effects_url + "/send/{{ draft.text }}"}
    nodes = {
        "draft": {"type": "llm", "model": "lab/small", "prompt": "{{ item }}"},
        "send": {**send, "undo": {**send, "url": effects_url + "/undo/{{ draft.text }}"}},
        "score": {"type": "set", "value": last_step, "after": "send"},
    }
    each = {"type": "map", "over": list(range(item_count)), "concurrency": 50, "nodes": nodes}
    flow = {
        "name": "recovery",
        "on_error": "pause",
        "providers": {"lab": {"base_url": model_url, "api_key_env": "LAB_API_KEY"}},
        "nodes": {"each": {**each, "outputs": {"score": "{{ score.value }}"}}},
        "outputs": {"total": "{{ each.results | sum(attribute='score') }}"},
    }
    path.write_text(json.dumps(flow))


def run_command(title: str, *arguments: object) -> dict:
    start_time = time.perf_counter()
    process = subprocess.run([*PERDURE_COMMAND, *map(str, arguments), "--json", "--quiet"], capture_output=True)
    assert process.stdout, process.stderr.decode()[-2000:]
    record = json.loads(process.stdout)
    error_type = record["error"]["type"] if record["error"] else ""
    elapsed_seconds = time.perf_counter() - start_time
    print(f"{title:<36}exit {process.returncode}, {record['status']} {error_type}, {elapsed_seconds:.0f} s")
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--outage-seconds", type=float, default=300)
    arguments = parser.parse_args()
    item_count = arguments.items
    provider = Provider(item_count, arguments.outage_seconds)
    with (
        use_temporary_home() as home,
        ModelServer(provider.respond, record=False) as model,
        run_web_server() as effects,
    ):
        flow = home / "flow.json"
        faulty_step = f"{{{{ item + 0 // (item - {item_count * 3 // 4}) }}}}"
        write_map_flow(flow, model.url, effects.url, item_count, faulty_step)
        (home / ".env").write_text("LAB_API_KEY=old-key\n")
        run_command("run, through the outage", "run", flow, "--id", RUN_ID)
        (home / ".env").write_text("LAB_API_KEY=new-key\n")
        run_command("resume with a new key", "resume", RUN_ID)
        write_map_flow(flow, model.url, effects.url, item_count, "{{ item }}")
        record = run_command("resume with the corrected flow", "resume", RUN_ID, "--flow", flow)
    effect_counts = Counter(request.path for request in effects.requests)
    print(f"rejected requests: {dict(provider.error_counts)}")
    print(f"first successful call {provider.recovery_delay_seconds:.1f} s after the outage")
    print(f"{provider.paid_prompts.total():,} paid calls and {effect_counts.total():,} side effects")
    assert record["outputs"] == {"total": sum(range(item_count))}
    assert provider.paid_prompts == Counter(map(str, range(item_count)))
    assert effect_counts == Counter(f"/send/{index}" for index in range(item_count))


if __name__ == "__main__":
    main()
