"""Describing the answer to a request, for the record of who did what."""

from typing import Any

from perdure_flow.contracts.payloads import ApprovalAnswer
from perdure_flow.definition.approval_answers import get_changed_arguments


def describe_answer(request_id: str, request: dict[str, Any], answer: ApprovalAnswer) -> tuple[str, dict[str, Any]]:
    """Return the kind and the details of the action that gives `answer` to `request`. Absent details are None."""
    details: dict[str, Any] = {"request": request_id, "comment": answer.comment}
    if not answer.approved:
        return "reject", details
    if answer.arguments is not None:
        original_arguments = request.get("arguments") or {}
        # A tool call's arguments are replaced as a whole, so one that the answer omits is removed.
        removed_names = original_arguments.keys() - answer.arguments.keys() if request["kind"] == "tool" else ()
        edits = get_changed_arguments(original_arguments, answer.arguments) | dict.fromkeys(sorted(removed_names))
        details["arguments"] = edits or None
    return "approve", {**details, "data": answer.data}
