"""Which results a rerun reuses, and which nodes it executes again."""

import uuid

import pytest

import perdure
from support.effects import create_note_node, read_notes
from support.model_server import ScriptedResponse

MAIN_FLOW = f"""
inputs: {{topic: {{type: string, default: cats}}, tone: {{type: string, default: dry}}}}
models: {{lab: {{model: lab/small}}, big: {{model: lab/large, temperature: 0.5}}}}
tools:
  stock: {{description: Counts, run: {create_note_node("stock")}}}
  unused: {{description: Idle, run: {create_note_node("idle {{ inputs.topic }}")}}}
nodes:
  facts: {{type: llm, model: lab, prompt: "facts {{{{ inputs.topic }}}}"}}
  draft: {{type: llm, model: big, prompt: "draft {{{{ facts.text }}}}", description: Writes}}
  agent: {{type: llm, model: lab, prompt: agent, tools: [stock]}}
  sub: {{type: flow, file: sub.yaml, inputs: {{topic: fixed}}}}
  each:
    type: map
    over: [1, 2]
    nodes: {{say: {{type: set, value: "{{{{ inputs.tone }}}}"}}}}
    outputs: {{tone_used: "{{{{ say.value }}}}"}}
outputs: {{text: "{{{{ draft.text }}}}", each: "{{{{ each.results }}}}"}}
"""
SUBFLOW = "inputs: {topic: {type: string}}\nnodes: {inner: {type: set, value: '{{ inputs.topic }}'}}\noutputs: {x: old}"


@pytest.fixture
def origin(client, write_flow):
    write_flow(SUBFLOW, "sub.yaml")
    return client.run(write_flow(MAIN_FLOW))


def get_executed_nodes(record):
    """Assert that the run completed, and return the names of the nodes that it did not reuse."""
    assert record.status == "completed", record.error
    return {name for name, node in record.nodes.items() if not node.reused}


def test_rerun_from_node_executes_only_its_dependents(client, origin, model):
    model.respond = lambda request: "new"
    rerun = client.rerun(origin.id, "draft")
    assert (get_executed_nodes(rerun), rerun.origin, rerun.outputs) == (
        {"draft"},
        origin.id,
        {**origin.outputs, "text": "new"},
    )
    assert model.prompts[3:] == ["draft facts cats"]
    assert (rerun.usage.total_tokens, rerun.nodes["facts"].usage) == (15, None)
    assert client.steps(rerun.id)["each[1].say"].reused
    assert get_executed_nodes(client.rerun(rerun.id, "facts")) == {"facts", "draft"}
    assert client.show(origin.id).model_dump(exclude={"actions"}) == origin.model_dump(exclude={"actions"})


def test_nested_path_selects_top_level_node_and_unknown_path_rejected(client, origin):
    for path, top_level_node in (("each[1].say", "each"), ("each.say", "each"), ("sub.inner", "sub")):
        assert get_executed_nodes(client.rerun(origin.id, path)) == {top_level_node}
    for path, suggestion in (("drafts", "draft"), ("each[1].sya", r"each\[1\].say")):
        with pytest.raises(perdure.NotFound, match=f"did you mean '{suggestion}'"):
            client.rerun(origin.id, path)


def test_changed_input_affects_only_its_readers(client, origin):
    assert get_executed_nodes(client.rerun(origin.id, inputs={"topic": "dogs"})) == {"facts", "draft"}
    warm_rerun = client.rerun(origin.id, inputs={"tone": "warm", "topic": "cats"})
    assert (get_executed_nodes(warm_rerun), warm_rerun.outputs["each"]) == ({"each"}, [{"tone_used": "warm"}] * 2)
    assert client.rerun(warm_rerun.id, "facts").inputs == {"tone": "warm", "topic": "cats"}
    with pytest.raises(perdure.FlowError, match="did you mean 'tone'"):
        client.rerun(origin.id, inputs={"tones": "x"})


