"""Generates a scenario's flow files from a seed.

Every model call and effect sends one line, `RUN OPERATION KEY [RECEIPT]`. OPERATION is the node's path as
`get_operation` returns it, KEY is its idempotency key, and RECEIPT is the response that the preceding node received.
Those values change a model call's request in a rerun, so some calls send their lineage and NO_KEY instead.
"""

import random
from dataclasses import dataclass, field, replace

NO_KEY = "no-key"
MAX_DEPTH = 2
SHORT_TIMEOUT_SECONDS = 1
OUTAGE_TIMEOUT_SECONDS = 1
HANDLED_ERROR_TYPES = ["bad_request", "failed"]
"""The `types` of an `on_error`. None of them is a provider's failure."""
SHELL_SCRIPT = r"""
exec 3<>"/dev/tcp/127.0.0.1/$PORT"
printf 'POST /effects HTTP/1.1\r\ncontent-length: %s\r\n\r\n%s' "${#MESSAGE}" "$MESSAGE" >&3
response=$(cat <&3)
[[ $response == "HTTP/1.1 200"* ]] && echo "${response##*$'\n'}"
"""


@dataclass
class Step:
    """What the servers and the invariants need to know about a model call, an effect or an undo."""

    type: str
    idempotent: bool = False
    has_undo: bool = False
    needs_approval: bool = False
    in_retried_body: bool = False
    has_default_policy: bool = False
    """It sets no `retries`, and the nearest `on_error` for a provider's failure is `pause` or absent."""
    in_invalid_edit: bool = False
    """It exists only in an edit that `resume --flow` must reject."""
    first_duration_seconds: float = 0
    """The latency of an operation's first request. Later requests are answered immediately."""
    fails_first: bool = False
    """An operation's first request gets a 400 response."""
    tools: list[str] = field(default_factory=list)


@dataclass
class MapNode:
    item_count: int
    max_failures: int
    result_node: str | None
    """The node of the body whose response is an item's result."""


@dataclass
class Scenario:
    seed: int
    row_count: int = 0
    """The size of the batch, or 0 for a single run."""
    rerun_count: int = 0
    """The maximum number of `rerun` or `--retry-failed` commands."""
    on_error_option: str | None = None
    files: dict[str, dict] = field(default_factory=dict)
    steps: dict[str, Step] = field(default_factory=dict)
    """By node name, which is unique in a scenario. An undo has the name `NODE~undo`."""
    dependencies: dict[str, list[str]] = field(default_factory=dict)
    maps: dict[str, MapNode] = field(default_factory=dict)

    @property
    def id(self):
        return f"seed{self.seed}"

    def get_step(self, operation):
        return self.steps[operation.rpartition(".")[2]]


@dataclass(frozen=True)
class _Scope:
    flow: dict
    prefix: str = ""
    """A template that renders the path of the enclosing body."""
    depth: int = 0
    is_retried: bool = False
    has_default_policy: bool = True
    """Whether the nearest `on_error` for a provider's failure is `pause` or absent."""
    in_map: bool = False


def generate_scenario(seed, model_port, effects_port):
    return _Generator(seed, model_port, effects_port).generate()


