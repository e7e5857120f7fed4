"""A tool call's record is redacted in the same way as the result that the model receives."""

from support.model_server import ScriptedResponse


def test_generated_env_values_redacted_from_outputs_and_errors(client, model, write_flow, tmp_path):
    (tmp_path / ".env").write_text("STRIPE=made-up-4eC39HqLyj\nCOMPANY=Acme Corp\n")
    flow = write_flow("""
        tools:
          show: {run: {type: shell, command: [printenv, STRIPE, COMPANY]}}
          fail: {run: {type: shell, script: 'echo "$STRIPE" >&2; exit 1'}}
        nodes: {agent: {type: llm, model: lab, prompt: go, tools: [show, fail]}}
    """)
    model.script(ScriptedResponse(tool_calls=[("show", {}), ("fail", {})]))
    steps = client.steps(client.run(flow).id)
    assert steps["agent[1:0].show"].output["text"] == "[secret STRIPE]\nAcme Corp\n"
    assert "[secret STRIPE]" in steps["agent[1:1].fail"].error.message
    assert "4eC39" not in repr(steps)
