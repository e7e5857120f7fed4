"""Resolving the path that a person passes to `--from`."""

import re
from itertools import islice

from perdure_activities.reuse.origin import OriginRun
from perdure_activities.reuse.paths import SEGMENT, get_pattern, remove_attempt_numbers, resolve_levels
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.contracts.node_paths import get_top_level_node
from perdure_flow.errors import NotFound, format_suggestion
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message

_MAX_SUGGESTION_CANDIDATES = 2000


def resolve_from_paths(origin: OriginRun, compiled_flow: CompiledFlow, path: str) -> set[str]:
    """Return the paths of the steps that `path` selects. Raise NotFound if it names nothing.

    A node without an index, as in `each.send`, stands for all its items, passes or turns.
    """
    if path in compiled_flow.plan.root.nodes:
        return {path}
    origin_paths = [*origin.nodes, *(origin.steps.keys() - origin.nodes.keys())]
    if resolve_levels(compiled_flow, path):
        expression = _compile_path(remove_attempt_numbers(path))
        paths = {match[0] for origin_path in origin_paths if (match := expression.match(origin_path))}
        if paths or path == get_pattern(path):
            return paths
    name = get_top_level_node(path)
    nested_paths = (origin_path for origin_path in origin.nodes if get_top_level_node(origin_path) == name)
    candidates = [*compiled_flow.plan.root.nodes, *islice(nested_paths, _MAX_SUGGESTION_CANDIDATES)]
    suggestion = format_suggestion(path, dict.fromkeys(candidates))
    quoted_path = repr(truncate_for_message(path, MAX_IDENTIFIER_LENGTH))
    raise NotFound(f"run {origin.run.id} has no node {quoted_path}{suggestion}")


def _compile_path(path: str) -> re.Pattern[str]:
    """Return an expression that matches the steps at `path`, as the start of their own and their children's paths."""
    *outer_segments, last_segment = SEGMENT.finditer(path)
    parts = [re.escape(segment[0]) + ("" if segment["index"] else r"(?:\[[\d:]+\])?") for segment in outer_segments]
    return re.compile(r"\.".join([*parts, re.escape(last_segment[0])]) + r"(?![\w-])")
