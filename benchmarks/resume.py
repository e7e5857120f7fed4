"""Measures the time from a worker's SIGKILL to its run's next model call.

    python benchmarks/resume.py

`perdure resume` starts immediately after the kill, and the measurement ends when the scripted model server receives a
request from it. The worker is killed either during a model call, or at a random time in a chain of instant calls,
which is usually during a workflow task.
"""

import random
import subprocess
import threading
import time

from harness import (
    LLM_NODE,
    PERDURE_COMMAND,
    build_chain,
    parse_round_count,
    print_durations,
    time_command,
    use_temporary_home,
    write_flow,
)

from support.model_server import ModelServer, ScriptedResponse

CALL_COUNT = 20
GOAL_SECONDS = 3


def main() -> None:
    rounds = range(parse_round_count(__doc__))
    generator = random.Random(0)
    with use_temporary_home() as home, ModelServer() as model:
        flow = write_flow(home, model.url, build_chain(LLM_NODE, CALL_COUNT))

        def measure_recovery(run_id: str, *, during_call: bool) -> float:
            request_count = len(model.requests)
            model.script("first", ScriptedResponse("second", resume_event=threading.Event() if during_call else None))
            with subprocess.Popen([*PERDURE_COMMAND, "run", flow, "--id", run_id, "--quiet"]) as worker:
                model.wait(request_count + 2)
                time.sleep(generator.uniform(0, 0.05))
                worker.kill()
                kill_time = time.monotonic()
            model.wait(lambda: model.connections == 0)
            request_count = len(model.requests)
            time_command("resume", run_id)
            return float(model.requests[request_count].time - kill_time)

        durations = [measure_recovery(f"call-{index}", during_call=True) for index in rounds]
        print_durations("killed during a model call", durations, GOAL_SECONDS)
        durations = [measure_recovery(f"any-{index}", during_call=False) for index in rounds]
        print_durations("killed at a random time", durations, GOAL_SECONDS)


if __name__ == "__main__":
    main()
