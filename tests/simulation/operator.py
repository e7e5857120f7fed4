"""The simulated user, who issues commands until the scenario's run or batch has finished."""

import asyncio
import json
import random
import signal
import time

import perdure
from perdure.recovery.retry_ids import derive_rerun_id
from simulation.commands import Command
from simulation.ledger import CommandLog, Decision, Pause, get_operation
from simulation.pause_actions import PauseActions

STALL_TIMEOUT_SECONDS = 120
"""Four times the heartbeat timeout, which is the longest that a lost task should delay a run."""
MAX_COMMAND_COUNT = 150
MAX_IDLE_COMMAND_COUNT = 8
"""Consecutive commands that may exit without any progress."""
APPROVAL_PROBABILITY = 0.75
FIX_PROBABILITY = 0.8
"""That the operator ends a provider's failure before the next command."""
CODE_EDIT_PROBABILITY = 0.3
FROM_PROBABILITY = 0.4
_POLL_SECONDS = 0.03


class Operator:
    def __init__(self, deployment, scenario, files, ledger):
        self.deployment = deployment
        self.scenario = scenario
        self.files = files
        self.ledger = ledger
        self.on_command = None
        """Called with the CommandLog of each command that is not itself a fault."""
        self.target_id = scenario.id
        """The batch, or the latest run."""
        self._client = deployment.client
        self._random = random.Random(f"operator {scenario.seed}")
        self._pause_actions = PauseActions(self)
        self._commands = []
        self._rerun_count = 0
        self._request_times = {}
        self._start_arguments = ["run", "main.json", "--id", scenario.id]
        if scenario.row_count:
            self._start_arguments = ["batch", "main.json", "rows.jsonl", "-o", "results.jsonl", "--id", scenario.id]
        if scenario.on_error_option:
            self._start_arguments += ["--on-error", scenario.on_error_option]

    def get_running_commands(self):
        return [command for command in self._commands if command.is_running()]

    def start_command(self, *arguments, action=None, loads_code=False, kill_after_signal=False):
        log_file = self.files.directory / f"command-{len(self._commands):03}-{arguments[0]}.log"
        log = CommandLog(list(arguments), time.time(), action, self.files.code_version if loads_code else None)
        command = Command(log, self.deployment.home, log_file, kill_after_signal=kill_after_signal)
        self._commands.append(command)
        self.ledger.commands.append(command.log)
        return command

    async def list_runs(self):
        """Return the store's rows for the scenario's runs. Unlike `client.runs`, this reconciles nothing."""
        ids = [self.scenario.id, *(f"{self.scenario.id}-rerun{index + 1}" for index in range(self._rerun_count))]
        if self.scenario.row_count:
            suffixes = ["", *(f"~{index + 1}" for index in range(self._rerun_count))]
            rows = range(1, self.scenario.row_count + 1)
            ids = [f"{self.scenario.id}:{row}{suffix}" for row in rows for suffix in suffixes]
        store = await self._client.session.get_store()
        rows = []
        while ids:
            if row := await store.runs.get(ids.pop()):
                rows.append(row)
                if row.status == "failed" and not row.batch:
                    ids.append(derive_rerun_id(row.id, row.created))
        return sorted(rows, key=lambda row: row.created)

    def start_retry(self):
        return self.start_command("retry", "--flow-name", self.scenario.id, loads_code=not self.scenario.row_count)

    async def list_unfinished_runs(self):
        return [row for row in await self.list_runs() if row.finished is None]

    async def list_open_requests(self):
        ids = {row.id for row in await self.list_runs()}
        return [request for request in await self._client.requests() if request.run in ids]

    def answer_request(self, request, *, approved):
        operation = get_operation(request.node)
        identity = f"{request.id} {request.created}"
        self.ledger.decisions.append(Decision(request.run, identity, request.kind, operation, approved, time.time()))
        arguments = ["approve" if approved else "reject", request.run, request.id]
        if approved and request.kind == "undo" and request.schema_:
            outputs = dict.fromkeys(request.schema_.get("required", []), "supplied")
            arguments += ["--data", json.dumps(outputs)]
        return self.start_command(*arguments)

    async def operate(self, wait_for_faults):
        """Return when nothing is left to do, or after setting `ledger.stall`."""
        idle_count = 0
        while len(self._commands) < MAX_COMMAND_COUNT and idle_count < MAX_IDLE_COMMAND_COUNT:
            progress = self._measure_progress()
            command = await self._start_next_command()
            if command is None:
                return
            self.on_command(command.log)
            while self.get_running_commands() or await wait_for_faults():
                if time.time() - self._get_last_activity_time() > STALL_TIMEOUT_SECONDS:
                    running = [" ".join(command.log.arguments) for command in self.get_running_commands()]
                    self.ledger.stall = f"no progress for {STALL_TIMEOUT_SECONDS} s in the commands {running}"
                    return
                await asyncio.sleep(_POLL_SECONDS)
            idle_count = idle_count + 1 if self._measure_progress() == progress else 0
        self.ledger.stall = f"unfinished after {len(self._commands)} commands, the last {idle_count} without progress"

    async def kill_commands(self):
        while commands := self.get_running_commands():
            for command in commands:
                command.send_signal(signal.SIGKILL)
            await asyncio.sleep(_POLL_SECONDS)

    def _measure_progress(self):
        answered = {(decision.run, decision.request) for decision in self.ledger.decisions}
        failed_steps = {(pause.id, path) for pause in self.ledger.pauses for path in pause.failed_steps}
        counts = map(len, (self.ledger.entries, self.ledger.faults, answered, failed_steps))
        return *counts, self._rerun_count, self.target_id

    def _get_last_activity_time(self):
        ledger = self.ledger
        times = [entry.arrived for entry in ledger.entries] + [command.started for command in ledger.commands]
        return max(times + [fault.ended or time.time() for fault in ledger.faults])

    async def _start_next_command(self):
        """Do what the records tell a user to do next."""
        records = [await self._client.show(row.id) for row in await self.list_runs()]
        if records and records[-1].origin == self.target_id and not self.scenario.row_count:
            self.target_id = records[-1].id  # `retry` has started a rerun.
            return await self._start_next_command()
        status = await self._get_target_status()
        if status is None:
            return self._start_target()
        if self._random.random() < FIX_PROBABILITY:
            self.ledger.provider_failure = None
        if status in ("waiting", "paused") and self._random.random() < CODE_EDIT_PROBABILITY:
            self.files.edit_python_file()
        paused_runs = [record for record in records if record.status == "paused"]
        self.ledger.pauses += [Pause(record.id, time.time(), record.failed_steps) for record in paused_runs]
        last_command = self._commands[-1].log
        # Exit code 2 means that the batch had not loaded its table, and needs its first command again.
        is_loaded = not self.scenario.row_count or records or last_command.exit_code != 2
        if status in ("running", "interrupted", "paused") and not is_loaded:
            return self._start_target()
        if status in ("running", "interrupted"):
            return self.start_command("resume", self.target_id)
        requests = await self.list_open_requests()
        if status == "paused":
            if self.scenario.row_count:
                self.ledger.pauses.append(Pause(self.target_id, time.time()))
            # An answer during a pause starts a worker, which must not continue the run.
            if not requests or last_command.arguments[0] in ("approve", "reject") or self._random.random() < 0.5:
                return self._pause_actions.start_command(paused_runs)
        if requests:
            request = min(requests, key=lambda request: (request.run, request.node))
            return self.answer_request(request, approved=self._choose_answer(request))
        for record in records:
            if record.finished is None:
                return self.start_command("resume", self.target_id)
            if record.model_dump().get("pending_undos"):
                return self.start_command("cancel", record.id)
        if self._rerun_count < self.scenario.rerun_count:
            return await self._start_rerun(status)
        return None

    async def _get_target_status(self):
        show = self._client.show_batch if self.scenario.row_count else self._client.show
        try:
            return (await show(self.target_id)).status
        except perdure.NotFound:
            return None

    def _choose_answer(self, request):
        """Derive the answer from the question and how often it was asked, so that a replay gives the same answers."""
        question = f"{request.run} {request.node} {request.kind}"
        occurrences = self._request_times.setdefault(question, set())
        occurrences.add(request.created)
        return random.Random(f"{question} {len(occurrences)}").random() < APPROVAL_PROBABILITY

    def _start_target(self, *options):
        action = "rerun --from" if "--from" in self._start_arguments else None
        return self.start_command(*self._start_arguments, *options, action=action, loads_code=True)

    async def _start_rerun(self, status):
        """Start a rerun, unless the target has completed and no nested step is chosen for `--from`."""
        path = None if self.scenario.row_count else await self._choose_nested_path()
        if status == "completed" and path is None:
            return None
        self._rerun_count += 1
        if self.scenario.row_count:
            return self._start_target("--retry-failed")
        if status == "failed" and path is None and self._random.random() < 0.5:
            return self.start_retry()
        rerun_id = f"{self.scenario.id}-rerun{self._rerun_count}"
        self._start_arguments = ["rerun", self.target_id, "--id", rerun_id, *(["--from", path] if path else [])]
        self.target_id = rerun_id
        return self._start_target()

    async def _choose_nested_path(self):
        steps = await self._client.steps(self.target_id)
        paths = sorted(path for path in steps if "." in path and path == get_operation(path) and "~" not in path)
        return self._random.choice(paths) if paths and self._random.random() < FROM_PROBABILITY else None
