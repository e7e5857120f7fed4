"""The MCP client, against a real server and a handwritten one."""

import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_activities.tools.mcp.client import McpServer, call_mcp_tool, close_mcp_sessions, list_mcp_tools
from perdure_activities.tools.mcp.surrogate_filter import SurrogateFilter
from perdure_flow.errors import StepError
from support.raw_mcp_server import RawMcpServer
from support.web_server import run_web_server

COMMAND = [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_server.py")]


def run_and_close_sessions(coroutine):
    async def main():
        try:
            return await coroutine
        finally:
            await close_mcp_sessions()

    return asyncio.run(main())


async def check_shop_server(server):
    tools = {tool["name"]: tool for tool in await list_mcp_tools(server)}
    assert (tools["add"]["description"], tools["add"]["parameters"]["required"]) == ("Add two numbers.", ["a", "b"])
    assert (tools["add"]["idempotent"], tools["crash"]["idempotent"]) == (True, False)
    assert await call_mcp_tool(server, "add", {"a": 2, "b": 3}) == "5"
    assert await call_mcp_tool(server, "get_credential", {}) == "open sesame"
    with pytest.raises(StepError, match="out of stock"):
        await call_mcp_tool(server, "raise_error", {})
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(call_mcp_tool(server, "hang", {}), 0.2)
    [pid] = set(await asyncio.gather(*(call_mcp_tool(server, "get_pid", {}) for _ in range(5))))
    return int(pid)


def test_stdio_server_shared_restarted_and_stopped():
    server = McpServer("shop", command=COMMAND, env={"SHOP_KEY": "open sesame"})

    async def main():
        first_pid = await check_shop_server(server)
        with pytest.raises(StepError, match="fatal error") as caught:
            await call_mcp_tool(server, "crash", {})
        assert caught.value.type == "unavailable" and caught.value.uncertain
        return first_pid, int(await call_mcp_tool(server, "get_pid", {}))

    first_pid, second_pid = run_and_close_sessions(main())
    assert first_pid != second_pid
    assert not psutil.pid_exists(second_pid)


def test_http_server_receives_headers():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([*COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        try:
            assert (
                run_and_close_sessions(check_shop_server(McpServer("shop", url=url, headers={"X-Key": "open sesame"})))
                == process.pid
            )
        finally:
            process.kill()
            process.wait()


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [(["no-such-program-here"], "cannot start the MCP server shop"), (["sh", "-c", "echo no config >&2"], "no config")],
)
def test_startup_failure_reports_cause(command, expected_message):
    with pytest.raises(StepError, match=expected_message) as caught:
        run_and_close_sessions(call_mcp_tool(McpServer("shop", command=command), "add", {}))
    assert not caught.value.uncertain


def test_http_error_reports_status():
    with run_web_server(lambda _: (401, {}, b"")) as web, pytest.raises(StepError, match="401"):
        run_and_close_sessions(list_mcp_tools(McpServer("shop", url=web.url)))


@pytest.fixture(params=["stdio", "json", "sse"])
def raw_server(request):
    if request.param == "stdio":
        yield McpServer("raw", command=[sys.executable, str(Path(COMMAND[1]).with_name("raw_mcp_server.py"))])
        return
    with run_web_server(RawMcpServer(use_sse=request.param == "sse").handle_http) as web:
        yield McpServer("raw", url=web.url)


async def get_result_text(server, result):
    return await call_mcp_tool(server, "echo", {"result": json.dumps(result)})


def build_result(*texts, **fields):
    return {"content": [{"type": "text", "text": text} for text in texts], **fields}


def test_result_includes_text_and_structured_content(raw_server):
    cases = [
        (build_result("Found 1.", structuredContent={"ids": [7]}), 'Found 1.\n{"ids": [7]}'),
        (build_result('{"ids":[7]}', structuredContent={"ids": [7]}), '{"ids":[7]}'),
        (build_result("a", "2", structuredContent={"result": ["a", 2]}), "a\n2"),
        (build_result("Done.", structuredContent={"result": 5}), 'Done.\n{"result": 5}'),
        (build_result(structuredContent={"result": []}), '{"result": []}'),
        (build_result("\ud83d 😀 \\ud83d", structuredContent={"\udc00": 1}), '\ufffd 😀 \\ud83d\n{"\ufffd": 1}'),
    ]

    async def main():
        return [await get_result_text(raw_server, result) for result, _ in cases]

    assert run_and_close_sessions(main()) == [expected for _, expected in cases]


@pytest.mark.parametrize("status", [200, 503])
def test_listing_error_does_not_interrupt_call(raw_server, status):
    async def main():
        slow_call = asyncio.create_task(call_mcp_tool(raw_server, "wait", {}))
        await call_mcp_tool(raw_server, "fail_listings", {"count": 2, "status": status})
        with pytest.raises(StepError, match=r"index is rebuilding|returned HTTP 503") as caught:
            await list_mcp_tools(raw_server)
        assert not caught.value.uncertain
        await call_mcp_tool(raw_server, "release", {})
        return await slow_call

    assert run_and_close_sessions(main()) == "released"


def test_call_proceeds_after_listing_error(raw_server):
    async def main():
        await call_mcp_tool(raw_server, "fail_listings", {"count": 100, "status": 200, "immediately": True})
        return await get_result_text(raw_server, build_result("done"))

    assert run_and_close_sessions(main()) == "done"


def test_call_uncertain_only_without_readable_response(raw_server):
    async def is_uncertain(name, **arguments):
        with pytest.raises(StepError) as caught:
            await call_mcp_tool(raw_server, name, arguments)
        return caught.value.uncertain

    async def main():
        assert not await is_uncertain("unknown")
        assert not await is_uncertain("echo", result=json.dumps(build_result("no", isError=True)))
        assert await is_uncertain("echo", result='{"content": 5}')
        assert await is_uncertain("disconnect")
        if raw_server.url:
            statuses = await asyncio.gather(*(is_uncertain("respond", status=status) for status in (504, 401, 503)))
            assert statuses == [True, False, False]

    run_and_close_sessions(main())


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "\n", "é"])).map("".join), st.integers(1, 9))
def test_surrogates_replaced_at_any_chunk_boundary(text, chunk_size):
    stream = json.dumps([text, text], indent=1).encode()
    surrogate_filter = SurrogateFilter()
    chunks = [
        surrogate_filter.filter_chunk(stream[index : index + chunk_size]) for index in range(0, len(stream), chunk_size)
    ]
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert json.loads(b"".join(chunks) + surrogate_filter.filter_chunk(b"", final=True)) == [expected, expected]
