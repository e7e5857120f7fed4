"""The parts of `retry` that need no server: its window in simulated time, its circuit breaker and its ids."""

import heapq
import random

import pytest

from perdure.executions.ids import validate_id
from perdure.records import RunError
from perdure.recovery.retry_breaker import DEFAULT_FAILURE_LIMIT, MAX_STALLED_RUNS, CircuitBreaker, FailureGroup
from perdure.recovery.retry_ids import derive_rerun_id, is_derived_rerun_id
from perdure.recovery.retry_window import CongestionWindow

RUN_COUNT = 1000
AUTH_ERROR = RunError(type="auth", message="rejected", attempts=1)
GROUP = FailureGroup("first", "auth")
OTHER_GROUP = FailureGroup("second", "auth")


def simulate_retry(generator, concurrency, requests_per_second, burst_seconds, latency_seconds, random_rate=0):
    """Return the simulated duration of `RUN_COUNT` successful calls, and the number of calls that were rejected."""
    window = CongestionWindow(20)
    now = 0.0
    in_flight = []
    bucket_capacity = max(requests_per_second * burst_seconds, 1)
    bucket_level = bucket_capacity
    refill_time = 0.0
    started_count = 0
    rejected_count = 0
    while started_count < RUN_COUNT:
        if in_flight and (len(in_flight) >= window.slot_count or in_flight[0][0] <= window.next_start_time):
            end_time, duration_seconds = heapq.heappop(in_flight)
            now = max(now, end_time)
            window.record_success(now)
            window.record_duration(duration_seconds)
            continue
        now = max(now, window.next_start_time)
        window.record_start(now)
        bucket_level = min(bucket_level + (now - refill_time) * requests_per_second, bucket_capacity)
        refill_time = now
        is_over_limit = bucket_level < 1 or sum(end_time > now for end_time, _ in in_flight) >= concurrency
        if is_over_limit or generator.random() < random_rate:
            rejected_count += 1
            window.record_rate_limit(window.generation, now, None)
            continue
        bucket_level -= 1
        started_count += 1
        duration_seconds = latency_seconds * generator.uniform(0.5, 1.5)
        heapq.heappush(in_flight, (now + duration_seconds, duration_seconds))
    return now, rejected_count


@pytest.mark.parametrize("seed", range(20))
def test_window_with_unknown_limits_is_rarely_rejected_and_uses_the_quota(seed):
    generator = random.Random(seed)
    concurrency = generator.choice([2, 5, 10, 100])
    requests_per_second = generator.choice([1, 5, 20, 1000])
    latency_seconds = generator.choice([0.2, 1, 5])
    burst_seconds = generator.choice([1, 60])
    seconds, rejected_count = simulate_retry(
        generator, concurrency, requests_per_second, burst_seconds, latency_seconds
    )
    max_rate = min(requests_per_second, min(concurrency, 20) / latency_seconds)
    assert rejected_count < 0.05 * RUN_COUNT
    assert RUN_COUNT / seconds > 0.4 * max_rate


def test_window_with_rate_limits_that_are_unrelated_to_its_load_does_not_collapse():
    seconds, _ = simulate_retry(random.Random(0), 100, 1000, 1, latency_seconds=0.2, random_rate=0.05)
    assert seconds < 2 * RUN_COUNT * 0.2


def test_breaker_counts_concurrent_provider_failures_once():
    breaker = CircuitBreaker()
    for _ in range(20):
        breaker.record_failure(GROUP, AUTH_ERROR, start_time=0, now=1)
    assert not breaker.is_blocked(GROUP)
    for start_time in range(1, 5):
        breaker.record_failure(GROUP, AUTH_ERROR, start_time, now=start_time + 1)
    assert breaker.get_persistent_error(GROUP) == AUTH_ERROR


def test_breaker_stops_another_flow_only_if_it_fails_before_any_success():
    breaker = CircuitBreaker()
    for start_time in range(5):
        breaker.record_failure(GROUP, AUTH_ERROR, start_time, now=start_time)
    assert not breaker.is_blocked(OTHER_GROUP)
    breaker.record_failure(OTHER_GROUP, AUTH_ERROR, 5, now=5)
    assert breaker.is_blocked(OTHER_GROUP)
    breaker.record_success(OTHER_GROUP)
    breaker.record_failure(OTHER_GROUP, AUTH_ERROR, 6, now=6)
    assert not breaker.is_blocked(OTHER_GROUP)


def test_breaker_tolerates_failures_that_are_specific_to_runs():
    breaker = CircuitBreaker()
    error = RunError(type="invalid_output", message="not JSON", attempts=1)
    for _ in range(DEFAULT_FAILURE_LIMIT - 1):
        breaker.record_failure(GROUP, error, 0, now=1)
    assert not breaker.is_blocked(GROUP)
    breaker.record_failure(GROUP, error, 0, now=1)
    assert breaker.is_blocked(GROUP)


def test_breaker_blocks_group_while_its_runs_wait_out_an_outage():
    breaker = CircuitBreaker()
    for index in range(MAX_STALLED_RUNS):
        breaker.record_stall(GROUP, f"run{index}", "HTTP 503")
    assert (breaker.is_blocked(GROUP), breaker.is_blocked(OTHER_GROUP)) == (True, False)
    breaker.discard_stall(GROUP, "run0")
    assert not breaker.is_blocked(GROUP)


@pytest.mark.parametrize("origin_id", ["a", "x" * 200, "a-retry-0123456789ab"])
def test_rerun_ids_along_a_chain_are_valid_and_distinct(origin_id):
    ids = [origin_id]
    for _ in range(100):
        ids.append(derive_rerun_id(ids[-1], 1.0))
        validate_id("run id", ids[-1])
    assert len(set(ids)) == len(ids)
    assert len(ids[-1]) == len(ids[1])
    assert is_derived_rerun_id(ids[-1])
    assert derive_rerun_id(origin_id, 2.0) != ids[1]
