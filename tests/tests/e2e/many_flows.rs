//! What a large flow table costs `lbctl` and the agent.

use std::process::Command;

use lb_common::{Addr, Flow, FlowKey, Role, Tuple};
use lb_tests::proxy::lbctl;
use lb_userspace::datapath::Maps;

use crate::common::*;
use crate::housekeeping::{maps, usage_of};

tests![
    lbctl_reads_them_in_little_memory,
    per_service_metrics_take_little_memory,
    a_backend_with_only_established_connections_leaves_without_a_sweep,
    a_long_lived_udp_flow_moves_without_waiting_for_a_sweep,
];

/// Enough for `lbctl maps flows` to need a second page.
const FLOWS: u32 = 30_000;
/// The limit on the heap of `lbctl`. Holding all those flows would take more.
const HEAP_BYTES: u32 = 22 << 20;

/// Fills the table with copies of one SNATed connection, and returns the bytes that all have had in reply.
///
/// Real connections would take long, and fill the conntrack table that the whole machine shares.
fn fill(c: &Cluster) -> Result<(Connection, u64)> {
    let service = c.apply(Service::new(1).with_node_port().backends(&[&c.b1]))?;
    let (connection, _) = c.outside.tcp(service.on(&c.a, Family::V4)).hold()?;
    let maps = maps(c)?;
    let entries = eventually(|| {
        let before = tcp_entries(&maps)?;
        std::thread::sleep(scaled(0.3));
        ensure!(before == tcp_entries(&maps)?, "the last ACK was still to come");
        Ok(before)
    })?;
    assert_eq!(entries.len(), 3);

    // The copies differ in the client's address and, since SNAT has one address, in the backend's.
    let client = Addr::from(c.outside.address(Family::V4));
    let backend = Addr::from(c.b1.address(Family::V4));
    let copies = (1..FLOWS).flat_map(|number| {
        let change = move |mut tuple: Tuple| {
            for addr in [&mut tuple.source, &mut tuple.destination] {
                if *addr == client {
                    *addr = Addresses::new("100.64.0.0", "::").plus(number).ip(Family::V4).into();
                } else if *addr == backend {
                    *addr = Addresses::new("100.96.0.0", "::").plus(number % 16).ip(Family::V4).into();
                }
            }
            tuple
        };
        let snat_port = lb_common::Port::new(10_000 + (number / 16) as u16);
        entries.iter().map(move |&(key, mut entry)| {
            let mut tuple = change(key.tuple(entry.flipped != 0));
            entry.becomes = change(entry.becomes);
            match entry.role() {
                Role::Front => entry.becomes.ports.source = snat_port,
                Role::Back => tuple.ports.destination = snat_port,
                _ => {}
            }
            let mut key = FlowKey::default();
            entry.flipped = key.set(&tuple).into();
            entry.cookie = number * 2 + 1;
            // The rest of this word is a hash of the first key. An entry without one is taken on trust.
            entry.state = entry.state() as u32;
            (key, entry)
        })
    });
    maps.flows.put_all(copies)?;
    maps.census.set(&(maps.census.get()? + u64::from(FLOWS) - 1))?;
    let replies = entries.iter().filter(|(_, entry)| entry.role() != Role::Front);
    let reply_bytes: u64 = replies.map(|(_, entry)| entry.traffic.bytes).sum();
    assert!(reply_bytes > 0);
    Ok((connection, reply_bytes * u64::from(FLOWS)))
}

fn tcp_entries(maps: &Maps) -> Result<Vec<(FlowKey, Flow)>> {
    let mut entries = Vec::new();
    maps.scan_flows(|&key, &entry| entries.push((key, entry)))?;
    entries.retain(|(key, _)| key.protocol() == libc::IPPROTO_TCP as u8);
    Ok(entries)
}

