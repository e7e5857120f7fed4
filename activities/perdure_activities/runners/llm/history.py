"""Reading and extending the thread history of a model node's run."""

from perdure_activities.runtime.step import Step
from perdure_flow.conversation.messages import Message
from perdure_flow.conversation.turns import extract_exchange, prepend_history
from perdure_flow.nodes import Llm


async def prepend_thread_history(node: Llm, step: Step, context: list[Message]) -> list[Message]:
    """Return a copy of `context`, preceded by the thread's earlier turns if the node uses them."""
    if node.history != "use" or step.run.thread is None:
        return list(context)
    exchanges = await step.store.threads.list_committed_exchanges(step.run.thread, before_run=step.run.id)
    turns = await step.store.threads.load_turns(exchanges)
    return prepend_history([message for turn in turns for message in turn.messages], context)


def apply_window(node: Llm, messages: list[Message]) -> list[Message]:
    """Return the part of a conversation that is sent to the model."""
    return node.window.apply(messages) if node.window else messages


def stage_exchange(node: Llm, step: Step, context: list[Message], start_index: int) -> None:
    """Add the write that saves the node's messages, which begin at `start_index`, to the run's thread."""
    if node.history != "none" and step.run.thread is not None:
        exchange = step.packer.pack({"rank": step.input.seq, "messages": extract_exchange(context, start_index)})
        step.writes.append(step.store.threads.build_exchange_write(step.run.thread, step.run.id, step.path, exchange))
