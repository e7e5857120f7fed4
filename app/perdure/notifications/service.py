"""`NotificationService`: the client's operations on notifications."""

import asyncio
import uuid
from typing import get_args

from perdure.lazy_resource import LazyResource
from perdure.notifications.records import NotificationRecord, NotificationStatus, ReceiverTest
from perdure_flow.errors import Conflict, NotFound, UsageError, format_suggestion
from perdure_flow.truncation import truncate_for_message
lazy from perdure.runs.scope import RunScope
lazy from perdure_activities.notifications import attempts
lazy from perdure_activities.notifications.errors import DeliveryError
lazy from perdure_activities.notifications.payloads import Payload, build_test_payload
lazy from perdure_activities.notifications.routes import Route, list_routes, read_destination
lazy from perdure_activities.runtime.environment import Environment
lazy from perdure_activities.runtime.services import Services
lazy from perdure_flow.compiler.compiler import FlowSource, compile_flow
lazy from perdure_store.repositories.notifications import StoredNotification
lazy from perdure_store.store import Store


class NotificationService:
    def __init__(self, store: Store, activity_services: LazyResource[Services], scope: RunScope | None) -> None:
        self._store = store
        self._activity_services = activity_services
        self._scope = scope

    async def list_notifications(
        self,
        *,
        status: NotificationStatus | None = None,
        flow: str | None = None,
        run: str | None = None,
        limit: int = 50,
        offset: int = 0,
    ) -> list[NotificationRecord]:
        """Return notifications with their outcomes, newest first. `run` is the id of a run or of a batch."""
        statuses = get_args(NotificationStatus)
        if status not in (None, *statuses):
            raise UsageError(f"unknown status {truncate_for_message(status)!r}{format_suggestion(status, statuses)}")
        if limit < 1 or offset < 0:
            raise UsageError(f"limit must be at least 1 and offset at least 0, not {limit} and {offset}")
        if not f"{flow}{run}".isprintable():
            return []
        snapshot_filter = None if self._scope is None else await self._scope.build_snapshot_filter()
        notifications = await self._store.notifications.list_newest(
            status=status, flow=flow, subject=run, limit=limit, offset=offset, snapshot_filter=snapshot_filter
        )
        return [_build_record(notification) for notification in notifications]

    async def retry(self, id: str) -> NotificationRecord:
        """Send a pending or failed notification now, to the URL that this process has, and return its record.

        If that attempt fails, it is retried for another day.
        """
        notification = await self._get_notification(id)
        services = await self._activity_services.get()
        services.forget_environments()
        route = Route.from_dict(notification.body["route"])
        environment = services.get_directory_environment(route.directory)
        if notification.status not in ("pending", "failed"):
            raise Conflict(f"the notification {id} is {notification.status}; only a pending or failed one is retried")
        destination = read_destination(route.receiver, environment.get)
        route = route.bind(environment)
        body = {**notification.body, "route": route.to_dict()}
        claimed = await self._store.notifications.reclaim(id, route.key, body, attempts.LEASE_SECONDS)
        if claimed is not None:
            await attempts.attempt_delivery(services, claimed, destination)
        return _build_record(await self._get_notification(id))

    async def send_test(self, flow: FlowSource) -> list[ReceiverTest]:
        """Send a notification of the type `test` to each receiver of `flow`, once, and return the outcomes."""
        program = compile_flow(flow).program
        directory = str(program.flow.directory)
        routes = list_routes(program.flow.notifications, directory)
        if not routes:
            raise UsageError(f"the flow {program.flow.name} has no `notifications`, in its file or in perdure.yaml")
        services = await self._activity_services.get()
        services.forget_environments()
        environment = services.get_directory_environment(directory)
        payload = build_test_payload(program.flow.name, await services.find_public_url(environment))
        return await asyncio.gather(*(_test_receiver(route, environment, payload) for route in routes))

    async def _get_notification(self, notification_id: str) -> StoredNotification:
        notification = await self._store.notifications.get(notification_id) if notification_id.isprintable() else None
        is_listed = notification is not None and notification.status != "held"
        if notification and is_listed and (self._scope is None or await self._scope.contains(notification.snapshot)):
            return notification
        raise NotFound(f"there is no notification {truncate_for_message(notification_id)!r}")


async def _test_receiver(route: Route, environment: Environment, payload: Payload) -> ReceiverTest:
    try:
        destination = read_destination(route.receiver, environment.get)
        await attempts.send_payload(route, destination, f"msg_{uuid.uuid4().hex}", payload, accepted_targets=[])
    except (UsageError, DeliveryError) as error:
        return ReceiverTest(receiver=route.label, delivered=False, error=str(error))
    return ReceiverTest(receiver=route.label, delivered=True)


def _build_record(notification: StoredNotification) -> NotificationRecord:
    return NotificationRecord.model_validate(
        {
            **vars(notification),
            notification.subject_type: notification.subject,
            "receiver": notification.body["route"]["label"],
            "next_attempt": notification.due if notification.status == "pending" else None,
        }
    )
