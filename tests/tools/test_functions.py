"""Calling Python functions: arguments, results, errors and imports."""

import asyncio
import sys

import pytest

from perdure_activities.tools.functions.executor import call_function, describe_function
from perdure_activities.tools.functions.pool import close_function_pool
from perdure_flow.errors import StepError

SOURCE = '''
from __future__ import annotations
import datetime, os, sys, time
from dataclasses import dataclass
from pydantic import Field

@dataclass
class Guest:
    name: str

def book(day: datetime.date, guest: Guest, idempotency_key: str, /, schema: int = Field(2, ge=1)):
    """Book a room.

    Args:
        day: The first night.
    """
    return {"checkout": day + datetime.timedelta(schema), "guest": guest, "key": idempotency_key}

async def echo(**kwargs):
    return kwargs

def fail():
    return 1 / 0

def exit_process():
    sys.exit(3)

def raise_stop_iteration():
    next(iter([]))

def return_object():
    return object()

async def raise_cancelled():
    import asyncio
    raise asyncio.CancelledError

def wait_at_barrier(directory, index):
    open(f"{directory}/{index}", "w").close()
    while len(os.listdir(directory)) < 40:
        time.sleep(0.1)
    return index
'''


RUNNER = asyncio.Runner()


@pytest.fixture(scope="module", autouse=True)
def _share_fork_server():
    with RUNNER:
        yield
        RUNNER.run(close_function_pool())


@pytest.fixture
def flow_directory(tmp_path):
    (tmp_path / "tools.py").write_text(SOURCE)
    return tmp_path


def call_target(flow_directory, target, **arguments):
    return RUNNER.run(call_function(target, arguments, flow_directory=flow_directory, idempotency_key="k"))


def test_arguments_coerced_and_result_serialized(flow_directory):
    result = call_target(flow_directory, "tools:book", day="2030-01-31", guest={"name": "A"})
    assert result == {"checkout": "2030-02-02", "guest": {"name": "A"}, "key": "k"}
    assert call_target(flow_directory, "tools:echo", a=[1]) == {"a": [1]}
    assert call_target(flow_directory, "textwrap:dedent", text="  a") == "a"


def test_definition_built_from_annotations_and_docstring(flow_directory):
    definition = RUNNER.run(describe_function("tools:book", flow_directory=flow_directory))
    parameters = definition["parameters"]
    assert (definition["name"], definition["description"]) == ("book", "Book a room.")
    assert (list(parameters["properties"]), parameters["required"]) == (["day", "guest", "schema"], ["day", "guest"])
    assert parameters["properties"]["day"] == {"type": "string", "format": "date", "description": "The first night."}


@pytest.mark.parametrize(
    ("target", "error_type", "expected_message"),
    [
        ("tools:book", "invalid_input", "day: Field required"),
        ("tools:boook", "invalid_input", "did you mean 'book'"),
        ("tools", "invalid_input", "module:function"),
        ("absent:f", "exception", "No module named 'absent'"),
        ("tools:fail", "exception", r"ZeroDivisionError: division by zero \(tools.py:23\)"),
        ("tools:exit_process", "exception", "SystemExit: 3"),
        ("tools:raise_stop_iteration", "exception", "StopIteration"),
        ("tools:raise_cancelled", "exception", "CancelledError"),
        ("tools:return_object", "invalid_output", "not JSON serializable"),
    ],
)
def test_failure_type_and_message(flow_directory, target, error_type, expected_message):
    with pytest.raises(StepError, match=expected_message) as caught:
        call_target(flow_directory, target)
    assert caught.value.type == error_type


def test_blocking_functions_run_concurrently(flow_directory):
    (flow_directory / "arrivals").mkdir()

    async def main():
        arguments = [{"directory": str(flow_directory / "arrivals"), "index": index} for index in range(40)]
        return await asyncio.gather(
            *(
                call_function("tools:wait_at_barrier", call_arguments, flow_directory=flow_directory)
                for call_arguments in arguments
            )
        )

    assert sorted(RUNNER.run(main())) == list(range(40))


def test_modules_isolated_per_directory_and_reloaded(tmp_path):
    for name in "ab":
        (tmp_path / name / "lib").mkdir(parents=True)
        (tmp_path / name / "json").mkdir()
        (tmp_path / name / "lib" / "constants.py").write_text(f"VALUE = '{name}'")
        (tmp_path / name / "helper.py").write_text("from lib.constants import VALUE\nimport lib.constants")
        (tmp_path / name / "tools.py").write_text("def f():\n import helper, json\n return json.dumps(helper.VALUE)")
    assert [call_target(tmp_path / name, "tools:f") for name in "aba"] == ['"a"', '"b"', '"a"']
    (tmp_path / "a" / "lib" / "constants.py").write_text("VALUE = 'new'")
    assert call_target(tmp_path / "a", "tools:f") == '"new"'
    assert "helper" not in sys.modules


