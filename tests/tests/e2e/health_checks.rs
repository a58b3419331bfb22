//! Active health checks. Passive health is off throughout, so that only the checks take a backend out.

use std::io::Read;
use std::process::Command;

use lb_tests::process::{Log, Process};

use crate::common::*;
use crate::refusing_backends::{OWN_PORT, OWN_PORTS, serve};

tests![
    a_tcp_check_takes_a_stopped_server_out_and_brings_it_back,
    a_dns_check_takes_a_stopped_dnsmasq_out,
    an_http_check_goes_by_the_status_on_its_own_port,
    all_backends_are_used_when_all_fail,
    a_verdict_outlives_the_agent,
    a_bad_annotation_is_named_and_checks_nothing,
];

const ONLY_CHECKS: &[&str] = &["--backend-health=off"];

fn checked(service: Service, check: &str) -> Service {
    service.annotation("viplane/health-check", check).annotation("viplane/health-check-interval", "100ms")
}

/// Waits until so many backends fail their check, counting each once for each port and family.
fn await_unhealthy(c: &Cluster, expected: f64) -> Result<()> {
    eventually(|| {
        let unhealthy = c.agent.metrics()?.sum("viplane_backends_unhealthy", "")?;
        ensure!(unhealthy == expected, "{unhealthy} backends are unhealthy");
        Ok(())
    })?;
    c.settle()
}

fn a_tcp_check_takes_a_stopped_server_out_and_brings_it_back() -> Result<()> {
    in_each_setup(ONLY_CHECKS, |c, setup| {
        let (first, _second) = (serve(&c.b1)?, serve(&c.b2)?);
        let service =
            c.apply(checked(setup.service(1), "tcp").ports(&OWN_PORTS).backends(&[&c.b1, &c.b2]))?;
        let dials = [Tcp, Udp].map(|protocol| all_ways_in(c, &service, protocol)).concat();
        drop(first);
        await_unhealthy(c, 4.0)?;
        dials.iter().try_for_each(|dial| dial.reaches(&[&c.b2]).map(drop))?;
        assert_eq!(tally(dials[2].backends(100)?), counts(&[(&c.b2, 100)]));
        let why = format!("the health check on port {OWN_PORT} fails: connection refused");
        assert_eq!(comes_to_be(c, &service, &c.b1, "unhealthy")?["why"], why);
        let explanation =
            c.agent.lbctl(&format!("explain {} {}", c.a0.address(Family::V4), dials[0].target()))?;
        assert!(explanation.contains(&format!("excluded, unhealthy: {why}")), "{explanation}");

        let _first = serve(&c.b1)?;
        await_unhealthy(c, 0.0)?;
        dials.iter().try_for_each(|dial| dial.reaches(&[&c.b1, &c.b2]).map(drop))
    })
}

/// Starts a DNS server that gives the host's own address for `web.test`.
fn dnsmasq(host: &Host) -> Result<Process> {
    let mut command = Command::new("dnsmasq");
    command.args(["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"]);
    command.arg(format!("--address=/web.test/{}", host.address(Family::V4)));
    let process = Process::spawn(host, command, &Log::new(&format!("dnsmasq on {host}"))?)?;
    eventually(|| resolve(&host.udp(host.at(Family::V4, 53))))?;
    Ok(process)
}

/// The address of `web.test`.
fn resolve(dial: &Dial) -> Result<std::net::IpAddr> {
    let (mut socket, mut reply) = (dial.open()?.socket, [0; 512]);
    socket.set_read_timeout(Some(scaled(2.0)))?;
    socket.send(b"id\x01\0\0\x01\0\0\0\0\0\0\x03web\x04test\0\0\x01\0\x01")?;
    let size = socket.read(&mut reply).with_context(|| dial.to_string())?;
    Ok((*reply[..size].last_chunk::<4>().context("the reply is too short")?).into())
}

