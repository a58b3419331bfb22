//! Devices and routes that differ from the plainest node's.

use lb_tests::node::bring_up;

use crate::common::*;

tests![
    a_pod_keeps_its_address_if_it_joins_the_bridge_before_the_agent_notices,
    a_new_pod_is_served_under_its_own_address,
    pods_on_one_bridge_reach_each_other_with_or_without_br_netfilter.needs(&[Feature::BridgeNetfilter]),
    a_bridged_pod_may_have_a_router_as_its_gateway,
    a_backend_may_answer_to_a_mac_address_that_the_bridge_has_given_up,
    a_pod_reaches_itself_with_bridge_hairpin_off,
    a_node_with_no_default_route_reaches_cluster_ips,
    a_socket_of_the_node_may_be_bound_to_a_device,
    a_socket_of_the_node_may_name_a_device_with_no_route_to_the_service,
    the_node_reaches_a_backend_through_a_tunnel_with_no_way_to_tell_pods,
    replies_leave_by_the_uplink_that_policy_routing_names,
    a_vlan_carries_node_ports_and_its_neighbour_is_untouched
        .needs(&[Feature::Link("vlan", "id 1")])
        .in_newest_vm(),
    a_bridge_whose_own_vlan_is_tagged_on_the_uplink_is_served.needs(&[Feature::BridgeVlans]).in_oldest_vm(),
    a_flow_survives_the_failover_of_a_bond.needs(&[Feature::Link("bond", "")]).in_newest_vm(),
    tunnels_with_no_ethernet_header_carry_clients_and_backends
        .needs(&[Feature::Link("ip6tnl", "remote ::2")])
        .in_vm(),
    other_tc_programs_see_every_packet.in_vm(),
    pods_with_bandwidth_limits_stay_shaped.needs(&[
        Feature::Tcx,
        Feature::Link("ifb", ""),
        Feature::Qdisc("tbf", LIMIT)
    ]),
];

const LIMIT: &str = "rate 200mbit burst 128k latency 100ms";

/// Waits until a way in works, then checks new connections and transfers on it.
pub fn comes_to_work(client: &Host, to: SocketAddr, backends: &[&Host]) -> Result<()> {
    eventually(|| client.udp(to).patience(scaled(0.2)).reaches(backends))?;
    client.tcp(to).reaches(backends)?;
    for _ in backends {
        let (mut connection, _) = client.tcp(to).hold()?;
        connection.download(200_000)?;
        connection.upload(200_000)?;
    }
    Ok(())
}

fn a_new_pod_is_served_under_its_own_address() -> Result<()> {
    let c = Cluster::start()?;
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    let pod = c.a.add_pod("new", 20)?;
    for family in FAMILIES {
        vec![pod.tcp(service.vip(family)).retrying().ask()?].seen_as(&pod)?;
        pod.udp(service.vip(family)).reaches(&[&c.b1])?.seen_as(&pod)?;
    }
    Ok(())
}

/// The bridge plugin makes the veth first, so the agent may attach to it while it is not yet a port.
fn a_pod_keeps_its_address_if_it_joins_the_bridge_before_the_agent_notices() -> Result<()> {
    let c = Cluster::builder().build()?;
    c.a.ip("link set veth-a0 nomaster")?;
    c.agent.start()?;
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    c.agent.stop()?;
    c.a.ip("link set veth-a0 master cni0")?;
    for (family, protocol) in KINDS {
        c.a0.dial(protocol, service.vip(family)).retrying().reaches(&[&c.b1])?.seen_as(&c.a0)?;
    }
    Ok(())
}

fn pods_on_one_bridge_reach_each_other_with_or_without_br_netfilter() -> Result<()> {
    let c = Cluster::builder().flags(&["--iptables-sync-period=1s"]).build()?;
    c.a.bridge_netfilter(false)?;
    c.agent.start()?;
    let service = c.apply(Service::new(1).backends(&[&c.a1]))?;
    for on in [false, true, false] {
        c.a.bridge_netfilter(on)?;
        for family in FAMILIES {
            comes_to_work(&c.a0, service.vip(family), &[&c.a1])
                .with_context(|| format!("br_netfilter: {on}"))?;
            c.a0.tcp(service.vip(family)).reaches(&[&c.a1])?.seen_as(&c.a0)?;
        }
    }
    Ok(())
}

