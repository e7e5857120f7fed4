- name: the agent fixes the script after its edit is approved
  script:
    before: Helo, Ada!
    agent:
      - tool_calls: [{name: read, arguments: {path: greet.sh}}]
      - tool_calls: [{name: edit, arguments: {path: greet.sh, old: Helo, new: Hello}}]
      - A letter was missing. I added it.
    agent.read: echo "Helo, $1!"
    agent.edit: Edited greet.sh.
    afterwards: Hello, Ada!
  approvals: {agent.edit: approve}
  expect:
    sent:
      agent: {prompt: {$contains: ["but prints: Helo, Ada!", in 2 sentences]}, tools: {$not: {$contains: bash}}}
    outputs: {mended: true}

- name: a rejected edit is never applied
  script:
    before: Helo, Ada!
    agent:
      - tool_calls: [{name: write, arguments: {path: greet.sh, content: echo Hello}}]
      - You refused the change.
    afterwards: Helo, Ada!
  approvals: {agent.write: reject}
  expect:
    sent: {agent.write: []}
    outputs: {mended: false, explanation: You refused the change.}
