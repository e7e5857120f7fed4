"""A group of concurrent tasks that stops through a `CancellationToken`."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Protocol

from perdure_flow.contracts.payloads import Failure
from perdure_workflows.runtime.cancellation import CancellationToken, resolve_future
from perdure_workflows.runtime.errors import ExecutionCancelled, ExecutionFailed, convert_exception


class _HasFailure(Protocol):
    failure: Failure | None


class TaskGroup:
    """Runs coroutines concurrently. The first failure is saved in `state.failure` and cancels `token`."""

    def __init__(self, token: CancellationToken, state: _HasFailure) -> None:
        self._token = token
        self._state = state
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self._task_ended: asyncio.Future[None] = asyncio.Future()
        if state.failure is not None:
            token.cancel()

    def __len__(self) -> int:
        return len(self._tasks)

    def start_task(self, coroutine: Coroutine[Any, Any, object]) -> None:
        self._tasks[coroutine] = asyncio.create_task(self._run_task(coroutine))

    async def wait_for_any(self) -> None:
        """Wait until the next task ends, or until `wake` is called."""
        self._task_ended = asyncio.Future()
        await self._task_ended

    def wake(self) -> None:
        resolve_future(self._task_ended)

    async def wait_for_all(self) -> None:
        """Wait until every task has ended. Raises ExecutionFailed after a failure, or else ExecutionCancelled."""
        while self._tasks:
            await self.wait_for_any()
        if self._state.failure is not None:
            raise ExecutionFailed(self._state.failure)
        self._token.raise_if_cancelled()

    async def _run_task(self, coroutine: Coroutine[Any, Any, object]) -> None:
        try:
            await coroutine
        except ExecutionCancelled:
            pass
        except Exception as error:
            self._state.failure = self._state.failure or convert_exception(error)
            self._token.cancel()
        del self._tasks[coroutine]
        self.wake()
