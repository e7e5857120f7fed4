"""`ChatView`, which shows one turn of `perdure chat`."""

import re
import sys
from collections.abc import Collection

from perdure.cli.output import STATUS_SYMBOLS, print_message
from perdure.cli.views.base import RunView, TextChunk

_TOOL_CALL_PATH = re.compile(r"\[\d+:\d+\]\.(?P<tool_name>[\w-]+)$")


class ChatView(RunView):
    """Streams the text of `reply_nodes`, and prints a line for each tool call, retry and progress message."""

    def __init__(self, reply_nodes: Collection[str]) -> None:
        super().__init__()
        self._reply_nodes = reply_nodes
        self._streaming_node: str | None = None
        self._is_mid_line = False
        self.streamed_text = ""
        """The most recent uninterrupted text that was shown."""

    def close(self) -> None:
        self._end_line()

    def show_notice(self, text: str) -> None:
        self._end_line()
        super().show_notice(text)

    def show_status(self, node_path: str, status: str, detail: str = "") -> None:
        if status == "note":
            self._print_line(detail)
        elif status in ("retrying", "restarting", "expired"):
            self._print_line(f"{status} {detail}".strip())
        elif status in ("completed", "failed") and (match := _TOOL_CALL_PATH.search(node_path)):
            self._print_line(f"{STATUS_SYMBOLS[status]} {match['tool_name']}  {detail}")

    def show_chunk(self, node_path: str, chunk: TextChunk) -> None:
        # If two nodes stream concurrently, only the first is shown, and the complete reply is printed afterwards.
        if node_path not in self._reply_nodes or self._streaming_node not in (None, node_path):
            return
        if chunk.event_type != "text":
            self._end_line()
            return
        if self._streaming_node is None:
            self.streamed_text = ""
        self.streamed_text += chunk.text
        self._streaming_node = node_path
        self._is_mid_line = not chunk.text.endswith("\n")
        sys.stderr.write(chunk.text)
        sys.stderr.flush()

    def end_stream(self, node_path: str) -> None:
        if node_path == self._streaming_node:
            self._end_line()

    def _print_line(self, text: str) -> None:
        self._end_line()
        print_message(text, "dim")

    def _end_line(self) -> None:
        if self._is_mid_line:
            print(file=sys.stderr, flush=True)
        self._streaming_node = None
        self._is_mid_line = False
