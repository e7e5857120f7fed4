# Run these with: perdure test examples/nightly-digest/digest.yaml
- name: the first night reads from the start
  script:
    new: {output: {value: {entries: [{id: 1, text: Exports are slow.}], last_id: 1}}}
    summary: Customers report slow exports.
  expect:
    sent:
      new: {args: {after_id: 0}}
      summary: {prompt: {$contains: Exports are slow.}}
    outputs: {digest: Customers report slow exports., entry_count: 1, last_id: 1}

- name: a later night continues from the last completed run
  run: {previous: {last_id: 7}}
  script:
    new: {output: {value: {entries: [{id: 8, text: Search is fast.}], last_id: 8}}}
    summary: Search pleases customers.
  expect:
    sent:
      new: {args: {after_id: 7}}
    outputs: {last_id: 8}

- name: a night with nothing new calls no model and keeps the cursor
  run: {previous: {last_id: 8}}
  script:
    new: {output: {value: {entries: [], last_id: 8}}}
  expect:
    path: [new]
    outputs: {digest: Nothing new., entry_count: 0, last_id: 8}
