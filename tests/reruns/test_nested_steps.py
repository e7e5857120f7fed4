"""Reusing map items, loop passes and the steps inside them, and what counts as a dependent."""

import random
from collections import Counter
from datetime import UTC, datetime

import pytest

import perdure
from perdure_activities.reuse.items import match_items
from support.model_server import ScriptedResponse

MAP_FLOW = """
    inputs: {names: {type: array, default: [a, b, c]}}
    nodes:
      each:
        type: map
        over: "{{ inputs.names }}"
        concurrency: 1
        nodes:
          draft: {type: llm, model: lab, prompt: "{{ item }}"}
          send: {POST /send/{{ draft.text }}, headers: {X-Run: "{{ run.id }}"}}
          log: {POST /log/{{ item }}, after: send}
        outputs: {name: "{{ draft.text }}"}
      archive: {type: map, over: "{{ each.results }}", concurrency: 1, nodes: {put: {POST /put/{{ item.name }}}}}
      report: {POST /report, after: archive}
    outputs: {names: "{{ each.results }}"}
"""


def rerun_and_list_requests(client, server, *arguments, **options):
    """Assert that the rerun completes, and return the paths that it requested."""
    server.failing_paths.clear()
    server.accepted_paths.clear()
    rerun = client.rerun(*arguments, **options)
    assert rerun.status == "completed", rerun.error
    return server.accepted_paths


def test_failed_map_keeps_finished_items_and_steps(client, write_flow, model, server):
    server.failing_paths.add("/log/b")
    origin = client.run(write_flow(MAP_FLOW))
    server.failing_paths.clear()
    rerun = client.rerun(origin.id)
    assert rerun.outputs == {"names": [{"name": name} for name in "abc"]}
    assert (model.prompts, set(Counter(server.accepted_paths).values())) == (["a", "b", "c"], {1})
    reused_paths = {path for path, step in client.steps(rerun.id).items() if step.reused}
    assert reused_paths == {"each[0]", "each[0].draft", "each[0].send", "each[0].log", "each[1].draft", "each[1].send"}
    assert rerun.usage.total_tokens == 15


def test_from_nested_path_reruns_only_its_dependents(client, write_flow, model, server):
    origin = client.run(write_flow(MAP_FLOW))
    expected_requests = {
        "each[1].send": ["/send/b", "/log/b", "/put/b", "/report"],
        "each.log": ["/log/a", "/log/b", "/log/c", "/put/a", "/put/b", "/put/c", "/report"],
        "archive[2].put": ["/put/c", "/report"],
        "each[0]": ["/send/a", "/log/a", "/put/a", "/report"],
    }
    for path, expected_paths in expected_requests.items():
        assert rerun_and_list_requests(client, server, origin.id, path) == expected_paths
    assert model.prompts == ["a", "b", "c", "a"]
    for path in ("each[3].send", "each[1].sned", "each[1].send.x", "report[0]", "each[", "each[1:0].send", ""):
        with pytest.raises(perdure.NotFound, match="has no node"):
            client.rerun(origin.id, path)


def test_from_outer_node_keeps_nested_steps_that_do_not_read_it(client, write_flow, server):
    flow = write_flow("""
        nodes:
          style: {POST /style}
          each: {type: map, over: [1], nodes: {draft: {POST /draft}, polish: {POST /polish/{{ style.status }}}}}
    """)
    assert rerun_and_list_requests(client, server, client.run(flow).id, "style") == ["/style", "/polish/200"]


def test_from_loop_pass_reruns_later_passes(client, write_flow, server):
    flow = write_flow("nodes: {again: {type: loop, max: 3, nodes: {a: {POST /a{{ index }}}, b: {POST /b, after: a}}}}")
    origin = client.run(flow)
    assert rerun_and_list_requests(client, server, origin.id, "again[1].b") == ["/b", "/a2", "/b"]
    assert rerun_and_list_requests(client, server, origin.id, "again[2]") == ["/a2", "/b"]


