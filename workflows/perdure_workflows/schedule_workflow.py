"""The launcher: the Temporal workflow that a Temporal schedule starts at each of its times."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy, SearchAttributeKey

SCHEDULE_WORKFLOW = "perdure.schedule"
FIRE_ACTIVITY = "perdure.fire_schedule"
_SCHEDULED_TIME = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")
_ATTEMPT_TIMEOUT = timedelta(seconds=60)
# A failed launcher loses nothing, because the servers also look for overdue times.
_RETRY_POLICY = RetryPolicy(maximum_attempts=3)


@workflow.defn(name=SCHEDULE_WORKFLOW)
class ScheduleWorkflow:
    @workflow.run
    async def run(self, key: str) -> list[str]:
        """Make a server handle the due times of the trigger `key`, and return a description of each firing."""
        info = workflow.info()
        scheduled_time = info.typed_search_attributes.get(_SCHEDULED_TIME) or info.start_time
        descriptions: list[str] = await workflow.execute_local_activity(
            FIRE_ACTIVITY,
            args=[key, scheduled_time.timestamp()],
            start_to_close_timeout=_ATTEMPT_TIMEOUT,
            retry_policy=_RETRY_POLICY,
        )
        return descriptions
