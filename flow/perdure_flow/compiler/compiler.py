"""The entry points that load, validate and compile a flow with all its subflows."""

import os
import threading
from collections.abc import Iterator
from pathlib import Path

from cachetools import LRUCache

from perdure_flow.compiler.planner import CompiledFlow, plan_program
from perdure_flow.compiler.program import FlowModule, Program
from perdure_flow.compiler.snapshot import ROOT_MODULE_KEY
from perdure_flow.compiler.traversal import walk_nodes
from perdure_flow.contracts.plan import ErrorPolicy
from perdure_flow.definition.flow import Flow
from perdure_flow.errors import Fault, FlowError
from perdure_flow.loader.flow_loader import read_flow
from perdure_flow.loader.shared_models import merge_shared_models
from perdure_flow.nodes import Shell
from perdure_flow.nodes.control import Subflow
from perdure_flow.nodes.python import Python
from perdure_flow.python_code.bundle import CodeBundle
from perdure_flow.python_code.scripts import list_scripts
from perdure_flow.python_code.source_files import MAX_SOURCE_BYTES
lazy from perdure_flow.python_code.collector import SourceLimitError, collect_code

MAX_NODES = 5000
MAX_SUBFLOW_DEPTH = 16
_FUNCTION_KEYS = (("call",), ("python",))

FlowSource = Flow | str | os.PathLike[str]
_compiled_flows: LRUCache[str, CompiledFlow] = LRUCache(maxsize=64)
# Each synchronous client has its own thread, and even a read reorders an LRUCache.
_compiled_flows_lock = threading.Lock()


def load(path: str | os.PathLike[str]) -> Flow:
    """Load and validate the flow file `path`. Raises FlowError with all its validation errors."""
    flow = read_flow(Path(path))
    compile_flow(flow)
    return flow


def check(flow: FlowSource) -> list[Fault]:
    """Return all the validation errors of a flow or flow file. The list is empty if the flow is valid."""
    try:
        compile_flow(flow)
    except FlowError as error:
        return error.faults
    return []


def compile_flow(
    source: FlowSource,
    *,
    model: str | None = None,
    on_error: ErrorPolicy | None = None,
    code_accepted_at: float | None = None,
) -> CompiledFlow:
    """Compile a flow or flow file with its present Python code. Raises FlowError with all its validation errors.

    `model` overrides the flow's models, and `on_error` overrides the policy at the top of the flow. For a run in
    progress, `code_accepted_at` is the time up to which changes to its unpinned code no longer pause it.
    """
    flow = source if isinstance(source, Flow) else read_flow(Path(source))
    root = FlowModule(ROOT_MODULE_KEY, merge_shared_models(flow))
    modules = {root.key: root}
    errors: list[Fault] = []
    node_count = _load_subflows(root, modules, errors, ancestor_files=())
    if node_count > MAX_NODES:
        raise FlowError([flow.document.create_error((), f"has more than {MAX_NODES:,} nodes, subflows included")])
    program = Program(modules, model, on_error, code=_collect_code(modules, code_accepted_at))
    if code_accepted_at is not None:
        errors += _iter_syntax_errors(program)
    if not errors and not any(module.flow.document.errors for module in modules.values()):
        with _compiled_flows_lock:
            if program.digest in _compiled_flows:
                return _compiled_flows[program.digest]
    compiled_flow = plan_program(program)
    errors += compiled_flow.errors
    if errors:
        raise FlowError(sorted(dict.fromkeys(errors), key=lambda error: (error.file or "", error.line or 0)))
    with _compiled_flows_lock:
        _compiled_flows[program.digest] = compiled_flow
    return compiled_flow


def recompile_flow(
    original: CompiledFlow, *, model: str | None = None, on_error: ErrorPolicy | None = None
) -> CompiledFlow:
    """Compile the definitions of `original` with the present Python code and rules, and by default the same options.

    Raises FlowError with the errors of that code, and any others that `original` did not have.
    """
    program = original.program
    code = _collect_code(program.modules, accepted_at=None)
    compiled_flow = plan_program(
        Program(program.modules, model or program.model, on_error or program.on_error, code=code)
    )
    errors = [
        error for error in compiled_flow.errors if error not in original.errors or error.path[-1:] in _FUNCTION_KEYS
    ]
    if errors:
        raise FlowError(errors)
    return compiled_flow


def _collect_code(modules: dict[str, FlowModule], accepted_at: float | None) -> dict[str, CodeBundle]:
    """Return the present code of the functions and scripts that the nodes, undos and tools of `modules` name."""
    scripts_by_directory: dict[str, list[str]] = {}
    targets_by_directory: dict[str, list[str]] = {}
    for module in modules.values():
        flow = module.flow
        targets = [node.call for _, node in walk_nodes(flow) if isinstance(node, Python)]
        targets += [tool.python for tool in flow.tools.values() if tool.python is not None]
        if targets:
            targets_by_directory.setdefault(str(flow.directory), []).extend(targets)
        scripts = [script for tool in flow.tools.values() if tool.mcp for script in list_scripts(tool.mcp.command)]
        for _, node in walk_nodes(flow):
            if isinstance(node, Shell):
                scripts += list_scripts(node.command, node.script, node.cwd)
        if scripts:
            scripts_by_directory.setdefault(str(flow.directory), []).extend(scripts)
    if not targets_by_directory and not scripts_by_directory:
        return {}
    try:
        return collect_code(targets_by_directory, accepted_at, scripts_by_directory)
    except SourceLimitError as error:
        message = (
            f"imports more than {MAX_SOURCE_BYTES // 2**20} MiB of Python files from its directory, including {error};"
            " move data to other files, and install large packages"
        )
        raise FlowError([modules[ROOT_MODULE_KEY].flow.document.create_error((), message)]) from None


def _iter_syntax_errors(program: Program) -> Iterator[Fault]:
    for code in program.code.values():
        for path, source in code.sources.items():
            if error := source.find_syntax_error():
                yield Fault(error.msg, (), os.path.join(code.directory, path), error.lineno)


def _load_subflows(
    module: FlowModule, modules: dict[str, FlowModule], errors: list[Fault], ancestor_files: tuple[str, ...]
) -> int:
    """Recursively add the subflows of `module` to `modules`. Return the node count of `module` and those added."""
    flow = module.flow
    document = flow.document
    ancestor_files = (*ancestor_files, os.path.realpath(flow.directory / Path(document.file or "").name))
    node_count = 0
    for node_path, node in walk_nodes(flow):
        node_count += 1
        if not isinstance(node, Subflow) or node_count > MAX_NODES:
            continue
        key = module.get_subflow_key(node.file)
        key_path = (*node_path, "file")
        subflow_path = flow.directory / node.file
        if "\0" in node.file or not subflow_path.is_file():
            display_path = Path(document.file or "").parent / node.file
            errors.append(document.create_error(key_path, f"there is no file {display_path}"))
        elif os.path.realpath(subflow_path) in ancestor_files:
            errors.append(document.create_error(key_path, "a flow cannot run itself, directly or through other flows"))
        elif len(ancestor_files) > MAX_SUBFLOW_DEPTH:
            errors.append(document.create_error(key_path, f"subflows are nested more than {MAX_SUBFLOW_DEPTH} deep"))
        elif key not in modules:
            try:
                modules[key] = FlowModule(key, merge_shared_models(read_flow(subflow_path)))
                node_count += _load_subflows(modules[key], modules, errors, ancestor_files)
            except FlowError as error:
                errors += error.faults
    return node_count
