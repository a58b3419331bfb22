# The life of the chart without activateOnLabel: a node selector places the agents, and the chart's tasks clean up.
# shellcheck shell=bash

STEPS=(
	the_cluster_starts
	the_pods_start
	kube_proxy_serves_both_nodes
	every_node_passes_the_check
	moving_from_kube_proxy_fails_no_request
	going_back_to_kube_proxy_leaves_nothing
	the_move_can_be_finished
	uninstalling_leaves_nothing
	the_chart_installs_with_no_other_proxy
	a_pod_reaches_the_api_server_by_its_service
	coredns_resolves_a_name_on_both_nodes
	lbctl_works_in_the_agents_pod
	a_clean_up_is_refused_while_the_agent_runs
	an_upgrade_fails_no_request
)

move() {
	local node IFS=,
	kubectl label node "$@" viplane/proxy=viplane
	for node; do
		await is_gone $KUBE_PROXY "$node"
		await is_ready $AGENT "$node"
	done
	task kube-proxy-cleanup --set "task.nodes={$*}" --set task.kubeProxyImage=localhost/tools:1
	# kube-proxy's clean-up forgets the ipsets of IPv6. The docs give this command.
	for node; do on "$node" sh -c 'ipset list -n | grep ^KUBE-6- | xargs -rn1 ipset destroy'; done
}

the_datapath_is_gone_from() {
	await the_datapath_is_unloaded "$1"
	conntrack_settings "$1" | diff "conntrack-$1" - || fail "the sysctls of the fast path are still set on $1"
}

moving_from_kube_proxy_fails_no_request() {
	install_chart --set nodeSelector.viplane/proxy=viplane
	start_traffic new "${NODES[@]}"
	move "${NODES[@]}"
	check_traffic new
	each_node await only_viplane_is_on
	both_backends_answer
	system exec daemonset/viplane -- lbctl doctor
}

going_back_to_kube_proxy_leaves_nothing() {
	note_maps node-1
	kubectl label node node-1 viplane/proxy-
	await is_gone $AGENT node-1
	await kube_proxy_has_synced node-1
	task cleanup --set 'task.nodes={node-1}'
	only_kube_proxy_is_on node-1
	the_datapath_is_gone_from node-1
	only_viplane_is_on node-2
	both_backends_answer
}

the_move_can_be_finished() {
	move node-1
	system get daemonset,configmap kube-proxy -o yaml >kube-proxy.yaml
	system delete daemonset,configmap kube-proxy
	upgrade_chart --set nodeSelector.viplane/proxy=null
	system rollout status daemonset/viplane --timeout ${PATIENCE}s
	! api_says /apis/apps/v1/namespaces/kube-system/daemonsets/viplane viplane/proxy || fail "the label is still needed"
	both_backends_answer
	kubectl create -f kube-proxy.yaml --dry-run=server
}

uninstalling_leaves_nothing() {
	each_node note_maps
	uninstall_chart
	task cleanup
	each_node await no_proxy_is_on
	each_node the_datapath_is_gone_from
	await no_object_is_left
}

the_chart_installs_with_no_other_proxy() {
	local node
	for node in "${NODES[@]}"; do on "$node" umount /sys/fs/bpf; done
	install_chart
	for node in "${NODES[@]}"; do
		await is_ready $AGENT "$node"
		on "$node" grep '^[^ ]* /sys/fs/bpf bpf ' /proc/mounts || fail "$node has no bpffs"
		[[ $(conntrack_settings "$node") == $'1\n1' ]] || fail "the sysctls are not set on $node"
	done
	the_agents_do_not_complain
	both_backends_answer
}

a_clean_up_is_refused_while_the_agent_runs() {
	helm install viplane-cleanup "$CHART" --set task.run=cleanup
	await pods_say viplane/task=cleanup node-1 'another lb-agent is running'
	helm uninstall viplane-cleanup
	each_node await is_gone viplane/task=cleanup
	both_backends_answer
}
