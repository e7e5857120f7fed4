"""Long flows, a model that counts their calls, and measurements of their histories."""

import asyncio
from collections import Counter

from temporalio.client import Client

from perdure_worker.embedded import temporal_server
from support.effects import create_note_node
from support.model_server import ScriptedResponse

AGENT_FLOW = f"""
inputs: {{size: {{type: integer}}}}
tools:
  look:
    parameters: {{type: object, properties: {{page: {{type: integer}}}}}}
    run: {create_note_node("{{ args.page }}", idempotent=True)}
nodes:
  agent: {{type: llm, model: lab, prompt: "read {{{{ inputs.size }}}}", tools: [look], max_turns: 100000}}
outputs: {{done: "{{{{ agent.tool_calls | map(attribute='arguments.page') | list }}}}"}}
"""
MAP_FLOW = """
inputs: {size: {type: integer}}
nodes:
  each:
    type: map
    over: "{{ range(1, inputs.size + 1) | list }}"
    concurrency: 50
    nodes: {say: {type: llm, model: lab, prompt: "{{ item }}"}}
    outputs: {n: "{{ say.text | int }}"}
outputs: {done: "{{ each.results | map(attribute='n') | list }}"}
"""


class CountingModel:
    """A `ModelServer.respond` callback for both flows. `calls` counts the requests for each turn or item."""

    def __init__(self):
        self.calls = Counter()

    def __call__(self, request):
        if not request.prompt.startswith("read "):
            self.calls[int(request.prompt)] += 1
            return request.prompt
        turn = len(request.tool_results) + 1
        self.calls[turn] += 1
        if turn > int(request.prompt.split()[1]):
            return "done"
        return ScriptedResponse([f"Page {turn} comes next. " * 10], tool_calls=[("look", {"page": turn})])


def fetch_histories(home, workflow_id):
    """Return the events of each of the workflow's histories, from first to last."""

    async def fetch_all_histories():
        temporal = await Client.connect(temporal_server.find_running(home).address)
        histories = []
        temporal_run_id = None
        while not histories or temporal_run_id:
            history = await temporal.get_workflow_handle(workflow_id, run_id=temporal_run_id).fetch_history()
            histories.insert(0, history.events)
            temporal_run_id = history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        return histories

    return asyncio.run(fetch_all_histories())


def measure_bytes_per_turn(histories):
    """Return the bytes that each model call adds to the history, including all events until the next call."""
    sizes = [0]
    for events in histories:
        for event in events:
            if event.activity_task_scheduled_event_attributes.activity_type.name == "perdure.llm":
                sizes.append(0)
            sizes[-1] += event.ByteSize()
    return sizes[1:]
