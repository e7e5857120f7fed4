"""A protocol plugin that subclasses `Protocol` directly."""

import json

from perdure_activities.models import endpoint
from perdure_activities.models.protocol import Protocol
from support.model_calls import run_model_call
from support.model_server import ScriptedResponse


class MinimalProtocol(Protocol):
    def path(self):
        return "/generate"

    def body(self):
        return {"model": self.prompt.model}

    def read_event(self, event):
        raise AssertionError("the server does not stream")

    def read_whole(self, answer):
        self.draft.text.append(answer["output"])

    def conclude(self):
        self.draft.finish = "stop"


def test_documented_methods_are_sufficient(server, monkeypatch):
    monkeypatch.setattr(endpoint, "_load_protocol", lambda name: MinimalProtocol)
    server.script(ScriptedResponse(body={"output": json.dumps({"count": 2})}))

    response = run_model_call(server, stream=False, schema={"type": "object"})

    assert response.text == '{"count": 2}'
    assert server.requests[0].path.endswith("/generate")