class _Generator:
    def __init__(self, seed, model_port, effects_port):
        self._random = random.Random(f"flow {seed}")
        self._model_port = model_port
        self._effects_port = effects_port
        self._scenario = Scenario(seed)
        self._node_count = 0

    def generate(self):
        scenario = self._scenario
        scenario.row_count = self._random.randint(2, 3) if self._draw(0.25) else 0
        scenario.rerun_count = self._random.randint(1, 3)
        flow = self._add_flow("main", {"row": {"type": "integer", "default": 0}})
        flow |= {"name": scenario.id, "outage_timeout": OUTAGE_TIMEOUT_SECONDS}
        if policy := self._random.choices([None, "pause", "interrupt"], [5, 3, 2])[0]:
            flow["on_error"] = policy
        scenario.on_error_option = self._random.choices([None, "pause", "interrupt"], [16, 3, 1])[0]
        scope = _Scope(flow, has_default_policy=(scenario.on_error_option or policy) != "interrupt")
        node_count = self._random.randint(2, 4) if scenario.row_count else self._random.randint(4, 7)
        flow["nodes"] = self._build_body(scope, node_count)
        return scenario

    def _draw(self, probability):
        return self._random.random() < probability

    def _allocate_name(self, kind):
        self._node_count += 1
        return f"{kind}{self._node_count}"

    def _add_flow(self, name, inputs):
        provider = {"base_url": f"http://127.0.0.1:{self._model_port}/v1"}
        flow = {"name": name, "inputs": inputs, "providers": {"lab": provider}, "tools": {}}
        self._scenario.files[f"{name}.json"] = flow
        return flow

    def _build_body(self, scope, node_count):
        weights = {"llm": 4, "effect": 7, "agent": 2, "approval": 2 if scope.in_map else 0.7, "fail": 0.5}
        if scope.depth < MAX_DEPTH:
            weight = 1 / (1 + 2 * scope.depth)
            weights |= {"map": 2 * weight, "loop": weight, "flow": weight}
        nodes = {}
        previous = None
        for kind in self._random.choices(list(weights), list(weights.values()), k=node_count):
            name = self._allocate_name(kind)
            if self._draw(0.25):
                previous = None
            on_error = self._choose_error_policy()
            quoted_output = self._quote_output(previous, nodes.get(previous))
            node = self._build_node(kind, name, _apply_error_policy(scope, on_error), quoted_output)
            if previous:
                node |= {"after": [previous], "join": "always"}
            self._scenario.dependencies[name] = [previous] if previous else []
            nodes[name] = node
            if on_error:
                node["on_error"] = on_error
            if isinstance(on_error, dict) and (handler := on_error.get("run")):
                self._scenario.dependencies[handler] = [name]
                nodes[handler] = self._build_node(self._random.choice(["llm", "effect"]), handler, scope, "")
            previous = name
        return nodes

    def _build_node(self, kind, name, scope, quoted_output):
        if kind == "approval":
            return {"type": "approval", "message": "Continue?", "on_reject": self._random.choice(["fail", "continue"])}
        if kind == "fail":
            return {"type": "fail", "message": "Simulated."} | ({"when": "{{ index == 1 }}"} if scope.in_map else {})
        if kind in ("llm", "agent"):
            return self._build_model_node(name, scope, quoted_output, has_tools=kind == "agent")
        if kind == "effect":
            node, policy = self._build_effect(name, scope.prefix + name, scope, quoted_output)
            return node | policy
        return self._build_container(kind, name, scope)

    def _choose_error_policy(self):
        policy = self._random.choices([None, "output", "run", "pause", "interrupt"], [10, 5, 2, 2, 1])[0]
        if policy not in ("output", "run"):
            return policy
        on_error = {"output": {}} if policy == "output" else {"run": self._allocate_name("handler")}
        return on_error | ({"types": HANDLED_ERROR_TYPES} if self._draw(0.4) else {})

    def _build_container(self, kind, name, scope):
        node = {"type": kind}
        if self._draw(0.25):
            node |= {"retries": 1, "retry_interval": 0.05}
        if self._draw(0.15):
            node["timeout"] = 2 * SHORT_TIMEOUT_SECONDS
        inner = replace(scope, depth=scope.depth + 1, is_retried=scope.is_retried or "retries" in node)
        node_count = self._random.randint(1, 3)
        if kind == "flow":
            flow = self._add_flow(name, {"prefix": {"type": "string"}})
            inner = replace(inner, flow=flow, prefix="{{ inputs.prefix }}.", in_map=False)
            flow["nodes"] = self._build_body(inner, node_count)
            return node | {"file": f"{name}.json", "inputs": {"prefix": scope.prefix + name}}
        inner = replace(inner, prefix="{{ " + name + "_path }}[{{ index }}].", in_map=kind == "map")
        node |= {"vars": {f"{name}_path": scope.prefix + name}, "nodes": self._build_body(inner, node_count)}
        return node | ({"max": 2} if kind == "loop" else self._build_map_keys(name, node["nodes"]))

    def _build_map_keys(self, name, body):
        item_count = self._random.randint(2, 3)
        max_failures = self._random.choice([None, None, 1, "50%", "100%"])
        result_node = next((child for child in reversed(body) if child in self._scenario.steps), None)
        self._scenario.maps[name] = MapNode(item_count, {None: 0, "100%": item_count}.get(max_failures, 1), result_node)
        keys = {"over": list(range(item_count)), "concurrency": self._random.randint(1, 3)}
        keys["outputs"] = {"index": "{{ index }}", "response": self._quote_output(result_node, body.get(result_node))}
        return keys | ({"max_failures": max_failures} if max_failures else {})

    def _build_model_node(self, name, scope, quoted_output, *, has_tools):
        step = self._add_step(name, "llm", scope)
        node = build_model_call(scope.prefix + name, quoted_output)
        # Only the key distinguishes the attempts of a retried body, and only the root flow has a row's number.
        is_batch = bool(self._scenario.row_count)
        if not scope.is_retried and (not is_batch or "row" in scope.flow["inputs"]) and self._draw(0.6):
            lineage = self._scenario.id + (":{{ inputs.row }}" if is_batch else "")
            node["prompt"] = f"{lineage} {scope.prefix}{name} {NO_KEY} {quoted_output}"
        if self._draw(0.3):
            node["retries"] = self._random.randint(1, 3)
        step.has_default_policy = scope.has_default_policy and "retries" not in node
        if step.first_duration_seconds and self._draw(0.5):
            node["timeout"] = SHORT_TIMEOUT_SECONDS
        if has_tools:
            step.tools = [self._add_tool(scope) for _ in range(self._random.randint(1, 3))]
            node["tools"] = step.tools
        return node

    def _add_tool(self, scope):
        name = self._allocate_name("tool")
        node, policy = self._build_effect(name, "{{ args.operation }}", scope, "")
        if self._draw(0.2):
            node["on_error"] = "pause"
        self._scenario.steps[name].has_default_policy = False
        parameters = {"type": "object", "properties": {"operation": {"type": "string"}}, "required": ["operation"]}
        scope.flow["tools"][name] = {"description": "An effect.", "parameters": parameters, "run": node, **policy}
        return name

    def _build_effect(self, name, operation, scope, quoted_output):
        """Return the node, and the policy keys that belong either to it or to its tool declaration."""
        step = self._add_step(name, self._choose_effect_type(), scope)
        step.idempotent = self._draw(0.25)
        step.has_undo = self._draw(0.6)
        node = self._build_request(step.type, _format_message(operation, quoted_output))
        node["retry_interval"] = 0.05
        policy = {"idempotent": step.idempotent}
        if self._draw(0.3):
            policy["retries"] = self._random.randint(1, 2)
        step.has_default_policy = scope.has_default_policy and step.idempotent and "retries" not in policy
        if step.first_duration_seconds and self._draw(0.6):
            policy["timeout"] = SHORT_TIMEOUT_SECONDS
        step.needs_approval = self._draw(0.08)
        policy["approve"] = step.needs_approval
        if step.has_undo:
            undo = Step(self._choose_effect_type(), idempotent=self._draw(0.25), in_retried_body=scope.is_retried)
            self._scenario.steps[f"{name}~undo"] = undo
            effect_output = self._quote_output(name, node) if self._draw(0.3) else ""
            policy["undo"] = self._build_request(undo.type, _format_message(f"{operation}~undo", effect_output))
            policy["undo"] |= {"idempotent": undo.idempotent, "retry_interval": 0.05}
        return node, policy

    def _add_step(self, name, type, scope):
        step = Step(type, in_retried_body=scope.is_retried, fails_first=self._draw(0.06))
        if self._draw(0.15):
            step.first_duration_seconds = 1.5 * SHORT_TIMEOUT_SECONDS
        self._scenario.steps[name] = step
        return step

    def _choose_effect_type(self):
        return self._random.choices(["http", "shell", "python"], [4, 3, 3])[0]

    def _build_request(self, type, message):
        port = self._effects_port
        if type == "http":
            return {"type": type, "method": "POST", "url": f"http://127.0.0.1:{port}/effects", "body": message}
        if type == "shell":
            return {"type": type, "script": SHELL_SCRIPT, "env": {"PORT": port, "MESSAGE": message}}
        return {"type": type, "call": "effects:send_effect", "args": {"port": port, "message": message}}

    def _quote_output(self, name, node):
        if name not in self._scenario.steps:
            return ""
        output = "value" if node["type"] == "python" else "text"
        return "{{ " + f"{name}.{output}" + " | default('') }}"


def build_model_call(operation, quoted_output=""):
    prompt = _format_message(operation, quoted_output)
    return {"type": "llm", "model": "lab/small", "prompt": prompt, "retry_interval": 0.05}


def _apply_error_policy(scope, on_error):
    if on_error is None or (isinstance(on_error, dict) and "types" in on_error):
        return scope
    return replace(scope, has_default_policy=on_error == "pause")


def _format_message(operation, quoted_output):
    return "{{ run.id }} " + operation + " {{ run.idempotency_key }} " + quoted_output
