# Starts a Kubernetes cluster of two nodes, with no Service proxy.
# The control plane and the outside client share this network namespace. A bridge joins it to the nodes.
# One key and one administrator's token serve everything, which is safe only because no link leads out.
# shellcheck shell=bash

NODES=(node-1 node-2) API_SERVER=https://10.200.0.100:6443
export KUBECONFIG=$WORK/kubeconfig HOME=$WORK TMPDIR=$WORK/tmp PATH=$RUNTIME/usr/bin:$RUNTIME/usr/sbin:$PATH
unset "${!XDG_@}" "${!HELM_@}" {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
# The VM's processors may share one thread. Go's spinning threads and garbage collector would use up much of it.
! $IN_VM || export GOMAXPROCS=1 GOGC=200

# The first process of each node.
declare -A node_pids

address_of() { echo "10.200.0.${1#node-}"; }

# Runs a command on a node.
on() { nsenter --target "${node_pids[$1]}" --net --mount --uts --pid "${@:2}"; }

# On a busy machine the API server can miss a start-up deadline of its own, and exit.
daemon() { until "$@"; do sleep 1; done >"log/$1.log" 2>&1 3>&- & }

# Emulation makes kubectl take seconds to start, so whatever is polled uses this.
api() { curl -fsS -m 60 --cacert ca.crt -H "Authorization: Bearer $token" "$API_SERVER$1"; }
api_says() { [[ $(api "$1") =~ $2 ]]; }

check_kernel() {
	[[ -e /proc/sys/net/bridge ]] || fail "the nodes need br_netfilter: load it with modprobe, or use --vm"
	[[ $MODE != ipvs || -e /proc/net/ip_vs ]] || fail "this kernel has no IPVS: load ip_vs with modprobe, or use --vm"
}

# Makes the machine's root and its global sysctls read-only. What the cluster must write goes to memory.
protect_machine() {
	local part
	mkdir log tmp
	# The chart's task for kube-proxy mounts this folder.
	if [[ ! -d /lib/modules ]]; then
		mkdir -p lib/{upper/modules,work}
		mount -t overlay -o lowerdir=/lib/,upperdir=lib/upper,workdir=lib/work overlay /lib/
	fi
	mount -o remount,bind,ro /
	for part in kernel vm fs; do mount --bind -o ro /proc/sys/$part /proc/sys/$part; done
}

start_network() {
	ip -batch - <<-END
		link set lo up
		link add lan up type bridge
		address add 10.200.0.100/24 dev lan
	END
	# The bridge stands for a switch, which does not filter.
	sysctl -qw net.bridge.bridge-nf-call-{ip,ip6}tables=0
}

write_credentials() {
	openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ca -keyout tls.key -out ca.crt
	openssl req -x509 -CA ca.crt -CAkey tls.key -key tls.key -subj /CN=cluster -out tls.crt \
		-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:10.200.0.100,IP:10.96.0.1,DNS:api.test
	token=$(</proc/sys/kernel/random/uuid)
	echo "$token,admin,admin,system:masters" >tokens.csv
	cat >kubeconfig <<-END
		apiVersion: v1
		kind: Config
		clusters: [{name: test, cluster: {server: "$API_SERVER", certificate-authority: "$WORK/ca.crt"}}]
		users: [{name: test, user: {token: "$token"}}]
		contexts: [{name: test, context: {cluster: test, user: test}}]
		current-context: test
	END
	chmod 600 kubeconfig
}

start_api_server() {
	daemon etcd --data-dir=etcd --unsafe-no-fsync
	# An etcd as old as 3.4 cannot serve the requests behind this feature gate.
	daemon kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=10.200.0.100 \
		--tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv \
		--service-account-key-file=tls.crt --service-account-signing-key-file=tls.key \
		--service-account-issuer=https://kubernetes.default.svc --service-cluster-ip-range=10.96.0.0/16 \
		--authorization-mode=RBAC --allow-privileged --kubelet-preferred-address-types=InternalIP \
		--enable-priority-and-fairness=false --feature-gates=SizeBasedListCostEstimate=false
}

# The agent is given the API server's name, which its static program must resolve in an image with no libraries.
start_name_server() {
	daemon dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/test/ --host-record=api.test,10.200.0.100
}

start_controllers() {
	local common=(--kubeconfig=kubeconfig --leader-elect=false --secure-port=0)
	daemon kube-scheduler "${common[@]}"
	daemon kube-controller-manager "${common[@]}" --root-ca-file=ca.crt --service-account-private-key-file=tls.key \
		--controllers=daemonset,deployment,replicaset,job,endpointslice,serviceaccount,root-ca-cert-publisher,garbagecollector,nodelifecycle \
		--node-monitor-grace-period=10m
}

start_node() {
	mkdir "$CGROUP/$1"
	(
		echo 0 >"$CGROUP/$1/cgroup.procs"
		exec unshare --net --mount --uts --ipc --cgroup --pid --mount-proc --fork bash "$HERE/node.sh" "$1"
	) >"log/$1.log" 2>&1 3>&- &
	await test -d "$1"
	node_pids[$1]=$(pgrep --parent $!)
	ip link add "$1" up master lan type veth peer name eth0 netns "${node_pids[$1]}"
}

the_cluster_starts() {
	local node
	check_kernel
	protect_machine
	start_network
	write_credentials
	start_api_server
	start_name_server
	await api /readyz
	for node in "${NODES[@]}"; do start_node "$node"; done
	start_controllers
	for node in "${NODES[@]}"; do await api_says "/api/v1/nodes/$node" KubeletReady; done
	await api /api/v1/namespaces/default/serviceaccounts/default
}