def test_changed_list_keeps_items_that_moved(client, write_flow, model, server):
    server.failing_paths.add("/report")
    origin = client.run(write_flow(MAP_FLOW))
    paths = rerun_and_list_requests(
        client, server, origin.id, inputs={"names": ["a", "new", "b", "c"]}, id=origin.id + "b"
    )
    assert paths == ["/send/new", "/log/new", "/put/new", "/report"]
    assert rerun_and_list_requests(client, server, origin.id + "b", inputs={"names": ["c", "new"]}) == []
    assert model.prompts == ["a", "b", "c", "new"]


def test_match_items_pairs_as_many_equal_items_as_possible():
    generator = random.Random(1)
    for _ in range(300):
        old_items, new_items = ([generator.randrange(4) for _ in range(generator.randrange(7))] for _ in range(2))
        new_indexes, changed_indexes, removed_items = match_items(old_items, new_items)
        assert Counter(removed_items) == Counter(old_items) - Counter(new_items)
        target_indexes = [new_indexes.get(index, index) for index in range(len(old_items))]
        assert [[*new_items, *removed_items][index] for index in target_indexes] == old_items
        assert len({*target_indexes, *changed_indexes.values()}) == len(old_items) + len(changed_indexes)


def test_tolerated_item_failure_runs_again(client, write_flow, model, server):
    text = MAP_FLOW.replace("concurrency: 1\n", "max_failures: 1\n").replace(
        'each.results }}", c', 'each.results | select | list }}", c'
    )
    server.failing_paths.add("/send/a")
    origin = client.run(write_flow(text))
    assert origin.outputs["names"][0] is None
    assert rerun_and_list_requests(client, server, origin.id) == ["/send/a", "/log/a", "/put/a"]
    assert len(model.requests) == 3


def test_undone_step_repeated_and_its_dependents_compared(client, write_flow, model, server):
    flow = write_flow("""
        nodes:
          reserve: {POST /reserve, undo: {POST /release}}
          lookup: {GET /lookup, after: reserve}
          draft: {type: llm, model: lab, prompt: "{{ lookup.status }}"}
          mail: {POST /mail/{{ draft.text }}, headers: {Idempotency-Key: "{{ run.idempotency_key }}"}, approve: true}
          ship: {POST /ship, after: mail}
    """)
    server.failing_paths.add("/ship")
    origin = client.approve(client.run(flow).id)
    assert rerun_and_list_requests(client, server, origin.id) == ["/reserve", "/lookup", "/ship"]
    assert len(model.requests) == 1


def test_changed_side_effect_repeats_later_side_effects(client, write_flow, model, server):
    flow = write_flow("""
        inputs: {version: {type: string, default: v1}}
        nodes:
          build: {POST /build/{{ inputs.version }}}
          notes: {type: llm, model: lab, prompt: notes, after: build}
          each: {type: map, over: [1], nodes: {deploy: {POST /deploy, after: notes}, other: {POST /other}}}
    """)
    origin = client.run(flow)
    assert rerun_and_list_requests(client, server, origin.id, inputs={"version": "v2"}) == ["/build/v2", "/deploy"]
    assert len(model.requests) == 1


def test_failed_rerun_undoes_only_its_own_steps(client, write_flow, server):
    write_flow("inputs: {x: {}}\nnodes: {inner: {POST /inner}}", "sub.yaml")
    flow = write_flow("""
        inputs: {names: {type: array, default: [a]}}
        nodes:
          sub: {type: flow, file: sub.yaml, inputs: {x: "{{ inputs.names }}"}, undo: {POST /unsub}}
          each:
            type: map
            after: sub
            over: "{{ inputs.names }}"
            nodes: {book: {POST /book/{{ item }}, undo: {POST /unbook/{{ item }}}}}
          ship: {POST /ship/{{ inputs.names | length }}, after: each}
    """)
    origin = client.run(flow)
    server.failing_paths.add("/ship/2")
    rerun = client.rerun(origin.id, inputs={"names": ["b", "a"]})
    assert (rerun.status, rerun.pending_undos, server.accepted_paths[3:]) == ("failed", [], ["/book/b", "/unbook/b"])
    assert rerun_and_list_requests(client, server, rerun.id) == ["/book/b", "/ship/2"]