def test_flow_edit_affects_only_changed_nodes(client, origin, write_flow):
    edits = {
        ("prompt: agent", "prompt: spy"): {"agent"},
        ("temperature: 0.5", "temperature: 0.9"): {"draft"},
        ("lab/small", "lab/tiny"): {"facts", "agent"},
        ("Counts", "Tallies"): {"agent"},
        ('"T": "stock"', '"T": "stocks"'): set(),
        ("tone_used:", "tone_copy:"): {"each"},
        ("default: dry", "default: wry"): {"each"},
        ("nodes:\n  facts", "nodes:\n  new: {type: set, value: 1}\n  facts"): {"new"},
        ("Idle", "Lazy"): set(),
        ("description: Writes", "timeout: 5, retries: 1"): set(),
        ("model: big,", "model: {model: lab/large, temperature: 0.5},"): set(),
    }
    for (old, new), expected_nodes in edits.items():
        assert (
            get_executed_nodes(client.rerun(origin.id, flow=write_flow(MAIN_FLOW.replace(old, new)))) == expected_nodes
        ), new
    write_flow(SUBFLOW.replace("old", "new"), "sub.yaml")
    assert get_executed_nodes(client.rerun(origin.id)) == set()
    assert get_executed_nodes(client.rerun(origin.id, flow=write_flow(MAIN_FLOW))) == {"sub"}


def test_model_override_affects_only_nodes_with_other_model(client, origin, model):
    rerun = client.rerun(origin.id, model="lab/small")
    assert (get_executed_nodes(rerun), model.requests[-1].model) == ({"draft"}, "small")
    with pytest.raises(perdure.FlowError, match="--model"):
        client.rerun(origin.id, model="lba/small")


def test_undone_failed_and_unfinished_nodes_run_again(client, write_flow, model, tmp_path):
    flow = write_flow(f"""
        tools: {{hold: {{run: {create_note_node("hold")}, undo: {create_note_node("release")}}}}}
        nodes:
          log: {create_note_node("log")}
          book: {create_note_node("book", after="log", undo={"type": "shell", "script": "echo unbook >> notes"})}
          agent: {{type: llm, model: lab, prompt: go, tools: [hold], after: book}}
          ship: {{type: shell, command: [test, -e, fixed], after: agent}}
          sleeper: {{type: shell, script: "test -e fixed || sleep 600", idempotent: true}}
    """)
    model.script(*[ScriptedResponse(tool_calls=[("hold", {})]), "held"] * 2)
    failed_run = client.run(flow)
    (tmp_path / "fixed").touch()
    assert get_executed_nodes(client.rerun(failed_run.id, "ship")) == {"book", "agent", "ship", "sleeper"}
    assert read_notes(tmp_path) == ["log", "book", "hold", "release", "unbook", "book", "hold"]


def test_node_that_undid_only_its_failed_part_reused(client, write_flow, tmp_path):
    book = create_note_node("book", undo={"type": "shell", "script": "echo unbook >> notes"})
    flow = write_flow(f"""
        nodes:
          trip:
            type: loop
            max: 1
            nodes:
              extra:
                type: loop
                max: 1
                on_error: {{output: {{}}}}
                nodes: {{book: {book}, fail: {{type: shell, command: ["false"], after: book}}}}
              pay: {create_note_node("pay", after="extra")}
          end: {{type: set, value: 1, after: trip}}
    """)
    assert get_executed_nodes(client.rerun(client.run(flow).id, "end")) == {"end"}
    assert read_notes(tmp_path) == ["book", "unbook", "pay"]


def test_failed_rerun_does_not_undo_reused_work(client, write_flow, tmp_path):
    book = create_note_node("book", undo={"type": "shell", "script": "echo unbook >> notes"})
    flow = write_flow(f"nodes: {{book: {book}, ship: {{type: shell, command: [mkdir, once], after: book}}}}")
    assert client.rerun(client.run(flow).id, "ship").status == "failed"
    assert read_notes(tmp_path) == ["book"]


