"""The times of schedules, and the validation of their triggers."""

import asyncio
import random
import uuid
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest

import perdure
from perdure_flow.definition.timetable import Timetable
from perdure_worker.temporal.schedules import ScheduleGateway, format_schedule_id
from support.commands import run_cli

DAY_SECONDS = 86_400
CLOCK_CHANGES = [
    ("Europe/Berlin", "2027-03-28"),
    ("Europe/Berlin", "2027-10-31"),
    ("America/New_York", "2027-03-14"),
    ("America/New_York", "2027-11-07"),
    ("America/Santiago", "2027-04-04"),  # At midnight.
    ("America/Santiago", "2027-09-05"),
    ("Australia/Lord_Howe", "2027-04-04"),  # By half an hour.
    ("Australia/Lord_Howe", "2027-10-03"),
]
# Each field's text, with the values that it matches.
MINUTES = {"0": {0}, "30": {30}, "15,45": {15, 45}, "*/20": {0, 20, 40}}
HOURS = {"0": {0}, "2": {2}, "1-3": {1, 2, 3}, "23": {23}, "*": set(range(24)), "*/6": {0, 6, 12, 18}}
DAYS = {"*": set(range(32)), "1-5,28": {1, 2, 3, 4, 5, 28}, "*/2": set(range(1, 32, 2)), "7/7": {7, 14, 21, 28}}
WEEKDAYS = {"*": set(range(7)), "7": {0}, "mon-fri": {1, 2, 3, 4, 5}, "5-7": {5, 6, 0}}


def parse_date(date):
    return int(datetime.fromisoformat(date).replace(tzinfo=UTC).timestamp())


def list_local_times(cron, timezone, start, end):
    timetable = Timetable(cron, timezone, None)
    after, until = (datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(timezone)) for text in (start, end))
    times = timetable.iter_range(after.timestamp(), until.timestamp())
    return [f"{timetable.to_datetime(time):%d %H:%M %Z}" for time in times]


def generate_cron(generator):
    return " ".join(
        [*(generator.choice(list(field)) for field in (MINUTES, HOURS, DAYS)), "*", generator.choice(list(WEEKDAYS))]
    )


def simulate_cron(cron, timezone, after, until):
    """Step through real time as a cron daemon does, independently of `Timetable`."""
    minute, hour, day, _, weekday = cron.split()
    combine_days = all if "*" in (day[0], weekday[0]) else any

    def is_match(local_seconds):
        local = datetime.fromtimestamp(local_seconds, UTC)
        is_day = combine_days([local.day in DAYS[day], local.isoweekday() % 7 in WEEKDAYS[weekday]])
        return is_day and local.hour in HOURS[hour] and local.minute in MINUTES[minute]

    def to_local_seconds(time):
        return time + int(datetime.fromtimestamp(time, ZoneInfo(timezone)).utcoffset().total_seconds())

    latest_seconds = to_local_seconds(after)
    for time in range(after + 300, until + 1, 300):
        local_seconds = to_local_seconds(time)
        new_local_times = range(latest_seconds + 300, local_seconds + 1, 300)
        latest_seconds = max(latest_seconds, local_seconds)
        if any(map(is_match, [local_seconds] if "*" in (minute[0], hour[0]) else new_local_times)):
            yield time


@pytest.mark.parametrize(
    ("cron", "start", "end", "expected"),
    [
        ("30 2 * * *", "2027-03-27", "2027-03-30", ["27 02:30 CET", "28 03:00 CEST", "29 02:30 CEST"]),
        ("30 2 * * *", "2027-10-30", "2027-11-02", ["30 02:30 CEST", "31 02:30 CEST", "01 02:30 CET"]),
        ("*/30 * * * *", "2027-03-28T01:00", "2027-03-28T03:30", ["28 01:30 CET", "28 03:00 CEST", "28 03:30 CEST"]),
        ("0 * * * *", "2027-10-31T01:00", "2027-10-31T03:00", ["31 02:00 CEST", "31 02:00 CET", "31 03:00 CET"]),
        ("0 9 3 * FRI", "2027-02-01", "2027-02-13", ["03 09:00 CET", "05 09:00 CET", "12 09:00 CET"]),
        ("0 9 L * *", "2028-01-01", "2028-03-01", ["31 09:00 CET", "29 09:00 CET"]),
        ("@weekly", "2027-02-01", "2027-02-15", ["07 00:00 CET", "14 00:00 CET"]),
    ],
)
def test_timetable_clock_changes_and_dialect_give_documented_times(cron, start, end, expected):
    assert list_local_times(cron, "Europe/Berlin", start, end) == expected


