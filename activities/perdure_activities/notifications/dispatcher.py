"""`NotificationDispatcher`: delivers the stored notifications that are due."""

import asyncio
import contextvars
import logging
import time
from collections import defaultdict
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from perdure_activities.notifications.routes import Destination, Route, RouteResolver
from perdure_flow.background_tasks import start_background_task
from perdure_flow.errors import SetupError, UsageError
from perdure_store.outages import describe_error
from perdure_store.repositories.notifications import StoredNotification
lazy from perdure_activities.notifications import attempts
lazy from perdure_activities.notifications.batch_results import release_finished_batches
lazy from perdure_activities.runtime.services import Services

POLL_INTERVAL_SECONDS = 10
"""How soon a process notices the notifications of other processes. Its own wake it."""
CLOSE_TIMEOUT_SECONDS = 5
_CLOSE_RETRY_SECONDS = 1
"""While closing, a retry is waited for if it is due this soon."""
_REPORT_TIMEOUT_SECONDS = 2
_MIN_PASS_INTERVAL_SECONDS = 0.05
_CONCURRENCY_PER_ROUTE = 4
_MAX_ATTEMPTS_DUE_AT_START = 10
"""A new process tries a notification with at most this many attempts at once, since its receiver may be back."""
_ATTEMPTS_BEFORE_WARNING = 4
_MAX_REPORTED_COUNT = 100
_logger = logging.getLogger("perdure")


