//! A running agent follows the node's firewall, routing rules and IPsec policies.

use crate::common::*;
use crate::fast_path::carries;
use crate::lbctl_doctor::finds;
use crate::netfilter_nat::comes_to_use;

tests![
    a_rule_on_a_node_port_holds_and_is_named,
    a_rule_holds_from_a_new_services_first_connection,
    a_change_to_an_ipset_is_noticed_within_the_sync_period,
    a_route_by_mark_calls_for_netfilter_nat,
    nothing_evades_an_ipsec_policy,
    a_rate_limit_keeps_only_its_pod_off_the_fast_path,
    a_forward_policy_of_drop_lets_service_traffic_through,
    nftables_mode_leaves_a_forward_policy_alone,
];

/// Makes the table `inet wall`, with one chain before DNAT.
pub fn filter_early(c: &Cluster, rule: &str) -> Result<String> {
    c.a.nft(&format!(
        "table inet wall {{ chain early {{ type filter hook prerouting priority raw; {rule}; }}; }}"
    ))
}

fn a_rule_on_a_node_port_holds_and_is_named() -> Result<()> {
    let c = Cluster::start()?;
    let service = c.apply(Service::new(1).with_node_port().backends(&[&c.b1]))?;
    comes_to_use(&c, "bpf")?;
    filter_early(&c, &format!("tcp dport {} drop", service.node_port()))?;
    comes_to_use(&c, "netfilter")?;
    for family in FAMILIES {
        c.outside.tcp(service.on(&c.a, family)).is_dropped()?;
        c.outside.udp(service.on(&c.a, family)).reaches(&[&c.b1])?;
    }

    let cause = "rule 1 of nft inet wall early decides by the destination port";
    logs(&c.agent, &["netfilter NAT", cause])?;
    assert!(c.agent.lbctl("status")?.contains(cause));
    assert!(
        c.agent
            .lbctl(&format!("explain {} {}", c.a0.address(Family::V4), service.vip(Family::V4)))?
            .contains(cause)
    );
    assert_eq!(c.agent.metrics()?.sum("viplane_nat_info", cause)?, 1.0);
    finds(&c.a, "firewall", "ok", cause)?;
    c.agent.restart(&["--nat=bpf"])?;
    finds(&c.a, "firewall", "failure", cause)
}

fn a_rule_holds_from_a_new_services_first_connection() -> Result<()> {
    let c = Cluster::builder().build()?;
    filter_early(&c, "tcp dport 81 drop")?;
    c.agent.start()?;
    c.apply(Service::new(1).backends(&[&c.b1]))?;
    comes_to_use(&c, "bpf")?;
    let service = c.apply(Service::new(2).ports(&[(Tcp, 81, PORT)]).backends(&[&c.b1]))?;
    c.a0.tcp(service.vip(Family::V4)).is_dropped()
}

fn a_change_to_an_ipset_is_noticed_within_the_sync_period() -> Result<()> {
    let c = Cluster::builder().flags(&["--iptables-sync-period=2s"]).build()?;
    c.a.exec("ipset create denied hash:ip")?;
    c.a.exec("iptables -A OUTPUT -m set --match-set denied dst -j REJECT")?;
    c.agent.start()?;
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    comes_to_use(&c, "bpf")?;
    c.a.exec(&format!("ipset add denied {}", c.b1.address(Family::V4)))?;
    comes_to_use(&c, "netfilter")?;
    c.a.tcp(service.vip(Family::V4)).is_unserved()
}

fn a_route_by_mark_calls_for_netfilter_nat() -> Result<()> {
    let c = Cluster::start()?;
    c.apply(Service::new(1).backends(&[&c.b1]))?;
    c.a.ip("rule add priority 180 fwmark 0x40/0x40 lookup 180")?;
    logs(&c.agent, &["netfilter NAT", "ip rule 180 routes by mark"])
}

fn nothing_evades_an_ipsec_policy() -> Result<()> {
    let c = Cluster::start()?;
    let service = c.apply(Service::new(1).backends(&[&c.b]))?;
    let dials = [&*c.a, &c.a0].map(|client| client.udp(service.vip(Family::V4)));
    dials.iter().try_for_each(|dial| dial.ask().map(drop))?;
    // The tunnel has no keys, so nothing for the other node may leave.
    let (near, far) = (c.a.address(Family::V4), c.b.address(Family::V4));
    c.a.ip(&format!(
        "xfrm policy add src {near} dst {far} dir out tmpl src {near} dst {far} proto esp mode tunnel"
    ))?;
    comes_to_use(&c, "netfilter")?;
    let received = c.b.counter("UdpInDatagrams")?;
    dials.iter().try_for_each(Dial::is_unserved)?;
    assert_eq!(c.b.counter("UdpInDatagrams")?, received);
    Ok(())
}

