"""The `down` command."""

from perdure.cli.output import print_message
from perdure_flow.errors import Conflict
lazy from perdure_flow.data_directories import get_data_directory
lazy from perdure_worker.embedded import temporal_server
lazy from perdure_worker.host_lock import is_host_alive
lazy from perdure_worker.local_model import ollama_server


def stop_daemons() -> None:
    """Stop the embedded Temporal server and the local model."""
    home = get_data_directory()
    if temporal_server.find_running(home):
        live_host_count = sum(is_host_alive(home, lock_file.name) for lock_file in home.glob("hosts/*"))
        if live_host_count:
            raise Conflict(f"{live_host_count} other Perdure process(es) would restart the server; stop them first")
    stopped_names = []
    if temporal_server.stop_server(home):
        stopped_names.append("Temporal")
    if ollama_server.stop_server(home):
        stopped_names.append("the local model")
    print_message(f"Stopped {' and '.join(stopped_names)}." if stopped_names else "Nothing was running.")


command = stop_daemons
