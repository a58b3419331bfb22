apiVersion: v2
name: viplane
description: An eBPF replacement for kube-proxy, with every IPVS scheduler, that leaves the CNI in place
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [kube-proxy, ebpf, ipvs, load-balancer]
