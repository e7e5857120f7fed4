# Order a translation, wait up to three weeks for the vendor's callback, and send reminders meanwhile.
#
#   python examples/vendor-job/vendor.py         # a mock vendor, which also prints the notifications
#   perdure serve examples/vendor-job            # in a second terminal
#   PERDURE_PUBLIC_URL=http://127.0.0.1:8700 perdure run examples/vendor-job/translate.yaml -i reminder_interval=5
name: translate
inputs:
  text: {type: string, default: Your order has shipped.}
  vendor_url: {type: string, default: "http://127.0.0.1:8790"}
  reminder_interval: {type: number, default: 86400}
notifications:
  # A real receiver's URL is a secret, so write it as {env: ALERT_URL}.
  - {events: [reminder, completed, failed], url: "http://127.0.0.1:8790/notifications"}
nodes:
  order:
    type: http
    method: POST
    url: "{{ inputs.vendor_url }}/jobs"
    json: {text: "{{ inputs.text }}", callback: "{{ run.callback_urls.delivery }}"}
  delivery:
    type: wait
    after: [order]
    schema:
      type: object
      properties: {translation: {type: string}}
      required: [translation]
    timeout: 1814400
    on_timeout: continue
    reminder_interval: "{{ inputs.reminder_interval }}"
  withdraw:
    type: http
    when: delivery.timed_out
    method: DELETE
    url: "{{ inputs.vendor_url }}/jobs/{{ order.data.id }}"
outputs:
  translation: "{{ delivery.data.translation }}"
  timed_out: "{{ delivery.timed_out }}"