def test_module_state_shared_between_calls_not_with_caller(tmp_path, monkeypatch):
    (tmp_path / "shared_state.py").write_text(
        "values = []\ndef append_value(value): values.append(value)\ndef read(): return values"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import shared_state

    call_target(tmp_path, "shared_state:append_value", value="x")
    assert call_target(tmp_path, "shared_state:read") == ["x"]
    assert shared_state.values == []


def test_function_inherits_environment_cwd_and_sys_path(tmp_path, monkeypatch):
    (tmp_path / "tools.py").write_text("import os, sys\ndef f(): return os.getenv('VALUE'), os.getcwd(), sys.path[0]")
    for name in "ab":
        directory = tmp_path / name
        directory.mkdir()
        monkeypatch.setenv("VALUE", name)
        monkeypatch.chdir(directory)
        monkeypatch.syspath_prepend(directory)
        assert call_target(tmp_path, "tools:f") == [name, str(directory.resolve()), str(directory)]


def test_output_forwarded_to_caller_streams(tmp_path, capsys):
    (tmp_path / "tools.py").write_text("import sys\ndef f(): print('é' * 20000, end=''); print('b', file=sys.stderr)")
    call_target(tmp_path, "tools:f")
    assert capsys.readouterr() == ("é" * 20000, "b\n")


def test_step_error_fields_preserved(tmp_path):
    (tmp_path / "tools.py").write_text(
        "from perdure_flow.errors import StepError\n"
        "def f(): raise StepError('rate_limit', 'busy', retryable=True, retry_after_seconds=2, uncertain=True)"
    )
    with pytest.raises(StepError) as caught:
        call_target(tmp_path, "tools:f")
    expected = StepError("rate_limit", "busy", retryable=True, retry_after_seconds=2, uncertain=True)
    assert vars(caught.value).items() >= vars(expected).items()


def test_numerical_results_serialized(tmp_path):
    expected = {
        "np.int64(2**62)": 2**62,
        "np.float32(0.5)": 0.5,
        "np.longdouble(0.5)": 0.5,
        "np.bool_(True)": True,
        "np.array([[1, np.nan]], dtype='float32')": [[1, None]],
        "np.datetime64('2030-01-02T03:04:05', 'ns')": "2030-01-02T03:04:05",
        "{np.int64(1): (np.uint8(2),)}": {"1": [2]},
        "Box(value=np.int32(3))": {"value": 3},
        "array.array('i', [1])": [1],
        "float('inf')": None,
        "chr(0xD83D)": "\ufffd",
    }
    (tmp_path / "tools.py").write_text(
        "import array, typing, numpy as np, pydantic\n"
        "class Box(pydantic.BaseModel): value: typing.Any\n"
        "def f(expression): return eval(expression)"
    )
    assert {expression: call_target(tmp_path, "tools:f", expression=expression) for expression in expected} == expected


@pytest.mark.parametrize(
    ("statement", "expression"),
    [
        ("lazy import helper", "helper.VALUE"),
        ("lazy from helper import VALUE", "VALUE"),
        ("lazy import lib.constants", "lib.constants.VALUE"),
        ("lazy import lib.constants as constants", "constants.VALUE"),
        ("lazy from lib import constants", "constants.VALUE"),
        ("lazy from lib.constants import VALUE", "VALUE"),
        ("__lazy_modules__ = ['helper']\nimport helper", "helper.VALUE"),
    ],
)
def test_lazy_import_resolves_flow_module(tmp_path, statement, expression):
    for name in "ab":
        (tmp_path / name / "lib").mkdir(parents=True)
        for module in ("helper.py", "lib/constants.py"):
            (tmp_path / name / module).write_text(f"VALUE = '{name}'")
        (tmp_path / name / "tools.py").write_text(f"{statement}\nlazy import absent\ndef f(): return {expression}")
    assert [call_target(tmp_path / name, "tools:f") for name in "aba"] == ["a", "b", "a"]


def test_forward_and_lazy_annotations_resolved(tmp_path):
    (tmp_path / "tools.py").write_text(
        "lazy from datetime import date\n"
        "def f(day: date, days: Days): return day.day + sum(days)\n"
        "type Days = list[int]"
    )
    assert call_target(tmp_path, "tools:f", day="2030-01-20", days=["1", 2]) == 23


@pytest.mark.parametrize("annotation", ["Missing", "'Missing'"])
def test_undefined_annotation_not_retryable(tmp_path, annotation):
    (tmp_path / "tools.py").write_text(f"def f(a: {annotation}): pass")
    with pytest.raises(StepError, match="cannot read the annotations of f: name 'Missing'") as caught:
        call_target(tmp_path, "tools:f", a=1)
    assert (caught.value.type, caught.value.retryable) == ("invalid_input", False)


@pytest.mark.parametrize("method", [None, "spawn"])
def test_function_can_use_process_pool(tmp_path, method):
    flow_directory = tmp_path / "my flows v1.2 100% é"
    flow_directory.mkdir()
    (flow_directory / "helper.py").write_text("class Box:\n def __init__(self, n): self.n = n")
    (flow_directory / "tools.py").write_text(
        "import concurrent.futures, multiprocessing, helper\n"
        "def square(n): return helper.Box(n * n)\n"
        "def f(method):\n"
        " with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:\n"
        "  return [box.n for box in pool.map(square, range(4))]\n"
        "def read_missing_attribute(): return helper.absent"
    )
    assert call_target(flow_directory, "tools:f", method=method) == [0, 1, 4, 9]
    with pytest.raises(StepError, match="module 'helper' has no attribute 'absent'"):
        call_target(flow_directory, "tools:read_missing_attribute")


def test_directory_path_absent_from_errors_results_and_schemas(tmp_path):
    flow_directory = tmp_path / "secretclient"
    flow_directory.mkdir()
    for name in ("one", "two"):
        (flow_directory / f"{name}.py").write_text(f"import pydantic\nclass Item(pydantic.BaseModel): {name}: int")
    (flow_directory / "tools.py").write_text(
        "import one, two\n"
        "class Opaque: pass\n"
        "def return_object(): return Opaque()\n"
        "def get_repr(): return repr(Opaque())\n"
        "def accept_items(a: one.Item, b: two.Item): pass"
    )
    with pytest.raises(StepError, match=r"tools\.Opaque") as caught:
        call_target(flow_directory, "tools:return_object")
    definition = RUNNER.run(describe_function("tools:accept_items", flow_directory=flow_directory))
    assert len(definition["parameters"]["$defs"]) == 2
    assert "secretclient" not in f"{caught.value} {definition} {call_target(flow_directory, 'tools:get_repr')}"
