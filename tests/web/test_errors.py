import asyncio
import json

import pytest
from fastapi import FastAPI

from perdure.web.errors import register_error_handlers
from perdure_flow.definition.inputs import InputLimitError
from perdure_flow.errors import Fault, PerdureError, StepError


@pytest.mark.parametrize(
    ("error", "param"),
    [(InputLimitError([Fault("too slow", ("inputs", "text"))]), "inputs.text"), (StepError("limit", "too slow"), None)],
)
def test_validation_limit_error_has_limit_type(error, param):
    app = FastAPI()
    register_error_handlers(app)
    response = asyncio.run(app.exception_handlers[PerdureError](None, error))
    body = json.loads(response.body)["error"]
    assert (response.status_code, body["type"], body["param"]) == (422, "limit", param)
