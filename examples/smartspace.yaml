# The SmartSpace pattern: a model config with a pre-prompt, a message with content items, thread history,
# and a response that is text or fits a schema.
#   perdure run examples/smartspace.yaml --thread ada
#   perdure run examples/smartspace.yaml --thread ada -i message="Which day was that?"
name: smartspace
inputs:
  message: {type: string, default: "Summarize this: the launch moves to Friday because the tests are late."}
  documents: {type: array, items: {type: file}, default: []}
models:
  assistant: {model: local/HuggingFaceTB/SmolLM2-360M-Instruct, temperature: 0, max_tokens: 400}
nodes:
  respond:
    type: llm
    model: assistant
    system: You are a concise assistant. Answer in one sentence.
    prompt: "{{ inputs.message }}"
    attachments: "{{ inputs.documents }}"
    history: use
    on_length: continue
  digest:
    description: With no `history`, this node sees only its own prompt.
    type: llm
    model: assistant
    prompt: "Summarize in a few words: {{ respond.text }}"
    schema:
      type: object
      properties:
        summary: {type: string, maxLength: 200}
      required: [summary]
outputs:
  response: "{{ respond.text }}"
  digest: "{{ digest.data }}"
