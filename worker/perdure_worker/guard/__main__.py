"""Fork the guard, then replace this process with the daemon whose command is in the arguments."""

import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial

from perdure_worker.guard import CONFIG_VARIABLE, seccomp, sockets
from perdure_worker.guard.connection_filter import ConnectionFilter
from perdure_worker.guard.proxy import AuthenticatingProxy

# The proxy never shuts down, so it need not wake up to check.
_SHUTDOWN_POLL_SECONDS = 3600


def main() -> None:
    config = json.loads(os.environ[CONFIG_VARIABLE])
    try:
        seccomp.check_platform_support()
        sockets.check_lookup_support()
        listener = seccomp.install_filter()
    except OSError as error:
        print(f"Connections cannot be filtered: {error}", flush=True)
        listener = None
    proxy = AuthenticatingProxy(
        config["proxy_port"], config["upstream_port"], config["token"], checks_account=listener is not None
    )
    # Only the daemon keeps the write end, so a read returns when the daemon exits.
    read_end, write_end = os.pipe()
    if os.fork():
        os.set_inheritable(write_end, True)
        # Go would listen with Multipath TCP, whose sockets the kernel's TCP tables do not identify.
        os.execve(sys.argv[1], sys.argv[1:], {**config["environment"], "GODEBUG": "multipathtcp=0"})
    os.close(write_end)
    serve_proxy = partial(proxy.serve_forever, poll_interval=_SHUTDOWN_POLL_SECONDS)
    threading.Thread(target=_run_then_exit, args=[serve_proxy]).start()
    if listener is not None:
        connection_filter = ConnectionFilter(listener, config["owner_ports"])
        threading.Thread(target=_run_then_exit, args=[connection_filter.serve_forever]).start()
    _run_then_exit(partial(os.read, read_end, 1))


def _run_then_exit(function: Callable[[], object]) -> None:
    """Call `function`, then exit the process, so that the end of any thread is noticed and the daemon is restarted."""
    try:
        function()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
