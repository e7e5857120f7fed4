- name: an urgent billing message takes two paths, which are merged
  script:
    classify: {data: {topic: billing, flags: {urgent: true}}}
    billing: We will refund the second charge.
    answer: You will be refunded, and called within the hour.
  expect:
    path: [classify, route, billing, urgent, gather, answer]
    sent:
      answer:
        prompt: {$contains: within the hour}
        messages: {$contains: {role: assistant, content: We will refund the second charge.}}
    outputs: {reply: "You will be refunded, and called within the hour."}

- name: a shortcut overrides the model's routing
  inputs: {shortcut: {topic: technical}}
  script:
    classify: {data: {topic: billing, flags: {urgent: false}}}
    technical: Please log in again.
    answer: Logging in again should mend it.
  expect:
    path: [classify, route, technical, gather, answer]

- name: a message that matches no case gets a request for details
  inputs: {message: Hello?}
  script:
    classify: {data: {topic: other, flags: {urgent: false}}}
    answer: What can we help you with?
  expect:
    path: [classify, route, unrouted, gather, answer]
    sent:
      answer: {prompt: {$contains: "more detail about this message: Hello?"}}