fn a_rate_limit_keeps_only_its_pod_off_the_fast_path() -> Result<()> {
    let c = Cluster::builder().wiring(Wiring::Routed).start()?;
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    let [limited, free] = [&c.a0, &c.a1].map(|pod| pod.udp(service.vip(Family::V4)));
    for pod in ["iifname veth-a0".into(), nft_match("saddr", &c.a0, Family::V4)] {
        let rule = format!("{pod} limit rate over 1000000/second burst 1000 packets drop");
        c.a.nft(&format!(
            "table inet wall {{ chain through {{ type filter hook forward priority 0; {rule}; }}; }}"
        ))?;
        eventually(|| carries(&c, "stack", &limited))?;
        carries(&c, "tc", &free)?;
        c.a.nft("delete table inet wall")?;
        eventually(|| carries(&c, "tc", &limited))?;
    }
    comes_to_use(&c, "bpf")
}

/// As Docker leaves the node, with a CNI that accepts what pods send.
fn drop_by_default(c: &Cluster) -> Result<()> {
    for (program, pods) in [("iptables", "10.244.0.0/16"), ("ip6tables", "fd00:244::/56")] {
        let rules = format!("*filter\n:FORWARD DROP\n-A FORWARD -s {pods} -j ACCEPT\nCOMMIT\n");
        c.a.feed(&format!("{program}-restore"), &rules)?;
    }
    Ok(())
}

fn comes_to_forward_by(c: &Cluster, targets: &[&str]) -> Result<()> {
    eventually(|| {
        let listing = c.a.exec("iptables -S FORWARD")?;
        let target = |rule: &str| {
            if rule.contains("viplane") { "ours" } else { rule.rsplit(' ').next().unwrap() }.to_owned()
        };
        ensure!(listing.lines().skip(1).map(target).eq(targets.iter().copied()), "{listing}");
        Ok(())
    })
}

fn a_forward_policy_of_drop_lets_service_traffic_through() -> Result<()> {
    let c = Cluster::start()?;
    let service = c.apply(Service::new(1).with_node_port().backends(&[&c.b1]))?;
    drop_by_default(&c)?;
    for (family, protocol) in KINDS {
        c.outside.dial(protocol, service.on(&c.a, family)).await_answer()?;
    }
    comes_to_forward_by(&c, &["ACCEPT", "ours", "ours"])?;
    finds(&c.a, "policy", "ok", "no DROP policy")?;

    // A CNI's policy comes first, whenever it arrives.
    c.a.exec(&format!("iptables -A FORWARD -d {} -j DROP", c.b1.address(Family::V4)))?;
    c.a.exec("iptables -A FORWARD -j REJECT")?;
    comes_to_forward_by(&c, &["ACCEPT", "DROP", "ours", "ours", "icmp-port-unreachable"])?;
    c.outside.tcp(service.on(&c.a, Family::V4)).is_dropped()?;

    c.a.exec("iptables -A FORWARD -j ACCEPT")?;
    c.agent.restart(&[])?;
    comes_to_forward_by(&c, &["ACCEPT", "DROP", "ours", "ours", "icmp-port-unreachable", "ACCEPT"])?;

    // The rule that rejects everything stands for the policy.
    c.a.exec("iptables -P FORWARD ACCEPT")?;
    c.agent.restart(&[])?;
    comes_to_forward_by(&c, &["ACCEPT", "DROP", "ours", "ours", "icmp-port-unreachable", "ACCEPT"])?;
    c.a.exec("iptables -D FORWARD -j REJECT")?;
    comes_to_forward_by(&c, &["ACCEPT", "DROP", "ACCEPT"])?;
    c.agent.stop()?;
    assert!(c.a.exec("ip6tables -S FORWARD")?.contains("viplane"));
    c.agent.cleanup()?;
    assert!(!c.a.exec("ip6tables -S FORWARD")?.contains("viplane"));
    Ok(())
}

fn nftables_mode_leaves_a_forward_policy_alone() -> Result<()> {
    let c = Cluster::builder().flags(&["--proxy-mode=nftables"]).build()?;
    drop_by_default(&c)?;
    c.agent.start()?;
    comes_to_forward_by(&c, &["ACCEPT"])?;
    finds(&c.a, "policy", "warning", "iptables filter FORWARD drops packets by default")
}