def test_skipped_nodes_rerun_when_condition_changes(client, write_flow):
    flow = write_flow("""
        inputs: {kind: {type: string}, extra: {type: string, default: x}}
        nodes:
          route: {type: branch, source: {k: "{{ inputs.kind }}"}, cases: {a: {field: k, op: equals, value: a}}}
          left: {type: set, when: route.a, value: left}
          right: {type: set, when: route.otherwise, value: "right {{ inputs.extra }}"}
          end: {type: set, join: any, value: "{{ left.value or right.value }}"}
        outputs: {side: "{{ end.value }}"}
    """)
    origin = client.run(flow, {"kind": "a"})
    unchanged_rerun = client.rerun(origin.id, "end")
    assert (get_executed_nodes(unchanged_rerun), unchanged_rerun.nodes["right"].status, unchanged_rerun.outputs) == (
        {"end"},
        "skipped",
        {"side": "left"},
    )
    assert get_executed_nodes(client.rerun(origin.id, inputs={"extra": "y"})) == set()
    other_branch_rerun = client.rerun(origin.id, inputs={"kind": "b"})
    assert (other_branch_rerun.nodes["left"].status, other_branch_rerun.outputs) == ("skipped", {"side": "right x"})


def test_handled_failure_reused_unless_from_node(client, write_flow, tmp_path):
    flow = write_flow(f"""
        nodes:
          soft: {{type: shell, command: [cat, fixed], on_error: {{output: {{text: fallback}}}}}}
          pay: {create_note_node("pay {{ soft.text }}")}
          hard: {{type: shell, command: [cat, fixed], on_error: {{run: alert}}}}
          alert: {create_note_node("alert {{ hard.error.type }}", after="pay")}
          next: {{type: set, value: "{{{{ hard.text }}}}"}}
    """)
    origin = client.run(flow)
    (tmp_path / "fixed").write_text("real")
    rerun = client.rerun(origin.id, "alert")
    assert (get_executed_nodes(rerun), rerun.nodes["soft"].status, rerun.nodes["next"].status) == (
        {"alert"},
        "failed",
        "skipped",
    )
    assert read_notes(tmp_path) == ["pay fallback", "alert command", "alert command"]
    fixed_rerun = client.rerun(origin.id, "hard")
    assert (fixed_rerun.nodes["alert"].status, fixed_rerun.nodes["next"].output["value"]) == ("skipped", "real")
    client.rerun(fixed_rerun.id, "soft")
    assert read_notes(tmp_path)[3:] == ["pay real"]


def test_approval_repeated_only_if_dependency_reruns(client, write_flow):
    flow = write_flow("""
        nodes:
          draft: {type: set, value: text}
          ok: {type: approval, message: "{{ draft.value }}"}
          send: {type: set, value: sent, after: ok}
    """)
    run_id = client.run(flow).id
    with pytest.raises(perdure.Conflict, match="has not finished"):
        client.rerun(run_id, "draft")
    client.approve(run_id)
    assert get_executed_nodes(client.rerun(run_id, "send")) == {"send"}
    assert client.rerun(run_id, "draft").status == "waiting"


def test_repeated_id_attaches_to_rerun(client, origin, model):
    run_id = uuid.uuid4().hex
    assert client.rerun(origin.id, "draft", id=run_id) == client.rerun(origin.id, "draft", id=run_id)
    assert len(model.requests) == 4
    with pytest.raises(perdure.Conflict, match="not a rerun"):
        client.rerun(origin.id, "draft", id=origin.id)


def test_rerun_inherits_budget_by_default(client, write_flow):
    flow = write_flow("nodes: {each: {type: loop, max: 3, nodes: {say: {type: llm, model: lab, prompt: hi}}}}")
    cancelled_run = client.cancel(client.wait(client.start(flow, max_tokens=5)).id)
    assert [request.kind for request in client.rerun(cancelled_run.id).requests] == ["budget"]
    assert client.rerun(cancelled_run.id, max_tokens=100_000).status == "completed"


def test_file_input_reused(client, write_flow, tmp_path):
    (tmp_path / "a.txt").write_text("one")
    flow = write_flow("inputs: {doc: {type: file}}\nnodes: {size: {type: set, value: '{{ inputs.doc.size }}'}}")
    origin = client.run(flow, {"doc": tmp_path / "a.txt"})
    (tmp_path / "a.txt").write_text("three")
    assert client.rerun(origin.id, "size").nodes["size"].output["value"] == 3
    assert client.rerun(origin.id, inputs={"doc": tmp_path / "a.txt"}).nodes["size"].output["value"] == 5
