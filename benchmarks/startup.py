"""Times each command from process start to exit, with the embedded server already running.

python benchmarks/startup.py
"""

from harness import (
    LLM_NODE,
    ROOT,
    parse_round_count,
    print_durations,
    start_model_process,
    time_command,
    use_temporary_home,
    write_flow,
)

TRIAGE = ROOT / "examples/triage.yaml"


def main() -> None:
    round_count = parse_round_count(__doc__)
    with use_temporary_home() as directory, start_model_process() as url:
        flow = write_flow(directory, url, {"reply": LLM_NODE})
        print_durations(
            "first run, which creates the server and the store", [time_command("run", flow, "--id", "first")]
        )
        commands = {
            "--help": (["--help"], None),
            "check examples/triage.yaml": (["check", TRIAGE], 0.5),
            "graph examples/triage.yaml": (["graph", TRIAGE], None),
            "schema": (["schema"], None),
            "runs": (["runs"], None),
            "show": (["show", "first"], None),
            "threads": (["threads"], None),
            "run of one model call": (["run", flow], 1.5),
            "rerun of that call": (["rerun", "first", "--from", "reply"], None),
            "test examples/triage.yaml": (["test", TRIAGE], None),
        }
        for title, (arguments, goal_seconds) in commands.items():
            print_durations(title, [time_command(*arguments) for _ in range(round_count)], goal_seconds)


if __name__ == "__main__":
    main()
