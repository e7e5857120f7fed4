"""Long polls and server-sent events. A disconnect, a shutdown or a revoked token ends them, and cancels no run."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from perdure.web.access import TokenRevoked, get_caller
from perdure.web.dependencies import get_context
from perdure_flow.errors import SetupError

KEEP_ALIVE_SECONDS = 10
_FINISH_CHECK_SECONDS = 10
_MAX_BUFFERED_FRAMES = 256
_KEEP_ALIVE_FRAME = b": keep-alive\n\n"
_END_OF_FRAMES = b""


class RequestInterrupted(SetupError):
    """The client disconnected, or the server is shutting down."""


async def wait_while_connected[T](request: Request, awaitable: Awaitable[T]) -> T:
    """Return the result of `awaitable`. On a disconnect or a shutdown, cancel it and raise RequestInterrupted.

    If the request's token is revoked, cancel it and raise TokenRevoked.
    """
    task = asyncio.ensure_future(awaitable)
    disconnect_task = asyncio.create_task(_wait_for_disconnect(request))
    shutdown_task = asyncio.create_task(get_context(request).shutdown_event.wait())
    revocation_task = asyncio.create_task(_wait_for_revocation(request))
    tasks = [task, disconnect_task, shutdown_task, revocation_task]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for pending_task in tasks:
            pending_task.cancel()
    if revocation_task in done:
        raise TokenRevoked("the token has been revoked")
    if task not in done:
        request.state.interrupted = True
        raise RequestInterrupted("the server is shutting down; the run will resume when it restarts")
    return task.result()


def was_interrupted(request: Request) -> bool:
    """Return whether the client disconnected, or the server started to shut down, before the response was ready."""
    return getattr(request.state, "interrupted", False)


async def _wait_for_revocation(request: Request) -> None:
    token_digest = get_caller(request).token_digest
    if token_digest is None:
        await asyncio.Future()
    else:
        await get_context(request).components.store.tokens.wait_for_revocation(token_digest)


async def _wait_for_disconnect(request: Request) -> None:
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            return


class EventStreamResponse(Response):
    """A stream of server-sent events. Frames that are ready at the same time are sent in one write.

    `fastapi.sse` is not used: it makes one write per event, and its keep-alive interval is fixed at 15 seconds.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        frames: AsyncGenerator[bytes],
        has_run_finished: Callable[[], Awaitable[bool]],
        *,
        incomplete_frame: bytes = b"",
        keep_alive_seconds: float = KEEP_ALIVE_SECONDS,
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Stream the encoded `frames`.

        `has_run_finished` is polled while the stream is idle, to end it if the run finished without a final event.
        `incomplete_frame` is sent last if the stream ends before `frames` does.
        """
        self._frames = frames
        self._has_run_finished = has_run_finished
        self._incomplete_frame = incomplete_frame
        self._keep_alive_seconds = keep_alive_seconds
        self.status_code = status_code
        self.background = None
        self.init_headers({"x-accel-buffering": "no", **(headers or {})})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        is_complete = False
        with suppress(RequestInterrupted, TokenRevoked):
            is_complete = await wait_while_connected(Request(scope, receive), self._send_frames(send))
        await send({"type": "http.response.body", "body": b"" if is_complete else self._incomplete_frame})

    async def _send_frames(self, send: Send) -> bool:
        """Send frames and keep-alive comments. Return whether all the frames were sent."""
        queue: asyncio.Queue[bytes] = asyncio.Queue(_MAX_BUFFERED_FRAMES)
        producer_task = asyncio.create_task(self._enqueue_frames(queue))
        is_run_finished = False
        idle_seconds = 0.0
        try:
            while True:
                try:
                    async with asyncio.timeout(self._keep_alive_seconds):
                        frames = [await queue.get()]
                    idle_seconds = 0
                except TimeoutError:
                    frames = [_KEEP_ALIVE_FRAME]
                    idle_seconds += self._keep_alive_seconds
                if idle_seconds >= _FINISH_CHECK_SECONDS:
                    if is_run_finished:  # Ending one interval after the check lets events in transit be sent.
                        return False
                    is_run_finished = await self._has_run_finished()
                    idle_seconds = 0
                frames += [queue.get_nowait() for _ in range(queue.qsize())]
                await send({"type": "http.response.body", "body": b"".join(frames), "more_body": True})
                if frames[-1] == _END_OF_FRAMES:
                    await producer_task
                    return True
        finally:
            producer_task.cancel()

    async def _enqueue_frames(self, queue: asyncio.Queue[bytes]) -> None:
        try:
            async with aclosing(self._frames) as frames:
                async for frame in frames:
                    await queue.put(frame)
        except Exception:
            await queue.put(_END_OF_FRAMES)
            raise
        await queue.put(_END_OF_FRAMES)