class NotificationDispatcher:
    """Runs one task for each route that has due notifications, so that a dead receiver delays only itself.

    Every process that executes runs has a dispatcher. A lease in the store gives each attempt to one of them.
    """

    def __init__(self, services: Services) -> None:
        self.resolver = RouteResolver(services.get_directory_environment)
        self._services = services
        self._task: asyncio.Task[None] | None = None
        self._wake_event = asyncio.Event()
        self._is_closed = False
        self._is_claiming = True
        self._is_first_pass = True
        self._first_attempt_tasks: set[asyncio.Task[None]] = set()
        self._route_tasks: dict[str, asyncio.Task[None]] = {}
        self._skipped_until: dict[str, float] = {}
        """For each route that this process could not resolve, when to try again."""
        self._tracked_routes: set[str] = set()
        self._warned_routes: set[str] = set()

    def start(self) -> None:
        if self._task is None and not self._is_closed:
            self._task = _start_detached_task(self._dispatch_until_cancelled(), "notification dispatcher")

    def wake(self) -> None:
        """Look for due notifications without waiting for the next poll."""
        self._wake_event.set()
        self.start()

    def adopt(self, *, directory: str | None = None, queue: str | None = None) -> None:
        """Call `RouteResolver.adopt`, and look again at the routes that this process could not resolve."""
        if self.resolver.adopt(directory=directory, queue=queue) and self._skipped_until:
            self._skipped_until.clear()
            self._wake_event.set()

    def track_route(self, route_key: str) -> None:
        """Make `close` retry the route's notifications briefly, and report those that remain."""
        self._tracked_routes.add(route_key)
        self._skipped_until.pop(route_key, None)

    async def close(self) -> None:
        """Try the due notifications for up to `CLOSE_TIMEOUT_SECONDS`, and log those that stay undelivered.

        A first attempt in progress then gets its whole timeout. Otherwise no short-lived process could ever record a
        slow receiver's response, and each would send the notification again.
        """
        was_active = self._task is not None and not self._is_closed
        self._is_closed = True
        if self._task is None or not was_active:
            return
        self._task.cancel()
        try:
            with suppress(TimeoutError, SetupError):
                async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS):
                    await self._flush()
            self._is_claiming = False
            if self._first_attempt_tasks:
                await asyncio.wait(self._first_attempt_tasks, timeout=attempts.LEASE_SECONDS)
        finally:
            for task in self._route_tasks.values():
                task.cancel()
        with suppress(TimeoutError, SetupError):
            async with asyncio.timeout(_REPORT_TIMEOUT_SECONDS):
                await asyncio.gather(*self._route_tasks.values(), return_exceptions=True)
                await self._report_undelivered()

    async def _dispatch_until_cancelled(self) -> None:
        previous_message = None
        while True:
            due_times = {}
            try:
                due_times = await self._start_due_routes()
                previous_message = None
            except Exception as error:
                if (message := describe_error(error)) != previous_message:
                    _logger.warning("cannot deliver notifications: %s", message)
                previous_message = message
            await self._sleep_until(min([time.time() + POLL_INTERVAL_SECONDS, *due_times.values()]))
            await asyncio.sleep(_MIN_PASS_INTERVAL_SECONDS)

    async def _flush(self) -> None:
        if self._tracked_routes:
            await self._services.store.notifications.make_due(self._tracked_routes, max_attempts=0)
        while True:
            due_times = await self._start_due_routes()
            latest_time = time.time() + _CLOSE_RETRY_SECONDS
            retry_times = [due for key, due in due_times.items() if key in self._tracked_routes and due <= latest_time]
            if not (self._route_tasks or retry_times or self._wake_event.is_set()):
                return
            await self._sleep_until(min([latest_time, *retry_times]))

    async def _sleep_until(self, wake_time: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wake_event.wait(), wake_time - time.time())

    async def _start_due_routes(self) -> dict[str, float]:
        """Start a task for each idle route that is due, and return when each other idle route is due."""
        self._wake_event.clear()
        store = self._services.store
        backlogs = await store.notifications.list_backlogs()
        has_changed = any(backlog.status == "held" for backlog in backlogs) and await release_finished_batches(store)
        if self._is_first_pass and backlogs:
            await store.notifications.make_due([backlog.route for backlog in backlogs], _MAX_ATTEMPTS_DUE_AT_START)
            has_changed = True
        self._is_first_pass = False
        if has_changed:
            backlogs = await store.notifications.list_backlogs()
        now = time.time()
        self._skipped_until = {key: until for key, until in self._skipped_until.items() if until > now}
        due_times = {}
        for key, status, due in backlogs:
            if status != "pending" or key in self._route_tasks or key in self._skipped_until:
                continue
            if due <= now:
                self._route_tasks[key] = _start_detached_task(self._deliver_route(key), "notification delivery")
            else:
                due_times[key] = due
        return due_times

    async def _deliver_route(self, route_key: str) -> None:
        """Attempt the route's notifications until none is due."""
        repository = self._services.store.notifications
        try:
            while (
                self._is_claiming
                and (destination := await self._resolve_route(route_key))
                and (claimed := await repository.claim(route_key, _CONCURRENCY_PER_ROUTE, attempts.LEASE_SECONDS))
            ):
                async with asyncio.TaskGroup() as group:
                    for notification in claimed:
                        task = group.create_task(self._attempt(notification, destination))
                        if notification.attempts == 1:
                            self._first_attempt_tasks.add(task)
                            task.add_done_callback(self._first_attempt_tasks.discard)
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            self._skip_route(route_key)
            self._warn_once(route_key, f"cannot deliver notifications: {describe_error(cause)}")
        finally:
            del self._route_tasks[route_key]
            self._wake_event.set()

    async def _attempt(self, notification: StoredNotification, destination: Destination) -> None:
        error_message = await attempts.attempt_delivery(self._services, notification, destination)
        if error_message is None:
            self._warned_routes.discard(notification.route)
        elif notification.attempts >= _ATTEMPTS_BEFORE_WARNING:
            label = notification.body["route"]["label"]
            message = f"cannot notify {label} about {notification.flow}: {error_message}; retrying for a day"
            self._warn_once(notification.route, message)

    async def _resolve_route(self, route_key: str) -> Destination | None:
        """Return the route's destination, or None if it has no notification or this process cannot resolve it."""
        repository = self._services.store.notifications
        for notification in await repository.list_pending(route_key, limit=1):
            route = Route.from_dict(notification.body["route"])
            is_owner = self.resolver.is_owner(route)
            if is_owner:
                self._tracked_routes.add(route_key)
            try:
                if destination := self.resolver.resolve(route):
                    return destination
            except UsageError as error:
                if is_owner:
                    await repository.set_route_error(route_key, str(error))
                    if route.fingerprint is None:  # No process is known to have the variables.
                        await repository.fail_unattempted(route_key, time.time() - attempts.RETRY_PERIOD_SECONDS)
                    self._warn_once(route_key, f"cannot notify {route.label} about {notification.flow}: {error}")
            self._skip_route(route_key)
        return None

    def _skip_route(self, route_key: str) -> None:
        self._skipped_until[route_key] = time.time() + POLL_INTERVAL_SECONDS

    def _warn_once(self, route_key: str, message: str) -> None:
        if route_key not in self._warned_routes and not self._is_closed:
            self._warned_routes.add(route_key)
            _logger.warning("%s", message)

    async def _report_undelivered(self) -> None:
        undelivered = defaultdict(list)
        for route_key in list(self._tracked_routes):
            for notification in await self._services.store.notifications.list_pending(route_key, _MAX_REPORTED_COUNT):
                # One with an attempt and no error is being sent by another process.
                if notification.error or not notification.attempts:
                    undelivered[notification.flow, notification.body["route"]["label"]].append(notification)
        for notifications in undelivered.values():
            _logger.warning("%s", _describe_undelivered(notifications))


def _start_detached_task(coroutine: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
    """Start a task that does not inherit the context of the activity or the request that caused it."""
    return contextvars.Context().run(start_background_task, coroutine, name)


def _describe_undelivered(notifications: list[StoredNotification]) -> str:
    first = notifications[0]
    count = len(notifications)
    subject = "1 notification" if count == 1 else f"{count}{'+' if count >= _MAX_REPORTED_COUNT else ''} notifications"
    cause = next((f": {item.error}" for item in notifications if item.error), "")
    return (
        f"{subject} of {first.flow} to {first.body['route']['label']} could not be delivered yet{cause}."
        " The next run, `perdure serve` or `perdure worker` retries; see `perdure notifications`."
    )
