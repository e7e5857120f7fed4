"""Execution of a pure function in a child process, with limits on its CPU time, memory and result size.

A thread is not sufficient: one call into C, such as a regular expression search, can hold the GIL for hours.
"""

import atexit
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any
from weakref import WeakValueDictionary

import psutil

from perdure_flow.errors import StepError
from perdure_flow.truncation import MAX_DETAIL_LENGTH, truncate_for_message

MAX_MEMORY_BYTES = 1_000_000_000
MAX_RESULT_BYTES = 100_000_000
# The limits are multiplied by a scale, which starts at 1 and grows by 1 for every 20 MB of arguments.
_ARGUMENT_BYTES_PER_SCALE = 20_000_000
_MAX_SCALE = 5
# Jobs with one key queue behind each other, so a batch of runaway rows leaves processes for other work.
_MAX_PROCESSES_PER_KEY = 4
_MAX_PROCESSES = 32
_MAX_IDLE_PROCESSES = 4
_MAX_IDLE_MEMORY_BYTES = 200_000_000

_lock = threading.Lock()
_process_slots = threading.BoundedSemaphore(_MAX_PROCESSES)
_executors: WeakValueDictionary[Hashable, ThreadPoolExecutor] = WeakValueDictionary()
_idle_processes: list[subprocess.Popen[bytes]] = []


class HelperJob:
    """One call in a helper process. `future` receives its result or its StepError."""

    def __init__(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], key: Hashable, subject: str, cpu_seconds: float
    ) -> None:
        self.result_byte_count = 0
        self._subject = subject
        self._cpu_seconds = cpu_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._is_cancelled = False
        with _lock:
            self._executor = _executors.setdefault(key, ThreadPoolExecutor(_MAX_PROCESSES_PER_KEY, "perdure-helper"))
        self.future = self._executor.submit(self._run, function, arguments)

    def cancel(self) -> None:
        """Kill the job's process, unless the job has finished."""
        self.future.cancel()
        with _lock:
            self._is_cancelled = True
            if self._process is not None:
                self._process.kill()

    def _run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        with _process_slots:
            process = _acquire_process()
            is_reusable = False
            try:
                with _lock:
                    if self._is_cancelled:
                        return None
                    self._process = process
                outcome, payload = self._send_and_receive(process, function, arguments)
                is_reusable = psutil.Process(process.pid).memory_info().rss <= _MAX_IDLE_MEMORY_BYTES
            finally:
                with _lock:
                    self._process = None
                _release_process(process, is_reusable=is_reusable and not self._is_cancelled)
        if outcome == "exceeded":
            raise StepError("limit", f"{self._subject} exceeded the limit of {payload}")
        if outcome == "failed":
            raise StepError(*payload)
        return payload

    def _send_and_receive(
        self, process: subprocess.Popen[bytes], function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Any:
        assert process.stdin is not None and process.stdout is not None
        scale = 1
        try:
            # Pickle reads and writes a pipe in frames of 64 KiB, and each one releases the GIL.
            writer = _CountingWriter(process.stdin.write)
            pickle.dump((function, arguments), writer)
            scale = min(1 + writer.byte_count // _ARGUMENT_BYTES_PER_SCALE, _MAX_SCALE)
            pickle.dump((self._cpu_seconds, scale), process.stdin)
            process.stdin.flush()
            self.result_byte_count = pickle.load(process.stdout)
            return pickle.load(process.stdout)
        except BrokenPipeError, EOFError, pickle.UnpicklingError:
            exit_code = process.wait()
        if exit_code == -signal.SIGPROF:
            raise StepError(
                "limit", f"{self._subject} exceeded the limit of {self._cpu_seconds * scale:g} s of CPU time"
            )
        # Native code aborts when an allocation fails, and segfaults when its stack overflows.
        if exit_code in (-signal.SIGABRT, -signal.SIGSEGV):
            raise StepError("limit", f"{self._subject} exceeded the limit of {_describe_memory_limit(scale)}")
        message = f"{self._subject} was interrupted: its helper process exited with code {exit_code}"
        raise StepError("internal", message, retryable=True)


class _CountingWriter:
    def __init__(self, write: Callable[[bytes], object], max_bytes: int = sys.maxsize) -> None:
        self.byte_count = 0
        self._write = write
        self._max_bytes = max_bytes

    def write(self, data: bytes) -> None:
        self.byte_count += len(data)
        if self.byte_count > self._max_bytes:
            raise _ResultTooLarge
        self._write(data)


class _ResultTooLarge(Exception):
    pass


def _acquire_process() -> subprocess.Popen[bytes]:
    with _lock:
        while _idle_processes:
            process = _idle_processes.pop()
            if process.poll() is None:
                return process
            _stop_process(process)
    # -P keeps a module in the working directory from shadowing one of Perdure's.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )


def _release_process(process: subprocess.Popen[bytes], *, is_reusable: bool) -> None:
    with _lock:
        if is_reusable and len(_idle_processes) < _MAX_IDLE_PROCESSES:
            _idle_processes.append(process)
            return
    _stop_process(process)


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
    process.wait()


@atexit.register
def _stop_idle_processes() -> None:
    while _idle_processes:
        _stop_process(_idle_processes.pop())


def _describe_memory_limit(scale: int) -> str:
    return f"{MAX_MEMORY_BYTES * scale // 10**9} GB of memory"


def _serve_job(requests: IO[bytes], responses: IO[bytes]) -> None:
    function, arguments = pickle.load(requests)
    cpu_seconds, scale = pickle.load(requests)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    max_bytes = psutil.Process().memory_info().vms + MAX_MEMORY_BYTES * scale
    if soft_limit == resource.RLIM_INFINITY or max_bytes < soft_limit:
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, hard_limit))
    # SIGPROF has no handler, so the kernel ends this process even inside native code or with the parent gone.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds * scale)
    chunks: list[bytes] = []
    try:
        pickler = pickle.Pickler(_CountingWriter(chunks.append, MAX_RESULT_BYTES * scale))
        # Without the memo, a string that the result repeats counts each time, as it will when it is stored.
        pickler.fast = True
        pickler.dump(("returned", function(*arguments)))
    except StepError as error:
        chunks = [pickle.dumps(("failed", (error.type, error.message)))]
    except _ResultTooLarge:
        chunks = [pickle.dumps(("exceeded", f"{MAX_RESULT_BYTES * scale // 10**6} MB for its result"))]
    except MemoryError:
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))
        chunks = [pickle.dumps(("exceeded", _describe_memory_limit(scale)))]
    except Exception as error:
        message = truncate_for_message(f"{type(error).__name__}: {error}", MAX_DETAIL_LENGTH)
        chunks = [pickle.dumps(("failed", ("internal", message)))]
    signal.setitimer(signal.ITIMER_PROF, 0)
    resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))
    pickle.dump(sum(map(len, chunks)), responses)
    responses.writelines(chunks)
    responses.flush()


if __name__ == "__main__":
    # A service manager signals every process of a unit. Only the parent decides whether to stop a job.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError):
        while True:
            _serve_job(sys.stdin.buffer, sys.stdout.buffer)
