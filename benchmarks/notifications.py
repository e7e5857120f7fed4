"""Fails runs while their receiver is down and `serve` is being killed, and counts what the receiver gets afterwards."""

import argparse
import collections
import random
import time

from harness import use_temporary_home

from support.api_server import ApiServer
from support.flows import wait_until
from support.receivers import run_receiver, write_notifying_flow

TIMEOUT_SECONDS = 900


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--kills", type=int, default=5)
    arguments = parser.parse_args()
    generator = random.Random(0)
    runs_per_server = arguments.runs // arguments.kills
    with use_temporary_home() as home, run_receiver() as receiver:
        directory = write_notifying_flow(home / "flows", {"env": "ALERT_URL"}).parent
        # While it is down, the receiver is slow to refuse, so that kills interrupt attempts.
        receiver.response = lambda request: (time.sleep(0.1), (503, {}))[1]
        run_ids = set()
        for _ in range(arguments.kills):
            with ApiServer(directory, ALERT_URL=receiver.url) as server:
                run_ids |= {server.run("alerting", wait=False)["id"] for _ in range(runs_per_server)}
                time.sleep(generator.uniform(0, 2))
                server.kill()
        refused_count = len(receiver.requests)
        with ApiServer(directory, ALERT_URL=receiver.url):
            receiver.response = (200, {})
            start_time = time.monotonic()
            wait_until(lambda: {payload["run"]["id"] for payload in receiver.payloads} >= run_ids, TIMEOUT_SECONDS)
            elapsed_seconds = time.monotonic() - start_time
        id_counts = collections.Counter(request.headers["webhook-id"] for request in receiver.accepted)
    print(f"{len(run_ids):,} failed runs, {arguments.kills} kills, {refused_count:,} refused attempts")
    print(f"{len(id_counts):,} notifications received, {id_counts.total() - len(id_counts)} of them twice")
    print(f"the last arrived {elapsed_seconds:.1f} s after the receiver was back")
    assert len(id_counts) == len(run_ids)


if __name__ == "__main__":
    main()
