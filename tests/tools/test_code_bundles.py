"""Collecting a flow's Python sources, and importing them after the files have changed."""

import asyncio
import importlib
import os
import random
import shutil

import pytest

import perdure
from perdure_activities.tools.functions.executor import call_function
from perdure_activities.tools.functions.pool import close_function_pool
from perdure_flow.compiler.compiler import compile_flow
from perdure_flow.compiler.program import Program
from perdure_flow.python_code import collector
from perdure_flow.python_code.source_files import MAX_SOURCE_BYTES
from support.python_files import write_files


@pytest.fixture(scope="module")
def call():
    with asyncio.Runner() as runner:

        def call_target(code, target="tools:f", **arguments):
            return runner.run(call_function(target, arguments, flow_directory=code.directory, code=code))

        yield call_target
        runner.run(close_function_pool())


def collect(directory, target="tools:f"):
    return collector.collect_code({str(directory): [target]}, None)[str(directory)]


def test_snapshot_has_sources_of_nodes_undos_tools_and_subflows(write_flow, tmp_path):
    names = ["step.py", "undo.py", "tool.py", "tool_undo.py", "sub/step.py"]
    write_files(tmp_path, dict.fromkeys([*names, "unused.py"], "def f(): return {'env': 'MARKER'}"))
    write_flow("nodes: {a: {type: python, call: 'step:f'}}", "sub/inner.yaml")
    program = compile_flow(
        write_flow("""
            tools: {t: {python: "tool:f", undo: {type: python, call: "tool_undo:f"}}}
            nodes:
              each:
                type: map
                over: [1]
                nodes: {a: {type: python, call: "step:f", undo: {type: python, call: "undo:f"}}}
              inner: {type: flow, file: sub/inner.yaml}
        """)
    ).program
    loaded = Program.from_snapshot(program.snapshot)
    paths = {os.path.join(code.directory, path) for code in loaded.code.values() for path in code.sources}
    assert paths == {str(tmp_path / name) for name in names}
    assert (loaded.digest, loaded.code) == (program.digest, program.code)
    assert "code" not in program.data


def test_digest_follows_each_edit_of_the_same_size(write_flow, tmp_path):
    flow = write_flow("nodes: {a: {type: python, call: 'tools:f'}}")
    digests = []
    for value in (1, 2, 3, 1):
        write_files(tmp_path, {"tools.py": "import helper\ndef f(): pass", "helper.py": f"VALUE = {value}"})
        digests.append(compile_flow(flow).program.digest)
    assert len(set(digests)) == 3
    assert digests[0] == digests[3]


def test_import_found_when_definition_follows_inside_string(tmp_path):
    write_files(tmp_path, {"tools.py": "import helper\nCODE = '''\ndef generated(): pass'''", "helper.py": ""})
    assert list(collect(tmp_path).sources) == ["tools.py", "helper.py"]


def test_sources_over_limit_rejected(write_flow, tmp_path):
    write_files(tmp_path, {"tools.py": "import table\ndef f(): pass", "table.py": ""})
    os.truncate(tmp_path / "table.py", 100 * MAX_SOURCE_BYTES)
    [error] = perdure.check(write_flow("nodes: {a: {type: python, call: 'tools:f'}}"))
    assert "more than 32 MiB of Python files from its directory, including table.py" in error.message


@pytest.mark.parametrize("is_on_sys_path", [False, True])
def test_random_import_graph_runs_after_directory_is_deleted(call, tmp_path, monkeypatch, is_on_sys_path):
    generator = random.Random(7)
    packages = ["", "pkg.", "pkg.inner.", "namespace.", "namespace.deep."]
    names = [f"{generator.choice(packages)}module_{index}" for index in range(40)]
    files = {"pkg/__init__.py": "", "pkg/inner/__init__.py": "from .. import inner"}
    for index, (name, next_name) in enumerate(zip(["tools", *names], names, strict=False)):
        parent, _, leaf = next_name.rpartition(".")
        statements = [
            f"import {next_name} as module",
            f"from {parent} import {leaf} as module" if parent else f"import os, {leaf} as module",
            f"from {'.' * (name.count('.') + 1)}{parent} import {leaf} as module",
        ]
        statement = generator.choice(statements[:2] if is_on_sys_path else statements)
        layout = generator.choice(["{}\ndef f():\n", "lazy {}\ndef f():\n", "def f():\n try: pass\n finally: {}\n"])
        files[f"{name.replace('.', '/')}.py"] = f"{layout.format(statement)} return [{index}, *module.f()]"
    files[f"{names[-1].replace('.', '/')}.py"] = "def f(): return []"
    write_files(tmp_path / "flow", files)
    if is_on_sys_path:
        (tmp_path / "link").symlink_to(tmp_path / "flow")
        monkeypatch.syspath_prepend(tmp_path / "link")
    code = collect(tmp_path / "flow")
    shutil.rmtree(tmp_path / "flow")
    assert call(code) == list(range(40))


