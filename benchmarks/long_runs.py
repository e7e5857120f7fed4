"""Runs a long agent, a wide map and a long thread against a scripted model that counts its calls.

    python benchmarks/long_runs.py [--turns 1000] [--items 10000] [--messages 1000]

The worker of the agent and of the map gets SIGKILL three times, the second time together with the Temporal server.
`perdure run` with the same id resumes it. A size of 0 skips that part.
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path
from statistics import mean, median

from harness import use_temporary_home

import perdure
from support.commands import Command
from support.effects import read_notes
from support.flows import wait_until, write_flow_file
from support.long_runs import AGENT_FLOW, MAP_FLOW, CountingModel, fetch_histories, measure_bytes_per_turn
from support.model_server import ModelServer

CHAT_FLOW = """
inputs: {message: {type: string}}
nodes: {chat: {type: llm, model: lab, history: use, prompt: "{{ inputs.message }}"}}
outputs: {reply: "{{ chat.text }}"}
"""
KILL_FRACTIONS = (0.25, 0.5, 0.75)
TIMEOUT_SECONDS = 1800


def format_store_size(home: Path) -> str:
    return f"store {(home / 'store.db').stat().st_size / 1e6:.0f} MB"


def run_with_kills(home: Path, flow_text: str, size: int) -> str:
    """Run the flow to completion, check its outputs, and return a summary of the time, calls and storage used."""
    counter = CountingModel()
    start_time = time.monotonic()
    with ModelServer(counter, record=False) as model:
        flow = write_flow_file(home / "flow.yaml", flow_text, model)
        arguments = ("run", flow, "-i", f"size={size}", "--id", "long", "--quiet")
        env = {"PERDURE_HOME": str(home)}
        for fraction in KILL_FRACTIONS:
            with Command(*arguments, env=env) as worker:
                wait_until(
                    lambda: len(counter.calls) >= fraction * size or worker.process.poll() is not None,  # noqa: B023
                    TIMEOUT_SECONDS,
                )
                assert worker.status is None, worker.stderr
                if fraction == KILL_FRACTIONS[1]:
                    os.kill(json.loads((home / "temporal" / "daemon.json").read_text())["pid"], signal.SIGKILL)
        assert Command(*arguments, env=env).wait(TIMEOUT_SECONDS).json == list(range(1, size + 1))
    elapsed_seconds = time.monotonic() - start_time
    repeated_count = counter.calls.total() - len(counter.calls)
    history_count = len(fetch_histories(home, "long"))
    return (
        f"{elapsed_seconds:.0f} s, {counter.calls.total():,} model calls ({repeated_count} repeated), "
        f"{history_count} histories, {format_store_size(home)}"
    )


def measure_agent(turn_count: int) -> None:
    with use_temporary_home() as home:
        summary = run_with_kills(home, AGENT_FLOW, turn_count)
        print(f"{turn_count:,}-turn agent: {summary}, {len(read_notes(home)):,} tool calls")
        sizes = measure_bytes_per_turn(fetch_histories(home, "long"))
        for end in (turn_count // 10, turn_count):
            print(f"  history bytes per turn, mean of the 20 up to turn {end:,}: {mean(sizes[:end][-20:]):,.0f}")


def measure_map(item_count: int) -> None:
    with use_temporary_home() as home:
        print(f"{item_count:,}-item map: {run_with_kills(home, MAP_FLOW, item_count)}")


def measure_thread(message_count: int) -> None:
    with use_temporary_home() as home, ModelServer(record=False) as model:
        flow = write_flow_file(home / "flow.yaml", CHAT_FLOW, model)
        durations = []
        with perdure.Client(home=home) as client:
            for turn in range(message_count // 2):
                start_time = time.monotonic()
                last_run = client.chat(flow, f"This is message {turn}. " * 10, thread="long")
                durations.append(time.monotonic() - start_time)
            assert len(client.thread("long").messages) == 2 * len(durations)
        history_bytes = sum(event.ByteSize() for event in fetch_histories(home, last_run.id)[0])
        summary = f"{history_bytes:,} history bytes in its last turn, {format_store_size(home)}"
        print(f"{message_count:,}-message thread: {summary}")
        for end in (len(durations) // 10, len(durations)):
            milliseconds = 1000 * median(durations[:end][-20:])
            print(f"  ms per turn, median of the 20 up to message {2 * end:,}: {milliseconds:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=1000)
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--messages", type=int, default=1000)
    options = parser.parse_args()
    if options.turns:
        measure_agent(options.turns)
    if options.items:
        measure_map(options.items)
    if options.messages:
        measure_thread(options.messages)


if __name__ == "__main__":
    main()
