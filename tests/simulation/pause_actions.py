"""What the operator does with a paused run or batch."""

import json
import random
from collections import Counter

from simulation.ledger import INVALID_EDIT, VALID_EDIT, get_node_name

MAX_RANDOM_ACTION_COUNT = 3
"""After this many actions on one pause, the operator takes only an action that must end it."""
KILL_PROBABILITY = 0.2
"""That a command is killed between its workflow signal and its store write."""
_WEIGHTS = {"resume": 3, "skip": 3, "retry": 2, VALID_EDIT: 2, INVALID_EDIT: 1.5, "cancel": 0.5}


class PauseActions:
    def __init__(self, operator):
        self._operator = operator
        self._random = random.Random(f"pauses {operator.scenario.seed}")
        self._action_counts = Counter()

    def start_command(self, paused_runs):
        """Act on the paused target. `paused_runs` has the run's record, or those of a batch's paused rows."""
        operator = self._operator
        failed_steps = sorted((run.id, path) for run in paused_runs for path in run.failed_steps)
        pause_key = (operator.target_id, *failed_steps[:1])
        self._action_counts[pause_key] += 1
        action = "skip"
        is_killed = False
        if self._action_counts[pause_key] <= MAX_RANDOM_ACTION_COUNT:
            action = self._random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))[0]
            is_killed = self._random.random() < KILL_PROBABILITY
        # A batch's own pause ends only with `resume`.
        follows_skip = operator.scenario.row_count and operator.ledger.commands[-1].arguments[0] == "skip"
        if action == "skip" and (not failed_steps or follows_skip):
            action = "resume"
        if action == "retry":
            return operator.start_retry()
        arguments = [action.split()[0], operator.target_id]
        if action == "skip":
            run_id, path = failed_steps[0]
            arguments = ["skip", run_id, path, "--output", json.dumps(self._build_skip_output(path))]
        elif action == VALID_EDIT:
            # The rows of a batch differ in which nodes have failed.
            paths = [] if operator.scenario.row_count else [path for _, path in failed_steps]
            arguments += ["--flow", operator.files.write_valid_edit(paths)]
        elif action == INVALID_EDIT:
            nodes = [name for run in paused_runs for name, node in run.nodes.items() if node.status == "completed"]
            arguments += ["--flow", operator.files.write_invalid_edit(nodes)]
        return operator.start_command(
            *arguments, action=action, loads_code=action == VALID_EDIT, kill_after_signal=is_killed
        )

    def _build_skip_output(self, path):
        step = self._operator.scenario.steps.get(get_node_name(path))
        return {} if step is None else {"value" if step.type == "python" else "text": "skipped"}
