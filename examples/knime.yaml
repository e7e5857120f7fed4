# The KNIME pattern: the inputs are a conversation table and a table of tool definitions. The flow routes each tool
# call, appends its result and loops. The output is the extended conversation table.
# It needs a model that can call tools:
#   perdure run examples/knime.yaml --model openai/gpt-6.2-sol
name: knime
inputs:
  message: {type: string, default: "What is 1234 + 4321?", description: Leave it empty to answer the table's last row}
  conversation:
    type: array
    default:
      - {Role: human, Message: Please use your tool for all sums.}
      - {Role: ai, Message: I will.}
  tools:
    type: array
    default:
      - title: number_adder
        type: object
        description: Gives the sum of two whole numbers.
        properties:
          a: {title: A, type: integer, description: One number}
          b: {title: B, type: integer, description: The other number}
        required: [a, b]
nodes:
  columns:
    type: set
    value: {role: Role, message: Message, tool_name: Tool name, tool_call_id: Tool call ID, arguments: Tool call arguments}
  chat:
    type: loop
    state:
      context: "{{ inputs.conversation | from_table(**columns.value) }}"
    until: not prompter.tool_calls
    max: 10
    nodes:
      prompter:
        type: llm
        context: "{{ state.context }}"
        prompt: "{{ inputs.message if index == 0 else '' }}"
        tools: "{{ inputs.tools }}"
        tool_mode: manual
      calls:
        type: map
        over: "{{ prompter.tool_calls }}"
        nodes:
          route:
            type: branch
            source: "{{ item }}"
            cases:
              add: {field: name, op: equals, value: number_adder}
          add: {type: set, when: route.add, value: "{{ item.arguments.a + item.arguments.b }}"}
        outputs:
          role: tool
          content: "{{ add.value if route.add else 'This flow has no route for that tool.' }}"
          tool_name: "{{ item.name }}"
          tool_call_id: "{{ item.id }}"
    outputs:
      context: "{{ prompter.context + calls.results }}"
      answer: "{{ prompter.text }}"
outputs:
  answer: "{{ chat.state.answer }}"
  conversation: "{{ chat.state.context | to_table(**columns.value) }}"
