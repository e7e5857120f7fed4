"""An incremental parser for reasoning that a model writes between tags, such as `<think>`, before its text."""

from typing import Literal

_OPENING_TAGS = ("<think>", "<thought>", "<thinking>")


class ThinkTagParser:
    def __init__(self) -> None:
        self.opening_tag = ""
        self.state: Literal["start", "inside_tags", "after_tags", "text"] = "start"
        self._buffer = ""

    def feed(self, fragment: str) -> tuple[str, str]:
        """Return the reasoning and the text that `fragment` completes. A possible start of a tag is buffered."""
        self._buffer += fragment
        thought = ""
        if self.state == "start":
            self._read_opening_tag()
        if self.state == "inside_tags":
            thought = self._read_thought()
        if self.state == "after_tags":
            self._skip_whitespace()
        text = self._drain_buffer() if self.state == "text" else ""
        return thought, text

    def flush(self) -> tuple[str, str]:
        """Return the buffered reasoning and text, at the end of the response."""
        remainder = self._drain_buffer()
        return (remainder, "") if self.state == "inside_tags" else ("", remainder)

    def _read_opening_tag(self) -> None:
        prefix = self._buffer.lstrip()
        for tag in _OPENING_TAGS:
            if prefix.startswith(tag):
                self.opening_tag = tag
                self.state = "inside_tags"
                self._buffer = prefix.removeprefix(tag)
                return
        if not any(tag.startswith(prefix) for tag in _OPENING_TAGS):
            self.state = "text"

    def _read_thought(self) -> str:
        closing_tag = self.opening_tag.replace("<", "</")
        thought, separator, self._buffer = self._buffer.partition(closing_tag)
        if separator:
            self.state = "after_tags"
            return thought
        tag_index = thought.rfind("<")
        if tag_index >= 0 and closing_tag.startswith(thought[tag_index:]):
            self._buffer = thought[tag_index:]
            return thought[:tag_index]
        return thought

    def _skip_whitespace(self) -> None:
        self._buffer = self._buffer.lstrip()
        if self._buffer:
            self.state = "text"

    def _drain_buffer(self) -> str:
        text = self._buffer
        self._buffer = ""
        return text
