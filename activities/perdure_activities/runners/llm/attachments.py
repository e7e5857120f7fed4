"""Building a model node's new user message from its prompt and attachments.

Rendered text is never opened as a path or fetched as a URL.
"""

import asyncio
import mimetypes
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perdure_activities.http.media_types import UNKNOWN_MEDIA_TYPE, detect_media_type, guess_media_type
from perdure_activities.runtime.step import Step
from perdure_activities.tools.http_requests.url_builder import build_url
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.conversation.messages import ContentPart, File, TextPart, UrlPart, is_content_part, is_file
from perdure_flow.definition.attachments import normalize_attachment
from perdure_flow.definition.inputs import decode_data_url, read_file
from perdure_flow.errors import StepError
from perdure_flow.nodes import Llm
from perdure_flow.templates.jinja_environment import to_text
from perdure_flow.templates.template import is_template, iter_strings, parse_template
from perdure_flow.truncation import truncate_for_message
lazy from perdure_activities.http.downloads import download_attachment

_LITERAL_HOST = re.compile(r"https?://([^/?#{}]+)(?:[/?#]|$)", re.I)


class PromptBuilder:
    """Builds the content of one step's user message, and supplies the bytes of its files to the model client."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._uncommitted_contents: dict[str, bytes] = {}
        """The files that this step has added, by digest."""
        self._interpolated_files: dict[str, File] = {}
        """The files that the prompt renders among other text, by digest."""

    async def build_content(self, node: Llm) -> str | list[ContentPart]:
        """Return the prompt and the attachments as parts, or as text if there are no files. It may be empty."""
        prompt = node.get_templated_field("prompt")
        prompt_entries = prompt if isinstance(prompt, list) else [prompt or ""]
        parts: list[ContentPart] = []
        try:
            for entry in prompt_entries:
                parts += self._render_prompt(entry) if isinstance(entry, str) else await self._render_attachment(entry)
            for entry in node.attachments:
                parts += await self._render_attachment(normalize_attachment(entry))
        except ValueError as error:
            raise StepError("invalid_input", f"invalid attachment: {error}") from None
        attached_digests = {part["file"]["sha256"] for part in parts if part["type"] == "file"}
        for digest, file in self._interpolated_files.items():
            if digest not in attached_digests:
                parts.append({"type": "file", "file": file})
        parts = [part for part in parts if part["type"] != "text" or part["text"].strip()]
        texts = [part["text"] for part in parts if part["type"] == "text"]
        return "\n\n".join(texts) if len(texts) == len(parts) else parts

    async def read_file(self, file: File) -> bytes:
        if file["sha256"] in self._uncommitted_contents:
            return self._uncommitted_contents[file["sha256"]]
        return await self._step.store.blobs.read_bytes(file["sha256"])

    async def fetch_url(self, url: str) -> tuple[bytes, str]:
        """Return the content and media type at `url`. The hosts that the flow names literally are trusted."""
        return await download_attachment(url, _collect_literal_hosts(self._step.compiled_flow))

    def _render_prompt(self, source: str) -> list[ContentPart]:
        """Render one entry of a prompt as text, unless it is a single expression whose value is files or parts."""
        scope = self._step.scope
        value = scope.render(source) if is_template(source) and parse_template(source).is_expression else None
        items = value if isinstance(value, list) else [value]
        if any(map(_to_content_part, items)) and all(isinstance(item, str) or _to_content_part(item) for item in items):
            return [_to_content_part(item) or TextPart(type="text", text=str(item)) for item in items]
        text = scope.render_text(source) if value is None else to_text(value)
        # Among other text, a file value renders as its metadata, from which a model would guess the content.
        if is_template(source) and '"sha256"' in text:
            self._interpolated_files |= {file["sha256"]: file for file in parse_template(source).list_files(scope)}
        return [{"type": "text", "text": text}]

    async def _render_attachment(self, entry: Any) -> list[ContentPart]:
        scope = self._step.scope
        if isinstance(entry, dict) and "text" in entry:
            return [{"type": "text", "text": scope.render_text(entry["text"])}]
        if isinstance(entry, dict) and "path" in entry:
            path = self._step.folder / Path(entry["path"]).expanduser()
            content = await asyncio.to_thread(read_file, path)
            return [self._add_file_part(content, {"name": path.name, **scope.render(entry)})]
        rendered_entry = scope.render(entry)
        url = entry.get("url", "") if isinstance(entry, dict) else ""
        if is_template(url) and not parse_template(url).is_expression and not url.startswith("data:"):
            rendered_entry["url"] = build_url(scope.render_segments(url))
        return list(self._iter_parts(rendered_entry, allows_urls=bool(url)))

    def _iter_parts(self, value: Any, *, allows_urls: bool) -> Iterator[ContentPart]:
        """Yield the parts of a rendered attachment. Nulls are skipped, so that an optional input can be attached."""
        fields = value if isinstance(value, dict) and not is_file(value) else {}
        source_key = next((key for key in ("url", "base64", "file") if key in fields), None)
        source = fields[source_key] if source_key else value
        if source is None or source == "":
            return
        if isinstance(source, list):
            for item in source:
                item_value = {**fields, source_key: item} if source_key else item
                yield from self._iter_parts(item_value, allows_urls=allows_urls)
        elif is_file(source):
            yield {"type": "file", "file": source}
        elif not isinstance(source, str):
            raise ValueError(f"{truncate_for_message(to_text(source))} is not a file")
        elif source.startswith("data:"):
            content, media_type = decode_data_url(source)
            yield self._add_file_part(content, {"media_type": media_type, **fields})
        elif "url" in fields:
            if not allows_urls:
                raise ValueError('a rendered value cannot request a URL; write {url: "{{ ... }}"} in the flow')
            url_part: UrlPart = {"type": "url", "url": build_url([(source, True)])}
            if fields.get("media_type"):
                url_part["media_type"] = str(fields["media_type"])
            yield url_part
        else:
            yield self._add_file_part(_decode_base64(source, is_declared="base64" in fields), fields)

    def _add_file_part(self, content: bytes, fields: dict[str, Any]) -> ContentPart:
        """Add `content` to the step's files, with the `name` and `media_type` in `fields`, and return its part."""
        name = str(fields.get("name") or "")
        media_type = detect_media_type(content, str(fields.get("media_type") or guess_media_type(name)))
        file = self._step.add_file(content, name or f"file{mimetypes.guess_extension(media_type) or ''}", media_type)
        self._uncommitted_contents[file["sha256"]] = content
        return {"type": "file", "file": file}


