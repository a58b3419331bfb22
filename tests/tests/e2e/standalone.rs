//! Running without a cluster, as the manual's page on that describes it.

use std::process::Command;

use lb_tests::node::{Lan, default_routes};
use lb_tests::process::{Log, Process};
use lb_tests::store::MANIFESTS;
use nix::sys::signal::Signal;

use crate::common::*;
use crate::lbctl::run;

tests![
    two_boxes_with_keepalived_fail_over_and_serve,
    a_held_vip_is_served_and_may_keep_the_clients_address,
    the_health_path_follows_the_backends,
    a_rejected_manifest_shows_until_it_is_mended,
    sighup_reads_a_change_that_nothing_announced,
    check_needs_no_privilege_and_changes_nothing,
];

const PAGE: &str = "standalone.md";
const V4: Family = Family::V4;

/// A machine on the LAN.
fn join(lan: &Lan, name: &str, number: u8) -> Result<Host> {
    let host = Host::machine(name, Lan::address(number))?;
    lan.join(&host, "")?;
    Ok(host)
}

fn start_agent(host: &Host, manifest: &str) -> Result<Proxy> {
    host.forward()?;
    host.write(&format!("{MANIFESTS}/web.yaml"), manifest)?;
    let agent = Proxy::new(host, Program::Viplane, &[&format!("--manifests={MANIFESTS}")])?;
    agent.start()?;
    Ok(agent)
}

fn start_keepalived(host: &Host, priority: &str) -> Result<Process> {
    let configuration = block_of_manual(PAGE, "vrrp_instance")?.replace("priority 110", priority);
    host.write("/run/keepalived.conf", configuration)?;
    let mut command = Command::new("keepalived");
    command.args([
        "--dont-fork",
        "--log-console",
        "--no-syslog",
        "--vrrp",
        "--use-file=/run/keepalived.conf",
    ]);
    Process::spawn(host, command, &Log::new(&format!("keepalived on {host}"))?)
}

fn two_boxes_with_keepalived_fail_over_and_serve() -> Result<()> {
    let lan = Lan::new(Offload::default())?;
    let (first, second, client) =
        (join(&lan, "lb1", 11)?, join(&lan, "lb2", 12)?, join(&lan, "client", 100)?);
    let (web1, web2) = (join(&lan, "web1", 21)?, join(&lan, "web2", 22)?);
    let (stopping, _staying) = (Server::standard(&web1)?, Server::standard(&web2)?);
    let manifest = block_of_manual(PAGE, "kind: EndpointSlice")?;
    let _agents = [start_agent(&first, &manifest)?, start_agent(&second, &manifest)?];
    let _daemons = [start_keepalived(&first, "priority 110")?, start_keepalived(&second, "priority 100")?];

    let dial = client.tcp(Lan::address(80).at(V4, 80)).patience(scaled(0.5));
    let comes_to_serve = |master: &Host, backends: &[&Host]| {
        wait::within(scaled(40.0), || dial.reaches(backends)?.seen_as(master))
    };
    comes_to_serve(&first, &[&web1, &web2])?;
    drop(stopping);
    comes_to_serve(&first, &[&web2])?;

    // The first box still speaks VRRP, so only its track script can make it give way.
    first
        .nft("table inet cut { chain out { type filter hook output priority 0; tcp dport 8080 drop; }; }")?;
    comes_to_serve(&second, &[&web2]).context("after the first box lost its servers")?;
    first.nft("delete table inet cut")?;
    lan.ip("link set lb2 down")?;
    comes_to_serve(&first, &[&web2]).context("after the second box died")
}

fn a_held_vip_is_served_and_may_keep_the_clients_address() -> Result<()> {
    let lan = Lan::new(Offload::default())?;
    let (balancer, client) = (join(&lan, "lb1", 11)?, join(&lan, "client", 100)?);
    let server = Host::new("web", side_address(1, 2))?;
    let inside = node::bring_up("inside", side_address(1, 1));
    balancer.ip(&format!("link add inside type veth peer name eth0 netns {}\n{inside}", server.netns()))?;
    server.ip(&(node::bring_up("eth0", server.addresses()) + &default_routes("eth0", side_address(1, 1))))?;
    let _server = Server::standard(&server)?;

    let service = |number| Service::new(number).endpoints([Endpoint::at(server.addresses())]);
    let masked = service(2).external_ips(service(2).cluster_ips());
    let local = service(3).external_ips(service(3).cluster_ips()).spec("externalTrafficPolicy", "Local");
    let services = [service(1), masked, local];
    let objects: Vec<_> = services.iter().flat_map(Service::objects).collect();
    let agent =
        start_agent(&balancer, &json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string())?;
    for (service, source) in services.iter().zip([client.addresses(), side_address(1, 1), client.addresses()])
    {
        let vips = service.cluster_ips();
        let sees_the_source = |(family, protocol)| {
            let seen = client.dial(protocol, service.vip(family)).ask()?.client.ip();
            ensure!(seen == source.ip(family), "the server of {} saw {seen}", service.name());
            Ok(())
        };
        // A VIP may also be routed to the load balancer.
        client.ip(&each_family(|f| format!("route add {} via {}", vips.ip(f), balancer.address(f))))?;
        KINDS.into_iter().try_for_each(sees_the_source)?;
        balancer.ip(&each_family(|f| format!("addr add {} dev eth0{}", vips.ip(f), f.pick("", " nodad"))))?;
        client.ip(&each_family(|f| format!("route replace {} dev eth0", vips.ip(f))))?;
        let _other_port = Server::start(&balancer, &vips.both(), &[22], &[Tcp])?;
        for (family, protocol) in KINDS {
            eventually(|| client.tcp(vips.at(family, 22)).patience(scaled(0.5)).reaches(&[&balancer]))?;
            sees_the_source((family, protocol))?;
            balancer.dial(protocol, service.vip(family)).reaches(&[&server])?;
        }
    }
    assert!(!agent.log().contains("WARN"), "{}", agent.log());
    Ok(())
}

