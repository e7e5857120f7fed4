# yaml-language-server: $schema=.perdure/cases.schema.json
- name: a question is answered
  inputs: {message: "When do you open?"}
  script:
    classify: {data: {kind: question}}
    reply: We open at nine.
  expect:
    path: [classify, route, reply]
    sent:
      reply: {system: {$contains: bookshop}, prompt: "When do you open?"}
    outputs: {reply: We open at nine.}

- name: a complaint goes to a person
  inputs: {message: My book arrived torn.}
  script:
    classify: {data: {kind: complaint}}
  approvals: {escalate: approve}
  expect:
    path: [classify, route, escalate]
    outputs: {reply: We are sorry. Here is a voucher.}

- name: there is a reply even when the model is down
  script:
    classify: {data: {kind: question}}
    reply: {fail: unavailable}
  expect:
    outputs: {reply: Thank you. A colleague will reply shortly.}
