import asyncio
from types import SimpleNamespace

from perdure.access.permissions import Permissions
from perdure.web import streaming
from perdure.web.access import Caller


def collect_writes(response):
    """Run `response` for a client that stays connected, and return the body of each non-empty write."""
    writes = []

    async def send(message):
        if message.get("body"):
            writes.append(message["body"])

    async def run_response():
        app = SimpleNamespace(state=SimpleNamespace(context=SimpleNamespace(shutdown_event=asyncio.Event())))
        state = {"caller": Caller("server", Permissions("editor"))}
        await response({"type": "http", "app": app, "state": state}, asyncio.Event().wait, send)

    asyncio.run(run_response())
    return writes


def test_idle_stream_kept_alive_until_run_finishes(monkeypatch):
    monkeypatch.setattr(streaming, "_FINISH_CHECK_SECONDS", 0.01)
    check_results = iter([False, True])

    async def generate_frames():
        yield b"first"
        await asyncio.Event().wait()

    async def has_run_finished():
        return next(check_results)

    response = streaming.EventStreamResponse(
        generate_frames(), has_run_finished, incomplete_frame=b"incomplete", keep_alive_seconds=0.01
    )
    assert b"".join(collect_writes(response)) == b"first: keep-alive\n\n: keep-alive\n\nincomplete"


def test_ready_frames_share_one_write():
    async def generate_frames():
        for frame in (b"a", b"b", b"c"):
            yield frame

    response = streaming.EventStreamResponse(generate_frames(), has_run_finished=None, incomplete_frame=b"incomplete")
    assert collect_writes(response) == [b"abc"]
