"""What the views print while steps wait for a provider."""

import time

import pytest

from perdure.cli.views.chat import ChatView
from perdure.cli.views.plain import PlainView
from perdure.cli.views.terminal import TerminalView
from perdure.records import Event

DELAYS_SECONDS = (1, 2, 4, 8, 16, 32, 60, 60, 60, 60)


def show_outage(view, paths):
    """Show the events of five minutes in which each step of `paths` fails at every attempt."""
    event_time = time.time()
    for delay_seconds in DELAYS_SECONDS:
        for path in paths:
            retry_data = {"type": "unavailable", "seconds": delay_seconds, "outage": True}
            for event_type, fields in (
                ("restart", {}),
                ("retry", {"text": "HTTP 503", "data": retry_data}),
                ("progress", {"text": "waiting for the provider", "data": {"outage": True}}),
            ):
                if event_type != "restart" or delay_seconds > 1:
                    view.show_event(Event(id=1, type=event_type, time=event_time, node=path, **fields))
        event_time += delay_seconds


@pytest.mark.parametrize("create_view", [PlainView, TerminalView, lambda: ChatView(())])
def test_outage_of_large_map_prints_one_line_per_delay(create_view, capsys):
    view = create_view()
    view.outage_hint = "the hint"
    show_outage(view, [f"each[{index}].say" for index in range(1000)])
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == len(DELAYS_SECONDS) + 1
    assert sum("the hint" in line for line in lines) == 1
    assert "in 60.0 s, with 999 other steps: HTTP 503" in lines[-1]


def test_retries_of_different_nodes_are_each_printed(capsys):
    show_outage(PlainView(), ["first", "second"])
    assert [line.partition(":")[0] for line in capsys.readouterr().err.splitlines()] == ["first", "second"] * 10
