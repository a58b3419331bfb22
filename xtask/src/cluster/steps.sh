# The steps that both scenarios have, and the commands that they are written in.
# shellcheck shell=bash

SYSTEM=/api/v1/namespaces/kube-system
AGENT=app.kubernetes.io/instance=viplane KUBE_PROXY=k8s-app=kube-proxy

helm() { command helm --namespace kube-system "$@"; }
system() { kubectl --namespace kube-system "$@"; }
# Validation would download the API's schema, which is slow under emulation.
create() { kubectl create --validate=false -f -; }

# These take a label selector and a node.
pods_say() { api_says "$SYSTEM/pods?labelSelector=$1&fieldSelector=spec.nodeName=$2" "$3"; }
is_ready() { pods_say "$1" "$2" '"type": ?"Ready",[^}]*"status": ?"True"'; }
is_gone() { pods_say "$1" "$2" '"items": ?\[\]'; }

# Runs a command with each node as its last argument.
each_node() {
	local node
	for node in "${NODES[@]}"; do "$@" "$node"; done
}

# Installs the chart with a copy of kube-proxy's configuration, as the docs do.
install_chart() {
	helm install viplane "$CHART" --set 'apiServers={https://api.test:6443}' --set-file configFile=config.conf \
		--wait --timeout ${PATIENCE}s "$@"
}
upgrade_chart() { helm upgrade viplane "$CHART" --reset-then-reuse-values --wait --timeout ${PATIENCE}s "$@"; }

# Runs one of the chart's tasks, as the docs do.
task() {
	helm install "viplane-$1" "$CHART" --set "task.run=$1" "${@:2}" --wait --wait-for-jobs --timeout ${PATIENCE}s
	system logs -l "viplane/task=$1" --prefix --tail=-1
	helm uninstall "viplane-$1"
}

the_agents_do_not_complain() {
	system logs -l $AGENT --all-containers --prefix --tail=-1 >agents.log
	! grep -E 'WARN|ERROR' agents.log || fail "an agent complains"
}

the_pods_start() {
	create <"$HERE/manifests/workloads.yaml"
	kubectl rollout status daemonset --timeout ${PATIENCE}s
	find_clients
	note_bare_nodes
	sed "s/\$MODE/$MODE/" "$HERE/manifests/kube-proxy.yaml" | create
	system get configmap kube-proxy -o jsonpath='{.data.config\.conf}' >config.conf
	! $HAS_COREDNS || create <"$HERE/manifests/coredns.yaml"
}

kube_proxy_has_synced() {
	on "$1" curl -fsS -m 30 http://127.0.0.1:10249/metrics | grep '^kubeproxy_sync_proxy_rules_last_timestamp.*IPv4.* [1-9]'
}

kube_proxy_serves_both_nodes() {
	each_node await kube_proxy_has_synced
	await both_backends_answer
	each_node await only_kube_proxy_is_on
}

every_node_passes_the_check() { task check --set 'task.args={--service-cidr=10.96.0.0/16}'; }

a_pod_reaches_the_api_server_by_its_service() {
	# shellcheck disable=SC2016 # The pod's shell expands these.
	kubectl exec daemonset/client -- busybox sh -c 'cd /var/run/secrets/kubernetes.io/serviceaccount &&
		curl -fsS -m 60 --cacert ca.crt -H "Authorization: Bearer $(busybox cat token)" \
		https://$KUBERNETES_SERVICE_HOST/api' | grep APIVersions
}

coredns_resolves_a_name_on_both_nodes() {
	local pod
	if ! $HAS_COREDNS; then
		skip "coredns is not on PATH, and micromamba is not there to fetch it"
		return
	fi
	system rollout status deployment/coredns --timeout ${PATIENCE}s
	# The Service is new, so CoreDNS knows it only if its own connection to the API server works.
	kubectl create service clusterip "step-$number" --tcp=80 "--clusterip=10.96.1.$number"
	await resolves daemonset/client "step-$number" "10.96.1.$number"
	for pod in $(kubectl get pods -l app=client -o name); do resolves "$pod" web $CLUSTER_IP; done
	kubectl delete service "step-$number"
}
resolves() {
	kubectl exec "$1" -- busybox nslookup -type=a "$2.default.svc.cluster.local" | grep -Fx "Address: $3"
}

lbctl_works_in_the_agents_pod() {
	local services command
	services=$(system exec daemonset/viplane -- lbctl services)
	[[ $services =~ TCP\ +$CLUSTER_IP:80\ rr && $services == *default/web* ]] || fail "web is not listed: $services"
	for command in status flows doctor; do
		system exec daemonset/viplane -- lbctl $command
	done
}

an_upgrade_fails_no_request() {
	start_traffic new "${NODES[@]}"
	start_traffic held "${NODES[@]}"
	upgrade_chart --set scheduler=wrr --set 'extraArgs={--max-flows=300000}' --set config.conntrack.udpTimeout=40s
	system rollout status daemonset/viplane --timeout ${PATIENCE}s
	check_traffic held
	check_traffic new
	local pod
	for pod in $(system get pods -l $AGENT -o name); do
		system exec "$pod" -- lbctl services | grep "$CLUSTER_IP:80 wrr" || fail "the old agent still runs in $pod"
	done
}

uninstall_chart() {
	helm uninstall viplane --wait
	each_node await is_gone $AGENT
}

no_object_is_left() {
	local objects
	objects=$(system get daemonsets,jobs,pods,configmaps,secrets,serviceaccounts,clusterroles,clusterrolebindings -o name) ||
		exit
	! grep viplane <<<"$objects"
}
