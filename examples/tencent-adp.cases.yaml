- name: a short name is completed and registered
  inputs: {hospital: Tiantan}
  script:
    normalise: {data: {name: Beijing Tiantan Hospital}, thought: Only one hospital has that name.}
    confirm: You are registered.
  expect:
    path: [normalise, register, confirm]
    sent:
      normalise: {system: You complete the names of hospitals in Beijing., top_p: 0.6}
    outputs: {hospital: Beijing Tiantan Hospital, thought: Only one hospital has that name., error: null}

- name: after its retries, a timeout takes the exception flow
  script:
    normalise: {fail: timeout}
  expect:
    path: [normalise, hand_over]
    outputs:
      reply: A colleague will register you at Tiantan (timeout).
      error: {$contains: {attempts: 4}}

- name: a failed confirmation returns the fallback text
  script:
    normalise: {data: {name: unknown}}
    confirm: {fail: rate_limit}
  expect:
    outputs: {reply: You are registered at Tiantan.}

- name: a failed registration interrupts the flow
  script:
    normalise: {data: {name: Beijing Tiantan Hospital}}
    register: {fail: http}
  expect:
    error: {node: register}
    skipped: [confirm]