/// The bridge plugin without `isGateway` leaves it so.
fn a_bridged_pod_may_have_a_router_as_its_gateway() -> Result<()> {
    let c = Cluster::start()?;
    let router = c.a.add_pod("router", 20)?;
    c.a0.ip(&each_family(|f| format!("route replace default via {}", router.address(f))))?;
    for backend in [&c.a1, &c.b1] {
        let service = c.apply(Service::new(1).backends(&[backend]))?;
        for family in FAMILIES {
            comes_to_work(&c.a0, service.vip(family), &[backend])?;
            c.a0.tcp(service.vip(family)).reaches(&[backend])?.seen_as(&c.a0)?;
        }
    }
    Ok(())
}

fn a_backend_may_answer_to_a_mac_address_that_the_bridge_has_given_up() -> Result<()> {
    let c = Cluster::start()?;
    let service = c.apply(Service::new(1).with_node_port().backends(&[&c.a1]))?;
    let stale = |f| format!("neigh replace {} dev eth0 lladdr 02:00:00:00:99:99", c.a.gateway().ip(f));
    c.a1.ip(&each_family(stale))?;
    for (family, protocol) in KINDS {
        c.outside.dial(protocol, service.on(&c.a, family)).reaches(&[&c.a1])?;
        c.a1.dial(protocol, service.vip(family)).reaches(&[&c.a1])?;
    }
    Ok(())
}

fn a_pod_reaches_itself_with_bridge_hairpin_off() -> Result<()> {
    let c = Cluster::builder().build()?;
    c.a.ip("link set veth-a1 type bridge_slave hairpin off")?;
    c.agent.start()?;
    let service = c.apply(Service::new(1).with_node_port().backends(&[&c.a1]))?;
    for (family, protocol) in KINDS {
        for address in [service.vip(family), service.on(&c.a, family)] {
            c.a1.dial(protocol, address).reaches(&[&c.a1])?;
        }
    }
    Ok(())
}

fn a_node_with_no_default_route_reaches_cluster_ips() -> Result<()> {
    let c = Cluster::start()?;
    let (pods, earlier) = ([&c.a1, &c.b1], Service::new(1).with_node_port());
    let earlier = c.apply(earlier.backends(&pods))?;
    c.a.ip(&each_family(|f| format!("route del default via {}", c.lan.address(f))))?;
    let later = c.apply(Service::new(2).with_node_port().backends(&pods))?;
    for service in [earlier, later] {
        for family in FAMILIES {
            comes_to_work(&c.a, service.vip(family), &pods)?;
            comes_to_work(&c.a0, service.vip(family), &pods)?;
            comes_to_work(&c.outside, service.on(&c.a, family), &pods)?;
        }
    }
    Ok(())
}

fn a_socket_of_the_node_may_be_bound_to_a_device() -> Result<()> {
    let c = Cluster::start()?;
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    for (family, protocol) in KINDS {
        c.a.dial(protocol, service.vip(family)).by_device("eth0").reaches(&[&c.b1])?;
    }
    Ok(())
}

/// systemd-resolved names the link of a DNS server so. IPv6 would refuse to connect, under any proxy.
fn a_socket_of_the_node_may_name_a_device_with_no_route_to_the_service() -> Result<()> {
    for (wiring, device) in [(Wiring::Bridge, "cni0"), (Wiring::Routed, "veth-a2")] {
        let c = Cluster::builder().wiring(wiring).start()?;
        let service = c.apply(Service::new(1).backends(&[&c.a1, &c.b1]))?;
        let to = service.vip(Family::V4);
        c.a.udp(to).preferring_device(device).reaches(&[&c.a1, &c.b1])?;

        // A bound socket hears only from its device, by which no strict filter would let the replies in.
        c.a.sysctl(&[(&format!("net/ipv4/conf/{device}/rp_filter"), "2")])?;
        for protocol in [Tcp, Udp] {
            c.a.dial(protocol, to).by_device(device).reaches(&[&c.a1, &c.b1])?;
        }
        if wiring == Wiring::Bridge {
            a_flooded_request_is_served_once(&c, device)?;
        }
    }
    Ok(())
}