/// Runs `lbctl` with a limit on its heap.
fn limited(c: &Cluster, arguments: &str) -> Result<String> {
    let lbctl = lbctl(arguments)?;
    let mut command = Command::new("prlimit");
    command.arg(format!("--data={HEAP_BYTES}")).arg(lbctl.get_program()).args(lbctl.get_args());
    let output = c.a.output(&mut command)?;
    ensure!(output.status.success(), "lbctl {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

fn lbctl_reads_them_in_little_memory() -> Result<()> {
    let c = Cluster::start()?;
    let (_connection, reply_bytes) = fill(&c)?;
    let count = FLOWS as usize;

    let flows: Vec<Value> = serde_json::from_str(&limited(&c, "flows -p tcp -o json")?)?;
    let client = |flow: &Value| flow["client"].as_str().unwrap().parse::<SocketAddr>().unwrap();
    assert_eq!(flows.len(), count);
    assert!(flows.iter().map(client).is_sorted_by(|a, b| a < b));
    assert_eq!(flows.iter().map(|flow| flow["out_bytes"].as_u64().unwrap()).sum::<u64>(), reply_bytes);
    assert_eq!(limited(&c, "flows -p tcp")?.lines().count(), 1 + count);

    assert_eq!(limited(&c, "maps flows -p tcp")?.lines().count(), 1 + 3 * count);
    assert_eq!(limited(&c, "maps -o json -s s1")?.matches(r#""role": "front""#).count(), count);
    assert!(limited(&c, "top -d 0.1")?.contains("default/s1"));
    assert!(limited(&c, "services --stats")?.contains("default/s1"));

    assert_eq!(limited(&c, "flows --delete -p tcp")?, format!("deleted {FLOWS} flows\n"));
    assert_eq!(tcp_entries(&maps(&c)?)?, []);
    Ok(())
}

fn per_service_metrics_take_little_memory() -> Result<()> {
    let c = Cluster::builder().flags(&["--per-service-metrics"]).start()?;
    let status = format!("/proc/{}/status", c.agent.pid().context("the agent has ended")?);
    let peak_kib = || -> Result<u64> {
        let status = std::fs::read_to_string(&status)?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
        Ok(peak.trim_end_matches("kB").trim().parse()?)
    };
    c.settle()?;
    let before = peak_kib()?;
    let (_connection, reply_bytes) = fill(&c)?;
    wait::within(scaled(60.0), || {
        let sent =
            c.agent.metrics()?.sum("viplane_service_bytes_total", r#"service="s1",direction="out""#)?;
        ensure!(sent as u64 == reply_bytes, "{sent} bytes rather than {reply_bytes}");
        Ok(())
    })?;
    // Holding the flows would take over 20 MiB.
    let growth = peak_kib()? - before;
    assert!(growth < 8 << 10, "the agent grew by {growth} KiB");
    Ok(())
}

/// Waits for two sweeps to end, since the first may have begun already. The agent must log at `-v=2`.
fn await_whole_sweep(c: &Cluster) -> Result<()> {
    let sweeps = || c.agent.log().matches("swept").count();
    let wanted = sweeps() + 2;
    wait::within(scaled(60.0), || {
        ensure!(sweeps() >= wanted, "the agent does not sweep");
        Ok(())
    })
}

fn a_long_lived_udp_flow_moves_without_waiting_for_a_sweep() -> Result<()> {
    let c = Cluster::builder().flags(&["-v=2"]).start()?;
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    let (mut flow, _) = c.a0.udp(service.vip(Family::V4)).hold()?;
    for _ in 0..5 {
        std::thread::sleep(Duration::from_millis(100));
        flow.ask()?;
    }
    await_whole_sweep(&c)?;
    c.apply(service.backends(&[&c.a1]))?;
    logs(
        &c.agent,
        &[&format!("{} was removed and still has 1 long-lived flows", c.b1.at(Family::V4, PORT))],
    )?;
    eventually(|| all_reach(std::slice::from_mut(&mut flow), &c.a1))
}

fn a_backend_with_only_established_connections_leaves_without_a_sweep() -> Result<()> {
    let c = Cluster::builder().flags(&["-v=4"]).start()?;
    let count = |text| c.agent.log().matches(text).count();
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    let (mut connection, _) = c.a0.tcp(service.vip(Family::V4)).hold()?;
    assert_eq!(usage_of(&maps(&c)?, "s1")?.len(), 1);
    await_whole_sweep(&c)?;

    let service = c.apply(service.backends(&[&c.b2]))?;
    logs(&c.agent, &["backends were removed", "sweep needed: false"])?;
    assert_eq!(count("sweep needed: true"), 0);
    assert_eq!(connection.ask()?.backend, c.b1.name());

    // A UDP flow must move.
    c.a0.udp(service.vip(Family::V4)).ask()?;
    c.apply(service.backends(&[&c.b1]))?;
    logs(&c.agent, &["backends were removed", "sweep needed: true"])
}
