"""Joins a scenario's ledger with Perdure's records, for the invariants to query."""

import re
from collections import defaultdict
from dataclasses import dataclass

from simulation.generator import Scenario
from simulation.ledger import UNDO, Ledger, find_receipts, get_lineage, get_operation

ARRIVAL_LAG_SECONDS = 1
"""How long after it was sent a request may be timestamped by the server."""


@dataclass
class Evidence:
    scenario: Scenario
    ledger: Ledger
    runs: list[dict]
    """As `records.read_run` returns them."""

    def get_step(self, entry):
        return self.scenario.get_step(entry.operation)

    def get_run(self, entry):
        return self.get_run_at(entry.run, entry.arrived)

    def get_run_at(self, run_id, time):
        """Return the record that had `run_id` at `time`. `--retry-failed` renames a row's earlier run to `ID~N`."""
        candidates = [run for run in self.runs if run_id in (run["id"], run["id"].partition("~")[0])]
        return max((run for run in candidates if run["created"] <= time), key=lambda run: run["created"])

    def is_same_run(self, decision, entry):
        return self.get_run_at(decision.run, decision.time) is self.get_run(entry)

    def get_entries(self, run):
        return [entry for entry in self.ledger.entries if self.get_run(entry) is run]

    def get_calls(self, entry):
        """Return the call records of `entry`'s operation in its run."""
        by_path = self.get_run(entry)["calls"]
        return [call for path, calls in by_path.items() if get_operation(path) == entry.operation for call in calls]

    def get_statuses(self, run, operation):
        """Return the statuses of an operation's nodes. A repeated tool call has several."""
        return {step["status"] for path, step in run["steps"].items() if get_operation(path) == operation}

    def get_enclosing_statuses(self, entry):
        """Return the statuses of `entry`'s run and of the nodes that contain its node.

        A node that a person has skipped keeps its finished steps, so it counts as completed.
        """
        run = self.get_run(entry)
        paths = [entry.operation[: match.start()] for match in re.finditer(r"[.\[]", entry.operation)]
        # Steps are in start order, so the last attempt at a retried body wins.
        statuses = {get_operation(path): step["status"] for path, step in run["steps"].items()}
        enclosing_statuses = {run["status"], *(statuses[path] for path in paths if path in statuses)}
        return {"completed" if status == "skipped" else status for status in enclosing_statuses}

    def is_skipped(self, entry):
        """Return whether a person has decided the outcome of `entry`'s step with `skip`."""
        skipped_paths = [command.arguments[2] for command in self.ledger.commands if command.arguments[0] == "skip"]
        is_requested = entry.operation in map(get_operation, skipped_paths)
        return is_requested and "skipped" in self.get_statuses(self.get_run(entry), entry.operation)

    def is_recorded(self, entry):
        """Return whether the response to `entry` is the recorded result of its call or effect."""
        return entry.receipt in find_receipts([call["output"] for call in self.get_calls(entry)])

    def is_reported_uncertain(self, entry):
        """Return whether the record lists the operation as uncertain, or a person was asked about it afterwards."""
        run = self.get_run(entry)
        if entry.operation in map(get_operation, run.get("uncertain", [])):
            return True
        return any(
            request["kind"] in ("uncertain", "undo")
            and get_operation(request["node"]) in (entry.operation, entry.operation + UNDO)
            and request["time"] > entry.arrived - ARRIVAL_LAG_SECONDS
            for request in run["request_events"]
        )

    def get_decisions(self, entry, kind, *, approved):
        """Return the answers to requests of `kind` about `entry`'s effect or its undo, in any run of its lineage."""
        operation = entry.operation
        operations = (
            (operation.removesuffix(UNDO), operation.removesuffix(UNDO) + UNDO) if kind == "undo" else [operation]
        )
        return [
            decision
            for decision in self.ledger.decisions
            if (decision.kind, decision.approved) == (kind, approved)
            and get_lineage(decision.run) == get_lineage(entry.run)
            and decision.operation in operations
        ]

    def group_attempts(self):
        """Return the entries of each call or effect, in order of arrival."""
        groups = defaultdict(list)
        for entry in self.ledger.entries:
            groups[entry.identity].append(entry)
        return list(groups.values())

    def group_applied_effects(self):
        """Return the applied effects and undos of each operation, across reruns, in order of arrival."""
        groups = defaultdict(list)
        for entry in self.ledger.entries:
            if entry.kind != "call" and entry.status == 200:
                groups[get_lineage(entry.run), entry.operation.removesuffix(UNDO)].append(entry)
        return list(groups.values())
