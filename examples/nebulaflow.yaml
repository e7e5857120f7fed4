# The NebulaFlow pattern: a command's output is passed to an agent by position, the agent edits files with the
# built-in tools, and a command and a condition verify the result. Each edit requires your approval.
# It needs a model that can call tools:
#   perdure run examples/nebulaflow.yaml --model openai/gpt-6.2-sol
name: nebulaflow
workspace: nebulaflow-project
inputs:
  sentences: {type: integer, default: 2}
  screenshots: {type: array, items: {type: file}, default: []}
models:
  agent: {reasoning_effort: medium}
nodes:
  before:
    type: shell
    script: sh greet.sh Ada 2>&1
    cwd: nebulaflow-project
  length: {type: set, value: "{{ inputs.sentences }}"}
  agent:
    type: llm
    after: [before, length]
    model: agent
    system: You are a careful programmer. Read a file before you edit it.
    prompt: |
      `sh greet.sh Ada` should print "Hello, Ada!" but prints: ${1}
      Mend the script, then explain the change in ${2} sentences.
    attachments: "{{ inputs.screenshots }}"
    tools: [builtin]
    disabled_tools: [bash]
    timeout: 300
    history: use
  afterwards:
    type: shell
    after: agent
    script: sh greet.sh Ada 2>&1
    cwd: nebulaflow-project
  verdict:
    type: branch
    source: "{{ afterwards.text }}"
    cases:
      mended: {op: equals, value: "Hello, Ada!"}
outputs:
  mended: "{{ verdict.mended }}"
  explanation: "{{ agent.text }}"
