"""Reads Perdure's records through the public client, as JSON data."""

import asyncio
from contextlib import aclosing, suppress

from simulation.ledger import find_receipts, get_operation


async def read_run(client, run_id):
    """Return the run's record, with its `steps`, the `calls` of each step, `request_events` and `pause_events`."""
    record = await client.show(run_id)
    steps = await client.steps(run_id)
    calls = {path: await client.calls(run_id, path) for path in steps}
    # The events of a stalled run never end.
    events = await _read_events(client, run_id, timeout_seconds=None if record.finished else 5)
    requests = [event for event in events if event.type == "request"]
    request_events = [{"node": event.node, "kind": event.data["kind"], "time": event.time} for event in requests]
    return record.model_dump(mode="json") | {
        "created": record.created.timestamp(),
        "steps": {path: step.model_dump(mode="json") for path, step in steps.items()},
        "calls": {path: [call.model_dump(exclude={"request"}) for call in calls[path]] for path in steps},
        "request_events": request_events,
        "pause_events": [
            {"type": event.type, "time": event.time} for event in events if event.type in ("run_paused", "run_resumed")
        ],
    }


async def find_recorded_attempts(client, ledger, entry):
    """Return the receipts of the earlier attempts at `entry`'s call or effect that are in the records now."""
    earlier = {other.receipt for other in ledger.entries[: entry.receipt] if other.identity == entry.identity}
    if not earlier:
        return []
    paths = {entry.operation, *await client.steps(entry.run)}
    recorded = set()
    for path in paths:
        if get_operation(path) == entry.operation:
            recorded.update(find_receipts([call.output for call in await client.calls(entry.run, path)]))
    return sorted(earlier & recorded)


async def _read_events(client, run_id, *, timeout_seconds):
    """Read past each `run_finished`, since a run that was reopened for its pending undos has several."""
    events = []
    previous_count = None
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            while len(events) != previous_count:
                previous_count = len(events)
                async with aclosing(client.events(run_id, after=events[-1].id if events else 0)) as stream:
                    async for event in stream:
                        events.append(event)
    return events
