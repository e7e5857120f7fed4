"""The `graph` command."""

from perdure.cli import options, output
lazy from perdure.graph import build_graph, render_mermaid
lazy from perdure_flow.compiler.compiler import compile_flow


def print_graph(flow: options.FlowFile, as_json: options.Json = False) -> None:
    """Print a flow as a Mermaid flowchart."""
    graph = build_graph(compile_flow(flow))
    output.write_text(output.format_json(graph) if as_json else render_mermaid(graph))


command = print_graph
