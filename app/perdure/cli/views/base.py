"""`RunView`, the base class that translates a run's events into status changes and streamed text."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure.cli.output import escape_controls, format_count, format_duration, format_line, print_message
from perdure.cli.views.retries import RetryTracker
from perdure_flow.contracts.node_paths import get_top_level_node
lazy from perdure.records import Event

EVENT_WAIT_DETAIL = "for an event"
_STREAM_EVENT_TYPES = ("text", "thought", "tool_call")
_MAX_PROGRESS_MESSAGE_WIDTH = 2000
_MIN_HINT_DELAY_SECONDS = 4


class TextChunk(NamedTuple):
    event_type: str
    text: str


@dataclass
class ActiveNode:
    """The display state of a running node."""

    start_time: float
    note: str = ""
    chunks: list[TextChunk] = field(default_factory=list)
    """The streamed text that the view has buffered."""


class RunView:
    """A view that shows nothing. Subclasses override `show_status`, `show_chunk` and `end_stream`."""

    def __init__(self) -> None:
        self.active_nodes: dict[str, ActiveNode] = {}
        self.retry_tracker = RetryTracker()
        self.outage_hint: str | None = None
        """A message to show once, when an outage has lasted for more than a few retries."""
        self._creation_time = time.time()
        self._deferred_events: list[Event] | None = None

    def open(self) -> None: ...

    def close(self) -> None: ...

    def show_status(self, node_path: str, status: str, detail: str = "") -> None:
        """Show a change in a node's status. The status "note" is a progress message, whose text is `detail`."""

    def show_chunk(self, node_path: str, chunk: TextChunk) -> None:
        """Show text that a node has streamed."""

    def end_stream(self, node_path: str) -> None:
        """Finish the text that a node has streamed so far."""

    def show_notice(self, text: str) -> None:
        print_message(text, "yellow")

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Release the terminal for a prompt, and defer events until the block exits."""
        self.close()
        deferred_events: list[Event] = []
        self._deferred_events = deferred_events
        try:
            yield
        finally:
            self._deferred_events = None
            self.open()
            for event in deferred_events:
                self.show_event(event)

    def show_event(self, event: Event) -> None:
        node_path = event.node or ""
        if self._deferred_events is not None:
            self._deferred_events.append(event)
        elif event.type == "node_started":
            self._show_node_started(node_path, event)
        elif event.type == "node_finished":
            self._show_node_finished(node_path, event)
        elif event.type == "retry":
            self._show_retry(node_path, event)
        elif self._is_live(event):  # Of the past events, only the nodes' outcomes are worth showing again.
            self._show_progress(node_path, event)

    def _is_live(self, event: Event) -> bool:
        return event.time >= self._creation_time

    def _show_node_started(self, node_path: str, event: Event) -> None:
        parent_path = node_path.rpartition("[")[0]
        self.end_stream(parent_path)  # When a tool call starts, its agent's turn has ended.
        if node_path not in self.active_nodes and self._is_live(event):
            self.show_status(node_path, "started")
        self.active_nodes.setdefault(node_path, ActiveNode(event.time))

    def _show_node_finished(self, node_path: str, event: Event) -> None:
        self.end_stream(node_path)
        active_node = self.active_nodes.pop(node_path, None)
        self.retry_tracker.remove_retry(node_path)
        details = []
        if not self._is_live(event):
            if node_path != get_top_level_node(node_path):  # A resumed map may have thousands of earlier steps.
                return
            details.append("earlier")
        elif active_node:
            details.append(format_duration(event.time - active_node.start_time))
        if error := event.data.get("error"):
            details.append(f"{error['type']}: {format_line(error['message'])}")
        self.show_status(node_path, event.data["status"], ", ".join(details))

    def _show_retry(self, node_path: str, event: Event) -> None:
        self.end_stream(node_path)
        retry = self.retry_tracker.add_retry(node_path, event, is_live=self._is_live(event))
        if not retry.is_reported:
            return
        delay = format_duration(event.data["seconds"])
        other_count = len(self.retry_tracker.retries) - 1
        others = f", with {format_count(other_count, 'other step', 'other steps')}" if other_count else ""
        self.show_status(node_path, "retrying", f"in {delay}{others}: {format_line(event.text)}")
        if self.outage_hint and event.data.get("outage") and event.data["seconds"] >= _MIN_HINT_DELAY_SECONDS:
            self.show_status("", "note", self.outage_hint)
            self.outage_hint = None

    def _is_repeated_message(self, node_path: str, event: Event) -> bool:
        """Return whether a `progress` or `restart` event repeats a retry, or is a nested step's with no text."""
        retry = self.retry_tracker.retries.get(node_path)
        if retry is None:
            return not event.text and node_path != get_top_level_node(node_path)
        return not retry.is_reported or not event.text or bool(event.data.get("outage"))

    def _show_progress(self, node_path: str, event: Event) -> None:
        if event.type in _STREAM_EVENT_TYPES:
            self.active_nodes.setdefault(node_path, ActiveNode(event.time))
            self.retry_tracker.remove_retry(node_path)
            self.show_chunk(node_path, TextChunk(event.type, escape_controls(event.text.replace("\r", ""))))
        elif event.type == "progress":
            if not self._is_repeated_message(node_path, event):
                self.show_status(node_path, "note", format_line(event.text, _MAX_PROGRESS_MESSAGE_WIDTH))
        elif event.type == "restart":
            self.end_stream(node_path)
            if not self._is_repeated_message(node_path, event):
                self.show_status(node_path, "restarting", format_line(event.text))
        elif event.type == "request":
            self.show_status(
                node_path, "waiting", EVENT_WAIT_DETAIL if _is_of_wait(event) else f"request {event.data['id']}"
            )
        elif event.type == "reminder":
            self.show_status(node_path, "note", f"reminder after {format_duration(event.data['seconds'])}")
        elif event.type == "answered":
            self.show_status(node_path, _get_answer_status(event))


def _is_of_wait(event: Event) -> bool:
    return event.data.get("kind") == "wait"


def _get_answer_status(event: Event) -> str:
    if event.data["expired"]:
        return "expired"
    if _is_of_wait(event):
        return "received"
    return "approved" if event.data["approved"] else "rejected"