fn the_health_path_follows_the_backends() -> Result<()> {
    let c = Cluster::start()?;
    let ask = |path: &str| c.a.get(&format!("http://127.0.0.1:10249/services/{path}"));
    let service = c.apply(Service::new(1).only(V4).weighted(&c.a1, 1).weighted(&c.b1, 1))?;
    let healthy = json!({"healthy": true, "healthyBackends": {"tcp-80": 2, "udp-80": 2}});
    assert_eq!(serde_json::from_str::<Value>(ask("default/s1")?.body())?, healthy);
    for (path, status) in
        [("default/s1/tcp-80", 200), ("default/s1/other", 404), ("default/s2", 404), ("s1", 404)]
    {
        assert_eq!(ask(path)?.status(), status, "{path}");
    }
    c.apply(service.clone().weighted(&c.a1, 0).weighted(&c.b1, 0))?;
    assert_eq!(ask("default/s1")?.status(), 503, "with every backend drained");
    c.apply(
        service
            .annotation("viplane/health-check", "tcp:1")
            .annotation("viplane/health-check-interval", "100ms"),
    )?;
    eventually(|| {
        (ask("default/s1")?.status() == 503).then_some(()).context("healthy, with every check failing")
    })
}

fn a_rejected_manifest_shows_until_it_is_mended() -> Result<()> {
    let c = Cluster::start()?;
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    let comes_to_reject = |count: f64| {
        eventually(|| {
            let rejected = c.agent.metrics()?.sum("viplane_manifests_rejected", "")?;
            (rejected == count).then_some(()).with_context(|| format!("{rejected} are rejected"))
        })
    };
    c.a.write(&format!("{MANIFESTS}/s1.json"), "{\"kind\": \x1b[")?;
    comes_to_reject(1.0)?;
    let status = run(&c.a, "status")?;
    assert!(status.code == 1 && status.stdout.contains("s1.json"), "{}", status.stdout);
    let health = c.a.get("http://127.0.0.1:10256/healthz")?;
    assert!(health.status() == 200 && health.body().contains("s1.json"), "{}", health.body());
    c.a0.tcp(service.vip(V4)).reaches(&[&c.b1])?;
    c.apply(service)?;
    comes_to_reject(0.0)?;
    assert_eq!(c.agent.lbctl_json("status")?["rejected_manifests"], 0);
    Ok(())
}

fn sighup_reads_a_change_that_nothing_announced() -> Result<()> {
    let c = Cluster::start()?;
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    // The same size and time, written through a link outside the folder.
    let file = format!("{MANIFESTS}/s1.json");
    c.a.write("/run/changed", c.a.read(&file)?.replace("10.244.2.11", "10.244.2.12"))?;
    c.a.feed(
        "sh -e",
        &format!("touch -r {file} /run/changed; ln {file} /run/link; cp -p /run/changed /run/link"),
    )?;
    c.agent.signal(Signal::SIGHUP)?;
    logs(&c.agent, &["SIGHUP"])?;
    eventually(|| c.a0.tcp(service.vip(V4)).reaches(&[&c.b2]))?;
    c.agent.check_running()
}

fn check_needs_no_privilege_and_changes_nothing() -> Result<()> {
    let host = Host::machine("lb1", Lan::address(11))?;
    let check = |manifest: &str| {
        host.write(&format!("{MANIFESTS}/web.yaml"), manifest)?;
        let agent = Program::Viplane.command()?;
        let mut command = Command::new("setpriv");
        command.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(agent.get_program());
        let output = host.output(command.args(["--check", &format!("--manifests={MANIFESTS}")]))?;
        anyhow::Ok((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat())?))
    };
    let good = block_of_manual(PAGE, "kind: EndpointSlice")?;
    let (passes, text) = check(&good)?;
    assert!(passes && text.contains("Services to serve: 1") && !text.contains("WARN"), "{text}");
    let (passes, text) = check(&good.replace("port: 80}", "port: 80000}"))?;
    assert!(!passes && text.contains("web.yaml:") && text.contains("spec.ports[0].port"), "{text}");
    let (passes, text) = check(&good.replace("health-check", "helth-check"))?;
    assert!(passes && text.contains("did you mean viplane/health-check?"), "{text}");
    assert_eq!(host.exec("find /sys/fs/bpf -name viplane")? + &host.ip("link show type veth")?, "");
    Ok(())
}