def _collect_literal_hosts(compiled_flow: CompiledFlow) -> set[str]:
    """Return the hosts of the URLs that the model nodes name, without a template, in an attachment or a context."""
    hosts = set()
    for site in compiled_flow.sites.values():
        node = site.node
        if isinstance(node, Llm):
            prompt_entries = node.prompt if isinstance(node.prompt, list) else []
            prompt_attachments = [entry for entry in prompt_entries if isinstance(entry, dict)]
            for _, text in iter_strings([node.attachments, node.context, prompt_attachments]):
                if match := _LITERAL_HOST.match(text):
                    hosts.add(match[1].lower())
    return hosts


def _to_content_part(value: Any) -> ContentPart | None:
    if is_file(value):
        return {"type": "file", "file": value}
    return value if is_content_part(value) else None


def _decode_base64(text: str, *, is_declared: bool) -> bytes:
    """Decode `text`. Unless it is declared as base64, it must decode to a recognized binary media type."""
    try:
        content, _ = decode_data_url(f"data:;base64,{text}")
    except ValueError:
        if is_declared:
            raise ValueError("`base64` is not valid base64") from None
        content = b""
    if not is_declared and detect_media_type(content, UNKNOWN_MEDIA_TYPE).startswith((UNKNOWN_MEDIA_TYPE, "text/")):
        raise ValueError(
            f"{truncate_for_message(text)!r} is rendered text, which is never opened as a path; "
            "use an input of `type: file`, or {url: ...} for a URL"
        )
    return content
