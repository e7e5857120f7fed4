"""Perdure as a user gets it: installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.commands import run_cli

ROOT = Path(__file__).parents[2]
UV = os.environ.get("UV") or shutil.which("uv")
pytestmark = pytest.mark.skipif(not UV or not (ROOT / ".git").exists(), reason="needs uv and a git checkout")


def run_uv(*arguments, cwd):
    result = subprocess.run([UV, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def copy_dependency_bytecode(virtual_environment):
    """Reuse this environment's bytecode. Python ignores a file that does not match its source's time and size."""
    source_directory = Path(sysconfig.get_path("purelib"))
    [target_directory] = virtual_environment.glob("lib/*/site-packages")
    for cache_directory in source_directory.glob("**/__pycache__"):
        target = target_directory / cache_directory.relative_to(source_directory)
        if target.parent.is_dir() and not target.exists():
            shutil.copytree(cache_directory, target, ignore=shutil.ignore_patterns("*.pyc.*"))


@pytest.fixture(scope="module")
def virtual_environment(tmp_path_factory):
    """Shared by both tests, so that the dependencies are installed and compiled only once."""
    directory = tmp_path_factory.mktemp("installation")
    run_uv("venv", "--python", sys.executable, "env", cwd=directory)
    return directory / "env"


@pytest.mark.usefixtures("no_temporal_launcher")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_flow_in_new_data_directory(source, virtual_environment, tmp_path, write_flow):
    if source == "wheel":
        run_uv("build", "--wheel", "--out-dir", tmp_path, cwd=ROOT)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        requirement = f"git+{ROOT.as_uri()}"
    # `--exact` removes any package that only the other source required.
    options = ["--python", virtual_environment, "--reinstall-package=perdure", "--exact"]
    run_uv("pip", "install", *options, requirement, cwd=tmp_path)
    copy_dependency_bytecode(virtual_environment)
    flow = write_flow("""
        inputs: {count: {type: integer, minimum: 1, default: 1}}
        nodes:
          echo: {type: llm, model: lab, prompt: installed}
        outputs: {text: "{{ echo.text }}"}
    """)
    # Without cached bytecode, each command would compile all of its imports again.
    environment = {"PERDURE_HOME": "home", "PYTHONDONTWRITEBYTECODE": ""}
    command_options = {"program": [virtual_environment / "bin/perdure"], "cwd": tmp_path, "env": environment}
    try:
        result = run_cli("run", flow, **command_options)
        assert (result.status, result.stdout) == (0, "installed\n"), result.stderr
        result = run_cli("run", flow, "-i", "count=0", **command_options)
        assert (result.status, "less than the minimum" in result.stderr) == (2, True), result.stderr
        assert "resume" in run_cli("--help", **command_options).stdout
    finally:
        run_cli("down", **command_options)
