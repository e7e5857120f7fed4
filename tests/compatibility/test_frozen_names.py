"""Guards the documented and stored names, most of which a Python rename would change without any error."""

import os
import subprocess
import sys

import pytest

import perdure
from compatibility.frozen_names import RECORD_PATH
from perdure_activities.runtime.dispatch import find_op_handler

STORED_OPS = {
    perdure.Set: ["run", "when", "recover", "recall", "ask", "settle"],
    perdure.Map: ["begin", "item", "close"],
    perdure.Sleep: ["begin", "close"],
    perdure.Loop: ["begin", "end_pass"],
    perdure.Subflow: ["begin", "close"],
}


def test_names_match_record():
    # Other tests register node types and protocols, so the names are listed in a new process.
    script = "from compatibility.frozen_names import list_frozen_names; print(*list_frozen_names(), sep='\\n')"
    environment = {**os.environ, "PYTHONPATH": str(RECORD_PATH.parents[1])}
    names = set(subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).splitlines())
    recorded_names = set(RECORD_PATH.read_text().splitlines())

    assert sorted(recorded_names - names) == [], "a released name was removed or changed"
    assert sorted(names - recorded_names) == [], "record the new names, as frozen_names.py describes"


@pytest.mark.parametrize(("node_class", "op"), [(key, op) for key, ops in STORED_OPS.items() for op in ops])
def test_stored_op_has_runner(node_class, op):
    assert callable(find_op_handler(node_class.model_construct(), op))
