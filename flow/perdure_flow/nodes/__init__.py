"""The built-in node types. Each registers itself on import."""

from perdure_flow.nodes.branch import Branch, Case
from perdure_flow.nodes.control import Fail, Loop, Map, Sleep, Subflow
from perdure_flow.nodes.data import Merge, Set
from perdure_flow.nodes.http import Http
from perdure_flow.nodes.llm import Llm
from perdure_flow.nodes.python import Python
from perdure_flow.nodes.requests import Approval, Wait
from perdure_flow.nodes.shell import Shell

__all__ = [
    "Approval",
    "Branch",
    "Case",
    "Fail",
    "Http",
    "Llm",
    "Loop",
    "Map",
    "Merge",
    "Python",
    "Set",
    "Shell",
    "Sleep",
    "Subflow",
    "Wait",
]
