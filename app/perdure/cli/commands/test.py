"""The `test` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option
lazy from rich.console import Console

from perdure.cli import options, output
from perdure.cli.event_loop import run_with_client
from perdure.cli.exit_codes import ExitCode
from perdure_flow.errors import NotFound, UsageError
lazy from perdure.client.facade import AsyncClient
lazy from perdure.testing.cases import CASES_FILE_SUFFIX
lazy from perdure.testing.recorder import record_case
lazy from perdure.testing.results import Report
lazy from perdure.testing.runner import CaseRunner
lazy from perdure.testing.suite import CaseSuite

_FLOW_FILE_SUFFIXES = (".yaml", ".yml", ".json")
_STYLES_BY_FIRST_CHARACTER = {"✓": "green", "✗": "red", " ": ""}
_RECORD_USAGE = "to record a case: perdure test FLOW --record RUN_ID [--name TEXT]"


def run_test_cases(
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[FLOW]...", help="Flows, or directories of flows. The default is the current directory."),
    ] = None,
    name_filter: Annotated[
        str | None, Option("--only", "-k", metavar="TEXT", help="Run only the cases whose name contains this.")
    ] = None,
    run_id: Annotated[
        str | None, Option("--record", metavar="RUN_ID", help="Add a case that repeats this run.")
    ] = None,
    case_name: Annotated[str | None, Option("--name", metavar="TEXT", help="The name of the recorded case.")] = None,
    as_json: options.Json = False,
) -> None:
    """Run a flow's test cases, without model calls or side effects."""
    if run_id is None:
        if case_name is not None:
            raise UsageError(_RECORD_USAGE)
        suites = _load_suites(paths or [Path()], name_filter)
        reports = run_with_client(lambda _: _run_suites(suites))
    else:
        if not paths or len(paths) != 1 or name_filter:
            raise UsageError(_RECORD_USAGE)
        reports = run_with_client(lambda client: _record_and_run(client, paths[0], run_id, case_name))
    if as_json:
        output.write_json([{"file": str(flow), **report.model_dump()} for flow, report in reports.items()])
    else:
        _write_reports(reports)
    sys.exit(ExitCode.FAILURE if any(report.failed for report in reports.values()) else ExitCode.SUCCESS)


def _load_suites(paths: list[Path], name_filter: str | None) -> dict[Path, CaseSuite]:
    flows = [flow for path in paths for flow in _find_flows(path)]
    suites = {flow: CaseSuite.load(flow) for flow in flows}
    if name_filter is None:
        return suites
    matching_suites = {flow: suite for flow, suite in suites.items() if suite.filter_by_name(name_filter)}
    if not matching_suites:
        raise NotFound(f"no case has {name_filter!r} in its name")
    return matching_suites


def _find_flows(path: Path) -> list[Path]:
    """Return the flows that `path` refers to: itself, the flow of a case file, or a directory's flows with cases."""
    if path.is_dir():
        case_files = sorted(path.glob(f"*{CASES_FILE_SUFFIX}"))
        if not case_files:
            raise NotFound(f"there is no file named FLOW{CASES_FILE_SUFFIX} in {path.absolute()}")
        return [_find_flow_for_cases(case_file) for case_file in case_files]
    if path.name.endswith(CASES_FILE_SUFFIX):
        return [_find_flow_for_cases(path)]
    return [path]


def _find_flow_for_cases(case_file: Path) -> Path:
    stem = case_file.name.removesuffix(CASES_FILE_SUFFIX)
    candidates = [case_file.with_name(stem + suffix) for suffix in _FLOW_FILE_SUFFIXES]
    return next(filter(Path.exists, candidates), candidates[0])


async def _run_suites(suites: dict[Path, CaseSuite]) -> dict[Path, Report]:
    with output.redirect_stdout_to_stderr():
        async with CaseRunner() as runner:
            return {flow: await runner.run_suite(suite) for flow, suite in suites.items()}


async def _record_and_run(client: AsyncClient, flow: Path, run_id: str, case_name: str | None) -> dict[Path, Report]:
    with output.redirect_stdout_to_stderr():
        async with CaseRunner() as runner:
            case = await record_case(client, runner, flow, run_id, case_name)
            output.print_message(f"Added the case {case.name!r} to {case.file}.")
            if case.nondeterministic_outputs:
                names = ", ".join(case.nondeterministic_outputs)
                output.print_message(f"It omits the outputs that differ from run to run: {names}.")
            return {flow: await runner.run_suite(CaseSuite.load(flow))}


def _write_reports(reports: dict[Path, Report]) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for flow, report in reports.items():
        console.print(output.escape_controls(str(flow)), style="bold")
        for line in output.escape_controls(str(report)).split("\n"):
            console.print(f"  {line}", style=_STYLES_BY_FIRST_CHARACTER.get(line[:1], "dim"))
    failed_count = sum(len(report.failed) for report in reports.values())
    passed_count = sum(len(report.cases) for report in reports.values()) - failed_count
    if failed_count:
        console.print(f"{passed_count} passed, {failed_count} failed", style="red")
    else:
        console.print(f"{passed_count} passed", style="green")


command = run_test_cases
