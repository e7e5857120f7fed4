"""`perdure` commands as real processes, forked from a server that has done their imports to save CPU time."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress

from perdure import cli
from perdure_worker.temporal.gateway import WorkflowGateway

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["__main__", __name__, "simulation.preload"])


class Command:
    def __init__(self, log, home, log_file, *, kill_after_signal=False):
        """With `kill_after_signal`, SIGKILL arrives between a workflow signal and the store write that follows it."""
        self.log = log
        self._kill_after_signal = kill_after_signal
        self.was_killed = False
        self._log_file = log_file
        log_file.touch()
        self._process = _context.Process(target=_run_command, args=(log.arguments, home, log_file, kill_after_signal))
        self._process.start()
        self.pid = self._process.pid

    def is_running(self):
        """Also complete `log` once the process has exited."""
        if self.log.ended is None and self._process.exitcode is not None:
            self.log.ended = time.time()
            self.log.exit_code = self._process.exitcode
            if self._kill_after_signal and self.log.exit_code == -signal.SIGKILL:
                self.log.signalled = self.log.started
            self.log.output = self._log_file.read_text(errors="replace")
            self._process.close()
        return self.log.ended is None

    def send_signal(self, signal_number):
        if not self.is_running():
            return
        if signal_number not in (signal.SIGSTOP, signal.SIGCONT):
            self.log.signalled = self.log.signalled or time.time()
        self.was_killed |= signal_number == signal.SIGKILL
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal_number)


def _add_kill_after(send_signal):
    async def send_signal_and_kill(*arguments):
        await send_signal(*arguments)
        signal.raise_signal(signal.SIGKILL)

    return send_signal_and_kill


def _run_command(arguments, home, log_file, kill_after_signal):
    if kill_after_signal:
        for name in ("pause_run", "pause_chunk", "resume_runs", "skip_step"):
            setattr(WorkflowGateway, name, _add_kill_after(getattr(WorkflowGateway, name)))
    os.setsid()
    os.chdir(log_file.parent)
    os.environ["PERDURE_HOME"] = str(home)
    with log_file.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["perdure", *arguments, "--quiet"]
    cli.main()
