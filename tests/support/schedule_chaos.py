"""Runs schedules on two servers of one cluster while killing them and Temporal, and audits the runs."""

import json
import random
import time
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise

from perdure_worker.embedded import temporal_server
from support.api_server import ApiServer
from support.cluster import start_cluster
from support.flows import wait_until

FAULTS = ("kill one server", "restart Temporal", "kill both servers")
_TIMEOUT_SECONDS = 600


def run_schedule_chaos(directory, fault_count, *, overlaps=("allow", "queue"), seed=1, **server_options):
    """Return the counts of `audit_runs` for each of `overlaps`. Each has a schedule that fires every second."""
    generator = random.Random(seed)
    flow = {
        "name": "chaos",
        "triggers": {overlap: {"interval": 1, "overlap": overlap, "catchup": "all"} for overlap in overlaps},
        "nodes": {"stamp": {"type": "set", "value": {"time": "{{ run.scheduled_at }}"}}},
    }
    flow_directory = directory / "flows"
    flow_directory.mkdir(parents=True)
    (flow_directory / "chaos.yaml").write_text(json.dumps(flow))
    with start_cluster(directory) as (cluster, _), cluster.open_client() as client, ExitStack() as stack:

        def start_server(index):
            home = directory / f"server-{index}"
            server = ApiServer(flow_directory, **server_options, **cluster.env, PERDURE_HOME=home)
            stack.callback(server.http.close)
            stack.callback(server.kill)
            return server

        def has_firing_after(start_time):
            firings = [schedule.last_firing for schedule in client.schedules()]
            return len(firings) == len(overlaps) and all(
                item and item.time.timestamp() > start_time for item in firings
            )

        def wait_for_new_firing():
            start_time = time.time()
            wait_until(lambda: has_firing_after(start_time), _TIMEOUT_SECONDS)

        servers = [start_server(0), start_server(1)]
        for fault_index in range(fault_count):
            wait_for_new_firing()
            time.sleep(generator.uniform(0, 0.2))  # The start of the firing's run is in progress.
            fault = FAULTS[fault_index % len(FAULTS)]
            if fault == "restart Temporal":
                temporal_server.stop_server(directory, force=True)
                temporal_server.ensure_running(directory)
                continue
            indexes = [0, 1] if fault == "kill both servers" else [generator.randrange(2)]
            for index in indexes:
                servers[index].kill()
            for index in indexes:
                servers[index] = start_server(index)
        wait_for_new_firing()

        # A pause would hold the queued firings, so an edit ends the times instead.
        for trigger in flow["triggers"].values():
            trigger["interval"] = 300_000_000
        (flow_directory / "chaos.yaml").write_text(json.dumps(flow))

        def is_finished():
            time.sleep(0.2)
            if any(schedule.interval == 1 or schedule.queued for schedule in client.schedules()):
                return False
            return not client.runs(status="running")

        wait_until(is_finished, _TIMEOUT_SECONDS)
        runs = client.runs(limit=1_000_000)
        return {
            overlap: audit_runs(
                [run for run in runs if run.trigger == overlap], client.schedule_firings(overlap, limit=5000)
            )
            for overlap in overlaps
        }


def audit_runs(runs, firings):
    """Compare the runs of a schedule that fires every second with the times from its first to its last."""
    run_counts = Counter(int(run.triggered.timestamp()) for run in runs)
    recorded_times = [*run_counts, *(int(firing.last_time.timestamp()) for firing in firings)]
    times = range(min(recorded_times), max(recorded_times) + 1)
    ordered_runs = sorted((run for run in runs if run.finished), key=lambda run: run.triggered)
    return {
        "times": len(times),
        "lost": sum(time not in run_counts for time in times),
        "repeated": sum(count > 1 for count in run_counts.values()),
        "incomplete": sum(run.status != "completed" for run in runs),
        "overlapping": sum(later.created < earlier.finished for earlier, later in pairwise(ordered_runs)),
    }
