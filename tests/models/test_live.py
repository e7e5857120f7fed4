"""The three protocols that Ollama serves, against a real model."""

import pytest

import perdure

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("protocol", ["openai-chat", "openai-responses", "anthropic"])
def test_protocol_against_real_model(client, protocol):
    def build_node(prompt, max_tokens=12, stream=True, **fields):
        config = {"model": f"ollama_server/{REPOSITORY}", "temperature": 0, "max_tokens": max_tokens, "stream": stream}
        return perdure.Llm(model=config, prompt=prompt, on_length="continue", on_error={"output": {}}, **fields)

    nodes = {
        "streamed": build_node("What is the capital of France?"),
        "not_streamed": build_node("What is the capital of France?", stream=False),
        "truncated": build_node("Write a long story.", max_tokens=3),
        "long": build_node("word " * 9000),
    }
    # Ollama's Messages endpoint ignores schemas, and this model is too small to follow one unaided.
    if protocol != "anthropic":
        nodes["typed"] = build_node("Name a colour.", max_tokens=40, schema={"enum": ["teal"]})
    record = client.run(
        perdure.Flow(name="live", providers={"ollama_server": {"use": "local", "protocol": protocol}}, nodes=nodes)
    )
    outputs = {name: node.output for name, node in record.nodes.items()}
    assert "Paris" in outputs["streamed"]["text"]
    assert "Paris" in outputs["not_streamed"]["text"]
    assert (outputs["truncated"]["finish_reason"], outputs["truncated"]["usage"]["completion_tokens"]) == ("length", 3)
    assert outputs["long"]["error"]["type"] == "context_length"
    assert protocol == "anthropic" or outputs["typed"]["data"] == "teal"
    assert record.usage.cost == 0
