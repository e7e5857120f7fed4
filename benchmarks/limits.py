"""Measures how much of a provider's rate limit three workers use, and how many requests it rejects.

    python benchmarks/limits.py

The provider rejects a request that exceeds its limit over the last minute, or a token bucket of one second's quota.
`share` is the quota used between the first and last accepted calls, divided by the quota for that interval.
"""

import argparse
import json
import random
from collections import deque
from typing import Any, NamedTuple

from harness import use_temporary_home

from support.cluster import start_cluster
from support.flows import write_flow_file
from support.model_server import ModelServer, RecordedRequest, ScriptedResponse

FLOW = """
    inputs: {n: {type: integer}}
    models: {limited: {model: lab/small, limits: LIMITS}}
    nodes: {ask: {type: llm, model: limited, prompt: "{{ 'word ' * 80 }}{{ inputs.n }}", retries: 20}}
    """
PROMPT_TOKENS = 100
COMPLETION_TOKEN_RANGE = (20, 180)
MEAN_LATENCY_SECONDS = 1.0
# Each allows about 20 calls a second.
LIMITS = {"requests_per_minute": 1200, "tokens_per_minute": 240_000, "concurrency": 20}


class Charge(NamedTuple):
    time: float
    cost: float


class RateLimitedProvider:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.limit = LIMITS[kind]
        self.server = ModelServer(self.respond, record=False)
        self._random = random.Random(0)
        self._accepted: list[Charge] = []
        self._rejected_count = 0
        self._last_minute: deque[Charge] = deque()
        self._bucket_capacity = self.limit / 60
        self._bucket_level = self._bucket_capacity
        self._refill_time = 0.0

    def respond(self, request: RecordedRequest) -> ScriptedResponse:
        usage = (PROMPT_TOKENS, self._random.randint(*COMPLETION_TOKEN_RANGE))
        latency_seconds = MEAN_LATENCY_SECONDS * self._random.uniform(0.5, 1.5)
        if self.kind == "concurrency":
            cost = latency_seconds / 60
            is_allowed = self.server.active <= self.limit
        else:
            cost = sum(usage) if self.kind == "tokens_per_minute" else 1
            is_allowed = self._consume_quota(request.time, cost)
        if not is_allowed:
            self._rejected_count += 1
            return ScriptedResponse(status=429, headers={"retry-after": "1"})
        self._accepted.append(Charge(request.time, cost))
        return ScriptedResponse("done", usage=usage, delay_seconds=latency_seconds)

    def _consume_quota(self, now: float, cost: float) -> bool:
        """Deduct `cost` and return True, or return False if that would exceed the limit."""
        refill = (now - self._refill_time) * self._bucket_capacity
        self._bucket_level = min(self._bucket_level + refill, self._bucket_capacity)
        self._refill_time = now
        while self._last_minute and self._last_minute[0].time <= now - 60:
            self._last_minute.popleft()
        if cost > self._bucket_level or sum(charge.cost for charge in self._last_minute) + cost > self.limit:
            return False
        self._bucket_level -= cost
        self._last_minute.append(Charge(now, cost))
        return True

    def build_report(self) -> dict[str, Any]:
        minutes = (self._accepted[-1].time - self._accepted[0].time) / 60
        share = sum(charge.cost for charge in self._accepted[:-1]) / minutes / self.limit
        return {
            self.kind: self.limit,
            "accepted": len(self._accepted),
            "refused": self._rejected_count,
            "share": round(share, 3),
            "seconds": round(minutes * 60),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1500)
    parser.add_argument("--limit", choices=LIMITS, action="append", help="only this kind")
    options = parser.parse_args()
    with use_temporary_home() as directory, start_cluster(directory) as (cluster, _):
        cluster.add_workers(3)
        for kind in options.limit or LIMITS:
            provider = RateLimitedProvider(kind)
            with provider.server, cluster.open_client() as client:
                text = FLOW.replace("LIMITS", json.dumps({kind: provider.limit}))
                flow = write_flow_file(directory / "limited.yaml", text, provider.server)
                batch = client.batch(flow, [{"n": index} for index in range(options.rows)], concurrency=200)
            print(json.dumps({**provider.build_report(), "completed": batch.completed}), flush=True)


if __name__ == "__main__":
    main()