def test_timetable_random_crons_match_simulated_daemon_from_any_start():
    generator = random.Random(1)
    for timezone, date in CLOCK_CHANGES * 8:
        timetable = Timetable(generate_cron(generator), timezone, None)
        after = parse_date(date) - 2 * DAY_SECONDS
        until = after + 4 * DAY_SECONDS
        expected = list(simulate_cron(timetable.cron, timezone, after, until))
        assert list(timetable.iter_range(after, until)) == expected, timetable
        for previous_time, time in zip([after, *expected], expected, strict=False):
            assert timetable.find_next_time(generator.uniform(previous_time, time - 0.5)) == time, timetable
            assert timetable.find_next_time(previous_time) == time, timetable


def test_temporal_spec_random_crons_match_timetable_and_need_no_update():
    generator = random.Random(2)
    after = parse_date("2027-05-20")
    until = after + 12 * DAY_SECONDS
    timetables = [Timetable(generate_cron(generator), timezone, None) for timezone, _ in CLOCK_CHANGES]
    timetables.append(Timetable(None, "UTC", 7001))
    approximate_timetables = [Timetable(cron, "UTC", None) for cron in ("0 9 L * *", "0 9 LW * 5#4", "0 9 * * 7L")]

    async def list_temporal_times(client, timetable):
        gateway = ScheduleGateway(client.session.get_connection)
        key = f"scope/flow/{uuid.uuid4().hex}"
        await gateway.apply(key, "scope", timetable, None, is_paused=True)
        created = await gateway.describe(key)
        await gateway.apply(key, "scope", timetable, created, is_paused=True)
        assert (await gateway.describe(key)).response.conflict_token == created.response.conflict_token
        request = ListScheduleMatchingTimesRequest(namespace="default", schedule_id=format_schedule_id(key))
        request.start_time.FromSeconds(after)
        request.end_time.FromSeconds(until)
        connection = await client.session.get_connection()
        response = await connection.client.workflow_service.list_schedule_matching_times(request)
        await gateway.delete(key)
        return [time.seconds for time in response.start_time]

    async def compare_times():
        async with perdure.AsyncClient() as client:
            for timetable in timetables:
                assert await list_temporal_times(client, timetable) == list(timetable.iter_range(after, until))
            for timetable in approximate_timetables:
                assert set(await list_temporal_times(client, timetable)) > set(timetable.iter_range(after, until))

    asyncio.run(compare_times())


@pytest.mark.parametrize(
    ("trigger", "message"),
    [
        ("{}", "needs one of `cron`, `interval` and `webhook`"),
        ("{cron: '@daily', interval: 5}", "interval: cannot be combined with `cron`"),
        ("{cron: '0 0 2 * * *'}", "must have five fields"),
        ("{cron: '61 * * * *'}", "invalid or impossible minute field"),
        ("{cron: '0 0 30 2 *'}", "invalid or impossible day-of-month field"),
        ("{cron: '0 0 */31 * MON#5'}", "never matches"),
        ("{cron: '*/5 2 * 3 0L', timezone: Europe/Berlin}", "never matches a time in Europe/Berlin"),
        ("{cron: '@daily', timezone: berlin}", "did you mean 'Europe/Berlin'?"),
        ("{cron: '@daily', timezone: localtime}", "unknown time zone"),
        ("{cron: '@daily', timezone: ../../etc/passwd}", "unknown time zone"),
        ("{interval: 0}", "triggers.t.interval"),
        ("{interval: 0.5}", "must be an integer"),
        ("{interval: 5, inputs: {count: many}}", "inputs.count: 'many' is not of type 'integer'"),
        ("{interval: 5, inputs: {cuont: 1}}", "did you mean 'count'?"),
        ("{interval: 5, inputs: {text: '{{ run.id }}'}}", "not templates"),
        ("{interval: 5, inputs: {token: abc}}", "cannot supply a secret input"),
    ],
)
def test_check_invalid_schedule_reports_single_error(tmp_path, trigger, message):
    path = tmp_path / "flow.yaml"
    path.write_text(f"""
name: flow
inputs:
  count: {{type: integer, default: 1}}
  text: {{type: string, default: ""}}
  token: {{type: string, secret: true, default: null}}
triggers: {{t: {trigger}}}
nodes: {{a: {{type: set, value: {{x: 1}}}}}}
""")
    (error,) = perdure.check(path)
    assert message in str(error)


def test_check_command_valid_schedule_prints_next_times(tmp_path):
    path = tmp_path / "flow.yaml"
    path.write_text("""
name: flow
inputs: {report: {type: file}}
triggers: {yearly: {cron: "30 2 1 7 *", timezone: Europe/Berlin, inputs: {report: written-later.csv}}}
nodes: {a: {type: set, value: {x: 1}}}
""")
    command = run_cli("check", path)
    assert command.status == 0, command.stderr
    assert "yearly: 30 2 1 7 * (Europe/Berlin), next " in command.stdout
    assert command.stdout.count("-07-01 02:30 CEST") == 3
