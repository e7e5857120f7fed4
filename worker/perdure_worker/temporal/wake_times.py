"""Finding out when a workflow next needs a worker, without running it."""

import time

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

NO_TIMER_WAKE_TIME = 1e12
"""Later than any timer. It is finite, so that the store can do arithmetic with it."""
_NANOSECONDS_PER_SECOND = 1e9


async def find_wake_time(client: Client, workflow_id: str) -> float:
    """Return the time of the workflow's next timer, or the present time unless it is open and has no pending task.

    Only the history lists timers.
    """
    handle = client.get_workflow_handle(workflow_id)
    fire_times: dict[str, float] = {}
    last_event_id = 0
    try:
        async for event in handle.fetch_history_events():
            last_event_id = event.event_id
            if event.HasField("timer_started_event_attributes"):
                timer = event.timer_started_event_attributes
                nanoseconds = event.event_time.ToNanoseconds() + timer.start_to_fire_timeout.ToNanoseconds()
                fire_times[timer.timer_id] = nanoseconds / _NANOSECONDS_PER_SECOND
            else:
                fire_times.pop(event.timer_fired_event_attributes.timer_id, None)
                fire_times.pop(event.timer_canceled_event_attributes.timer_id, None)
        description = (await handle.describe()).raw_description
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return time.time()
    info = description.workflow_execution_info
    has_task = description.HasField("pending_workflow_task") or bool(description.pending_activities)
    if has_task or info.HasField("close_time") or info.history_length != last_event_id:
        return time.time()
    return min(fire_times.values(), default=NO_TIMER_WAKE_TIME)
