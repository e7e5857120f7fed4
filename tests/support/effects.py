"""Side effects that a test can count, and workers that it can kill."""

import json
import os
from contextlib import contextmanager

from support.commands import start_python

_HOST_SCRIPT = """
import json, sys, perdure
run_id, flow, options = json.loads(sys.argv[1])
with perdure.Client() as client:
    if flow:
        client.start(flow, id=run_id, **options)
    else:
        client.take_over(run_id)
    print("hosting", flush=True)
    client.wait(run_id, through_requests=True)
"""


def create_note_node(text, **fields):
    """Return a node, as JSON, that appends the line `text` to the file `notes` in its flow's directory."""
    return json.dumps({"type": "shell", "script": 'echo "$T" >> notes', "env": {"T": text}, **fields})


def read_notes(directory):
    path = directory / "notes"
    return path.read_text().splitlines() if path.exists() else []


@contextmanager
def host_run_in_subprocess(run_id, flow=None, **options):
    """Yield a process that starts `flow` as `run_id`, or takes that run over. It is killed when the block ends."""
    arguments = ["-c", _HOST_SCRIPT, json.dumps([run_id, flow and str(flow), options])]
    read_fd, write_fd = os.pipe()
    process = start_python(arguments, [0, write_fd, 2], None, dict(os.environ))
    os.close(write_fd)
    with open(read_fd) as stdout:
        try:
            assert stdout.readline() == "hosting\n"
            yield process
        finally:
            process.kill()
            process.wait()
