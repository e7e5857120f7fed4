# yaml-language-server: $schema=.perdure/flow.schema.json
name: starter
description: Answers a customer's question, and passes a complaint to a person.

inputs:
  message: {type: string, default: "What are your opening hours?"}

models:
  # Needs no key, and is downloaded on first use. For better answers replace the line with
  # `main: openai/gpt-6.2-sol`, and put the key in a file called .env beside this one: OPENAI_API_KEY=...
  main: {model: local/HuggingFaceTB/SmolLM2-360M-Instruct, temperature: 0}

nodes:
  classify:
    type: llm
    model: main
    prompt: |
      Message: {{ inputs.message }}

      Is this message a question or a complaint?
    schema:
      type: object
      properties:
        kind: {enum: [question, complaint]}
      required: [kind]

  route:
    type: branch
    source: "{{ classify.data }}"
    cases:
      complaint: {field: kind, op: equals, value: complaint}

  reply:
    type: llm
    when: route.otherwise
    model: main
    system: {file: prompts/reply.md}
    prompt: "{{ inputs.message }}"
    on_error: {output: {text: Thank you. A colleague will reply shortly.}}

  escalate:
    type: approval
    when: route.complaint
    message: "Offer a voucher for this complaint? {{ inputs.message }}"
    on_reject: continue

outputs:
  reply: "{{ reply.text or ('We are sorry. Here is a voucher.' if escalate.approved else 'We are sorry.') }}"
