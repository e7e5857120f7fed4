"""Functions that find and terminate a process together with all its descendants."""

import os
import signal
import time
import uuid
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

lazy import psutil

MARKER_PREFIX = "PERDURE_PROCESS_"
_TERMINATE_TIMEOUT_SECONDS = 1.0
_KILL_TIMEOUT_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.01
# Process start times are rounded and drift with the clock.
_CLOCK_MARGIN_SECONDS = 60
_ROUNDING_MARGIN_SECONDS = 0.1


@dataclass(frozen=True)
class ProcessTree:
    marker: str = field(default_factory=lambda: f"{MARKER_PREFIX}{uuid.uuid4().hex}")
    """An environment variable that descendants inherit. It identifies those that changed their parent and session."""
    start_time: float = field(default_factory=time.time)
    leader_pid: int = 0
    """The id of the root process and of its session; 0 if it is unknown."""

    def signal_group(self, signal_number: int) -> None:
        if self.leader_pid:
            with suppress(OSError):
                os.killpg(self.leader_pid, signal_number)

    def has_original_leader(self) -> bool:
        """Return whether `leader_pid` still identifies the process that had just started at `start_time`."""
        try:
            age_seconds = self.start_time - psutil.Process(self.leader_pid).create_time()
        except psutil.Error:
            return False
        return -_ROUNDING_MARGIN_SECONDS < age_seconds < _CLOCK_MARGIN_SECONDS


def terminate_process_trees(trees: Collection[ProcessTree]) -> None:
    """Send SIGTERM to every process in `trees`, and SIGKILL to those that are still running a second later."""
    processes = _find_processes(trees)
    for tree in trees:
        tree.signal_group(signal.SIGTERM)
    leader_pids = {tree.leader_pid for tree in trees}
    for process in processes:
        with suppress(psutil.Error, OSError):
            # A second SIGTERM would interrupt the cleanup that the first one started.
            if os.getpgid(process.pid) not in leader_pids:
                process.terminate()
    _wait_for_exit(processes, _TERMINATE_TIMEOUT_SECONDS)
    kill_process_trees(trees, processes)


def kill_process_trees(trees: Collection[ProcessTree], extra_processes: Collection[psutil.Process] = ()) -> None:
    """Kill every process in `trees` and in `extra_processes`, and wait until they have exited."""
    # Stopped processes do nothing more during the search, and are still the parents of their children.
    for tree in trees:
        tree.signal_group(signal.SIGSTOP)
    try:
        processes = {*extra_processes, *_find_processes(trees)}
    finally:
        for tree in trees:
            tree.signal_group(signal.SIGKILL)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    _wait_for_exit(processes, _KILL_TIMEOUT_SECONDS)


def _find_processes(trees: Collection[ProcessTree]) -> set[psutil.Process]:
    if not trees:
        return set()
    markers = {tree.marker for tree in trees}
    session_ids = {tree.leader_pid for tree in trees if tree.leader_pid}
    earliest_start_time = min(tree.start_time for tree in trees) - _CLOCK_MARGIN_SECONDS
    children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
    matches = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
            if os.getsid(pid) in session_ids or (
                process.create_time() > earliest_start_time and not markers.isdisjoint(process.environ())
            ):
                matches.append(process)
    for process in matches:
        matches += children.pop(process.pid, [])
    return {process for process in matches if process.pid != os.getpid()}


def _wait_for_exit(processes: Collection[psutil.Process], timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
