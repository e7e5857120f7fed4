"""Lists the names that users' programs and stored data depend on.

After adding a name, update the record: `PYTHONPATH=tests uv run python -m compatibility.frozen_names`.
"""

import dataclasses
import inspect
import typing
from importlib import import_module
from pathlib import Path

import typer
from pydantic import BaseModel
from temporalio import workflow

import perdure
from perdure.cli import create_app
from perdure.web.app import create_api
from perdure_flow.contracts import ops
from perdure_flow.contracts.plan import PayloadModel
from perdure_flow.models.providers import PROTOCOLS
from perdure_flow.schemas.editor_schema import build_flow_schema
from perdure_worker.worker_factory import WORKFLOWS

RECORD_PATH = Path(__file__).with_name("frozen_names.txt")
INTERNAL_METHODS = {"get_components", "from_session"}
PROSE_KEYS = {"description", "summary", "title", "markdownDescription", "enumDescriptions"}


def list_workflow_handlers():
    for workflow_class in WORKFLOWS:
        definition = workflow._Definition.must_from_class(workflow_class)
        yield from (f"signal {definition.name} {name}" for name in definition.signals)
        yield from (f"query {definition.name} {name}" for name in definition.queries)


def describe_fields(model):
    """Return the field names of a pydantic `model` in order, each with its default if it has one."""
    descriptions = []
    for name, field in model.model_fields.items():
        if field.is_required():
            descriptions.append(name)
            continue
        default = field.get_default(call_default_factory=True)
        if isinstance(default, BaseModel):
            default = default.model_dump()
        descriptions.append(f"{name}={default!r}")
    return " ".join(descriptions)


def list_payload_fields(base=PayloadModel):
    """Yield the fields of each Temporal payload. Class names are not stored, so they are omitted."""
    for model in base.__subclasses__():
        yield f"payload {describe_fields(model)}"
        yield from list_payload_fields(model)


def list_op_keys():
    """Yield each op's name, and the keys of each dict that is sent as an op's `extra` or `control`."""
    for value in vars(ops).values():
        if isinstance(value, ops.Op):
            yield f"op {value.name}"
        elif typing.is_typeddict(value):
            yield " ".join(["keys", *sorted(value.__required_keys__ | value.__optional_keys__)])


def list_parameters(prefix, function):
    for index, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            [options] = typing.get_args(parameter.annotation)
            yield from (f"{prefix} {key}" for key in options.__required_keys__ | options.__optional_keys__)
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{prefix} {name} at {index}"
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{prefix} {name}"


def list_python_api():
    for name in perdure.__all__:
        yield f"export {name}"
        value = getattr(perdure, name)
        if inspect.isfunction(value):
            yield from list_parameters(f"parameter {name}", value)
        elif dataclasses.is_dataclass(value):
            yield from (f"field {name} {field.name}" for field in dataclasses.fields(value))
        elif inspect.isclass(value) and issubclass(value, BaseModel):
            yield from (f"field {name} {field_name}" for field_name in value.model_fields)
    for name, method in inspect.getmembers(perdure.AsyncClient, inspect.isfunction):
        if not name.startswith("_") and name not in INTERNAL_METHODS:
            yield from list_parameters(f"parameter AsyncClient.{name}", method)
    yield from (f"method Client.{name}" for name in dir(perdure.Client) if not name.startswith("_"))


def list_command_options(command, path):
    yield f"command {path}"
    for parameter in command.params:
        # Users never type the name of a positional argument.
        if parameter.param_type_name == "option":
            yield f"option {path} {'/'.join(parameter.opts + parameter.secondary_opts)}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_command_options(subcommand, f"{path} {name}")


def is_prose(key, value):
    """Return whether `key` is documentation. A dict under such a key is a property that has the same name."""
    return key in PROSE_KEYS and not isinstance(value, dict)


def flatten_schema(value, path):
    """Yield one line for each innermost object of a JSON document, without its prose."""
    if isinstance(value, dict):
        items = {key: item for key, item in value.items() if not is_prose(key, item)}
        if "$ref" not in items and ("type" not in items or "properties" in items) and "anyOf" not in items:
            for key, item in items.items():
                yield from flatten_schema(item, f"{path} {key}")
            return
    yield f"{path} {remove_prose(value)}"


def remove_prose(value):
    if isinstance(value, dict):
        return {key: remove_prose(item) for key, item in value.items() if not is_prose(key, item)}
    if isinstance(value, list):
        return [remove_prose(item) for item in value]
    return value


def list_http_api():
    document = create_api().openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            parameter_names = sorted(parameter["name"] for parameter in operation.get("parameters", []))
            yield " ".join(["route", method, path, operation["operationId"], *parameter_names])
    yield from flatten_schema(document["components"]["schemas"], "http")


def list_protocol_classes():
    """Yield the built-in protocols. Conversations store the class name, and plugins import the module."""
    for name, reference in PROTOCOLS.items():
        module_name, class_name = reference.split(":")
        yield f"protocol {name} {module_name} {getattr(import_module(module_name), class_name).__name__}"


def list_frozen_names():
    return {
        *list_workflow_handlers(),
        *list_payload_fields(),
        *list_op_keys(),
        *list_python_api(),
        *list_command_options(typer.main.get_command(create_app()), "perdure"),
        *list_http_api(),
        *list_protocol_classes(),
        *flatten_schema(build_flow_schema(), "flow"),
    }


if __name__ == "__main__":
    RECORD_PATH.write_text("".join(f"{line}\n" for line in sorted(list_frozen_names())))