fn a_dns_check_takes_a_stopped_dnsmasq_out() -> Result<()> {
    in_each_setup(ONLY_CHECKS, |c, setup| {
        let (first, _second) = (dnsmasq(&c.b1)?, dnsmasq(&c.b2)?);
        let service = checked(setup.service(1), "dns").ports(&[(Udp, 53, 53), (Tcp, 53, 53)]);
        let service = c.apply(service.backends(&[&c.b1, &c.b2]))?;
        // It still holds its port, as a server does that hangs.
        let mut first = first;
        first.signal(nix::sys::signal::Signal::SIGSTOP)?;
        await_unhealthy(c, 4.0)?;
        assert_eq!(listed_backend(c, &service, &c.b2)?["state"], "serving");
        for dial in all_ways_in(c, &service, Udp).iter().cycle().take(100) {
            assert_eq!(resolve(dial)?, c.b2.address(Family::V4), "{dial}");
        }
        Ok(())
    })
}

fn an_http_check_goes_by_the_status_on_its_own_port() -> Result<()> {
    // The nodes are the backends, and each one's agent is the HTTP server: a Local Service fails where it has no pod.
    let c = Cluster::builder().both_nodes().flags(ONLY_CHECKS).start()?;
    let local = Service::new(2).with_load_balancer().spec("externalTrafficPolicy", "Local");
    let local = c.apply(local.backends(&[&c.a1]))?;
    let check = format!("http:{}/healthz?from=viplane", local.health_check_port());
    let service = c.apply(checked(Service::new(1), &check).backends(&[&c.a, &c.b]))?;
    let listed = comes_to_be(&c, &service, &c.b, "unhealthy")?;
    assert_eq!(
        listed["why"],
        format!("the health check on port {} fails: HTTP status 503", local.health_check_port())
    );
    c.a0.tcp(service.vip(Family::V4)).reaches(&[&c.a])?;
    c.apply(local.backends(&[&c.b1]))?;
    comes_to_be(&c, &service, &c.a, "unhealthy")?;
    await_unhealthy(&c, 4.0)?;
    c.a0.tcp(service.vip(Family::V4)).reaches(&[&c.b]).map(drop)
}

fn all_backends_are_used_when_all_fail() -> Result<()> {
    let c = Cluster::builder().flags(ONLY_CHECKS).start()?;
    let service = c.apply(checked(Service::new(1), "tcp:1").with_node_port().backends(&[&c.a1, &c.b1]))?;
    await_unhealthy(&c, 8.0)?;
    logs(&c.agent, &["s1", "fails its health check, so all of them are used"])?;
    comes_to_be(&c, &service, &c.b1, "last_resort")?;
    all_ways_in(&c, &service, Tcp).iter().try_for_each(|dial| dial.reaches(&[&c.a1, &c.b1]).map(drop))
}

fn a_verdict_outlives_the_agent() -> Result<()> {
    let c = Cluster::builder().flags(ONLY_CHECKS).start()?;
    let _server = serve(&c.b2)?;
    let service = c.apply(
        checked(Service::new(1), "tcp").with_node_port().ports(&OWN_PORTS).backends(&[&c.b1, &c.b2]),
    )?;
    await_unhealthy(&c, 4.0)?;
    no_request_fails(&c, &service, || {
        c.agent.kill();
        c.agent.start()?;
        c.settle()
    })?;
    let _returned = serve(&c.b1)?;
    await_unhealthy(&c, 0.0)
}

fn a_bad_annotation_is_named_and_checks_nothing() -> Result<()> {
    let c = Cluster::builder().flags(ONLY_CHECKS).start()?;
    let cases = [
        ("viplane/health-check", "http/ HTTP/1.0\r\nHost: x", "must be percent-encoded"),
        ("viplane/health-check", "http://192.0.2.100/", "does not have a port"),
        ("viplane/health-check", "ping", "is not tcp[:PORT]"),
        ("viplane/healthcheck", "tcp", "did you mean viplane/health-check?"),
        ("viplane/slow-start", "60", "ignoring it"),
        ("viplane/close-removed-after", "-1s", "is negative"),
    ];
    for (number, (key, value, complaint)) in (1..).zip(cases) {
        let service = c.apply(Service::new(number).annotation(key, value).backends(&[&c.b1]))?;
        logs(&c.agent, &[&service.name(), key, complaint])?;
        c.a0.tcp(service.vip(Family::V4)).reaches(&[&c.b1])?;
    }
    assert!(!c.agent.log().contains('\r'));
    assert!(!c.agent.lbctl("maps statuses")?.contains("serving"));
    Ok(())
}
