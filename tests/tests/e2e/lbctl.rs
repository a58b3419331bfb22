//! Each `lbctl` command against a live datapath.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use lb_tests::proxy::lbctl;

use crate::common::*;

tests![
    services_counts_connections_with_the_agent_down,
    services_shows_draining_and_dead_backends,
    flows_shows_translations_and_paths,
    flows_deletes_only_what_matches,
    explain_predicts_the_backend_and_changes_nothing,
    explain_says_why_a_connection_fails,
    trace_follows_flows_and_drops_and_ends_cleanly.in_newest_vm(),
    top_ranks_the_busy_service_first,
    status_lists_attachments_and_maps,
    maps_decodes_every_pinned_map,
    exit_codes_tell_failures_apart,
];

const V4: Family = Family::V4;

/// How a command ended.
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `lbctl`, whatever its exit code.
pub fn run(node: &Host, arguments: &str) -> Result<Outcome> {
    let output = node.output(&mut lbctl(arguments)?)?;
    let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    assert!(!stdout.contains('\x1b'), "a pipe got colours");
    Ok(Outcome { code: output.status.code().context("lbctl was killed")?, stdout, stderr })
}

pub fn ask(c: &Cluster, arguments: &str) -> Result<Value> {
    let Outcome { stdout, stderr, .. } = run(&c.a, &format!("{arguments} -o json"))?;
    serde_json::from_str(&stdout).with_context(|| format!("lbctl {arguments}: {stderr}"))
}

/// One field of each object in a list.
pub fn each(list: &Value, field: &str) -> Value {
    list.as_array().into_iter().flatten().map(|item| item[field].clone()).collect()
}

