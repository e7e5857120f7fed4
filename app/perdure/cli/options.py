"""Arguments, options and option groups that several commands share."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

lazy from perdure.cli.event_loop import run_with_client
lazy from perdure.cli.inputs import CliInputs
lazy from perdure_flow.definition.base import Schema


def _complete_run_id(incomplete: str) -> list[str]:
    recent_runs = run_with_client(lambda client: client.runs())
    return [run.id for run in recent_runs if run.id.startswith(incomplete)]


FlowFile = Annotated[Path, Argument(metavar="FLOW", help="The flow's file.")]
RunId = Annotated[str, Argument(metavar="ID", help="The run id.", autocompletion=_complete_run_id)]
RequestId = Annotated[
    str | None, Argument(metavar="REQUEST", help="The request's id or node, if the run has several open requests.")
]
NewId = Annotated[
    str | None, Option("--id", metavar="ID", help="The id to use. An existing id attaches to that run or batch.")
]
Comment = Annotated[str | None, Option("--comment", metavar="TEXT", help="A reason, which the flow or model sees.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Hide progress output.")]
FilesDirectory = Annotated[
    Path | None,
    Option("--files", metavar="DIRECTORY", help="The directory for generated files. The default is perdure-files/ID."),
]
Queue = Annotated[str | None, Option("--queue", metavar="NAME", help="The task queue that `perdure worker` polls.")]
Since = Annotated[
    str | None,
    Option(
        "--since", metavar="AGE", help="Only runs that started, paused or finished within AGE, such as 30min or 2d."
    ),
]
ErrorType = Annotated[
    str | None, Option("--error", metavar="TYPE", help="Only runs with this error type, such as auth or unavailable.")
]
MaxCost = Annotated[
    float | None, Option("--max-cost", metavar="USD", min=0, help="Pause when the run or batch has cost this much.")
]
MaxTokens = Annotated[
    int | None, Option("--max-tokens", metavar="N", min=0, help="Pause when the run or batch has used N tokens.")
]


@dataclass(frozen=True)
class StartOptionGroup:
    """The options of every command that starts a run or batch. Each field is passed to the client by its name."""

    model: Annotated[
        str | None, Option("--model", metavar="PROVIDER/MODEL", help="Use this model instead of each of the flow's.")
    ] = None
    on_error: Annotated[
        Literal["pause", "interrupt"] | None,
        Option(
            "--on-error",
            help="Override the flow's on_error. `pause` keeps the finished work after any failure. `interrupt` fails"
            " the run and undoes it, even in an outage.",
        ),
    ] = None
    max_cost: MaxCost = None
    max_tokens: MaxTokens = None


@dataclass(frozen=True)
class InputOptionGroup:
    """The options that set a run's inputs."""

    value_pairs: Annotated[
        list[str] | None,
        Option("--input", "-i", metavar="NAME=VALUE", help="An input, parsed as its type. Repeat it for a list."),
    ] = None
    file_pairs: Annotated[
        list[str] | None,
        Option("--input-file", "-f", metavar="NAME=PATH", help="An input whose value is a file's text."),
    ] = None
    inputs_file: Annotated[
        Path | None, Option("--inputs", metavar="FILE", help="A YAML or JSON file of inputs. -i and -f override it.")
    ] = None

    def read_inputs(self, schemas: Mapping[str, Schema]) -> CliInputs:
        return CliInputs(schemas, self.value_pairs, self.inputs_file, self.file_pairs)


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Present each dataclass parameter of `command` to Typer as one option per field. Typer has no option groups."""
    group_classes: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            group_classes[parameter.name] = parameter.annotation
            parameters += [
                parameter.replace(name=field.name, annotation=field.type, default=field.default)
                for field in fields(parameter.annotation)
            ]
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def call_with_groups(**arguments: Any) -> None:
        for name, group_class in group_classes.items():
            arguments[name] = group_class(**{field.name: arguments.pop(field.name) for field in fields(group_class)})
        command(**arguments)

    call_with_groups.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return call_with_groups
