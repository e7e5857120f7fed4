# The Tencent ADP pattern: input variables, an intermediate message, JSON output variables, and all three ways of
# handling an exception, in a flow that normalises a hospital's name before registering a patient.
#   perdure run examples/tencent-adp.yaml -i hospital=Tiantan
name: tencent-adp
inputs:
  hospital: {type: string, default: Tiantan}
  referral: {type: array, items: {type: file}, default: [], description: "Images, audio or video, if the model accepts them"}
models:
  precise: {model: local/HuggingFaceTB/SmolLM2-360M-Instruct, temperature: 0, top_p: 0.6, max_tokens: 300}
nodes:
  normalise:
    type: llm
    model: precise
    vars:
      spoken: "{{ inputs.hospital }}"
      city: Beijing
    system: You complete the names of hospitals in {{ city }}.
    prompt: "Give the full name of this hospital: {{ spoken }}"
    attachments: "{{ inputs.referral }}"
    progress: Looking up {{ inputs.hospital }}...
    schema:
      type: object
      properties:
        name: {enum: [Beijing Tiantan Hospital, Beijing Anzhen Hospital, Beijing Xuanwu Hospital, unknown]}
      required: [name]
    timeout: 300
    retries: 3
    retry_interval: 1
    on_error: {run: hand_over}
  hand_over:
    description: The exception flow.
    type: set
    value: "A colleague will register you at {{ inputs.hospital }} ({{ normalise.error.type }})."
  register:
    description: A placeholder for a booking service. With no `on_error`, a failure here interrupts the flow.
    type: set
    value: "{{ inputs.hospital if normalise.data.name == 'unknown' else normalise.data.name }}"
  confirm:
    type: llm
    model: precise
    system: You are a friendly receptionist. Answer in one sentence.
    prompt: "Tell the patient that they are registered at {{ register.value }}."
    format: markdown
    retries: 1
    on_error: {output: {text: "You are registered at {{ register.value }}."}}
outputs:
  hospital: "{{ register.value }}"
  reply: "{{ confirm.text or hand_over.value }}"
  thought: "{{ normalise.thought }}"
  error: "{{ normalise.error or confirm.error }}"
