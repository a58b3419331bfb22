//! The agent's device, and the routes through it.

use std::net::{IpAddr, UdpSocket};

use anyhow::Result;
use lb_userspace::host::{self, Destinations, Hooked};

use crate::machine::{Machine, ip, on_machine};

tests![
    is_created_repaired_and_removed.in_vm(),
    a_strangers_device_of_that_name_is_left_alone,
    only_addresses_with_no_route_get_one,
    routes_are_repaired_and_pruned_after_a_restart.in_vm(),
    a_second_agent_is_refused,
];

fn ensure(m: &mut Machine) -> Result<u32> {
    m.call(async |host| host.ensure_own_device().await)
}

/// Asks for routes, and returns the addresses that then have one of ours.
fn route(m: &mut Machine, wanted: &[&str]) -> Result<Vec<String>> {
    let wanted = wanted.iter().map(|text| ip(text)).collect();
    let wanted = Destinations { ranges: &[], cluster_ips: &wanted, external: &Default::default() };
    m.call(async |host| host.route_services(wanted).await)?;
    let routes = m.node.ip("route show table all proto 118")?;
    Ok(routes.lines().filter_map(|line| Some(line.split_whitespace().next()?.to_owned())).collect())
}

fn source_for(destination: &str) -> Result<IpAddr> {
    let socket = UdpSocket::bind(if ip(destination).is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect((destination, 9))?;
    Ok(socket.local_addr()?.ip())
}

fn is_created_repaired_and_removed() -> Result<()> {
    on_machine(|m| {
        let describe = |m: &Machine| -> Result<String> {
            Ok(m.node.exec("ip -brief address show type veth")?
                + &m.node.exec("ip -brief link show type veth")?)
        };
        let own = ensure(m)?;
        let fresh = lb_tests::eventually(|| {
            let text = describe(m)?;
            anyhow::ensure!(text.matches(" UP ").count() == 4, "{text}");
            Ok(text)
        })?;
        assert!(!fresh.contains("fe80"), "{fresh}");
        let link = m.link("viplane0")?;
        assert_eq!((link.index, link.hooked), (own, Hooked::EgressOnly));
        assert_eq!((link.sources, m.link("viplane1")?.hooked), (vec![], Hooked::No));

        m.settle();
        m.node.ip("link set viplane1 down
            link set viplane0 mtu 1400 arp on address 02:00:00:00:00:09")?;
        assert!(m.wakes());
        assert_eq!(ensure(m)?, own);
        lb_tests::eventually(|| {
            ensure(m)?;
            let now = describe(m)?;
            anyhow::ensure!(now == fresh, "{now}\nis not\n{fresh}");
            Ok(())
        })?;

        m.node.ip(&format!("link set viplane1 netns {}", m.far.netns()))?;
        assert_ne!(ensure(m)?, own);
        for _ in 0..2 {
            m.call(async |host| host.cleanup().await)?;
            assert!(m.link("viplane0").is_err() && m.link("viplane1").is_err());
        }
        Ok(())
    })
}

fn a_strangers_device_of_that_name_is_left_alone() -> Result<()> {
    on_machine(|m| {
        m.node.ip("link add viplane0 type bridge")?;
        assert!(ensure(m).is_err_and(|error| error.to_string().contains("viplane did not create it")));
        m.call(async |host| host.cleanup().await)?;
        m.link("viplane0").map(drop)
    })
}

fn only_addresses_with_no_route_get_one() -> Result<()> {
    on_machine(|m| {
        m.uplink()?;
        m.node.ip(
            "link set eth0 mtu 1400\nroute add 10.97.0.0/16 via 192.0.2.2 table 7\nrule add lookup 7 pref 9",
        )?;
        ensure(m)?;
        let wanted = ["10.96.0.1", "10.97.0.1", "192.0.2.1", "fd00:96::1"];
        assert_eq!(route(m, &wanted)?, ["10.96.0.1", "fd00:96::1"]);
        assert_eq!(
            [source_for("10.96.0.1")?, source_for("fd00:96::1")?],
            ["192.0.2.1", "2001:db8::1"].map(ip)
        );
        assert!(m.node.ip("route get 10.96.0.1")?.contains("mtu 1400"));

        for (change, routed) in [
            ("route add default via 192.0.2.2", &["fd00:96::1"][..]),
            ("route add fd00:96::/112 via 2001:db8::2", &[]),
            ("route del default", &["10.96.0.1"]),
            ("rule del pref 9", &["10.96.0.1", "10.97.0.1"]),
        ] {
            m.settle();
            m.node.ip(change)?;
            assert!(m.wakes(), "after {change}");
            assert_eq!(route(m, &wanted)?, routed, "after {change}");
        }
        assert_eq!(route(m, &[])?, [""; 0]);
        Ok(())
    })
}

fn routes_are_repaired_and_pruned_after_a_restart() -> Result<()> {
    on_machine(|m| {
        m.uplink()?;
        ensure(m)?;
        let wanted = ["10.96.0.1", "10.96.0.2", "fd00:96::1"];
        assert_eq!(route(m, &wanted)?, wanted);
        for damage in ["route del 10.96.0.1", "link set viplane0 down", "link del viplane0"] {
            m.node.ip(damage)?;
            ensure(m)?;
            assert_eq!(route(m, &wanted)?, wanted, "after {damage}");
        }
        m.node.ip("route add default via 192.0.2.2")?;
        m.restart()?;
        assert_eq!(route(m, &wanted[..1])?, [""; 0]);
        Ok(())
    })
}

fn a_second_agent_is_refused() -> Result<()> {
    on_machine(|m| {
        let first = host::lock()?;
        assert!(host::lock().is_err_and(|error| error.to_string().contains("another lb-agent")));
        drop(m.far.run(host::lock)?);
        drop(first);
        // A process that another test is starting may hold the descriptor for a moment.
        lb_tests::eventually(host::lock).map(drop)
    })
}
