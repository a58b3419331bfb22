{{/* The agent's configuration file and flags. */}}

{{/* The KubeProxyConfiguration. */}}
{{- define "viplane.config" -}}
{{- $config := include "viplane.configFile" . | fromYaml -}}
{{- $config = mergeOverwrite $config (.Values.config | default dict | deepCopy) -}}
{{- if not (has ($config.mode | default "") (list "" "iptables" "ipvs" "nftables")) -}}
  {{- fail (printf "configFile has the mode %v, but it must be iptables, ipvs or nftables" $config.mode) -}}
{{- end -}}
{{- $_ := set $config "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" -}}
{{- $_ = set $config "kind" "KubeProxyConfiguration" -}}
{{- /* kubeadm's names a kubeconfig that only kube-proxy's pods have. */ -}}
{{- $_ = unset $config "clientConnection" -}}
{{- /* The kubelet gives a node-critical pod this score, and lowering it would take another capability. */ -}}
{{- if kindIs "invalid" $config.oomScoreAdj -}}
  {{- $_ = set $config "oomScoreAdj" -997 -}}
{{- end -}}
{{- /* With activateOnLabel, Prometheus scrapes the status port instead. */ -}}
{{- if and ((.Values.monitoring).podMonitor).enabled (not .Values.activateOnLabel) -}}
  {{- $address := $config.metricsBindAddress | default "0.0.0.0:10249" -}}
  {{- if regexMatch `^(127\.|\[?::1(\]|$))` $address -}}
    {{- fail (printf "Prometheus cannot reach %s: set config.metricsBindAddress=0.0.0.0:10249" $address) -}}
  {{- end -}}
  {{- $_ = set $config "metricsBindAddress" $address -}}
{{- end -}}
{{- toYaml $config -}}
{{- end }}

{{/* The value configFile, once it has been checked. Empty if none was given. */}}
{{- define "viplane.configFile" -}}
{{- $text := .Values.configFile -}}
{{- /* Charts without statusPort had "" as the default, and --reuse-values brings their defaults along. */ -}}
{{- if or $text (and (kindIs "string" $text) (hasKey .Values "statusPort")) -}}
  {{- $config := fromYaml $text -}}
  {{- if not $config -}}
    {{- fail "configFile is empty: check the command that saved the file, or leave configFile out to use the defaults" -}}
  {{- else if $config.Error -}}
    {{- fail (printf "configFile is not a YAML mapping: %s" $config.Error) -}}
  {{- else if ne (toString $config.kind) "KubeProxyConfiguration" -}}
    {{- fail "configFile is not a KubeProxyConfiguration: save the ConfigMap's config.conf by itself" -}}
  {{- end -}}
  {{- $text -}}
{{- end -}}
{{- end }}

{{/* The host and port of a bind address, as JSON. Takes the address and the default port. */}}
{{- define "viplane.listener" -}}
{{- $address := first . | default "" -}}
{{- $hasPort := regexMatch `^([^:]*|\[.*\]):\d+$` $address -}}
{{- $host := ternary (regexReplaceAll `:\d+$` $address "") $address $hasPort | trimAll "[]" -}}
{{- $listener := dict "port" (ternary (regexFind `\d+$` $address) (last .) $hasPort | int) -}}
{{- if not (has $host (list "" "0.0.0.0" "::")) -}}
  {{- $_ := set $listener "host" $host -}}
{{- end -}}
{{- toJson $listener -}}
{{- end }}

{{- define "viplane.statusPort" -}}
{{- .Values.statusPort | default 10349 | int -}}
{{- end }}

{{/* The agent's flags, as a list. */}}
{{- define "viplane.flags" -}}
- --config=/etc/viplane/config.conf
- --hostname-override=$(NODE_NAME)
- {{ .Values.apiServers | join "," | required "set apiServers to the API server's own URL, as in --set 'apiServers={https://192.0.2.1:6443}'" | printf "--master=%s" | quote }}
- --fast-path={{ get (dict "false" "off" "off" "off" "all" "all") (toString .Values.fastPath) | default "on" }}
- --backend-health={{ if include "viplane.on" .Values.backendHealth }}on{{ else }}off{{ end }}
- --nat={{ .Values.nat | default "auto" }}
{{- if .Values.podWeights }}
- --pod-weights
{{- end }}
{{- with .Values.scheduler }}
- --scheduler={{ . }}
{{- end }}
{{- with .Values.xdpInterfaces }}
- {{ join "," . | printf "--xdp-interfaces=%s" | quote }}
{{- end }}
{{- if .Values.activateOnLabel }}
- {{ printf "--activate-on-label=%s" .Values.activateOnLabel | quote }}
- --status-bind-address=0.0.0.0:{{ include "viplane.statusPort" . }}
{{- with .Values.handoverTimeout }}
- --handover-timeout={{ . }}
{{- end }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
