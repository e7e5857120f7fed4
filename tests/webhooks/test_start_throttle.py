"""`StartThrottle`, with a simulated clock."""

import asyncio
from types import SimpleNamespace

import pytest

from perdure.webhooks import start_throttle


@pytest.mark.parametrize(
    ("cpu_seconds", "delivery_age_seconds", "pending_count", "expected_delay_seconds"),
    [(0, 0, 1, 0), (0.05, 0, 1, 0.1), (5, 0, 1, 0.25), (5, 1, 1, 0), (5, 0, 1001, 0)],
    ids=["idle", "over CPU share", "maximum delay", "no recent delivery", "large backlog"],
)
def test_start_delayed_only_while_busy_and_receiving(
    monkeypatch, cpu_seconds, delivery_age_seconds, pending_count, expected_delay_seconds
):
    clock = SimpleNamespace(seconds=0, cpu_seconds=0)

    async def advance_clock(seconds):
        clock.seconds += seconds

    fake_time = SimpleNamespace(monotonic=lambda: clock.seconds, process_time=lambda: clock.cpu_seconds)
    monkeypatch.setattr(start_throttle, "time", fake_time)
    monkeypatch.setattr(start_throttle, "asyncio", SimpleNamespace(sleep=advance_clock))
    throttle = start_throttle.StartThrottle()
    throttle.record_delivery()
    throttle.pending_count = pending_count
    clock.seconds = delivery_age_seconds
    clock.cpu_seconds = cpu_seconds
    asyncio.run(throttle.wait_before_start())
    assert clock.seconds - delivery_age_seconds == pytest.approx(expected_delay_seconds, abs=0.01)
