"""`ScheduleGateway`: every call that concerns Temporal's schedules, and the worker of their launchers.

It uses the service's own messages, because the SDK's update sends no conflict token and could overwrite a pause.
"""

import json
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from google.protobuf.duration_pb2 import Duration
from temporalio import activity
from temporalio.api.common.v1 import Payload, Payloads, WorkflowType
from temporalio.api.enums.v1 import ScheduleOverlapPolicy
from temporalio.api.schedule.v1 import Schedule, ScheduleAction, SchedulePolicies, ScheduleState
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflow.v1 import NewWorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import (
    CreateScheduleRequest,
    DeleteScheduleRequest,
    DescribeScheduleRequest,
    DescribeScheduleResponse,
    UpdateScheduleRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from perdure_flow.definition.timetable import Timetable
from perdure_worker.temporal.connection import TemporalConnection
from perdure_worker.temporal.gateway import translate_rpc_errors
from perdure_worker.temporal.schedule_specs import build_schedule_spec
from perdure_workflows.schedule_workflow import FIRE_ACTIVITY, SCHEDULE_WORKFLOW, ScheduleWorkflow

_RPC_TIMEOUT = timedelta(seconds=10)
_MAX_CACHED_LAUNCHERS = 100
"""Without a cache, the SDK may evict a launcher during its local activity, which it then logs and repeats."""
_NOTE = "Managed by `perdure serve`. To change it, edit its flow's file."
_ACTIVE_STATE = ScheduleState(notes=_NOTE)
_PAUSED_STATE = ScheduleState(notes=f"Paused. {_NOTE}", paused=True)
# A launcher handles every time that is due, so one running and one buffered launcher cover an outage of any length.
_POLICIES = SchedulePolicies(
    overlap_policy=ScheduleOverlapPolicy.SCHEDULE_OVERLAP_POLICY_BUFFER_ONE, catchup_window=Duration(seconds=60)
)


@dataclass(frozen=True)
class TemporalSchedule:
    response: DescribeScheduleResponse

    @property
    def is_paused(self) -> bool:
        return self.response.schedule.state.paused

    @property
    def external_note(self) -> str | None:
        """The note of a pause or a resumption that was made in Temporal. Each of them replaces Perdure's note."""
        state = self.response.schedule.state
        own_state = _PAUSED_STATE if state.paused else _ACTIVE_STATE
        return None if state.notes == own_state.notes else state.notes

    def find_launcher_time(self, after: float) -> float | None:
        """Return the first scheduled time later than `after` that has had or will have a launcher."""
        info = self.response.info
        times = [*(action.schedule_time for action in info.recent_actions), *info.future_action_times]
        return min((time.seconds for time in times if time.seconds > after and not time.nanos), default=None)

    def find_manual_time(self, launcher_time: float) -> float | None:
        """Return the exact time at which a person triggered the schedule in Temporal, if within that launcher's second.

        Only the time of such an action has a fraction of a second.
        """
        times = (action.schedule_time for action in self.response.info.recent_actions)
        return next(
            (time.ToMicroseconds() / 1e6 for time in times if time.seconds == launcher_time and time.nanos), None
        )


class ScheduleGateway:
    """Identifies a schedule by the key of its trigger. A failed RPC raises SetupError."""

    def __init__(self, get_connection: Callable[[], Awaitable[TemporalConnection]]) -> None:
        self._get_connection = get_connection

    async def describe(self, key: str) -> TemporalSchedule | None:
        client = await self._get_client()
        request = DescribeScheduleRequest(namespace=client.namespace, schedule_id=format_schedule_id(key))
        with translate_rpc_errors():
            response = await client.workflow_service.describe_schedule(request, retry=True, timeout=_RPC_TIMEOUT)
            return TemporalSchedule(response)
        return None

    async def apply(
        self, key: str, scope: str, timetable: Timetable, current: TemporalSchedule | None, *, is_paused: bool
    ) -> None:
        """Create the schedule if `current` is None, or update it if it differs.

        Temporal ignores the update if the schedule has changed since `current` was read.
        """
        client = await self._get_client()
        schedule = _build_schedule(key, scope, timetable, is_paused)
        fields: dict[str, Any] = {
            "namespace": client.namespace,
            "schedule_id": format_schedule_id(key),
            "identity": client.identity,
        }
        request: CreateScheduleRequest | UpdateScheduleRequest
        with translate_rpc_errors():
            if current is None:
                request = CreateScheduleRequest(schedule=schedule, request_id=str(uuid.uuid4()), **fields)
                await _create_unless_exists(client, request)
            elif not _is_equivalent(current.response.schedule, schedule):
                request = UpdateScheduleRequest(schedule=schedule, request_id=str(uuid.uuid4()), **fields)
                request.conflict_token = current.response.conflict_token
                await client.workflow_service.update_schedule(request, retry=True, timeout=_RPC_TIMEOUT)

    async def delete(self, key: str) -> None:
        client = await self._get_client()
        request = DeleteScheduleRequest(
            namespace=client.namespace, schedule_id=format_schedule_id(key), identity=client.identity
        )
        with translate_rpc_errors():
            await client.workflow_service.delete_schedule(request, retry=True, timeout=_RPC_TIMEOUT)

    async def create_worker(self, scope: str, fire: Callable[[str, float], Awaitable[list[str]]]) -> Worker:
        """Return a worker for the launchers of `scope`, each of which calls `fire` with its key and its time."""

        @activity.defn(name=FIRE_ACTIVITY)
        async def fire_schedule(key: str, launcher_time: float) -> list[str]:
            return await fire(key, launcher_time)

        return Worker(
            await self._get_client(),
            task_queue=_format_task_queue(scope),
            workflows=[ScheduleWorkflow],
            activities=[fire_schedule],
            no_remote_activities=True,
            workflow_runner=UnsandboxedWorkflowRunner(),
            debug_mode=True,
            build_id="perdure",
            max_cached_workflows=_MAX_CACHED_LAUNCHERS,
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
        )

    async def _get_client(self) -> Client:
        connection = await self._get_connection()
        return connection.client


def format_schedule_id(key: str) -> str:
    return f"perdure/{key}"


def _format_task_queue(scope: str) -> str:
    return f"perdure-schedules-{scope}"


def _build_schedule(key: str, scope: str, timetable: Timetable, is_paused: bool) -> Schedule:
    # The key is already in the schedule's id. Unencrypted, it can be compared and outlives a key rotation.
    payload = Payload(metadata={"encoding": b"json/plain"}, data=json.dumps(key).encode())
    launcher = NewWorkflowExecutionInfo(
        workflow_id=format_schedule_id(key),
        workflow_type=WorkflowType(name=SCHEDULE_WORKFLOW),
        task_queue=TaskQueue(name=_format_task_queue(scope)),
        input=Payloads(payloads=[payload]),
    )
    return Schedule(
        spec=build_schedule_spec(timetable),
        action=ScheduleAction(start_workflow=launcher),
        policies=_POLICIES,
        state=_PAUSED_STATE if is_paused else _ACTIVE_STATE,
    )


def _is_equivalent(current: Schedule, expected: Schedule) -> bool:
    """Compare two schedules, ignoring the defaults that Temporal adds to an action."""
    current_launcher = current.action.start_workflow
    expected_launcher = expected.action.start_workflow
    return (
        (current.spec, current.policies, current.state) == (expected.spec, expected.policies, expected.state)
        and current_launcher.workflow_type == expected_launcher.workflow_type
        and current_launcher.task_queue.name == expected_launcher.task_queue.name
        and current_launcher.input == expected_launcher.input
    )


async def _create_unless_exists(client: Client, request: CreateScheduleRequest) -> None:
    try:
        await client.workflow_service.create_schedule(request, retry=True, timeout=_RPC_TIMEOUT)
    except RPCError as error:
        if error.status != RPCStatusCode.ALREADY_EXISTS:
            raise
