"""Pausing runs of flows that are written as data, and editing those flows."""

import copy
import json

import pytest

import perdure
from support.model_server import ScriptedResponse

REMOVED = object()
"""As the value of an edit, removes the key."""


def llm(prompt, **fields):
    return {"type": "llm", "model": "lab", "prompt": prompt, **fields}


def echo_unless_bad(request):
    """Fail a prompt that contains `bad`, and echo any other."""
    return ScriptedResponse(status=400) if "bad" in request.prompt else request.prompt


def apply_edits(flow, edits):
    """Return a copy of `flow` with `edits`, whose keys are dotted paths in which `/` stands for `.nodes.`."""
    flow = copy.deepcopy(flow)
    for path, value in edits.items():
        *parent_keys, key = path.replace("/", ".nodes.").removeprefix(".").split(".")
        parent = flow
        for parent_key in parent_keys:
            parent = parent[parent_key]
        if value is REMOVED:
            del parent[key]
        else:
            parent[key] = value
    return flow


def write_flow_data(write_flow, flow, name="flow.yaml"):
    return write_flow("\n".join(f"{key}: {json.dumps(value)}" for key, value in flow.items()), name)


class PausedRun:
    """A run of `flow`, with `on_error: pause`, that has paused with `failed_steps`."""

    def __init__(self, client, write_flow, model, flow, failed_steps=None):
        self.flow = {"on_error": "pause", **flow}
        self._client = client
        self._write_flow = write_flow
        self._model = model
        record = client.run(self.write())
        self.id = record.id
        assert record.status == "paused", (record.status, record.error)
        assert failed_steps is None or sorted(record.failed_steps) == failed_steps, record.error

    def write(self, edits=None):
        return write_flow_data(self._write_flow, apply_edits(self.flow, edits or {}))

    def resume(self, edits, status="completed"):
        """Resume with `edits`, and return the run's record and the sorted prompts that were sent since."""
        record, prompts = self._continue(lambda: self._client.resume(self.id, flow=self.write(edits)), status)
        self.flow = apply_edits(self.flow, edits)
        return record, prompts

    def skip(self, path, output=None, status="completed"):
        return self._continue(lambda: self._client.skip(self.id, path, output), status)

    def assert_edit_rejected(self, edits, *fragments):
        return self._assert_rejected(
            lambda: self._client.resume(self.id, flow=self.write(edits)), perdure.Conflict, fragments
        )

    def assert_skip_rejected(self, path, output, *fragments):
        return self._assert_rejected(lambda: self._client.skip(self.id, path, output), perdure.UsageError, fragments)

    def _continue(self, operation, status):
        request_count = len(self._model.requests)
        record = operation()
        assert (record.id, record.status) == (self.id, status), record.error
        return record, sorted(self._model.prompts[request_count:])

    def _assert_rejected(self, operation, error_class, fragments):
        """Assert that `operation` raises an error with all `fragments` and changes nothing. Return the message."""
        state = self._get_state()
        with pytest.raises(error_class) as raised:
            operation()
        message = str(raised.value)
        assert [fragment for fragment in fragments if fragment not in message] == [], message
        assert self._get_state() == state
        return message

    def _get_state(self):
        return self._client.show(self.id), self._client.steps(self.id), len(self._model.requests)
