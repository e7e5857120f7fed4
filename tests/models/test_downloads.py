"""Attachment downloads and media type detection."""

import asyncio

import pytest

from perdure_activities.http.downloads import download_attachment
from perdure_activities.http.media_types import detect_media_type
from perdure_flow.errors import StepError
from support.web_server import run_web_server


@pytest.mark.parametrize(
    ("status", "is_retryable"), [(404, False), (408, True), (429, True), (501, False), (503, True)]
)
def test_download_status_determines_retryability(status, is_retryable):
    with run_web_server(lambda request: (status, {}, b"")) as server, pytest.raises(StepError) as caught:
        asyncio.run(download_attachment(f"{server.url}/a.png", {server.url.removeprefix("http://")}))
    expected_type = "unavailable" if is_retryable else "invalid_input"
    assert (caught.value.type, caught.value.retryable) == (expected_type, is_retryable)


@pytest.mark.parametrize("content", [b"ID3,name\n1,a\n", b"GIF,count\n1,2\n", b"fLaC notes"])
def test_text_with_signature_prefix_keeps_declared_type(content):
    assert detect_media_type(content, "text/csv") == "text/csv"
