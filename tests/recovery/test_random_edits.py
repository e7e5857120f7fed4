"""Random edits of random paused runs, compared with a reference interpreter."""

import copy
import itertools
import json
import random
import re

import pytest

import perdure
from support.model_server import ScriptedResponse
from support.paused_runs import PausedRun, llm

SEEDS = range(4)
MAX_EDIT_COUNT = 6
REFERENCE = re.compile(r"\{\{ (\w+)[^}]*\}\}")
MAIN_OUTPUTS = {"llm": "text", "map": "results", "loop": "state"}


class FlowGenerator:
    """Generates and edits flows of echoing model nodes, maps and loops. Each node reads only earlier ones."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._numbers = itertools.count()

    def create_body(self, visible_nodes, depth):
        nodes = {}
        for _ in range(self.random.randint(2, 3)):
            name = f"n{next(self._numbers)}"
            nodes[name] = self._create_node({**visible_nodes, **nodes}, depth)
        return {"nodes": nodes, "outputs": {"out": self._create_template(nodes, depth, len(nodes))}}

    def edit(self, flow):
        """Return a copy of `flow` with one random edit."""
        flow = copy.deepcopy(flow)
        body, name, visible_nodes, depth = self.random.choice(list(iter_nodes(flow, {}, 0)))
        node = body["nodes"][name]
        kind = self.random.choice(["key", "key", "policy", "condition", "add", "remove", "outputs"])
        if kind == "policy":
            node["timeout"] = 100
        elif kind == "condition":
            node["when"] = not node.get("when", True)
        elif kind == "add":
            body["nodes"][f"n{next(self._numbers)}"] = self._create_node(visible_nodes, depth)
        elif kind == "outputs":
            body["outputs"]["out"] += "!"
        elif kind == "remove":
            del body["nodes"][name]
            flow = json.loads(re.sub(rf"\{{\{{ {name}\.[^}}]*\}}\}}", "", json.dumps(flow)))
        elif node["type"] == "llm":
            node["prompt"] = self._create_template(visible_nodes, depth, 2)
        elif node["type"] == "map":
            node["over"] = [0, 1, 2]
        else:
            node["state"] = {"out": "edited"}
        return flow

    def _create_node(self, visible_nodes, depth):
        kind = self.random.choice(["llm", "llm", "map", "loop"] if depth < 1 else ["llm"] * 8 + ["map"] * (depth < 2))
        if kind == "llm":
            condition = {"when": False} if self.random.random() < 0.1 else {}
            return llm(self._create_template(visible_nodes, depth, 2), **condition)
        body = self.create_body(visible_nodes, depth + 1)
        if kind == "map":
            return {"type": "map", "over": [0, 1], "concurrency": self.random.randint(1, 2), **body}
        return {"type": "loop", "max": 2, "state": {"out": "start"}, **body}

    def _create_template(self, nodes, depth, max_read_count):
        names = self.random.sample(list(nodes), min(len(nodes), max_read_count))
        reads = [f"{{{{ {name}.{MAIN_OUTPUTS[nodes[name]['type']]} | tojson }}}}" for name in names]
        return " ".join([f"t{next(self._numbers)}", *(["{{ index }}"] if depth else []), *reads])


def iter_nodes(body, outer_nodes, depth):
    visible_nodes = dict(outer_nodes)
    for name, node in body["nodes"].items():
        yield body, name, dict(visible_nodes), depth
        if "nodes" in node:
            yield from iter_nodes(node, visible_nodes, depth + 1)
        visible_nodes[name] = node


class ReferenceInterpreter:
    """Computes the rest of a run on a flow, given the steps that have finished."""

    def __init__(self, steps):
        self.prompts = []
        self._steps = steps

    def run_body(self, body, prefix, scope):
        return {"out": render(body["outputs"]["out"], self.run_nodes(body, prefix, scope))}

    def run_nodes(self, body, prefix, scope):
        scope = dict(scope)
        for name, node in body["nodes"].items():
            scope[name] = self._run_node(node, prefix + name, scope)
        return scope

    def _run_node(self, node, path, scope):
        step = self._steps.get(path)
        if step and step.status in ("completed", "skipped"):
            return step.output[MAIN_OUTPUTS[node["type"]]] if step.status == "completed" else None
        read_names = set(REFERENCE.findall(json.dumps(node))) & scope.keys()
        if not node.get("when", True) or any(scope[name] is None for name in read_names):
            assert step is None or step.status == "failed", f"the edit skips {path}, which has begun"
            return None
        if node["type"] == "llm":
            self.prompts.append(render(node["prompt"], scope))
            return self.prompts[-1]
        if node["type"] == "map":
            return [self._run_item(node, f"{path}[{index}]", {**scope, "index": index}) for index in node["over"]]
        started_indexes = [
            index for index in range(2) if any(key.startswith(f"{path}[{index}]") for key in self._steps)
        ]
        for index in range(max(started_indexes, default=0), node["max"]):
            state = self.run_body(node, f"{path}[{index}].", {**scope, "index": index})
        return state

    def _run_item(self, node, path, scope):
        return self._steps[path].output if path in self._steps else self.run_body(node, f"{path}.", scope)


def render(template, scope):
    return REFERENCE.sub(lambda match: json.dumps(scope[match[1]]), template)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_edits_rejected_or_match_reference(client, write_flow, model, seed):
    generator = FlowGenerator(seed)
    call_count = 0
    while call_count < 3:
        flow = generator.create_body({}, 0)
        interpreter = ReferenceInterpreter({})
        interpreter.run_body(flow, "", {})
        call_count = len(interpreter.prompts)
    failing_number = generator.random.randrange(call_count // 2, call_count)
    model.respond = lambda request: ScriptedResponse(status=400) if request.number == failing_number else request.prompt
    run = PausedRun(client, write_flow, model, flow)
    steps = client.steps(run.id)
    started_names = set(re.findall(r"n\d+", " ".join(steps)))
    request_count = len(model.requests)
    for attempt_number in range(MAX_EDIT_COUNT + 1):
        edited_flow = generator.edit(flow) if attempt_number < MAX_EDIT_COUNT else flow
        try:
            record = client.resume(run.id, flow=run.write(edited_flow))
            break
        except perdure.Conflict as error:
            assert edited_flow != flow, error
            assert set(re.findall(r"n\d+", str(error))) & started_names, error
            assert (client.show(run.id).status, client.steps(run.id)) == ("paused", steps)
    # A finished top-level node must have the result that a new run of the edited flow would give it.
    fresh_results = ReferenceInterpreter({}).run_nodes(edited_flow, "", {})
    for name, node in flow["nodes"].items():
        if name in steps and steps[name].status == "completed":
            assert fresh_results[name] == steps[name].output[MAIN_OUTPUTS[node["type"]]]
    interpreter = ReferenceInterpreter(steps)
    assert (record.status, record.outputs) == ("completed", interpreter.run_body(edited_flow, "", {})), record.error
    assert sorted(model.prompts[request_count:]) == sorted(interpreter.prompts)
