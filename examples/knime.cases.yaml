- name: a tool call is routed, and its result is appended to the table
  script:
    chat.prompter:
      - tool_calls: [{name: number_adder, arguments: {a: 1234, b: 4321}}]
      - It is 5555.
  expect:
    nodes:
      chat: {count: 2}
      chat.calls.add: {value: 5555}
    outputs:
      answer: It is 5555.
      conversation: {$contains: {$contains: {Role: tool, Message: "5555"}}}

- name: a tool with no route gets an error message as its result
  inputs:
    tools: [{title: weather, type: object, description: Gives the weather., properties: {}}]
  script:
    chat.prompter:
      - tool_calls: [{name: weather}]
      - I cannot tell.
  expect:
    skipped: [chat.calls.add]
    sent:
      chat.prompter:
        messages: {$contains: {$contains: {content: This flow has no route for that tool.}}}
