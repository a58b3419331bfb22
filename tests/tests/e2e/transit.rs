//! The fast path for connections that a node forwards and does not translate.

use std::thread::sleep;

use crate::common::*;
use crate::edge::XDP;
use crate::fast_path::all_stop_within_two_seconds;

tests![
    the_backends_node_carries_its_half_and_nothing_else,
    conntrack_follows_a_transit_connection_to_its_end,
    all_forwarded_traffic_is_carried_if_asked,
    a_new_rule_or_service_reaches_a_transit_flow,
    marked_and_policed_traffic_keeps_to_the_stack,
    a_full_cache_costs_only_speed,
];

const ALL: &str = "--fast-path=all";
const EXCHANGES: u64 = 100;

/// Whether the node's firewall misses most packets of a new connection.
fn is_fast_on(node: &Node, dial: &Dial) -> Result<bool> {
    let ((mut connection, _), before) = (dial.hold()?, node.forwarded_packets()?);
    (0..EXCHANGES).try_for_each(|_| connection.ask().map(drop))?;
    let seen = node.forwarded_packets()? - before;
    ensure!(!(EXCHANGES / 2..2 * EXCHANGES).contains(&seen), "{dial}: the firewall saw {seen} packets");
    Ok(seen < EXCHANGES)
}

fn busy(dial: &Dial) -> Result<Connection> {
    let (mut connection, _) = dial.hold()?;
    (0..20).try_for_each(|_| connection.ask().map(drop))?;
    Ok(connection)
}

fn transit_flows(agent: &Proxy) -> Result<u64> {
    agent.lbctl_json("status")?["transit_flows"]["used"].as_u64().context("no count of transit flows")
}

fn the_backends_node_carries_its_half_and_nothing_else() -> Result<()> {
    for wiring in [Wiring::Bridge, Wiring::Routed, Wiring::Vxlan] {
        let c = Cluster::builder().wiring(wiring).both_nodes().start()?;
        let service = c.apply(Service::new(1).with_node_port().backends(&[&c.b1]))?;
        for (family, protocol) in KINDS {
            (0..5).try_for_each(|_| c.a0.dial(protocol, service.vip(family)).ask().map(drop))?;
        }
        assert_eq!(transit_flows(&c.agent_b)?, 0, "{wiring:?}: a brief exchange has got a flow");
        for (family, protocol) in KINDS {
            for dial in ways_in(&c, &service, family, protocol) {
                assert!(is_fast_on(&c.b, &dial)?, "{wiring:?}: {dial}");
            }
            let to_other_port = c.a0.dial(protocol, c.b1.at(family, PORT + 1));
            assert!(!is_fast_on(&c.b, &to_other_port)? && !is_fast_on(&c.a, &to_other_port)?);
        }
        let listed = c.agent_b.lbctl("flows")?;
        assert!(
            !listed.contains(&c.b1.at(Family::V4, PORT).to_string()),
            "lbctl lists transit flows: {listed}"
        );
        assert_eq!(c.b.invalid_packets()?, 0);
        no_checksum_errors(&c)?;
    }
    Ok(())
}

fn conntrack_follows_a_transit_connection_to_its_end() -> Result<()> {
    let c = Cluster::builder().flags(&[ALL]).start()?;
    // The second is masqueraded.
    let dials = FAMILIES.map(|f| [&c.b1, &c.outside].map(|server| c.a0.tcp(server.at(f, PORT))));
    let shows = |source: SocketAddr, wanted: &dyn Fn(&lb_tests::conntrack::Entry) -> bool| {
        eventually(|| {
            let entry = c.a.conntrack()?.into_iter().find(|entry| entry.source == source);
            ensure!(entry.as_ref().is_some_and(wanted), "conntrack has {entry:?}");
            Ok(())
        })
    };
    let mut pairs = Vec::new();
    for dial in dials.as_flattened() {
        let mut pair = [busy(dial)?, busy(dial)?];
        pair.iter_mut().try_for_each(|connection| connection.download(1 << 20))?;
        pairs.push(pair);
    }
    assert_eq!(transit_flows(&c.agent)?, 8);
    for [closed, reset] in pairs {
        let sources = [closed.source()?, reset.source()?];
        shows(sources[1], &|entry| entry.state == "ESTABLISHED" && entry.timeout > 3600)?;
        closed.close()?;
        reset.reset()?;
        shows(sources[0], &|entry| entry.state == "TIME_WAIT")?;
        shows(sources[1], &|entry| entry.state == "CLOSE")?;
    }
    assert_eq!(c.a.invalid_packets()?, 0);
    Ok(())
}

