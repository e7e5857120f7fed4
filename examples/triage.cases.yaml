# Run these with: perdure test examples/triage.yaml
- name: a billing ticket gets the refund reply
  inputs: {ticket: I was charged twice.}
  script:
    classify: {data: {topic: billing}}
    refund: We are sorry, and will look into the charge.
  expect:
    path: [classify, route, refund, case]
    sent:
      classify: {prompt: I was charged twice.}
    outputs: {reply: "We are sorry, and will look into the charge."}

- name: any other ticket goes to support
  inputs: {ticket: The app crashes.}
  script:
    classify: {data: {topic: technical}}
    support: Try reinstalling it.
  expect:
    path: [classify, route, support, case]
    outputs: {reply: Try reinstalling it.}

- name: a billing keyword overrides the model
  inputs: {ticket: My invoice is wrong.}
  script:
    classify: {data: {topic: technical}}
    refund: We are sorry.
  expect:
    path: [classify, route, refund, case]

- name: a response that does not match the schema is requested again
  script:
    classify:
      - data: {topic: money}
      - data: {topic: billing}
    refund: We are sorry.
  expect:
    outputs: {reply: We are sorry.}

- name: the customer still gets a reply when the model is down
  script:
    classify: {data: {topic: billing}}
    refund: {fail: unavailable}
  expect:
    nodes:
      refund: {error: {$contains: {type: unavailable, attempts: 4}}}
    outputs: {reply: A colleague from billing will reply shortly.}
