"""Perdure's workflows pass the checks of Temporal's sandbox, which its own workers do not use."""

import perdure
from perdure_worker import worker_factory
from support.sandbox import create_sandboxed_runner

FLOW = """
    inputs: {n: {type: integer}}
    nodes:
      each:
        type: map
        over: [1, 2]
        nodes: {say: {type: llm, model: lab, prompt: "{{ inputs.n }}"}}
      pause: {type: sleep, after: [each], seconds: 0.01}
    """


def test_run_and_batch_complete_in_sandbox(write_flow, monkeypatch):
    monkeypatch.setattr(worker_factory, "UnsandboxedWorkflowRunner", create_sandboxed_runner)
    flow = write_flow(FLOW)
    with perdure.Client() as client:
        assert client.run(flow, {"n": 1}).status == "completed"
        assert client.batch(flow, [{"n": 1}, {"n": 2}]).completed == 2
