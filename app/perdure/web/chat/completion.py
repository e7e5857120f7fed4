"""Converts a run of a chat flow to an OpenAI completion, or to a stream of completion chunks."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json

from perdure.records import RunError, RunRecord
from perdure.web.chat.reply_stream import ReplyStream
from perdure.web.chat.schemas import Choice, Completion, Said, Tokens
from perdure.web.context import ServerContext
from perdure.web.errors import Problem, Refusal
from perdure_flow.conversation.chat_interface import Chat
from perdure_flow.templates.jinja_environment import to_text


def build_completion(record: RunRecord, interface: Chat) -> Completion:
    reply = record.outputs.get(interface.reply)
    message = Said(content="" if reply is None else to_text(reply))
    node_outputs = [record.nodes[name].output or {} for name in interface.speakers if name in record.nodes]
    is_truncated = any(output.get("finish_reason") == "length" for output in node_outputs)
    return Completion(
        id=record.id,
        created=int(record.created.timestamp()),
        model=record.flow,
        choices=[Choice(message=message, finish_reason="length" if is_truncated else "stop")],
        usage=Tokens(**record.usage.model_dump(exclude={"cost"})),
    )


async def generate_completion_frames(
    context: ServerContext, run_id: str, interface: Chat, reply_stream: ReplyStream, *, include_usage: bool
) -> AsyncGenerator[bytes]:
    """Yield the server-sent events of a streamed completion. The last is `[DONE]` or an error."""
    run = await context.components.run_reader.get_run(run_id)
    common_fields = {"id": run_id, "object": "chat.completion.chunk", "created": int(run.created), "model": run.flow}

    def encode_chunk(finish_reason: str | None = None, **delta: str) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return _encode_frame({**common_fields, "choices": [choice]})

    yield encode_chunk(role="assistant", content="")
    async with aclosing(context.client.events(run_id, through_requests=True)) as events:
        async for event in events:
            if text := reply_stream.consume_event(event):
                yield encode_chunk(content=text)
            elif event.type == "thought" and event.node == reply_stream.current_node:
                yield encode_chunk(reasoning_content=event.text)
            elif event.type == "run_waiting":
                message = format_waiting_message(await context.client.show(run_id))
                yield encode_chunk(reasoning_content=f"{message}\n")
            elif event.type == "run_paused":
                record = await context.client.wait(run_id)
                if record.status == "paused":  # Otherwise the event is of a pause that has ended.
                    yield _encode_error_frame("paused", format_pause_message(record))
                    return
    record = await context.client.wait(run_id, through_requests=True)
    if record.status != "completed":
        yield _encode_error_frame("run_failed", format_failure_message(record))
        return
    completion = build_completion(record, interface)
    choice = completion.choices[0]
    remainder = reply_stream.get_remainder(choice.message.content)
    if remainder is None:
        advice = f"send this request again with the `id` {run_id} for the complete reply"
        yield _encode_error_frame("restarted", f"the model was interrupted and then answered differently; {advice}")
        return
    if remainder:
        yield encode_chunk(content=remainder)
    yield encode_chunk(choice.finish_reason)
    if include_usage:
        yield _encode_frame({**common_fields, "choices": [], "usage": completion.usage})
    yield b"data: [DONE]\n\n"


def build_incomplete_frame(run_id: str) -> bytes:
    """Return the error that ends an interrupted stream. Without it, OpenAI's clients treat the reply as complete."""
    message = f"the reply is not complete; send this request again with the `id` {run_id}"
    return _encode_error_frame("unavailable", message)


def format_waiting_message(record: RunRecord) -> str:
    if {request.kind for request in record.requests} == {"wait"}:
        return f"Run {record.id} is waiting for an event."
    return f"Run {record.id} is waiting for a person, who can answer in the console."


def format_failure_message(record: RunRecord) -> str:
    if record.status == "cancelled" or record.error is None:
        return f"run {record.id} was cancelled"
    return f"run {record.id} failed{_format_error(record.error)}"


def format_pause_message(record: RunRecord) -> str:
    cause = "" if record.error is None else _format_error(record.error)
    return f"run {record.id} is paused{cause}. Resume it, and then send this request again with that `id`."


def _format_error(error: RunError) -> str:
    location = f" at {error.node}" if error.node else ""
    return f"{location}: {error.message}"


def _encode_error_frame(error_type: str, message: str) -> bytes:
    return _encode_frame(Refusal(error=Problem(type=error_type, message=message)))


def _encode_frame(data: Any) -> bytes:
    return b"data: %b\n\n" % to_json(data)
