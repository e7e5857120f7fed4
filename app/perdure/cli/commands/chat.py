"""The `chat` command."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from perdure.cli import options
from perdure.cli.event_loop import run_with_client
from perdure.cli.exit_codes import ExitCode
from perdure.cli.output import print_message
from perdure.cli.terminal_input import has_terminal
from perdure_flow.errors import UsageError
lazy from perdure.cli.chat_session import ChatSession
lazy from perdure.client.facade import AsyncClient
lazy from perdure.executions.ids import generate_id, validate_id
lazy from perdure.executions.inputs import validate_inputs
lazy from perdure_flow.compiler.compiler import compile_flow
lazy from perdure_flow.conversation.chat_interface import get_chat_interface


@options.expand_option_groups
def chat_with_flow(
    flow: options.FlowFile,
    *,
    input_options: options.InputOptionGroup,
    thread: Annotated[str | None, Option(metavar="ID", help="The conversation to continue or start.")] = None,
    start_options: options.StartOptionGroup,
    queue: options.Queue = None,
    as_json: Annotated[bool, Option("--json", help="Print each turn's run record as a line of JSON.")] = False,
) -> None:
    """Chat with a flow. Each message is a run, and the other inputs are set once.

    Ctrl-C cancels a reply, and Ctrl-D exits. When stdin is a pipe, each line is a message.
    """
    validate_id("thread id", thread)
    compiled_flow = compile_flow(flow, model=start_options.model)
    definition = compiled_flow.program.flow
    interface = get_chat_interface(compiled_flow)
    inputs = input_options.read_inputs(definition.inputs)
    if interface.message in inputs.values:
        advice = "for a single turn, use `perdure run --thread ID`"
        raise UsageError(f"the input {interface.message} receives the messages that you type; {advice}")
    thread_id = thread or generate_id()
    is_interactive = has_terminal()

    async def validate_setup(client: AsyncClient) -> None:
        """Report a missing input or API key before the user has typed a message."""
        schemas = {**definition.inputs, interface.message: {"default": None}}
        with inputs.locate_errors():
            await validate_inputs(definition.model_copy(update={"inputs": schemas}), inputs.values, Path.cwd())
        components = await client.get_components()
        await components.placement.select_placement(compiled_flow, priced=start_options.max_cost is not None)

    async def run_session(client: AsyncClient) -> ExitCode:
        async def start_turn(message: str) -> str:
            return await client.start_chat(definition, message, inputs.values, thread=thread_id, **vars(start_options))

        await validate_setup(client)
        session = ChatSession(client, interface, thread_id, is_interactive=is_interactive, as_json=as_json)
        exit_code = await session.run(start_turn)
        if is_interactive and session.turn_count:
            print_message(f"To continue: perdure chat {shlex.quote(str(flow))} --thread {thread_id}", "dim")
        return exit_code

    sys.exit(run_with_client(run_session, queue=queue))


command = chat_with_flow
