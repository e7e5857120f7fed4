"""A scenario's files, and the operator's edits of them."""

import copy
import json

from simulation.generator import Step, build_model_call

PYTHON_MODULE = """
import socket


def send_effect(port, message):
    message += " code-VERSION"
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(f"POST /effects HTTP/1.1\\r\\ncontent-length: {len(message)}\\r\\n\\r\\n{message}".encode())
        response = connection.makefile().read()
    if not response.startswith("HTTP/1.1 200"):
        raise RuntimeError("the effects server rejected the request")
    return response.splitlines()[-1]
"""


class FlowFiles:
    def __init__(self, directory, scenario):
        self.directory = directory
        self.code_version = 0
        self._scenario = scenario
        directory.mkdir()
        for name, flow in scenario.files.items():
            write_json(directory / name, flow)
        self._write_python_file()
        rows = (f'{{"row": {row + 1}}}\n' for row in range(scenario.row_count))
        (directory / "rows.jsonl").write_text("".join(rows))

    def edit_python_file(self):
        self.code_version += 1
        self._write_python_file()

    def write_valid_edit(self, failed_steps):
        """Add a node, describe every top-level node and correct those in `failed_steps`. Return the file's name."""
        flow = self._scenario.files["main.json"]
        added_name = self._add_model_node(flow, in_invalid_edit=False)
        for name, node in flow["nodes"].items():
            node["description"] = f"Edited together with {added_name}."
            if name in failed_steps and node["type"] == "fail":
                node["when"] = "{{ false }}"
            elif name in failed_steps and node["type"] == "llm" and "tools" not in node:
                node["prompt"] += " corrected"
        write_json(self.directory / "main.json", flow)
        return "main.json"

    def write_invalid_edit(self, completed_nodes):
        """Change the prompt of one of `completed_nodes`, or else the flow's name. Return the file's name."""
        flow = copy.deepcopy(self._scenario.files["main.json"])
        if name := next((name for name in completed_nodes if "prompt" in flow["nodes"][name]), None):
            flow["nodes"][name]["prompt"] += " invalidated"
        else:
            flow["name"] = "renamed"
        self._add_model_node(flow, in_invalid_edit=True)
        write_json(self.directory / "invalid.json", flow)
        return "invalid.json"

    def _add_model_node(self, flow, *, in_invalid_edit):
        scenario = self._scenario
        name = f"added{len(scenario.steps)}"
        flow["nodes"][name] = build_model_call(name)
        has_default_policy = (scenario.on_error_option or flow.get("on_error")) != "interrupt"
        scenario.steps[name] = Step("llm", has_default_policy=has_default_policy, in_invalid_edit=in_invalid_edit)
        scenario.dependencies[name] = []
        return name

    def _write_python_file(self):
        new_file = self.directory / "effects.new"
        new_file.write_text(PYTHON_MODULE.replace("VERSION", str(self.code_version)))
        new_file.replace(self.directory / "effects.py")


def write_json(file, value):
    file.write_text(json.dumps(value, indent=1))
