"""Which finished steps run again because of the steps around them, and which never do."""

import pytest

from support.model_server import ScriptedResponse

BUILD_FLOW = """
    inputs: {version: {type: string, default: v1}, unused: {type: string, default: a}}
    nodes:
      build: {POST /build/{{ inputs.version }}, undo: {POST /unbuild}}
      deploy: {POST /deploy, after: build}
      notify: {POST /notify/{{ build.status }}}
      last: {POST /last, after: [deploy, notify]}
"""
TWO_MAPS_FLOW = """
    inputs: {names: {type: array, default: [a, b]}}
    nodes:
      each: {type: map, over: "{{ inputs.names }}", nodes: {write: {POST /write/{{ item }}}}}
      mail: {type: map, over: "{{ inputs.names }}", after: each, nodes: {send: {POST /mail/{{ item }}}}}
      collect: {POST /collect, after: mail}
"""


@pytest.fixture
def rerun(client, server):
    """Return a function that asserts that a rerun completes, and returns the paths that it requested."""

    def rerun_and_list_requests(origin, *arguments, **options):
        server.failing_paths.clear()
        server.accepted_paths.clear()
        record = client.rerun(origin.id, *arguments, **options)
        assert record.status == "completed", record.error
        return server.accepted_paths

    return rerun_and_list_requests


def test_plain_rerun_repeats_no_side_effect_after_changed_request(client, write_flow, server, rerun):
    flow = write_flow("""
        nodes:
          each: {type: map, over: [a, b], max_failures: 1, nodes: {get: {GET /{{ item }}}}, outputs: {x: "{{ item }}"}}
          clean: {POST /clean/{{ each.failures | length }}}
          mail:
            type: map
            over: "{{ each.results | select | list }}"
            after: clean
            nodes: {send: {POST /mail/{{ item.x }}}}
    """)
    server.failing_paths.add("/b")
    assert rerun(client.run(flow)) == ["/b", "/clean/0", "/mail/b"]


def test_undone_step_repeats_ordered_steps_only_if_its_request_differs(client, write_flow, server, rerun):
    server.failing_paths.add("/last")
    origin = client.run(write_flow(BUILD_FLOW))
    assert rerun(origin, inputs={"version": "v2"}) == ["/build/v2", "/deploy", "/last"]
    for suffix, inputs in (("plain", {}), ("changed", {"unused": "b"})):
        assert rerun(origin, inputs=inputs, id=origin.id + suffix) == ["/build/v1", "/last"]
        warnings = [event for event in client.events(origin.id + suffix) if "was undone" in (event.text or "")]
        assert sorted(event.node for event in warnings) == ["deploy", "notify"]


def test_change_still_applies_after_uncertain_rerun(client, write_flow, server):
    origin = client.run(write_flow(BUILD_FLOW.replace(", undo: {POST /unbuild}", "")))
    server.dropped_paths.add("/build/v2")
    failed_rerun = client.rerun(origin.id, inputs={"version": "v2"})
    server.dropped_paths.clear()
    client.approve(client.rerun(failed_rerun.id).id)
    assert server.accepted_paths[4:] == ["/build/v2", "/deploy", "/last"]


def test_inserted_side_effect_repeats_ordered_steps(client, write_flow, rerun):
    origin = client.run(write_flow("nodes: {read: {POST /read}}"))
    flow = write_flow(
        "nodes: {new: {POST /new}, x: {type: set, value: '{{ new.text }}'}, read: {POST /read, after: x}}"
    )
    assert rerun(origin, flow=flow) == ["/new", "/read"]


def test_later_map_over_same_list_repeats_only_corresponding_item(client, write_flow, rerun):
    origin = client.run(write_flow(TWO_MAPS_FLOW))
    assert rerun(origin, inputs={"names": ["c", "a", "b"]}) == ["/write/c", "/mail/c", "/collect"]
    assert rerun(origin, "each[1].write") == ["/write/b", "/mail/b", "/collect"]


def test_replaced_item_gets_own_side_effects_and_removed_item_is_kept(client, write_flow, server, rerun):
    flow = write_flow("""
        inputs: {users: {type: array, default: [{name: a}, {name: b}]}}
        nodes:
          each:
            type: map
            over: "{{ inputs.users }}"
            nodes: {cart: {POST /cart}, add: {POST /add/{{ cart.status }}/{{ item.name }}}}
    """)
    origin = client.run(flow)
    second_run = client.rerun(origin.id, inputs={"users": [{"name": "b"}, {"name": "c"}]})
    assert server.accepted_paths[4:] == ["/cart", "/add/200/c"]
    assert rerun(second_run, inputs={"users": [{"name": name} for name in "abc"]}) == []