def test_two_versions_run_in_one_worker(call, tmp_path):
    bundles = []
    for version in (1, 2):
        write_files(tmp_path, {"tools.py": "from helper import f", "helper.py": f"def f(): return {version}"})
        bundles.append(collect(tmp_path))
    write_files(tmp_path, {"tools/__init__.py": "def f(): return 'package'", "helper.py": "syntax error"})
    assert [call(code) for code in bundles * 2] == [1, 2, 1, 2]


@pytest.mark.parametrize(("encoding", "header"), [("shift_jis", "# coding: shift_jis"), ("utf-8-sig", "#\f")])
def test_file_and_traceback_are_those_of_pinned_source(call, tmp_path, encoding, header):
    source = (
        f"{header}\r\nimport inspect, traceback\r\n"
        "def f():\r\n try: raise ValueError('日本')\r\n"
        " except ValueError: return __file__, traceback.format_exc(), inspect.getsource(f)\r\n"
    )
    (tmp_path / "tools.py").write_bytes(source.encode(encoding))
    code = collect(tmp_path)
    (tmp_path / "tools.py").write_text("edited\n" * 9)
    file, traceback, function_source = call(code)
    assert file == str(tmp_path / "tools.py")
    assert f"\"{file}\", line 4, in f\n    try: raise ValueError('日本')" in traceback
    assert function_source.startswith("def f():\n try:")


@pytest.mark.parametrize(("method", "is_on_sys_path"), [("forkserver", False), ("spawn", True)])
def test_multiprocessing_child_imports_pinned_source(call, tmp_path, monkeypatch, method, is_on_sys_path):
    source = (
        "import multiprocessing\n"
        "def scale(n):\n import helper\n return n * helper.FACTOR\n"
        "def f(method):\n with multiprocessing.get_context(method).Pool(1) as pool: return pool.map(scale, [1, 2])"
    )
    write_files(tmp_path, {"tools.py": source, "helper.py": "FACTOR = 10"})
    if is_on_sys_path:
        monkeypatch.syspath_prepend(tmp_path)
    code = collect(tmp_path)
    write_files(tmp_path, {"tools.py": source, "helper.py": "FACTOR = 0"})
    assert call(code, method=method) == [10, 20]


def test_module_imported_by_caller_then_deleted_runs_in_child_process(call, tmp_path, monkeypatch):
    write_files(tmp_path, {"imported_tools.py": "import os\ndef f(): return os.getpid(), __name__"})
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("imported_tools")
    code = collect(tmp_path, "imported_tools:f")
    (tmp_path / "imported_tools.py").unlink()
    pid, module_name = call(code, "imported_tools:f")
    assert (pid != os.getpid(), module_name) == (True, "imported_tools")


@pytest.mark.parametrize("is_on_sys_path", [False, True])
def test_added_files_do_not_change_pinned_imports(call, tmp_path, monkeypatch, is_on_sys_path):
    source = (
        "import colorsys, jinja2\ntry: from settings import VALUE\nexcept ImportError: VALUE = 1\ndef f(): return VALUE"
    )
    write_files(tmp_path, {"tools.py": source})
    if is_on_sys_path:
        monkeypatch.syspath_prepend(tmp_path)
    code = collect(tmp_path)
    write_files(tmp_path, {"colorsys.py": "1 / 0", "jinja2/__init__.py": "1 / 0", "settings.py": "VALUE = 2"})
    assert call(code) == 1


def test_star_import_pins_submodules(call, tmp_path):
    files = {"pkg/__init__.py": "__all__ = ['a', 'b']", "pkg/a.py": "VALUE = 1", "pkg/b/__init__.py": "VALUE = 2"}
    write_files(tmp_path, {"tools.py": "from pkg import *\ndef f(): return a.VALUE, b.VALUE", **files})
    code = collect(tmp_path)
    shutil.rmtree(tmp_path / "pkg")
    assert call(code) == [1, 2]