/// The port that has answered ARP goes, so that the bridge sends the next requests to all the others.
fn a_flooded_request_is_served_once(c: &Cluster, bridge: &'static str) -> Result<()> {
    let service = c.apply(Service::new(2).backends(&[&c.b1]))?;
    let dial = c.a.udp(service.vip(Family::V4)).preferring_device(bridge).patience(scaled(0.3));
    let (mut flow, _) = dial.hold()?;
    c.a.ip("link del veth-a0")?;
    eventually(|| flow.ask())?;
    let before = c.b1.counter("UdpInDatagrams")?;
    (0..10).try_for_each(|_| flow.ask().map(drop))?;
    eventually(|| {
        let received = c.b1.counter("UdpInDatagrams")? - before;
        ensure!(received == 10, "the backend received {received} datagrams of 10");
        Ok(())
    })
}

fn the_node_reaches_a_backend_through_a_tunnel_with_no_way_to_tell_pods() -> Result<()> {
    let c = Cluster::builder().wiring(Wiring::Vxlan).flags(&["--cluster-cidr="]).start()?;
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    for (family, protocol) in KINDS {
        let answer = c.a.dial(protocol, service.vip(family)).ask()?;
        assert_eq!(answer.client.ip(), c.a.tunnel_address().ip(family));
    }
    Ok(())
}

fn replies_leave_by_the_uplink_that_policy_routing_names() -> Result<()> {
    let c = Cluster::start()?;
    for n in [1, 2] {
        let (device, netns) = (format!("uplink{n}"), c.outside.netns());
        c.a.ip(&format!(
            "link add {device} type veth peer name {device} netns {netns}\n{}",
            bring_up(&device, side_address(n, 1))
        ))?;
        c.outside.ip(&bring_up(&device, side_address(n, 2)))?;
    }
    c.a.sysctl(&[("net/ipv4/conf/uplink1/rp_filter", "2")])?;
    for (family, pods) in FAMILIES.into_iter().zip(node::CLUSTER_CIDR.split(',')) {
        let (client, via) = (side_address(1, 2).ip(family), side_address(2, 2).ip(family));
        c.a.exec(&format!("ip {} rule add from {pods} lookup 100", family.pick("-4", "-6")))?;
        c.a.ip(&format!("route add {client} via {via} table 100"))?;
    }
    let service = c.apply(Service::new(1).with_node_port().backends(&[&c.a1, &c.b1]))?;
    let sent = |device| -> Result<u64> {
        Ok(c.a.read(&format!("/sys/class/net/{device}/statistics/tx_bytes"))?.trim().parse()?)
    };
    for family in FAMILIES {
        let before = sent("uplink2")?;
        comes_to_work(&c.outside, side_address(1, 1).at(family, service.node_port()), &[&c.a1, &c.b1])?;
        assert!(
            sent("uplink2")? - before > 400_000 && sent("uplink1")? < 10_000,
            "replies took the first uplink"
        );
    }
    Ok(())
}

fn a_vlan_carries_node_ports_and_its_neighbour_is_untouched() -> Result<()> {
    let c = Cluster::builder().flags(&["--xdp-interfaces=eth0"]).start()?;
    for (host, number) in [(&*c.a, 1), (&c.outside, 2)] {
        let vlan = |id| {
            let up = bring_up(&format!("vlan{id}"), side_address(id, number));
            format!("link add vlan{id} link eth0 type vlan id {id}\n{up}")
        };
        host.ip(&(vlan(10) + &vlan(20)))?;
    }
    let _storage = Server::start(&c.a, &side_address(20, 1).both(), &[PORT], &[Tcp, Udp])?;
    let service = c.apply(Service::new(1).with_node_port().backends(&[&c.a1, &c.b1]))?;
    for family in FAMILIES {
        let received = || -> Result<u64> {
            let links: Value = serde_json::from_str(&c.outside.exec("ip -json -stats link show vlan10")?)?;
            links[0]["stats64"]["rx"]["bytes"].as_u64().context("no statistics")
        };
        let before = received()?;
        comes_to_work(&c.outside, side_address(10, 1).at(family, service.node_port()), &[&c.a1, &c.b1])?;
        assert!(received()? - before > 400_000, "replies lost their tag");
        comes_to_work(&c.outside, side_address(20, 1).at(family, PORT), &[&c.a])?;
    }
    Ok(())
}

