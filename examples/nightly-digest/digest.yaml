# Each night, summarise the feedback that is new since the last completed run.
#
#   perdure serve examples/nightly-digest
#   perdure schedules trigger digest/nightly     # in a second terminal; append to feedback.jsonl and repeat
name: digest
triggers:
  nightly: {cron: "0 2 * * *", timezone: Europe/Berlin, max_tokens: 50000}
models:
  # Needs no key: the first run downloads 720 MB.
  small: {model: local/HuggingFaceTB/SmolLM2-360M-Instruct, max_tokens: 300, extra_body: {temperature: 0}}
nodes:
  new:
    type: python
    call: feedback:read_new_entries
    idempotent: true
    # A failed night does not advance the cursor, so the next one covers its entries too.
    args: {after_id: "{{ run.previous.last_id | default(0) }}"}
  summary:
    type: llm
    when: new.value.entries
    model: small
    system: Summarise this customer feedback in two sentences.
    prompt: |
      {% for entry in new.value.entries %}- {{ entry.text }}
      {% endfor %}
outputs:
  digest: "{{ summary.text | default('Nothing new.') }}"
  entry_count: "{{ new.value.entries | length }}"
  last_id: "{{ new.value.last_id }}"
