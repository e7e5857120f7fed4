"""Limiting the number of activity completions that one workflow has in flight.

The server serializes a workflow's requests. Behind fifty completions, the workflow task that starts their next calls
waits for all fifty, and those calls then finish together again. Behind a few, the task runs early, and the calls
spread out.
"""

import asyncio
from contextlib import suppress
from weakref import WeakValueDictionary

MAX_CONCURRENT_COMPLETIONS = 6


class CompletionLimiter:
    def __init__(self) -> None:
        self._semaphores: WeakValueDictionary[str | None, asyncio.Semaphore] = WeakValueDictionary()

    async def acquire_completion_slot(self, workflow_id: str | None) -> None:
        """Wait for a slot, which is released when the current task ends. Call this last in an activity.

        It relies on the SDK ending the activity's task only once the server has the result.
        """
        semaphore = self._semaphores.get(workflow_id)
        if semaphore is None:
            semaphore = self._semaphores[workflow_id] = asyncio.Semaphore(MAX_CONCURRENT_COMPLETIONS)
        task = asyncio.current_task()
        assert task is not None
        with suppress(asyncio.CancelledError):  # The work is already done, so its result must reach the workflow.
            await semaphore.acquire()
            task.add_done_callback(lambda _: semaphore.release())
