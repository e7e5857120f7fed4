"""The chain of calls as a flow file, with default settings."""

import json
from pathlib import Path

from benchmarks.peers.job import MODEL, Job, build_prompt


def write_flow(job: Job) -> Path:
    model = {"model": f"lab/{MODEL}"}
    if not job.stream:
        model["stream"] = False
    texts = ["", *(f"{{{{ step{step}.text }}}}" for step in range(job.step_count))]
    nodes = {
        f"step{step}": {"type": "llm", "model": model, "prompt": build_prompt("{{ inputs.flow }}", step, texts[step])}
        for step in range(job.step_count)
    }
    flow = {
        "name": "chain",
        "inputs": {"flow": {"type": "integer"}},
        "providers": {"lab": {"protocol": "openai-chat", "base_url": job.base_url, "profile": "conservative"}},
        "nodes": nodes,
        "outputs": {"text": texts[-1]},
    }
    path = Path(job.directory, "chain.json")
    path.write_text(json.dumps(flow))
    return path
