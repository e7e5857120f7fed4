# Classify a support ticket, draft a matching reply, and merge the two conversations.
#
#   perdure run examples/triage.yaml
#   perdure run examples/triage.yaml -i ticket="The app crashes when I log in." --model openai/gpt-6.2-sol
name: triage
inputs:
  ticket:
    type: string
    default: I was charged twice for my subscription this month. Can I have a refund?
models:
  # Needs no key: the first run downloads 720 MB. --model drops extra_body, which suits models that take no temperature.
  small: {model: local/HuggingFaceTB/SmolLM2-360M-Instruct, extra_body: {temperature: 0}}
nodes:
  classify:
    type: llm
    model: small
    progress: Reading the ticket
    system: >-
      Classify support tickets. Charges, prices, invoices and refunds are billing.
      Errors, crashes and anything that does not work are technical.
    context:
      - {role: user, content: "Why is my bill higher this month?"}
      - {role: assistant, content: '{"topic": "billing"}'}
      - {role: user, content: The search page shows an error.}
      - {role: assistant, content: '{"topic": "technical"}'}
      - {role: user, content: A payment was taken from my card by mistake.}
      - {role: assistant, content: '{"topic": "billing"}'}
      - {role: user, content: I cannot open my files.}
      - {role: assistant, content: '{"topic": "technical"}'}
    prompt: "{{ inputs.ticket }}"
    schema:
      type: object
      properties:
        topic: {enum: [billing, technical]}
      required: [topic]
  route:
    type: branch
    source: {topic: "{{ classify.data.topic }}", ticket: "{{ inputs.ticket }}"}
    cases:
      billing: {field: topic, op: equals, value: billing}
      # A model this small misses some billing tickets, so a keyword rule is the fallback.
      keyword: {field: ticket, op: matches, value: '(?i)\b(bill|charge|invoice|money|paid|pay|price|receipt|refund)'}
  refund:
    type: llm
    when: route.billing or route.keyword
    model: small
    system: You work in a billing team. Apologise, and say that you will look into the charge. Write two sentences.
    prompt: "{{ inputs.ticket }}"
    on_error: {output: {text: A colleague from billing will reply shortly.}}
  support:
    type: llm
    when: route.otherwise
    model: small
    system: You work in technical support. Suggest one thing to try. Write two sentences.
    prompt: "{{ inputs.ticket }}"
    on_error: {output: {text: A colleague from support will reply shortly.}}
  case:
    type: merge
    contexts: ["{{ classify.context }}", "{{ refund.context }}", "{{ support.context }}"]
outputs:
  reply: "{{ refund.text or support.text }}"
