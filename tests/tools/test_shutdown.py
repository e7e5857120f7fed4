"""Closing a client releases the resources that its tools opened."""

import sys
from pathlib import Path

import perdure
from support.model_server import ScriptedResponse
from support.processes import is_running

MCP_COMMAND = [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_server.py")]


def test_client_close_stops_mcp_server_and_function_process(shared_home, model):
    flow = perdure.Flow(
        name="shutdown",
        providers={"lab": model.provider()},
        tools={"shop": perdure.Tool(mcp=perdure.Mcp(command=MCP_COMMAND))},
        nodes={
            "agent": perdure.Llm(model="lab/small", prompt="go", tools=["shop"]),
            "function": perdure.Python(call="os:getpid"),
        },
    )
    model.script(ScriptedResponse(tool_calls=[("get_pid", {})]))
    with perdure.Client(home=shared_home) as client:
        record = client.run(flow)
        pids = [int(model.requests[1].tool_results[0]), record.nodes["function"].output["value"]]
        assert all(map(is_running, pids))
    assert not any(map(is_running, pids))
