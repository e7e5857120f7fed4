"""`Notifier`: turns a change of a run or a batch into writes that are committed with that change."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from cachetools import LRUCache
from temporalio import activity

from perdure_activities.notifications.routes import Route, compute_digest, identify_receiver, list_routes
from perdure_activities.notifications.validation import warn_about_receivers
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.site_lookup import resolve_site, strip_indexes
from perdure_flow.compiler.snapshot import parse_snapshot
from perdure_flow.contracts.payloads import PauseUpdate, RunInfo
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.notifications import Notification
from perdure_flow.errors import UsageError
from perdure_flow.nodes import Map
from perdure_flow.truncation import truncate_for_message
from perdure_store.database import Write
from perdure_store.repositories.notification_inserts import NotificationSource, Topic, build_notification_insert
from perdure_store.rows import StoredExecution
lazy from perdure_activities.runtime.services import Services
lazy from perdure_activities.runtime.step import Step

MAX_TEXT_LENGTH = 2000
"""For an error's message, a pause's reason and a request's message."""
REQUEST_INTERVAL_SECONDS = 60
"""The minimum time between two notifications about the requests of one batch, or of one node in a map."""
TRIGGER_INTERVAL_SECONDS = 300
_REMINDER_INTERVAL_SHARE = 0.9
"""Reminders within this share of their interval are merged. It is below 1 because timers fire late by varying times."""
_MAX_CACHED_SNAPSHOTS = 256
_ITEM_INDEX = re.compile(r"\[\d+\]")


@dataclass(frozen=True)
class _Subscription:
    """The receivers of one version of a flow."""

    flow: str
    snapshot: str
    routes: list[Route]


@dataclass(frozen=True)
class _Event:
    source: NotificationSource
    identity: tuple[object, ...]
    """Distinguishes it from the other events of its subject. A repeated activity has the same one."""
    details: dict[str, Any]
    topic: Topic | None = None


