"""Random graphs, compared with an independent implementation of the ordering rules."""

import asyncio
import random

import perdure
from perdure import Branch, Flow, OnError, Set, Shell


def generate_graph(rng):
    graph = {}
    for index in range(rng.randint(2, 12)):
        earlier_names = list(graph)
        branch_names = [name for name in earlier_names if graph[name]["cases"]]
        branch_name = rng.choice(branch_names) if branch_names and rng.random() < 0.5 else None
        graph[f"n{index}"] = {
            "cases": {"x": rng.random() < 0.5, "y": rng.random() < 0.5} if rng.random() < 0.3 else None,
            "fails": rng.random() < 0.3,
            "after": rng.sample(earlier_names, min(len(earlier_names), rng.choice([0, 0, 1, 2]))),
            "reads": rng.sample(earlier_names, min(len(earlier_names), rng.choice([0, 1, 2]))),
            "when": branch_name and (branch_name, rng.choice(["x", "y", "otherwise"])),
            "join": rng.choice(["all", "all", "any", "always"]),
            "on_error": rng.choice(["output", "run", "run", "output", "output", "interrupt"]),
        }
    for index, node in enumerate(graph.values()):
        later_names = list(graph)[index + 1 :]
        node["fails"] = node["fails"] and not node["cases"]
        if node["on_error"] == "run" and not later_names:
            node["on_error"] = "output"
        node["handler"] = rng.choice(later_names) if node["on_error"] == "run" else None
    return graph


def build_flow(graph, rng):
    nodes = {}
    for name, node in graph.items():
        policies = {"interrupt": "interrupt", "output": OnError(output={}), "run": OnError(run=node["handler"] or "")}
        fields = {
            "after": node["after"],
            "when": node["when"] and ".".join(node["when"]) + rng.choice(["", " == true"]),
            "join": node["join"],
            "on_error": policies[node["on_error"]],
            "vars": {"read": [f"{{{{ {other}.error }}}}" for other in node["reads"]]},
        }
        if node["cases"]:
            nodes[name] = Branch(source=node["cases"], cases={case: {"field": case} for case in "xy"}, **fields)
        elif rng.random() < 0.15:
            nodes[name] = Shell(command=["false" if node["fails"] else "true"], **fields)
        else:
            nodes[name] = Set(value="{{ 1 / 0 }}" if node["fails"] else 1, **fields)
    return Flow(name="random", nodes=dict(rng.sample(list(nodes.items()), len(nodes))))


def predict_statuses(graph):
    """Return each node's status if no interrupt stops it first, and the names of the nodes that interrupt.

    The nodes that wait for an interrupting one are omitted.
    """
    statuses = {}
    has_output = {}
    for name, node in graph.items():
        senders = [other for other in graph if graph[other]["handler"] == name]
        dependencies = {*node["after"], *node["reads"]}
        if node["when"]:
            dependencies.add(node["when"][0])
        if any(other not in has_output for other in (*dependencies, *senders)):
            continue
        joined_names = node["after"] if node["join"] == "any" and node["after"] else dependencies
        joined = [has_output[other] for other in joined_names if other not in senders]
        should_run = {"all": all(joined), "any": any(joined) or not joined, "always": True}[node["join"]]
        should_run = should_run and (not senders or any(statuses[other] == "failed" for other in senders))
        if node["when"]:
            branch_name, case = node["when"]
            cases = graph[branch_name]["cases"]
            should_run = should_run and has_output[branch_name] and cases.get(case, not any(cases.values()))
        if should_run:
            statuses[name] = "failed" if node["fails"] else "completed"
        else:
            statuses[name] = "skipped"
        if statuses[name] != "failed" or node["on_error"] != "interrupt":
            has_output[name] = should_run and (not node["fails"] or node["on_error"] == "output")
    return statuses, [name for name in statuses if name not in has_output]


def test_random_graph_statuses_match_ordering_rules(shared_home):
    cases = []
    for seed in range(150):
        rng = random.Random(seed)
        graph = generate_graph(rng)
        flow = build_flow(graph, rng)
        if errors := perdure.check(flow):
            expected, _ = predict_statuses(graph)
            assert all("can never run" in error.message for error in errors)
            assert all(expected.get(error.path[1], "skipped") == "skipped" for error in errors)
        else:
            cases.append((seed, graph, flow))
    assert len(cases) > 100

    async def run_flows():
        async with perdure.AsyncClient(home=shared_home) as client:
            return await asyncio.gather(*(client.run(flow) for _, _, flow in cases))

    for (seed, graph, _), record in zip(cases, asyncio.run(run_flows()), strict=True):
        expected, interrupting_names = predict_statuses(graph)
        actual = {name: node.status for name, node in record.nodes.items()}
        if interrupting_names:
            assert (record.status, record.error.node in interrupting_names) == ("failed", True), seed
            assert all(actual[name] in (expected.get(name), "pending", "cancelled") for name in graph), seed
            assert all(actual[name] == "pending" for name in graph if name not in expected), seed
        else:
            assert (record.status, actual) == ("completed", expected), seed
