# The first process of a node: gives it files and a network of its own, then runs containerd and the kubelet.
# The argument is the node's name, node-1 or node-2. The node has no bpffs, so the chart must mount one.
# shellcheck shell=bash
set -euo pipefail
[[ $$ == 1 ]] || exit 1
NAME=$1 NUMBER=${1#node-}
OTHER=$((3 - NUMBER))

mount_files() {
	local folder
	mount -t sysfs sysfs /sys
	mount -t cgroup2 cgroup2 /sys/fs/cgroup
	for folder in /etc /var/lib; do
		mkdir -p "${folder##*/}"/{upper,work}
		mount -t overlay -o "lowerdir=$folder,upperdir=${folder##*/}/upper,workdir=${folder##*/}/work" overlay $folder
	done
	# An overlay cannot hold the layers of another.
	for folder in /run /var/lib/{containerd,kubelet,cni} /etc/cni/net.d; do
		mkdir -p $folder
		mount -t tmpfs tmpfs $folder
	done
	mkdir log
	mount --bind log /var/log
	rm -f /etc/hosts /etc/resolv.conf
	echo "127.0.0.1 localhost $NAME" >/etc/hosts
	echo "nameserver 10.200.0.100" >/etc/resolv.conf
}

# The kubelet sets these for the whole machine unless they have its values already. It is shown copies that do.
mask_sysctls() {
	local setting part
	for part in kernel vm fs; do mount --bind -o ro /proc/sys/$part /proc/sys/$part; done
	for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
		kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
		echo "${setting#*=}" >"sysctl-${setting//\//.}"
		mount --bind "sysctl-${setting//\//.}" "/proc/sys/${setting%=*}"
	done
}

# Routes and masquerades as flannel's host-gw backend does.
join_network() {
	until [[ -e /sys/class/net/eth0 ]]; do sleep 0.2; done
	ip -batch - <<-END
		link set lo up
		address add 10.200.0.$NUMBER/24 dev eth0
		link set eth0 up
		route add default via 10.200.0.100
		route add 10.244.$OTHER.0/24 via 10.200.0.$OTHER
	END
	sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
	iptables -t nat -A POSTROUTING -s 10.244.0.0/16 ! -d 10.244.0.0/16 -j MASQUERADE
	cat >/etc/cni/net.d/10-bridge.conflist <<-END
		{"cniVersion": "1.0.0", "name": "pods", "plugins": [
		  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
		   "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.244.$NUMBER.0/24"}]]}}]}
	END
}

# Pods get no resource limits and no protection from the OOM killer, because both would affect the whole machine.
start_containerd() {
	cat >containerd.toml <<-END
		version = 2
		disabled_plugins = ["io.containerd.internal.v1.opt"]
		[plugins."io.containerd.grpc.v1.cri"]
		sandbox_image = "localhost/tools:1"
		disable_apparmor = true
		disable_cgroup = true
		restrict_oom_score_adj = true
		cni = { bin_dir = "$RUNTIME/usr/lib/cni", conf_dir = "/etc/cni/net.d" }
	END
	containerd --config containerd.toml >"$WORK/log/$NAME-containerd.log" 2>&1 &
	until [[ -S /run/containerd/containerd.sock ]]; do sleep 0.2; done
	ctr -n k8s.io images import "$TOOLS_IMAGE"
	ctr -n k8s.io images import "$IMAGE"
}

run_kubelet() {
	cat >kubelet.yaml <<-END
		apiVersion: kubelet.config.k8s.io/v1beta1
		kind: KubeletConfiguration
		containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
		cgroupDriver: cgroupfs
		cgroupsPerQOS: false
		enforceNodeAllocatable: []
		oomScoreAdj: $(</proc/self/oom_score_adj)
		authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
		authorization: {mode: AlwaysAllow}
		tlsCertFile: $WORK/tls.crt
		tlsPrivateKeyFile: $WORK/tls.key
		clusterDNS: [10.96.0.10]
		clusterDomain: cluster.local
		volumePluginDir: /run/volume-plugins
		failSwapOn: false
		localStorageCapacityIsolation: false
		imageGCHighThresholdPercent: 100
		evictionHard: {memory.available: 50Mi}
	END
	kubelet --config=kubelet.yaml --kubeconfig="$KUBECONFIG" --node-ip="10.200.0.$NUMBER" \
		>"$WORK/log/$NAME-kubelet.log" 2>&1
}

# The folder tells cluster.sh that the node's namespaces exist.
mkdir "$WORK/$NAME"
cd "$WORK/$NAME"
echo "$NAME" >/proc/sys/kernel/hostname
mount_files
mask_sysctls
mount --make-rshared /
join_network
start_containerd
run_kubelet
