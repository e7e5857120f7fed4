"""Background tasks whose failures are logged."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

_log = logging.getLogger("perdure")
# The event loop holds only weak references to tasks.
_running_tasks: set[asyncio.Task[Any]] = set()


def start_background_task[T](coroutine: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
    """Start a task that nothing awaits. If it raises, the exception is logged immediately under `name`."""
    task = asyncio.create_task(coroutine, name=name)
    _running_tasks.add(task)
    task.add_done_callback(_log_failure)
    return task


def _log_failure(task: asyncio.Task[Any]) -> None:
    _running_tasks.discard(task)
    if not task.cancelled() and (error := task.exception()) is not None:
        _log.error("background task %r failed: %s", task.get_name(), error, exc_info=error)
