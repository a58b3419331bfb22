# `promtool test rules` for the group viplane-traffic. rules.yaml is files/alerts.yaml.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: steady drops page, but one stray packet in four minutes or one burst does not
    interval: 1m
    input_series:
      - series: viplane_drops_total{job="viplane", instance="a:1", node="a", reason="no_route"}
        values: 0+60x39
      - series: viplane_drops_total{job="viplane", instance="stray:1", node="stray", reason="no_route"}
        values: 0x3 1x3 2x3 3x3 4x3 5x3 6x3 7x3 8x3 9x3
      - series: viplane_drops_total{job="viplane", instance="burst:1", node="burst", reason="flow_table_full"}
        values: 0x4 5000x34
    promql_expr_test:
      - eval_time: 9m
        expr: &firing count by (alertname, severity, node) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 15m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="ViplaneRefusingConnections", severity="critical", node="a"}', value: 1}
      - eval_time: 39m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="ViplaneRefusingConnections", severity="critical", node="a"}', value: 1}

  - name: a failing Service is named once for the whole cluster, with the likely cause
    interval: 1m
    input_series:
      - series: viplane_service_failures_total{job="viplane", instance="a:1", node="a", namespace="shop", service="web", reason="refused"}
        values: 0+4x20
      - series: viplane_service_failures_total{job="viplane", instance="b:1", node="b", namespace="shop", service="web", reason="refused"}
        values: 0+4x20
      - series: viplane_service_failures_total{job="viplane", instance="a:1", node="a", namespace="shop", service="db", reason="unanswered"}
        values: 0+60x20
      - series: viplane_service_failures_total{job="viplane", instance="a:1", node="a", namespace="shop", service="typo", reason="no_endpoints"}
        values: 0+1x20
      - series: viplane_service_failures_total{job="viplane", instance="a:1", node="a", namespace="shop", service="rare", reason="refused"}
        values: 0+1x20
      - series: viplane_service_failures_total{job="viplane", instance="a:1", node="a", namespace="shop", service="recovered", reason="refused"}
        values: 500x20
    promql_expr_test:
      - eval_time: 9m
        expr: *firing
        exp_samples: []
    alert_rule_test:
      - eval_time: 20m
        alertname: ViplaneServiceFailing
        exp_alerts:
          - exp_labels: {job: viplane, severity: warning, namespace: shop, service: web, reason: refused}
            exp_annotations:
              summary: "Connections to the Service shop/web fail: refused."
              description: >-
                Backends refuse the connections. Check that the pods listen on the Service's targetPort.
                `lbctl explain` on a client's node gives the details.
          - exp_labels: {job: viplane, severity: warning, namespace: shop, service: db, reason: unanswered}
            exp_annotations:
              summary: "Connections to the Service shop/db fail: unanswered."
              description: >-
                Backends do not answer. Check NetworkPolicies, firewalls and the backends' nodes.
                `lbctl explain` on a client's node gives the details.
          - exp_labels: {job: viplane, severity: warning, namespace: shop, service: typo, reason: no_endpoints}
            exp_annotations:
              summary: "Connections to the Service shop/typo fail: no_endpoints."
              description: >-
                The Service has no ready endpoint. Check its selector and the readiness of its pods.
                `lbctl explain` on a client's node gives the details.

  - name: an hour of no_endpoints drops fires even if no Service has a series
    interval: 1m
    input_series:
      - series: viplane_drops_total{job="viplane", instance="a:1", node="a", reason="no_endpoints"}
        values: 0+1x60
    promql_expr_test:
      - eval_time: 25m
        expr: *firing
        exp_samples: []
      - eval_time: 1h
        expr: *firing
        exp_samples:
          - {labels: '{alertname="ViplaneNoEndpoints", severity="warning"}', value: 1}

  - name: bursts of no_endpoints drops fire, but a single burst does not
    interval: 1m
    input_series:
      - series: viplane_service_failures_total{job="viplane", instance="a:1", node="a", namespace="shop", service="cron", reason="no_endpoints"}
        values: 0x9 100x9 200x9 300x9 400x9 500x9 600x9
      - series: viplane_service_failures_total{job="viplane", instance="a:1", node="a", namespace="shop", service="once", reason="no_endpoints"}
        values: 0x9 100x59
    promql_expr_test:
      - eval_time: 33m
        expr: &services count by (service) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 58m
        expr: *services
        exp_samples:
          - {labels: '{service="cron"}', value: 1}

  - name: only the alert that names the Service fires if it has one
    interval: 1m
    input_series:
      - series: viplane_drops_total{job="viplane", instance="a:1", node="a", reason="no_endpoints"}
        values: 0+1x60
      - series: viplane_service_failures_total{job="viplane", instance="a:1", node="a", namespace="shop", service="typo", reason="no_endpoints"}
        values: 0+1x60
    promql_expr_test:
      - eval_time: 1h
        expr: *firing
        exp_samples:
          - {labels: '{alertname="ViplaneServiceFailing", severity="warning"}', value: 1}

  - name: a dead backend fires although its gauge flaps or is never seen, but one ejection does not
    interval: 1m
    input_series:
      - series: viplane_backends_passed_over{job="viplane", instance="flapping:1", node="flapping"}
        values: 1 0 0 1 0 0 1 0 0 1 0 0 1 0 0 1 0 0 1 0 0
      - series: viplane_backends_passed_over{job="viplane", instance="unseen:1", node="unseen"}
        values: 0x20
      - series: viplane_events_total{job="viplane", instance="unseen:1", node="unseen", event="backend_passed_over"}
        values: 0+1x20
      - series: viplane_backends_passed_over{job="viplane", instance="once:1", node="once"}
        values: 1 0x19
      - series: viplane_events_total{job="viplane", instance="once:1", node="once", event="backend_passed_over"}
        values: 0 1x19
    promql_expr_test:
      - eval_time: 14m
        expr: *firing
        exp_samples: []
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="ViplaneBackendsPassedOver", severity="warning", node="flapping"}', value: 1}
          - {labels: '{alertname="ViplaneBackendsPassedOver", severity="warning", node="unseen"}', value: 1}
