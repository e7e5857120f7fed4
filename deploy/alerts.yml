# Prometheus alerting rules for `perdure serve`, scraped as the job `perdure`. See docs/service.md.
groups:
  - name: perdure
    rules:
      - alert: PerdureDown
        expr: up{job="perdure"} == 0
        for: 2m
      - alert: PerdureNotReady
        expr: perdure_ready == 0
        for: 2m
      - alert: PerdureRunFailed
        expr: increase(perdure_runs_finished_total{status="failed"}[15m]) > 0
      - alert: PerdureRunStopped
        expr: perdure_runs{status=~"paused|interrupted"} > 0
        for: 15m
      - alert: PerdureRequestUnanswered
        expr: perdure_oldest_request_age_seconds > 3 * 86400
      - alert: PerdureScheduleStopped
        expr: perdure_schedules{status=~"blocked|overdue"} == 1
        for: 1h
      - alert: PerdureFlowInvalid
        expr: perdure_flow_invalid == 1
        for: 10m
      - alert: PerdureNotificationsDelayed
        expr: perdure_oldest_notification_age_seconds > 900
      - alert: PerdureWebhooksRefused
        expr: sum by (status) (increase(perdure_http_requests_total{route=~"/hooks/.*", status=~"401|413|429|5.."}[15m])) > 10
      - alert: PerdureSpendHigh
        expr: sum(increase(perdure_model_cost_microdollars_total[1h])) > 10e6
