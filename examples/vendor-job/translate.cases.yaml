# Run these with: perdure test examples/vendor-job/translate.yaml
- name: the vendor gets a callback URL, and its event completes the run
  script:
    order: {output: {data: {id: job1}}}
  events:
    delivery: {data: {translation: Ihre Bestellung wurde versandt.}}
  expect:
    path: [order, delivery]
    sent:
      order: {json: {$contains: {callback: {$matches: /callbacks/}}}}
    outputs: {translation: Ihre Bestellung wurde versandt., timed_out: false}

- name: an order with no callback by the deadline is withdrawn
  script:
    order: {output: {data: {id: job1}}}
    withdraw: {output: {status: 204}}
  events:
    delivery: timeout
  expect:
    path: [order, delivery, withdraw]
    sent:
      withdraw: {method: DELETE, url: "http://127.0.0.1:8790/jobs/job1"}
    outputs: {translation: null, timed_out: true}