/// Harvester sets its nodes up so. The node has no VLAN device, and the bridge adds and removes the tag.
fn a_bridge_whose_own_vlan_is_tagged_on_the_uplink_is_served() -> Result<()> {
    let c = Cluster::start()?;
    let (node, far) = (side_address(1, 1), side_address(1, 2));
    c.a.ip(&format!("link add trunk up type veth peer name trunk netns {}", c.outside.netns()))?;
    for (host, addresses) in [(&*c.a, node), (&c.outside, far)] {
        host.ip(
            "link add mgmt type bridge vlan_filtering 1 mcast_snooping 0\nlink set trunk up master mgmt",
        )?;
        host.feed(
            "bridge -batch -",
            "vlan add vid 2-4094 dev trunk\nvlan add vid 100 pvid untagged self dev mgmt",
        )?;
        host.ip(&bring_up("mgmt", addresses))?;
    }
    let _server = Server::start(&c.outside, &far.both(), &[PORT], &[Tcp, Udp])?;
    let inward = Service::new(1).with_node_port().backends(&[&c.a1, &c.b1]);
    let outward = Service::new(2).endpoints([Endpoint::at(far)]);
    let [inward, outward, empty] = c.apply_all([inward, outward, Service::new(3).with_node_port()])?;
    c.a.ip(&each_family(|f| format!("route replace default via {}", far.ip(f))))?;
    c.outside.ip(&each_family(|f| format!("route replace {} via {}", c.a.pod_cidr(f), node.ip(f))))?;
    for family in FAMILIES {
        comes_to_work(&c.outside, node.at(family, inward.node_port()), &[&c.a1, &c.b1])?;
        comes_to_work(&c.a, inward.vip(family), &[&c.a1, &c.b1])?;
        comes_to_work(&c.a, outward.vip(family), &[&c.outside])?;
        comes_to_work(&c.a0, outward.vip(family), &[&c.outside])?;
        c.outside.tcp(node.at(family, empty.node_port())).is_refused()?;
        c.a.tcp(empty.vip(family)).is_refused()?;
    }
    Ok(())
}

/// Gives the first node the bond `trunk-x` of `left` and `right`, on a side network that `outside` is on too.
pub fn add_bond(c: &Cluster) -> Result<()> {
    for member in ["left", "right"] {
        c.lan.plug(member, &c.a, member)?;
        // What the standby sent of its own would teach the switch to send it the bond's frames.
        c.a.sysctl(&[(&format!("net/ipv6/conf/{member}/disable_ipv6"), "1")])?;
    }
    // Otherwise eth0, which is on the same LAN, would answer for the bond's address.
    c.a.sysctl(&[("net/ipv4/conf/all/arp_ignore", "1")])?;
    c.a.ip(&format!(
        "link add trunk-x type bond mode active-backup miimon 100
         link set left master trunk-x
         link set right master trunk-x
         {}",
        bring_up("trunk-x", side_address(1, 1))
    ))?;
    c.outside.ip(&bring_up("eth0", side_address(1, 2))).map(drop)
}

fn a_flow_survives_the_failover_of_a_bond() -> Result<()> {
    let c = Cluster::start()?;
    add_bond(&c)?;
    let service = c.apply(Service::new(1).with_node_port().backends(&[&c.a1, &c.b1]))?;
    let addresses = FAMILIES.map(|family| side_address(1, 1).at(family, service.node_port()));
    let all_work = || addresses.iter().try_for_each(|&to| comes_to_work(&c.outside, to, &[&c.a1, &c.b1]));
    all_work().context("before the failover")?;
    let loads = in_parallel(&addresses.repeat(2), |&to| Load::talking(&c.outside.tcp(to)))?;
    c.lan.ip("link set left down")?;
    loads.into_iter().try_for_each(|load| load.finish().map(drop))?;
    all_work().context("after the failover")
}

/// Joins two hosts by a device with no Ethernet header, on the side network with this number.
pub fn tunnel(name: &str, network: u8, ends: [&Host; 2]) -> Result<()> {
    for (number, here, there) in [(1, ends[0], ends[1]), (2, ends[1], ends[0])] {
        let (local, remote) = (here.address(Family::V6), there.address(Family::V6));
        let up = bring_up(name, side_address(network, number));
        here.ip(&format!(
            "link add {name} type ip6tnl mode any local {local} remote {remote} encaplimit none\n{up}"
        ))?;
    }
    Ok(())
}