class Notifier:
    """A method named `build_*_writes` returns no writes if no receiver wants the event.

    The dispatcher is woken when the calling activity ends. Other callers call `wake_dispatcher` after their commit.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = services.store
        self._dispatcher = services.notification_dispatcher
        self._subscriptions: LRUCache[str, _Subscription] = LRUCache(_MAX_CACHED_SNAPSHOTS)
        self._has_new_work = False
        self._logged_warnings: set[str] = set()

    async def check_receivers(self, flow: Flow) -> None:
        """Warn once about each receiver of `flow` that this process, which is about to execute it, cannot notify.

        The run starts regardless: a trigger's run that did not start could not be reported to that receiver either.
        """
        self._dispatcher.adopt(directory=str(flow.directory))
        if flow.notifications:
            await warn_about_receivers(flow, self._logged_warnings, imports_apprise=False)

    def wake_dispatcher(self) -> None:
        if self._has_new_work:
            self._dispatcher.wake()

    async def build_finish_writes(
        self, run: RunInfo, status: str, error: dict[str, Any] | None, *, is_terminated: bool = False
    ) -> list[Write]:
        if (await self._get_subscription(run.snapshot)).routes and run.batch is not None:
            self._request_wake()  # The row may be the last of its batch.
        if run.batch is not None or (status == "cancelled" and not is_terminated):
            return []
        source = NotificationSource("completed" if status == "completed" else "failed", "run", run.id)
        # A run that is reopened for its pending undos finishes again, with the same identity.
        return await self._build_writes(run.snapshot, _Event(source, ("finished",), _describe(status, error)))

    async def build_pause_writes(self, run: RunInfo, update: PauseUpdate | None) -> list[Write]:
        if update is None or not update.is_paused:
            return []
        error = None if update.failure is None else update.failure.to_run_error()
        source = _create_source("paused", run, epoch=update.epoch)
        topic = None if run.batch is None else Topic("paused", "pause")
        details = _describe("paused", error, update.reason)
        return await self._build_writes(run.snapshot, _Event(source, (run.id, run.retry, update.epoch), details, topic))

    async def notify_pause(self, run: RunInfo, update: PauseUpdate) -> None:
        """Send `paused` for a run that has no worker. If one reports the same pause later, it is not sent again."""
        if writes := await self.build_pause_writes(run, update):
            await self._store.database.write(writes)
            self.wake_dispatcher()

    async def build_batch_pause_writes(
        self, batch_id: str, epoch: int, kind: str, message: str, error_type: str | None = None
    ) -> list[Write]:
        batch = await self._store.batches.get(batch_id)
        if batch is None:
            return []
        error = None if error_type is None else {"type": error_type, "message": message, "attempts": 0, "node": None}
        source = NotificationSource("paused", "batch", batch_id, epoch=epoch)
        # The rows of a streak may be paused too, for the same cause.
        topic = Topic("paused", "pause") if kind == "streak" else None
        details = _describe("paused", error, None if error else message)
        return await self._build_writes(batch.snapshot, _Event(source, (epoch,), details, topic))

    async def build_waiting_writes(self, step: Step, request_id: str) -> list[Write]:
        """Return the writes for a request that `step` opens. They must follow the write of that request."""
        if not step.compiled_flow.program.flow.notifications:
            return []
        source = _create_source("waiting", step.run, path=step.path, request=request_id)
        group = _find_group(step)
        topic = None if group is None else Topic(f"waiting {group}", "open_request", REQUEST_INTERVAL_SECONDS)
        return await self._build_step_writes(step, _Event(source, (request_id,), _describe("waiting"), topic))

    async def build_reminder_writes(
        self, step: Step, number: int, interval_seconds: float, request_id: str
    ) -> list[Write]:
        """Return the writes for reminder `number` of the request `request_id`, which may be that of a `wait`."""
        if not step.compiled_flow.program.flow.notifications:
            return []
        source = _create_source("reminder", step.run, path=step.path, request=request_id)
        topic = None
        if _find_group(step) is not None:
            topic = Topic(
                f"reminder {strip_indexes(step.path)}", "interval", interval_seconds * _REMINDER_INTERVAL_SHARE
            )
        identity = (request_id, number)
        return await self._build_step_writes(step, _Event(source, identity, _describe("waiting"), topic))

    async def notify_trigger_failure(
        self, compiled_flow: CompiledFlow, trigger: str, event_id: str, message: str
    ) -> None:
        """Send `failed` for an event of `trigger` that started no run, unless the trigger has done so recently."""
        program = compiled_flow.program
        error = {"type": "trigger", "message": message, "attempts": 0, "node": None}
        topic = Topic("failed", "interval", TRIGGER_INTERVAL_SECONDS)
        event = _Event(NotificationSource("failed", "trigger", trigger), (event_id,), _describe("failed", error), topic)
        self._services.compiled_flows[program.digest] = compiled_flow
        self._dispatcher.adopt(directory=str(program.flow.directory))
        if writes := await self._build_writes(program.digest, event):
            await self._store.database.write(writes)
            self.wake_dispatcher()

    async def hold_batch_result(self, batch_id: str) -> None:
        """Store the notifications of the batch's end in advance. The dispatcher releases them when no row remains.

        The transaction of the last row cannot write them, because concurrent transactions cannot tell which is last.
        """
        batch = await self._store.batches.get(batch_id)
        if batch is None or not (await self._get_subscription(batch.snapshot)).routes:
            return
        # These change only when a finished batch gets more work, so attaching to one sends nothing.
        identity = (batch.wanted, await self._store.batch_rows.count_retries(batch_id))
        event = _Event(NotificationSource("finished", "batch", batch_id), identity, {})
        writes = await self._build_writes(batch.snapshot, event, events=("completed", "failed"), status="held")
        await self._store.notifications.replace_held(batch_id, [row["id"] for _, row in writes], writes)
        self.wake_dispatcher()

    async def _build_step_writes(self, step: Step, event: _Event) -> list[Write]:
        writes = await self._build_writes(step.run.snapshot, event)
        step.needs_durable_commit |= bool(writes)
        return writes

    async def _build_writes(
        self, snapshot: str, event: _Event, *, events: tuple[str, ...] = (), status: str = "pending"
    ) -> list[Write]:
        """Return a write for each receiver of any of `events`, which default to that of `event`."""
        source = event.source
        subscription = await self._get_subscription(snapshot)
        event_names = set(events or [source.event])
        routes = [route for route in subscription.routes if event_names.intersection(route.receiver.events)]
        if not routes:
            return []
        execution = await self._load_execution(source)
        # An id can be used again after its run is pruned, so the creation time is a part of the subject's identity.
        subject_key = (subscription.flow, source.subject, execution.created if execution else routes[0].directory)
        writes = []
        for unbound_route in routes:
            route, public_url = await self._bind_route(unbound_route, source, execution)
            key = (subject_key, identify_receiver(route.receiver))
            topic = event.topic and replace(event.topic, name=compute_digest(key, event.topic.name))
            body = {**event.details, "route": route.to_dict(), "public_url": public_url}
            columns = {
                "id": f"msg_{compute_digest(key, source.event, event.identity)}",
                "flow": subscription.flow,
                "snapshot": snapshot,
                "route": route.key,
                "status": status,
                "body": self._store.database.encode_json(body),
            }
            writes.append(build_notification_insert(source, topic, **columns))
        return writes

    async def _bind_route(
        self, route: Route, source: NotificationSource, execution: StoredExecution | None
    ) -> tuple[Route, str | None]:
        """Return `route` and the public URL, with this process's values if its environment is that of `execution`."""
        if execution is not None and execution.host is None:
            route = replace(route, queue=execution.queue)
        if activity.in_activity():
            self._dispatcher.adopt(directory=route.directory, queue=route.queue)
        is_owner = self._dispatcher.resolver.is_owner(route)
        public_url = None
        if is_owner:
            with suppress(UsageError):  # An unreadable `.env` or an invalid public URL must not fail the run.
                environment = self._services.get_directory_environment(route.directory)
                route = route.bind(environment)
                run_id = source.subject if source.subject_type == "run" else None
                public_url = await self._services.find_public_url(environment, run_id)
        if is_owner or route.queue is None:
            self._dispatcher.track_route(route.key)
            self._request_wake()
        return route, public_url

    def _request_wake(self) -> None:
        self._has_new_work = True
        if activity.in_activity() and (task := asyncio.current_task()) is not None:
            task.add_done_callback(lambda _: self._dispatcher.wake())

    async def _load_execution(self, source: NotificationSource) -> StoredExecution | None:
        if source.subject_type == "batch":
            return await self._store.batches.get(source.subject)
        return await self._store.runs.get(source.subject) if source.subject_type == "run" else None

    async def _get_subscription(self, digest: str) -> _Subscription:
        """Return the receivers of a snapshot without compiling it, which would need the plugins of its nodes."""
        if digest in self._subscriptions:
            return self._subscriptions[digest]
        subscription = _Subscription("", digest, [])
        if self._services.has_scripted_effects:
            return subscription
        if (compiled_flow := self._services.compiled_flows.get(digest)) is not None:
            flow = compiled_flow.program.flow
            subscription = _Subscription(flow.name, digest, list_routes(flow.notifications, str(flow.directory)))
        elif (content := await self._store.snapshots.load(digest)) is not None:
            root = parse_snapshot(content).root
            receivers = [Notification.model_validate(entry) for entry in root.definition.get("notifications", ())]
            subscription = _Subscription(root.flow_name, digest, list_routes(receivers, root.directory))
        self._subscriptions[digest] = subscription
        return subscription


def _create_source(event: str, run: RunInfo, **fields: Any) -> NotificationSource:
    """Return the source of an event in `run`, whose subject is its batch if it has one."""
    return NotificationSource(event, "run" if run.batch is None else "batch", run.batch or run.id, run.id, **fields)


def _describe(status: str, error: dict[str, Any] | None = None, reason: str | None = None) -> dict[str, Any]:
    if error is not None:
        error = {**error, "message": truncate_for_message(error["message"], MAX_TEXT_LENGTH)}
    return {"status": status, "error": error, "reason": reason and truncate_for_message(reason, MAX_TEXT_LENGTH)}


def _find_group(step: Step) -> str | None:
    """Return the name that `step` shares with the other rows of its batch or items of its map, or None."""
    if step.run.batch is not None:
        return "batch"
    for index in _ITEM_INDEX.finditer(step.path):
        with suppress(ValueError):
            if isinstance(resolve_site(step.compiled_flow, step.path[: index.start()]).node, Map):
                return strip_indexes(step.path)
    return None
