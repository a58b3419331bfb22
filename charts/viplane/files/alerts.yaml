# Every target needs the job label that is used below, and a node label. The chart's PodMonitor sets both.
groups:
  - name: viplane-agent
    rules:
      # A target that is down has no series, so its last report says whether the node was in standby.
      - alert: ViplaneAgentDown
        expr: >-
          up{job="viplane"} == 0 unless on (node)
          last_over_time(max by (node) (viplane_datapath_installed{job="viplane"})[1d:1m]) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The viplane agent on {{ or $labels.node $labels.instance }} is down.
          description: >-
            Existing traffic still flows. The node misses changes to Services and endpoints, and new pods on it cannot
            reach Services. Read the log of the agent's pod on this node.
      # The pod has gone, and its target with it. kube-state-metrics, if it runs, rules out deleted nodes.
      - alert: ViplaneDatapathWithoutAgent
        expr: >-
          last_over_time(max by (job, node) (viplane_datapath_installed{job="viplane"})[1d:1m]) == 1
          unless on (node) viplane_datapath_installed{job="viplane"}
          unless on (node) up{job="viplane"} == 0
          unless on (node) (last_over_time(kube_node_info[1d]) unless on (node) kube_node_info and on () kube_node_info)
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Node {{ $labels.node }} has a viplane datapath but no agent.
          description: >-
            The node routes Services to stale endpoints, even if kube-proxy runs there and is healthy. Schedule the
            agent on the node again, or run the chart's cleanup task there. After a cleanup or a reboot, silence this
            alert. It ends one day after the agent's last report.
      - alert: ViplaneUnhealthy
        expr: viplane_faults{job="viplane"} > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The viplane agent on {{ or $labels.node $labels.instance }} has a fault that it cannot repair.
          description: Run `lbctl doctor` on this node to see the fault. The response of /healthz names it too.
      # kube-proxy has this series too, and does not advance it while the cluster is idle.
      - alert: ViplaneSyncStalled
        expr: >-
          time() - max without (ip_family) (kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="viplane"}) > 300
          and on (instance) viplane_datapath_installed{job="viplane"} == 1
          unless on (instance) viplane_phase{job="viplane", phase="draining"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Changes to Services are not reaching {{ or $labels.node $labels.instance }}.
          description: The agent cannot watch the API server, or cannot write its BPF maps. Its log says why.

  - name: viplane-limits
    rules:
      - alert: ViplaneFlowTableFilling
        expr: viplane_flows{job="viplane"} / viplane_flows_limit{job="viplane"} > 0.8
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The flow table on {{ or $labels.node $labels.instance }} is {{ $value | humanizePercentage }} full.
          description: >-
            When the table is full, the node refuses new connections to Services. Find their source with `lbctl top`,
            or raise --max-flows.
      - alert: ViplaneConntrackFilling
        expr: viplane_conntrack_entries{job="viplane"} / (viplane_conntrack_entries_limit{job="viplane"} > 0) >= 0.8
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            The conntrack table on {{ or $labels.node $labels.instance }} is {{ $value | humanizePercentage }} full.
          description: >-
            When the table is full, the node drops new connections. Find their source with `conntrack -L`, or raise
            conntrack.maxPerCore in the configuration.
      - alert: ViplaneServiceLimitNear
        expr: >-
          viplane_frontends{job="viplane"} / viplane_frontends_limit{job="viplane"} > 0.8 or
          viplane_backends{job="viplane"} / viplane_backends_limit{job="viplane"} > 0.8
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ or $labels.node $labels.instance }} is at {{ $value | humanizePercentage }} of its limit on frontends
            or backends.
          description: At the limit, changes to Services are not applied. Raise --max-frontends or --max-backends.
      - alert: ViplaneServicesRefused
        expr: viplane_services_refused{job="viplane"} > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Changes to {{ $value }} Services exceed a limit on {{ or $labels.node $labels.instance }}.
          description: These changes are not applied. The agent's log names the Services and the limit to raise.

  # 0.1 a second is six a minute. A stray packet now and then stays far below that.
  - name: viplane-traffic
    rules:
      - alert: ViplaneRefusingConnections
        expr: >-
          rate(viplane_drops_total{job="viplane",
          reason=~"flow_table_full|out_of_memory|snat_ports_exhausted|no_source_address|no_route|unhooked_device"}[5m]) > 0.1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ or $labels.node $labels.instance }} is dropping Service traffic: {{ $labels.reason }}."
          description: The cause is on the node, not in a Service. Run `lbctl trace` there to see the dropped packets.
      # A Service with no endpoints fails every client, however few there are. The last two lines find a client that
      # connects only now and then, as a CronJob does.
      - alert: ViplaneServiceFailing
        expr: >-
          sum by (job, namespace, service, reason) (rate(viplane_service_failures_total{job="viplane"}[5m])) > 0.1 or
          sum by (job, namespace, service, reason) (rate(viplane_service_failures_total{job="viplane", reason="no_endpoints"}[5m])) > 0 or
          sum by (job, namespace, service, reason) (increase(viplane_service_failures_total{job="viplane", reason="no_endpoints"}[20m])) > 0 and
          sum by (job, namespace, service, reason) (increase(viplane_service_failures_total{job="viplane", reason="no_endpoints"}[20m] offset 20m)) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Connections to the Service {{ $labels.namespace }}/{{ $labels.service }} fail: {{ $labels.reason }}."
          description: >-
            {{ if eq $labels.reason "no_endpoints" }}The Service has no ready endpoint. Check its selector and the
            readiness of its pods.{{ else if eq $labels.reason "refused" }}Backends refuse the connections. Check that
            the pods listen on the Service's targetPort.{{ else }}Backends do not answer. Check NetworkPolicies,
            firewalls and the backends' nodes.{{ end }} `lbctl explain` on a client's node gives the details.
      # For Services that have no series of their own.
      - alert: ViplaneNoEndpoints
        expr: >-
          sum by (job) (rate(viplane_drops_total{job="viplane", reason="no_endpoints"}[20m])) > 0 unless on (job)
          rate(viplane_service_failures_total{job="viplane", reason="no_endpoints"}[20m]) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Clients keep connecting to Services that have no endpoints.
          description: >-
            These Services have no series of their own. Find the nodes with the most no_endpoints drops in
            viplane_drops_total, and run `lbctl trace` there.
      # An ejection lasts 10 seconds, so most scrapes miss it in the gauge. The counter misses none.
      - alert: ViplaneBackendsPassedOver
        expr: >-
          max_over_time(viplane_backends_passed_over{job="viplane"}[5m]) > 0 or
          sum without (event) (increase(viplane_events_total{job="viplane", event="backend_passed_over"}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ or $labels.node $labels.instance }} keeps ejecting backends that Kubernetes reports as ready."
          description: The backends refuse connections or do not answer. Run `lbctl services` on this node to see them.

  # 75m is the default handover timeout and 15 minutes more. The chart adjusts it to handoverTimeout.
  - name: viplane-migration
    rules:
      - alert: ViplaneStandbyAgentDown
        expr: >-
          up{job="viplane"} == 0 and on (node)
          last_over_time(max by (node) (viplane_datapath_installed{job="viplane"})[1d:1m]) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The viplane agent on {{ or $labels.node $labels.instance }} was in standby and is now down.
          description: >-
            Do not label this node yet, because kube-proxy would leave and nothing would replace it. Read the log of
            the agent's pod on this node.
      - alert: ViplaneKubeProxyStillRunning
        expr: viplane_kube_proxy_running{job="viplane"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: kube-proxy still runs on {{ or $labels.node $labels.instance }}, which has moved to viplane.
          description: >-
            Another process holds the health check port, so the agent does not remove kube-proxy's rules. Check that
            kube-proxy's node affinity excludes labelled nodes.
      - alert: ViplaneKubeProxyLeftovers
        expr: >-
          sum without (kind) (viplane_kube_proxy_leftovers{job="viplane"}) > 0
          unless on (instance) viplane_kube_proxy_running{job="viplane"} == 1
        for: 75m
        labels:
          severity: warning
        annotations:
          summary: kube-proxy's rules remain on {{ or $labels.node $labels.instance }} after the handover timeout.
          description: >-
            Stale rules can route connections to old endpoints. The kind label of viplane_kube_proxy_leftovers says
            what remains. Read the agent's log, and run `lbctl doctor` on this node.
      - alert: ViplaneWaitingForKubeProxy
        expr: viplane_phase{job="viplane", phase="waiting_for_kube_proxy"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ or $labels.node $labels.instance }} cannot move back, because kube-proxy is not healthy there."
          description: >-
            viplane still serves Services, but load balancer health checks of this node can fail. Get kube-proxy
            running on the node, or put the label back.
      - alert: ViplaneDrainStuck
        expr: viplane_phase{job="viplane", phase="draining"} == 1
        for: 75m
        labels:
          severity: warning
        annotations:
          summary: viplane is still draining on {{ or $labels.node $labels.instance }} after the handover timeout.
          description: kube-proxy serves new connections, but the agent has not removed its datapath. Read its log.
