"""Writing flow files, and polling for a condition."""

import json
import re
import textwrap
import time

_POLL_INTERVAL_SECONDS = 0.02


def write_flow_file(path, text, model):
    """Write a flow to `path`, with a name, the provider `lab` and the model `lab` unless `text` defines these keys."""
    text = textwrap.dedent(text).strip("\n") + "\n"
    defaults = {"name": path.stem, "providers": {"lab": model.provider()}, "models": {"lab": {"model": "lab/small"}}}
    for key, value in defaults.items():
        if not re.search(rf"^{key}:", text, re.M):
            text += f"{key}: {json.dumps(value)}\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def wait_until(condition, timeout_seconds=60):
    """Call `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(_POLL_INTERVAL_SECONDS)
    return value