def test_changed_subflow_input_reaches_tool(client, write_flow, model, rerun):
    model.respond = lambda request: "done" if request.tool_results else ScriptedResponse(tool_calls=[("balance", {})])
    subflow = """
        inputs: {account: {type: string}}
        tools: {balance: {run: {GET /balance/{{ inputs.account }}}}}
        nodes: {agent: {type: llm, model: lab, tools: [balance], prompt: report}}
    """
    write_flow(subflow, "sub.yaml")
    flow = write_flow("""
        inputs: {name: {type: string, default: alice}}
        nodes: {sub: {type: flow, file: sub.yaml, inputs: {account: "{{ inputs.name }}"}}}
    """)
    assert rerun(client.run(flow), inputs={"name": "bob"}) == ["/balance/bob"]


def test_subflow_in_other_directory_runs_its_commands(client, write_flow, tmp_path):
    for name in ("staging", "production"):
        (tmp_path / name).mkdir()
        write_flow("nodes: {mark: {type: shell, command: [touch, deployed]}}", f"{name}/deploy.yaml")
    origin = client.run(write_flow("nodes: {sub: {type: flow, file: staging/deploy.yaml}}"))
    client.rerun(origin.id, flow=write_flow("nodes: {sub: {type: flow, file: production/deploy.yaml}}"))
    assert (tmp_path / "production/deployed").exists()


@pytest.mark.parametrize(
    ("nodes", "request_count"),
    [
        ("poll: {type: loop, max: 2, until: state.ok, state: {ok: false}, nodes: {get: {GET /status}}}", 2),
        ("get: {GET /status}, check: {type: fail, message: early, when: get.status == 200}", 1),
        ("get: {GET /status}, use: {POST /use/{{ get.data.missing }}}", 1),
        ("try: {type: loop, max: 1, retries: 1, retry_interval: 0, nodes: {get: {GET /status}, LLM}}", 1),
    ],
    ids=["loop limit", "fail node", "template", "retried body"],
)
def test_reads_that_decided_failure_repeated(client, write_flow, model, server, nodes, request_count):
    model.respond = lambda request: ScriptedResponse(status=500)
    nodes = nodes.replace("LLM", "use: {type: llm, model: lab, prompt: '{{ get.text }}', retries: 0}")
    origin = client.run(write_flow(f"nodes: {{{nodes}}}"))
    server.accepted_paths.clear()
    client.rerun(origin.id)
    assert server.accepted_paths == ["/status"] * request_count


def test_unfinished_item_uses_one_run_id(client, write_flow, server, rerun):
    flow = write_flow("""
        nodes:
          start: {POST /start/{{ run.id }}}
          each:
            type: map
            over: [a, b]
            after: start
            concurrency: 1
            nodes:
              label: {POST /label, body: "{{ run.id }}"}
              put: {POST /put/{{ run.id }}, after: label}
              gate: {POST /gate/{{ item }}, after: put}
              commit: {POST /commit/{{ run.id }}, after: gate}
    """)
    server.failing_paths.add("/gate/b")
    origin = client.run(flow)
    run_id = f"{origin.id}b"
    assert rerun(origin, id=run_id) == [f"/put/{run_id}", "/gate/b", f"/commit/{run_id}"]


def test_reordered_tool_calls_reused_once_each(client, write_flow, model, rerun):
    def script_calls(names):
        model.script(ScriptedResponse(tool_calls=[("mail", {"name": name}) for name in names]), "done")

    flow = write_flow("""
        inputs: {prompt: {type: string, default: one}}
        tools: {mail: {parameters: {type: object, properties: {name: {}}}, run: {POST /{{ args.name }}}}}
        nodes: {agent: {type: llm, model: lab, tools: [mail], prompt: "{{ inputs.prompt }}"}}
    """)
    script_calls("abc")
    origin = client.run(flow)
    script_calls("cbab")
    assert rerun(origin, inputs={"prompt": "two"}) == ["/b"]


def test_response_that_is_no_longer_accepted_not_reused(client, write_flow, server, rerun):
    text = "nodes: {a: {POST /a, ok_status: [200, 400]}, b: {POST /b, ok_status: [200, 400]}}"
    server.failing_paths.add("/a")
    origin = client.run(write_flow(text))
    assert rerun(origin, flow=write_flow(text.replace(", 400", ""))) == ["/a"]


def test_approval_asked_again_if_later_side_effect_changes(client, write_flow, rerun):
    flow = write_flow("""
        inputs: {amount: {type: integer, default: 1}, unused: {type: integer, default: 1}}
        nodes:
          total: {type: set, value: "{{ inputs.amount }}"}
          review: {type: approval, message: "Pay?"}
          pay: {POST /pay/{{ total.value }}, after: review}
    """)
    origin = client.approve(client.run(flow).id)
    assert rerun(origin, inputs={"unused": 2}) == []
    waiting_run = client.rerun(origin.id, inputs={"amount": 9999})
    assert [request.node for request in waiting_run.requests] == ["review"]
    client.cancel(waiting_run.id)
