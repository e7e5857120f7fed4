"""The digest's source: a file with one JSON object per line, whose ids increase."""

import json
from pathlib import Path

FEEDBACK_FILE = Path(__file__).with_name("feedback.jsonl")


def read_new_entries(after_id: int) -> dict[str, object]:
    lines = FEEDBACK_FILE.read_text(encoding="utf-8").splitlines()
    entries = [entry for entry in map(json.loads, filter(str.strip, lines)) if entry["id"] > after_id]
    return {"entries": entries, "last_id": max((entry["id"] for entry in entries), default=after_id)}
