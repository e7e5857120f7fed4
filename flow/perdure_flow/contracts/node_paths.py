"""The syntax of node paths, which identify an execution of a node within a run.

| path | meaning |
|---|---|
| `each[3].fetch` | the node `fetch` in item or pass 3 of `each` |
| `agent[2:0].refund` | the tool `refund`, in call 0 after turn 2 of `agent` |
| `each~2[3].fetch` | as the first, in the second attempt at `each` |
| `charge~undo` | the undo of `charge` |
"""

import re

UNDO_SUFFIX = "~undo"
"""Appended to a node's path to form the path of its undo."""
OUTPUTS_PATH = ""
"""Stands for the flow's `outputs` among the failed steps of a paused run."""


def get_top_level_node(path: str) -> str:
    """Return the name of the flow's top-level node that contains `path`."""
    return re.split(r"[.\[~]", path, maxsplit=1)[0]


def get_child_path_prefixes(path: str) -> tuple[str, ...]:
    """Return the prefixes of all paths nested under `path`. An empty `path` stands for the whole run."""
    return (f"{path}.", f"{path}[", f"{path}~") if path else ("",)


def get_effect_identity(path: str) -> str:
    """Return `path` without attempt numbers and tool call positions, which differ when its side effect is repeated."""
    return re.sub(r"~\d+|\[\d+:\d+\]", "", path)


def is_in_tool_call(path: str) -> bool:
    """Return whether `path` is a tool call, such as `agent[2:0].refund`, or a step inside one."""
    return re.search(r"\[\d+:\d+\]", path) is not None