fn tunnels_with_no_ethernet_header_carry_clients_and_backends() -> Result<()> {
    let c = Cluster::start()?;
    tunnel("to-pods", 1, [&c.a, &c.b])?;
    tunnel("to-clients", 2, [&c.a, &c.outside])?;
    for (here, there) in [(&c.a, &c.b), (&c.b, &c.a)] {
        here.ip(&each_family(|f| format!("route replace {} dev to-pods", there.pod_cidr(f))))?;
    }
    c.await_links()?;
    let service = c.apply(Service::new(1).with_node_port().backends(&[&c.a1, &c.b1]))?;
    for family in FAMILIES {
        comes_to_work(&c.a0, service.vip(family), &[&c.a1, &c.b1])?;
        comes_to_work(&c.a, service.vip(family), &[&c.a1, &c.b1])?;
        comes_to_work(&c.outside, service.on(&c.a, family), &[&c.a1, &c.b1])?;
        comes_to_work(&c.outside, side_address(2, 1).at(family, service.node_port()), &[&c.a1, &c.b1])?;
    }
    a_tag_with_only_a_priority_stays_out_of_the_tunnel(&c)
}

/// Some switches and network cards tag frames with VLAN 0.
fn a_tag_with_only_a_priority_stays_out_of_the_tunnel(c: &Cluster) -> Result<()> {
    let service = c.apply(Service::new(2).with_node_port().backends(&[&c.b1]))?;
    let (mac, node) = (c.a.read("/sys/class/net/eth0/address")?, c.a.address(Family::V4));
    c.outside.ip(&format!(
        "link add priority link eth0 up type vlan id 0
         neigh add {node} lladdr {} dev priority
         route add {node} dev priority src {}",
        mac.trim(),
        c.outside.address(Family::V4)
    ))?;
    let (mut flow, _) = c.outside.udp(service.on(&c.a, Family::V4)).hold()?;
    (0..10).try_for_each(|_| flow.ask().map(drop))
}

/// The bytes that a listing of `tc -s` says were sent, for its first entry.
fn bytes_sent(host: &Host, listing: &str) -> Result<u64> {
    let text = host.exec(&format!("tc -s {listing}"))?;
    let mut words = text.split_whitespace().skip_while(|word| *word != "Sent");
    Ok(words.nth(1).with_context(|| format!("no statistics in: {text}"))?.parse()?)
}

/// Checks that uploads and downloads by `a0` pass, whole, the places that these listings count.
fn transfers_pass(c: &Cluster, uploads: &[&str], downloads: &[&str]) -> Result<()> {
    const SIZE: usize = 500_000;
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    let listings = [uploads, downloads].concat();
    for family in FAMILIES {
        let before: Vec<_> =
            listings.iter().map(|listing| bytes_sent(&c.a, listing)).collect::<Result<_>>()?;
        let (mut connection, _) = c.a0.tcp(service.vip(family)).hold()?;
        connection.upload(SIZE)?;
        connection.download(SIZE)?;
        for (listing, before) in listings.iter().zip(before) {
            let seen = bytes_sent(&c.a, listing)? - before;
            ensure!(seen >= SIZE as u64, "{family}: `{listing}` saw only {seen} bytes");
        }
    }
    Ok(())
}

fn other_tc_programs_see_every_packet() -> Result<()> {
    let c = Cluster::builder().build()?;
    c.a.ip("link add sink up type bridge")?;
    let watch = |device| {
        let filter = |hook| {
            format!(
                "filter add dev {device} {hook} pref 40000 u32 match u32 0 0 action mirred egress mirror dev sink continue\n"
            )
        };
        c.a.tc(&format!("qdisc replace dev {device} clsact\n{}{}", filter("ingress"), filter("egress")))
    };
    // One comes before the agent, and one after it.
    watch("veth-a0")?;
    c.agent.start()?;
    watch("eth0")?;
    let uploads = ["filter show dev veth-a0 ingress", "filter show dev eth0 egress"];
    transfers_pass(&c, &uploads, &["filter show dev eth0 ingress", "filter show dev veth-a0 egress"])
}

fn pods_with_bandwidth_limits_stay_shaped() -> Result<()> {
    let c = Cluster::start()?;
    // This is what the CNI bandwidth plugin sets up.
    c.a.ip("link add shaper up type ifb")?;
    c.a.tc(&format!(
        "qdisc add dev veth-a0 root tbf {LIMIT}
         qdisc add dev shaper root tbf {LIMIT}
         qdisc add dev veth-a0 ingress
         filter add dev veth-a0 ingress u32 match u32 0 0 action mirred egress redirect dev shaper"
    ))?;
    transfers_pass(&c, &["qdisc show dev shaper root"], &["qdisc show dev veth-a0 root"])
}
