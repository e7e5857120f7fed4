"""Times how soon a worker with a fraction of a core continues a killed run that has a long history."""

import argparse
import signal
import subprocess
import time

from harness import LLM_NODE, PERDURE_COMMAND, start_model_process, use_temporary_home, write_flow

import perdure

PERIOD_SECONDS = 0.1
TIMEOUT_SECONDS = 300
MEASURED_CALL_COUNT = 50


def count_completed_calls(client: perdure.Client, run: str) -> int:
    return sum(step.type == "llm" and step.status == "completed" for step in client.steps(run).values())


def throttle_process(process: subprocess.Popen[bytes], share: float, seconds: float) -> None:
    """Let `process` run for `share` of each period, and leave it stopped."""
    for _ in range(round(seconds / PERIOD_SECONDS)):
        process.send_signal(signal.SIGCONT)
        time.sleep(PERIOD_SECONDS * share)
        process.send_signal(signal.SIGSTOP)
        time.sleep(PERIOD_SECONDS * (1 - share))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=0.1, help="of one core (%(default)s)")
    parser.add_argument("--calls", type=int, default=550, help="made before the kill (%(default)s)")
    options = parser.parse_args()
    with use_temporary_home() as directory, start_model_process() as url, perdure.Client() as client:
        items = {"type": "map", "over": "{{ range(5000) | list }}", "concurrency": 1, "nodes": {"call": LLM_NODE}}
        command = [*PERDURE_COMMAND, "run", write_flow(directory, url, {"items": items}), "--id", "slow", "--quiet"]
        with subprocess.Popen(command) as process:
            while not client.runs() or count_completed_calls(client, "slow") < options.calls:
                time.sleep(0.1)
            process.kill()
        initial_count = count_completed_calls(client, "slow")
        print(f"killed after {initial_count} calls")
        with subprocess.Popen([*PERDURE_COMMAND, "resume", "slow", "--quiet"]) as process:
            start = time.monotonic()
            try:
                # The call that was in flight is repeated without a replay, so only the second shows progress.
                for call_count in (2, MEASURED_CALL_COUNT):
                    while count_completed_calls(client, "slow") < initial_count + call_count:
                        assert time.monotonic() - start < TIMEOUT_SECONDS, "the run made no progress"
                        throttle_process(process, options.share, 0.5)
                    print(f"{call_count} more calls after {time.monotonic() - start:.1f} s at {options.share:.0%}")
            finally:
                process.kill()


if __name__ == "__main__":
    main()