def test_undo_of_enclosing_node_repeats_side_effects_only(client, write_flow, model, server):
    write_flow("nodes: {say: {type: llm, model: lab, prompt: hi}, book: {POST /book, after: say}}", "sub.yaml")
    flow = write_flow("nodes: {sub: {type: flow, file: sub.yaml, undo: {POST /undo}}, ship: {POST /ship, after: sub}}")
    server.failing_paths.add("/ship")
    assert rerun_and_list_requests(client, server, client.run(flow).id) == ["/book", "/ship"]
    assert len(model.requests) == 1


def test_retried_body_reuses_its_last_attempt(client, write_flow, model, server):
    flow = write_flow("""
        nodes:
          once:
            type: loop
            max: 1
            retries: 1
            retry_interval: 0
            nodes:
              say: {type: llm, model: lab, prompt: hi, retries: 0}
              send: {POST /send/{{ say.text }}}
              check: {type: llm, model: lab, prompt: "{{ send.status }}", retries: 0}
    """)
    model.script("first", ScriptedResponse(status=500), "second", ScriptedResponse(status=400))
    origin = client.run(flow)
    model.script(ScriptedResponse(status=500), "second", "checked")
    assert rerun_and_list_requests(client, server, origin.id) == []
    assert model.prompts[4:] == ["200", "hi", "200"]


def test_nested_approval_asked_again_only_for_changed_item(client, write_flow, server):
    flow = write_flow("""
        inputs: {names: {type: array, default: [a, b]}}
        nodes:
          each:
            type: map
            over: "{{ inputs.names }}"
            nodes: {review: {type: approval, message: "Send?"}, send: {POST /send/{{ item }}, after: review}}
    """)
    origin = client.run(flow)
    for request in origin.requests:
        client.approve(origin.id, request.id)
    rerun = client.rerun(origin.id, inputs={"names": ["b", "c"]})
    assert [request.node for request in rerun.requests] == ["each[1].review"]
    assert (client.approve(rerun.id).status, server.accepted_paths[2:]) == ("completed", ["/send/c"])


def test_approval_in_subflow_asked_again_if_its_inputs_change(client, write_flow):
    write_flow("inputs: {amount: {}}\nnodes: {review: {type: approval, message: 'Pay?'}}", "sub.yaml")
    flow = write_flow("""
        inputs: {amount: {type: integer, default: 1}}
        nodes: {sub: {type: flow, file: sub.yaml, inputs: {amount: "{{ inputs.amount }}"}}}
    """)
    rerun = client.rerun(client.approve(client.run(flow).id).id, inputs={"amount": 1000})
    assert [request.node for request in rerun.requests] == ["sub.review"]
    client.cancel(rerun.id)


def test_approval_asked_again_after_new_result_that_it_does_not_quote(client, write_flow):
    flow = write_flow("""
        inputs: {topic: {type: string, default: cats}}
        nodes:
          draft: {type: llm, model: lab, prompt: "{{ inputs.topic }}"}
          review: {type: approval, message: "Publish?", after: draft}
    """)
    origin = client.approve(client.run(flow).id)
    rerun = client.rerun(origin.id, inputs={"topic": "dogs"})
    assert [request.node for request in rerun.requests] == ["review"]
    client.cancel(rerun.id)


