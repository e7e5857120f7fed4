# The ChengOS pattern: one config for every call, a branch on a structured response, and a merge of the paths that ran.
#   perdure run examples/chengos.yaml
#   perdure run examples/chengos.yaml -i 'shortcut={"topic": "technical"}' --thread ada
name: chengos
inputs:
  message: {type: string, default: "I was charged twice for my subscription. Please fix this today."}
  shortcut: {type: object, default: {}, description: Fields that override the model's routing}
models:
  shared: {model: local/HuggingFaceTB/SmolLM2-360M-Instruct, temperature: 0, max_tokens: 400, timeout: 120}
nodes:
  classify:
    type: llm
    model: shared
    system: Give the topic of the customer's message, and say whether it is urgent.
    prompt: "{{ inputs.message }}"
    schema_from: route
  route:
    type: branch
    source: "{{ classify.text }}"
    override: "{{ inputs.shortcut }}"
    strict: false
    cases:
      billing: {field: topic, op: equals, value: billing}
      technical: {field: topic, op: equals, value: technical}
      urgent: {field: flags.urgent}
  billing:
    type: llm
    when: route.billing
    model: "{{ classify.config }}"
    system: You work in billing. Answer in one sentence.
    prompt: "{{ inputs.message }}"
    on_length: continue
  technical:
    type: llm
    when: route.technical
    model: shared
    system: You work in technical support. Answer in one sentence.
    prompt: "{{ inputs.message }}"
    on_length: continue
  urgent: {type: set, when: route.urgent, value: Say that a colleague will call within the hour.}
  unrouted: {type: set, when: route.otherwise, value: "Ask for more detail about this message: {{ inputs.message }}"}
  gather:
    type: merge
    contexts: ["{{ billing.context }}", "{{ technical.context }}"]
    intents: ["{{ urgent.value }}", "{{ unrouted.value }}", "Write the final reply to the customer, in two sentences."]
    data: {classification: "{{ classify.data }}", reason: "{{ route.reason }}"}
    system: You are a polite support agent.
    session_id: "{{ run.id }}"
  answer:
    type: llm
    model: shared
    context: "{{ gather.context }}"
    history: use
    on_length: continue
outputs:
  reply: "{{ answer.text }}"
  routing: "{{ gather.data }}"
  tokens: "{{ answer.usage.total_tokens }}"
