- name: only the node with history sees the earlier turns
  inputs: {message: "Which day was that?"}
  history:
    - {role: user, content: The launch moves to Friday.}
    - {role: assistant, content: Noted.}
  script:
    respond: It was Friday.
    digest: {data: {summary: Friday}}
  expect:
    sent:
      respond:
        messages: {$contains: {role: user, content: The launch moves to Friday.}}
      digest:
        messages: [{role: user, content: "Summarize in a few words: It was Friday."}]
    outputs: {response: It was Friday., digest: {summary: Friday}}

- name: a digest that never matches its schema fails the run
  script:
    respond: The launch is on Friday.
    digest: {data: {title: Launch}}
  expect:
    error: {type: invalid_output, node: digest}