/// The lines of a text, with single spaces.
fn lines(text: &str) -> Vec<String> {
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

fn services_counts_connections_with_the_agent_down() -> Result<()> {
    let c = Cluster::start()?;
    let service = c.apply(Service::new(1).with_node_port().weighted(&c.a1, 3).weighted(&c.b1, 1))?;
    let (vip, a1, b1) = (service.vip(V4), c.a1.at(V4, PORT), c.b1.at(V4, PORT));
    let mut held = hold_all(&vec![c.a0.tcp(vip); 4])?;
    held[0].download(100_000)?;
    c.agent.kill();

    let table = lines(&c.agent.lbctl(&format!("services -a {vip} -p tcp"))?);
    assert_eq!(table[1], "-> RemoteAddress:Port Forward Weight ActiveConn InActConn");
    assert!(table[2].starts_with(&format!("TCP {vip} rr default/s1")), "{table:?}");
    assert!(table[3].starts_with(&format!("-> {a1} Masq 3 2 0")), "{table:?}");
    assert_eq!(table[4..], [format!("-> {b1} Masq 1 2 0 on node-b")]);

    let stats = &ask(&c, &format!("services --stats -a {vip} -p tcp"))?[0];
    assert_eq!((&stats["connections"], each(&stats["backends"], "connections")), (&json!(4), json!([2, 2])));
    assert!(
        stats["out_bytes"].as_u64() > Some(100_000) && stats["in_bytes"].as_u64() < Some(100_000),
        "{stats}"
    );
    let kinds = each(&ask(&c, "services -s default/s1 -p tcp")?, "kind");
    assert_eq!(kinds, json!(["ClusterIP", "ClusterIP", "NodePort", "NodePort"]));
    Ok(())
}

fn services_shows_draining_and_dead_backends() -> Result<()> {
    let c = Cluster::start()?;
    let service = c.apply(Service::new(1).backends(&[&c.a2]))?;
    let vip = service.vip(V4);
    let _held = c.a0.tcp(vip).hold()?;
    c.apply(service.backends(&[&c.a1, &c.b1]))?;
    c.b1.nft("table inet dead { chain in { type filter hook input priority 0; tcp dport 8080 drop; }; }")?;
    let clients: Vec<_> = c.outside_addresses(V4).take(8).collect();
    in_parallel(&clients, |&client| c.outside.tcp(vip).from(client).retrying().ask())?;

    let table = lines(&c.agent.lbctl(&format!("services -a {vip} -p tcp"))?);
    assert!(table[4].starts_with(&format!("-> {} Masq 0 1 0 draining", c.a2.at(V4, PORT))), "{table:?}");
    assert!(table[5].contains("ejected for") && !table[3].contains("ejected"), "{table:?}");
    let explained = ask(&c, &format!("explain {} {vip}", c.a0.address(V4)))?;
    assert_eq!(
        each(&explained["backends"], "excluded"),
        json!([null, "draining", "passed over: it answers nobody"])
    );
    assert_eq!(each(&explained["problems"], "kind"), json!(["unanswered"]));
    assert_eq!(explained["problems"][0]["backends"], json!([c.b1.at(V4, PORT)]));
    Ok(())
}

fn flows_shows_translations_and_paths() -> Result<()> {
    for (flag, path) in
        [("--fast-path=off", "stack"), ("--fast-path=on", "tc"), ("--xdp-interfaces=eth0", "xdp")]
    {
        let c = Cluster::builder().flags(&[flag]).start()?;
        let service = c.apply(Service::new(1).with_node_port().backends(&[&c.b1]))?;
        for family in FAMILIES {
            let address = service.on(&c.a, family);
            let (mut connection, answer) = c.outside.tcp(address).hold()?;
            (0..3).try_for_each(|_| connection.ask().map(drop))?;
            let flows = ask(&c, &format!("flows -a {address} --state established --path {path}"))?;
            assert_eq!(each(&flows, "client"), json!([connection.source()?]), "{}", c.agent.lbctl("flows")?);
            assert_eq!(each(&flows, "source"), json!([answer.client]));
            assert_eq!(each(&flows, "backend"), json!([c.b1.at(family, PORT)]));
            assert_eq!((&flows[0]["path"], &flows[0]["reply_path"]), (&json!(path), &json!(path)));
            assert_eq!((&flows[0]["service"]["name"], &flows[0]["snat"]), (&json!("s1"), &json!(true)));
        }
    }
    Ok(())
}

fn flows_deletes_only_what_matches() -> Result<()> {
    let c = Cluster::start()?;
    let services = c.apply_all([1, 2].map(|number| Service::new(number).backends(&[&c.b1])))?;
    let mut held = hold_all(&services.each_ref().map(|service| c.a0.tcp(service.vip(V4))))?;
    c.agent.kill();
    assert_eq!(run(&c.a, "flows --delete")?.code, 2);
    assert_eq!(ask(&c, "flows --delete -s s1")?, json!({"deleted": 1}));
    assert_eq!(ask(&c, "flows -s s1")?, json!([]));
    assert_eq!(
        ask(&c, &format!("services -p tcp -a {}", services[0].vip(V4)))?[0]["backends"][0]["active"],
        0
    );
    assert!(held[0].try_ask().is_err());
    held[1].ask()?;
    c.agent.lbctl("flows --delete --all")?;
    assert_eq!(ask(&c, "flows")?, json!([]));
    Ok(())
}

fn explain_predicts_the_backend_and_changes_nothing() -> Result<()> {
    let c = Cluster::start()?;
    let service = c.apply(Service::new(1).with_node_port().backends(&[&c.a1, &c.a2, &c.b1]))?;
    for family in FAMILIES {
        let ways = [
            (&c.a0, "pod", json!("veth-a0")),
            (&c.a, "node", Value::Null),
            (&c.outside, "outside", json!("eth0")),
        ];
        for ((client, kind, device), dial) in ways.into_iter().zip(ways_in(&c, &service, family, Tcp)) {
            dial.ask()?;
            let question = format!("explain {} {}", client.address(family), dial.target());
            let (first, second) = (ask(&c, &question)?, ask(&c, &question)?);
            assert_eq!(first["backend"], second["backend"], "asking took a turn");
            assert_eq!((&first["client_kind"], &first["device"]), (&json!(kind), &device));
            assert_eq!(first["snat"], kind != "pod");
            assert_eq!(first["backend"], json!(dial.ask()?.server), "{first}");
        }
    }
    let sticky = c.apply(Service::new(2).affinity(60).backends(&[&c.a1, &c.b1]))?.vip(V4);
    let question = format!("explain {} {sticky}", c.a0.address(V4));
    assert_eq!(ask(&c, &question)?["by_affinity"], false);
    assert_eq!(
        [ask(&c, "flows -s s2")?, ask(&c, "maps affinity")?, ask(&c, "maps usage -s s2")?],
        [json!([]), json!([]), json!([])]
    );
    c.a0.tcp(sticky).ask()?;
    assert_eq!(ask(&c, &question)?["by_affinity"], true);
    Ok(())
}

fn explain_says_why_a_connection_fails() -> Result<()> {
    let c = Cluster::start()?;
    let [empty, local, guarded] = c.apply_all([
        Service::new(1),
        Service::new(2).with_node_port().spec("externalTrafficPolicy", "Local").backends(&[&c.b1]),
        Service::new(3)
            .with_load_balancer()
            .spec("loadBalancerSourceRanges", ["203.0.113.0/24"])
            .backends(&[&c.a1]),
    ])?;
    let question = |address| format!("explain {} {address}", c.outside.address(V4));
    for (address, verdict, reason) in [
        (empty.vip(V4), "refused", json!("no_endpoints")),
        (empty.cluster_ips().at(V4, 1), "refused", json!("unused_port")),
        (local.on(&c.a, V4), "dropped", json!("no_local_endpoints")),
        (guarded.public(V4), "dropped", json!("source_range")),
        (c.b1.at(V4, PORT), "not_a_service", Value::Null),
    ] {
        let answer = ask(&c, &question(address))?;
        assert_eq!((&answer["verdict"], &answer["reason"]), (&json!(verdict), &reason), "{answer}");
        assert_eq!(run(&c.a, &question(address))?.code, 1);
    }
    assert!(
        run(&c.a, &question(local.on(&c.a, V4)))?.stdout.contains("excluded, not among this node's backends")
    );
    assert_eq!(ask(&c, &question(guarded.public(V4)))?["source_ranges"], json!(["203.0.113.0/24"]));
    assert_eq!(ask(&c, "status")?["drops"]["source_range"], 0);

    c.apply_all([
        Service::new(4).endpoints([Endpoint::of(&c.a1).starting(), Endpoint::of(&c.b1).stopped()]),
        Service::new(5).weighted(&c.a1, 0),
    ])?;
    for (target, kind, words) in [
        ("s4", "none_ready", "2 endpoints, and none is ready"),
        ("default/s5:80", "all_draining", "weight 0"),
        ("s4:81", "unused_port", "80/TCP (tcp-80)"),
    ] {
        assert_eq!(each(&ask(&c, &format!("explain {target}"))?["problems"], "kind"), json!([kind]));
        let text = run(&c.a, &format!("explain {} {target}", c.a0.address(Family::V6)))?.stdout;
        assert!(text.contains(words), "{text}");
    }
    Ok(())
}

/// Starts a trace, and returns once it says that it is on.
fn start_trace(c: &Cluster, options: &str) -> Result<Child> {
    let mut command = lbctl(&format!("trace -o json --timeout {} {options}", scaled(20.0).as_secs()))?;
    let mut child = c.a.run(|| command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn())?;
    let greeting = BufReader::new(child.stderr.as_mut().context("no pipe")?).lines().next().transpose()?;
    ensure!(greeting.as_deref().is_some_and(|line| line.contains("Ctrl-C")), "{greeting:?}");
    Ok(child)
}

fn trace_follows_flows_and_drops_and_ends_cleanly() -> Result<()> {
    let c = Cluster::start()?;
    let [served, empty] = c.apply_all([Service::new(1).backends(&[&c.b1]), Service::new(2)])?;
    let is_off = || Ok::<_, anyhow::Error>(ask(&c, "maps tracing")?[0]["seconds_left"].is_null());
    assert!(is_off()?);

    let trace = start_trace(&c, &format!("--count 2 -a {}", c.a0.address(V4)))?;
    assert!(run(&c.a, "trace")?.stderr.contains("another `lbctl trace`"));
    c.a1.tcp(served.vip(V4)).ask()?;
    c.a0.tcp(served.vip(V4)).ask()?;
    c.a0.tcp(empty.vip(V4)).is_refused()?;
    let output = trace.wait_with_output()?;
    let records: Value = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .collect::<Result<_, _>>()?;
    assert!(output.status.success() && is_off()?, "{records}");
    assert_eq!(each(&records, "event"), json!(["flow_opened", "refused"]));
    assert_eq!(each(&records, "reason"), json!([null, "no_endpoints"]));
    assert_eq!(each(&records, "address"), json!([served.vip(V4), empty.vip(V4)]));
    assert_eq!(each(&records, "backend"), json!([c.b1.at(V4, PORT), null]));
    assert_eq!(each(&records, "node_name"), json!(["node-b", null]));
    assert_eq!(each(&each(&records, "service"), "name"), json!(["s1", "s2"]));

    let forgotten = start_trace(&c, "")?;
    let mut killed = start_trace(&c, "--force")?;
    assert!(String::from_utf8(forgotten.wait_with_output()?.stderr)?.contains("has stopped this trace"));
    killed.kill()?;
    killed.wait()?;
    eventually(|| is_off()?.then_some(()).context("tracing outlives its reader"))
}

fn top_ranks_the_busy_service_first() -> Result<()> {
    let c = Cluster::start()?;
    let [quiet, busy] = c.apply_all([1, 2].map(|number| Service::new(number).backends(&[&c.b1])))?;
    let _held = hold_all(&vec![c.a0.tcp(quiet.vip(V4)); 3])?;
    let load = Load::talking(&c.a0.tcp(busy.vip(V4)))?;
    let view = ask(&c, "top -p tcp")?;
    assert_eq!(each(&each(&view["services"], "service"), "name"), json!(["s2", "s1"]));
    assert_eq!(each(&view["services"], "active"), json!([1, 3]));
    let backend = &view["services"][0]["backends"][0];
    assert_eq!(backend["address"], json!(c.b1.at(V4, PORT)));
    assert!(backend["packets_per_second"].as_f64() > Some(0.0) && backend["connections_per_second"] == 0.0);
    assert_eq!(ask(&c, "top -d 0.1 --sort active")?["services"][0]["service"]["name"], "s1");
    load.finish().map(drop)
}

fn status_lists_attachments_and_maps() -> Result<()> {
    let c = Cluster::builder().flags(&["--xdp-interfaces=eth0"]).start()?;
    let service = c.apply(Service::new(1))?;
    c.a0.tcp(service.vip(V4)).is_refused()?;
    let status = c.agent.lbctl_json("status")?;
    assert!(status["agent"]["running"] == true && status["agent"]["last_sync"].is_string(), "{status}");
    assert_eq!(status["drops"]["no_endpoints"], c.agent.metrics()?.drops("no_endpoints")?);
    let frontends = status["maps"].as_array().into_iter().flatten().find(|map| map["name"] == "frontends");
    let frontends = frontends.context("no such map")?;
    assert_eq!(frontends["entries"], ask(&c, "services")?.as_array().map_or(0, Vec::len));
    assert!(frontends["memory_bytes"].as_u64() > Some(0));
    let text = lines(&c.agent.lbctl("status")?);
    assert!(
        text.iter().any(|line| line == "eth0 native tcx tcx" || line == "eth0 native clsact clsact"),
        "{text:?}"
    );

    c.agent.kill();
    assert_eq!((run(&c.a, "status")?.code, &ask(&c, "status")?["agent"]["running"]), (1, &json!(false)));
    Ok(())
}

fn maps_decodes_every_pinned_map() -> Result<()> {
    let c = Cluster::start()?;
    let ranges = ["192.0.2.0/24", "2001:db8::/64"];
    let service = Service::new(1).with_load_balancer().spec("loadBalancerSourceRanges", ranges);
    let service = c.apply(service.scheduler("wrr").affinity(60).weighted(&c.a1, 3).weighted(&c.a2, 2))?;
    let answer = c.a0.tcp(service.vip(V4)).ask()?;

    let all = ask(&c, "maps")?;
    for name in
        c.a.exec("ls /sys/fs/bpf/viplane/maps")?.lines().filter(|name| !["traces", "ended"].contains(name))
    {
        assert!(all[name].is_array(), "{name} is not decoded");
    }
    assert_eq!(each(&all["affinity"], "address"), json!([c.a0.address(V4)]));
    assert_eq!(each(&all["affinity"], "backend"), json!([answer.server]));
    assert!(ranges.iter().all(|range| all["ranges"].to_string().contains(range)), "{}", all["ranges"]);
    assert_ne!(all["tables"], json!([]));
    let settings = lines(&c.agent.lbctl("maps settings")?);
    assert!(settings.contains(&format!("pods {}", lb_tests::node::CLUSTER_CIDR)), "{settings:?}");
    let backends = ask(&c, &format!("maps backends -a {}", c.a1.address(Family::V6)))?;
    assert_eq!(backends[0]["backend"], json!(c.a1.at(Family::V6, PORT)));
    Ok(())
}

fn exit_codes_tell_failures_apart() -> Result<()> {
    let c = Cluster::start()?;
    c.apply(Service::new(1).backends(&[&c.a1]))?;
    for (node, arguments, code, complaint) in [
        (&c.a, "services -n nowhere", 1, "nothing matches"),
        (&c.a, "services -a 10.0.0", 2, "expected an address"),
        (&c.a, "svc nonsense", 1, "nothing matches"),
        (&c.a, "explain nonsense", 1, "no Service named nonsense"),
        (&c.a, "explain nobody s1", 1, "no Pod named nobody"),
        (&c.a, "explain s1:nonsense", 2, "80/TCP (tcp-80)"),
        (&c.a, "explain 10.0.0.1 [::1]:80", 2, "IPv6"),
        (&c.a, "explain 10.0.0.1 10.0.0.2:80 -i eth9", 2, "no device eth9"),
        (&c.b, "services", 3, "lb-agent has not run"),
    ] {
        let outcome = run(node, arguments)?;
        assert!(
            outcome.code == code && outcome.stderr.contains(complaint),
            "{arguments}: {}",
            outcome.stderr
        );
    }
    for arguments in ["services", "maps -o json", "top -d 0.1 --count 100000"] {
        let (mut command, (_, closed)) = (lbctl(arguments)?, std::io::pipe()?);
        let output = c.a.output(command.stdout(closed))?;
        assert!(output.status.success() && output.stderr.is_empty(), "{arguments}: {output:?}");
    }
    Ok(())
}