fn all_forwarded_traffic_is_carried_if_asked() -> Result<()> {
    let c = Cluster::builder().flags(&[ALL, XDP]).start()?;
    c.outside.ip(&each_family(|f| format!("route add {} via {}", c.b.pod_cidr(f), c.a.address(f))))?;
    c.b.ip(&each_family(|f| format!("route add {} via {}", c.far.address(f), c.a.address(f))))?;
    for host in [&*c.a, &*c.b, &c.outside] {
        host.sysctl(&[
            ("net/ipv4/conf/all/send_redirects", "0"),
            ("net/ipv4/conf/eth0/send_redirects", "0"),
        ])?;
    }
    // A bridge must not count as a hop, or these would run out.
    c.a1.nft("table inet ttl { chain input { type filter hook input priority 0; ip ttl 63 drop; ip6 hoplimit 63 drop; }; }")?;
    for (family, protocol) in KINDS {
        let path_of = |client: &Host, server: &Host| {
            let mut connection = busy(&client.dial(protocol, server.at(family, PORT)))?;
            let by_path =
                packets_by_path(&c.agent, || (0..EXCHANGES).try_for_each(|_| connection.ask().map(drop)))?;
            anyhow::Ok(by_path.iter().position(|&packets| packets >= 3 * EXCHANGES / 2))
        };
        for server in [&c.a1, &c.b1, &c.outside] {
            assert_eq!(path_of(&c.a0, server)?, Some(1), "{protocol} to {server} is not carried by tc");
        }
        assert_eq!(path_of(&c.far, &c.b1)?, Some(2), "{protocol} over {family} is not carried by XDP");
        assert_eq!(path_of(&c.a0, &c.a)?, None);
    }
    c.a0.udp(c.outside.at(Family::V4, PORT)).reaches(&[&c.outside])?.masqueraded_by(&c.a)?;
    no_checksum_errors(&c)
}

fn a_new_rule_or_service_reaches_a_transit_flow() -> Result<()> {
    let c = Cluster::builder().flags(&[ALL]).start()?;
    let to_address = |family| busy(&c.a0.udp(c.outside.at(family, PORT + 1)));
    let mut taken_over = [to_address(Family::V4)?, to_address(Family::V6)?];
    c.apply(
        Service::new(1)
            .ports(&[(Udp, PORT + 1, PORT)])
            .external_ips(c.outside.addresses())
            .backends(&[&c.a1]),
    )?;
    eventually(|| all_reach(&mut taken_over, &c.a1))?;

    let dials = KINDS.map(|(family, protocol)| c.a0.dial(protocol, c.b1.at(family, PORT)));
    let mut flows = dials.iter().map(busy).collect::<Result<Vec<_>>>()?;
    c.a.nft("insert rule inet cni through th dport 8080 drop")?;
    all_stop_within_two_seconds(&mut flows)
}

fn marked_and_policed_traffic_keeps_to_the_stack() -> Result<()> {
    let c = Cluster::builder().flags(&[ALL]).start()?;
    let dial = |port| c.a0.udp(c.b1.at(Family::V4, port));
    c.a.nft("insert rule inet cni through udp dport 8081 meta mark set 7\ninsert rule inet cni through udp sport 8081 meta mark set 7")?;
    assert!(is_fast_on(&c.a, &dial(PORT))? && !is_fast_on(&c.a, &dial(PORT + 1))?);
    // No Service has this port.
    c.a.nft("insert rule inet cni through udp dport 8080 limit rate over 1000000/second drop")?;
    logs(&c.agent, &["fast path is disabled", "for a rate limit"])?;
    eventually(|| {
        ensure!(!is_fast_on(&c.a, &dial(PORT))?, "the rule misses packets");
        Ok(())
    })
}

fn a_full_cache_costs_only_speed() -> Result<()> {
    let c = Cluster::builder().flags(&[ALL, "--max-flows=64", "--conntrack-udp-timeout=2s"]).start()?;
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    let dial = c.a0.udp(c.b1.at(Family::V4, PORT));
    let mut flows = (0..40).map(|_| busy(&dial)).collect::<Result<Vec<_>>>()?;
    assert_eq!(transit_flows(&c.agent)?, 16);
    all_reach(&mut flows, &c.b1)?;
    let _held = hold_all(&vec![c.a0.tcp(service.vip(Family::V4)); 50])?;
    sleep(Duration::from_secs(2));
    lb_tests::wait::within(scaled(40.0), || {
        ensure!(transit_flows(&c.agent)? == 0, "idle transit flows stay");
        Ok(())
    })
}