def test_skipped_step_keeps_outputs_and_paused_origin_rejected(client, write_flow, server):
    flow = write_flow("""
        nodes:
          each:
            type: map
            over: [1]
            nodes:
              fetch: {POST /fetch, on_error: pause}
              send: {POST /send/{{ fetch.text }}}
    """)
    server.failing_paths.update(["/fetch", "/send/typed"])
    origin = client.run(flow)
    with pytest.raises(perdure.Conflict, match=f"is paused.*perdure resume {origin.id}.*perdure cancel"):
        client.rerun(origin.id)
    assert client.skip(origin.id, "each[0].fetch", {"text": "typed"}).status == "failed"
    assert rerun_and_list_requests(client, server, origin.id) == ["/send/typed"]


def test_rerun_accepts_on_error(client, write_flow, server):
    server.failing_paths.add("/send")
    rerun = client.rerun(client.run(write_flow("nodes: {send: {POST /send}}")).id, on_error="pause")
    assert rerun.status == "paused"
    client.cancel(rerun.id)


def test_chain_keeps_unreached_work_after_ancestor_pruned(client, write_flow, model, server, tmp_path):
    text = MAP_FLOW.replace(
        "      each:\n", "      first: {POST /first, undo: {POST /undo}}\n      each:\n        after: first\n"
    )
    flow = write_flow(text, f"{tmp_path.name}.yaml")
    server.failing_paths.add("/report")
    origin = client.run(flow)
    server.failing_paths.add("/first")
    rerun = client.rerun(origin.id)
    assert client.prune(datetime.now(UTC) - rerun.created, flow=origin.flow).runs == 1
    assert rerun_and_list_requests(client, server, rerun.id) == ["/first", "/report"]
    assert len(model.requests) == 3


def test_retried_row_repeats_no_finished_request(client, write_flow, model, server):
    flow = write_flow(MAP_FLOW)
    rows = [{"names": ["a", "b"]}]
    server.failing_paths.update(["/log/a", "/put/b"])
    batch = client.batch(flow, rows)
    for path, expected_status in (("/log/a", "failed"), ("/put/b", "completed")):
        server.failing_paths.remove(path)
        client.batch(flow, rows, id=batch.id, retry_failed=True)
        assert client.show(f"{batch.id}:1").status == expected_status
    assert (model.prompts, len(server.accepted_paths), len(set(server.accepted_paths))) == (["a", "b"], 7, 7)


def test_uncertain_step_listed_if_reused_and_asked_for_after_prune(client, write_flow, server, tmp_path):
    server.dropped_paths.update(["/soft", "/hard"])
    flow = write_flow(
        """
        nodes:
          soft: {POST /soft, on_error: {output: {}}}
          first: {POST /first, undo: {POST /undo}, after: soft}
          hard: {POST /hard, after: first}
        """,
        f"{tmp_path.name}.yaml",
    )
    origin = client.run(flow)
    server.failing_paths.add("/first")
    rerun = client.rerun(origin.id)
    assert (origin.uncertain, rerun.uncertain, rerun.nodes["soft"].reused) == (["soft", "hard"], ["soft"], True)
    assert client.prune(datetime.now(UTC) - rerun.created, flow=origin.flow).runs == 0
    server.failing_paths.clear()
    last_rerun = client.rerun(rerun.id)
    assert [(request.kind, request.node) for request in last_rerun.requests] == [("uncertain", "hard")]
    client.cancel(last_rerun.id)


def test_python_edit_used_by_unfinished_steps_only(client, write_flow, tmp_path):
    source_file = tmp_path / "scaling.py"
    source_file.write_text("def scale(number):\n    return 10 // number\n")
    flow = write_flow("""
        nodes:
          each:
            type: map
            over: [1, 0]
            concurrency: 1
            nodes: {scale: {type: python, call: "scaling:scale", args: {number: "{{ item }}"}}}
            outputs: {value: "{{ scale.value }}"}
        outputs: {values: "{{ each.results }}"}
    """)
    origin = client.run(flow)
    source_file.write_text("def scale(number):\n    return 'edited'\n")
    assert client.rerun(origin.id).outputs["values"] == [{"value": 10}, {"value": "edited"}]
