"""The bounds of `catchup`, `overlap` and the history, on more times than a server could run in a test."""

import random
from dataclasses import replace

import pytest

from perdure import ScheduleTrigger
from perdure.schedules.policies import MAX_QUEUED_FIRINGS, create_queued_firing, plan_firings
from perdure_store.repositories import schedules
from perdure_store.repositories.schedules import OpenRun, ScheduleLoad, StoredSchedule
from support.stores import run_with_store

NOW = 1_800_000_002
IDLE = ScheduleLoad([], {}, None, 0)
RUNNING = ScheduleLoad([], {}, OpenRun("earlier", "running", 0), 1)
WAITING = ScheduleLoad([], {}, OpenRun("earlier", "waiting", 0), 0)


def plan_after_outage(outage_seconds, load=IDLE, **fields):
    definition = ScheduleTrigger(**fields)
    return plan_firings(StoredSchedule("s/f/t", "s", 1, definition, NOW - outage_seconds), definition, load, NOW)


@pytest.mark.parametrize("catchup", ["last", "all", "none"])
def test_plan_restart_of_seconds_queues_every_time(catchup):
    firings = plan_after_outage(20, interval=5, catchup=catchup)
    assert [(firing.source, firing.status) for firing in firings] == [("schedule", "queued")] * 4


@pytest.mark.parametrize(("catchup", "queued_count"), [("last", 1), ("none", 1), ("all", MAX_QUEUED_FIRINGS)])
def test_plan_outage_of_weeks_gives_one_skip_and_bounded_queue(catchup, queued_count):
    skip, *queued = plan_after_outage(21 * 86_400, interval=5, catchup=catchup)
    assert (skip.reason, skip.count) == ("missed", 21 * 17_280 - queued_count)
    assert [firing.time for firing in queued] == list(range(int(skip.last_time) + 5, NOW, 5))


@pytest.mark.parametrize(
    ("outage_seconds", "load", "expected_status"),
    [
        (5, RUNNING, "skipped"),
        (5, replace(RUNNING, queued_counts={"backfill": 3}), "queued"),
        (5, replace(WAITING, queued_counts={"backfill": 3}), "skipped"),
        (600, RUNNING, "queued"),
        (600, WAITING, "skipped"),
    ],
)
def test_plan_overlap_skip_yields_only_to_catchup_and_backfill(outage_seconds, load, expected_status):
    assert plan_after_outage(outage_seconds, load, interval=5)[-1].status == expected_status


def test_plan_random_state_covers_each_time_once_within_queue_limit():
    generator = random.Random(3)
    for _ in range(200):
        fields = {
            **generator.choice([{"interval": 7}, {"cron": "*/2 * * * *"}]),
            "overlap": generator.choice(["skip", "queue", "allow"]),
            "catchup": generator.choice(["last", "all", "none"]),
        }
        queued_count = generator.choice([1, 998, 1000])
        load = replace(generator.choice([IDLE, RUNNING, WAITING]), queued_counts={"schedule": queued_count})
        outage_seconds = generator.choice([1, 50, 300, 9000])
        firings = plan_after_outage(outage_seconds, load, **fields)
        timetable = ScheduleTrigger(**fields).timetable
        ranges = [list(timetable.iter_range(firing.time - 1, firing.last_time)) for firing in firings]
        assert [time for times in ranges for time in times] == list(timetable.iter_range(NOW - outage_seconds, NOW))
        assert [firing.count for firing in firings] == [len(times) for times in ranges]
        assert queued_count + sum(firing.status == "queued" for firing in firings) <= MAX_QUEUED_FIRINGS


def test_repository_long_history_trimmed_except_pending_firings(tmp_path, monkeypatch):
    monkeypatch.setattr(schedules, "MAX_HISTORY_LENGTH", 5)

    async def save_firings(store):
        await store.schedules.insert(StoredSchedule("s/f/t", "s", 1, ScheduleTrigger(interval=5), 0))
        for time in range(100):
            firing = replace(
                create_queued_firing("s/f/t", time, "schedule", time), status="started" if time else "queued"
            )
            schedule = await store.schedules.get("s/f/t")
            assert await store.schedules.save(schedule, [firing])
        assert not await store.schedules.save(schedule, [create_queued_firing("s/f/t", 500, "schedule", 500)])
        return [firing.time for firing in await store.schedules.list_firings("s/f/t", 1000)]

    assert run_with_store(tmp_path, save_firings) == [*range(99, 93, -1), 0]
