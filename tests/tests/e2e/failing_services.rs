//! A Service that fails is named by the metrics, and its fault by `lbctl explain`.

use lb_tests::apiserver::ApiServer;
use lb_tests::wait::within;

use crate::common::*;
use crate::lbctl::{ask, each, run};

tests![
    explain_names_each_planted_fault,
    failures_are_counted_by_service_and_never_fall,
    only_the_services_that_failed_last_have_series,
];

const V4: Family = Family::V4;
const FAILURES: &str = "viplane_service_failures_total";

/// Creates a ready Pod at the address of `host`, as a scheduler and a kubelet would.
fn run_pod(api: &ApiServer, name: &str, app: &str, host: &Host) -> Result<()> {
    const PODS: &str = "/api/v1/namespaces/default/pods";
    let container =
        json!({"name": "app", "image": "app", "ports": [{"name": "http", "containerPort": PORT}]});
    let spec = json!({"nodeName": host.node_name(), "containers": [container]});
    let pod = json!({"metadata": {"name": name, "labels": {"app": app}}, "spec": spec});
    // The namespace's service account may not be there yet.
    within(scaled(60.0), || api.request("POST", PODS, &pod))?;
    api.mark_pod_ready(name, host.address(V4))
}

/// Creates a Service on port 80, and returns its address.
fn expose(api: &ApiServer, name: &str, selector: Value, target_port: Value) -> Result<SocketAddr> {
    let spec =
        json!({"selector": selector, "ports": [{"name": "web", "port": 80, "targetPort": target_port}]});
    let service = json!({"metadata": {"name": name}, "spec": spec});
    let service = api.request("POST", "/api/v1/namespaces/default/services", &service)?;
    Ok(SocketAddr::new(serde_json::from_value(service["spec"]["clusterIP"].clone())?, 80))
}

/// Waits until `lbctl explain` finds just these kinds of problem, and checks that its text has these words.
fn comes_to_find(c: &Cluster, question: &str, kinds: &[&str], words: &[&str]) -> Result<()> {
    comes_to_find_while(c, question, kinds, words, || Ok(()))
}

/// The same, while a client keeps making this `attempt`.
fn comes_to_find_while(
    c: &Cluster,
    question: &str,
    kinds: &[&str],
    words: &[&str],
    attempt: impl Fn() -> Result<()>,
) -> Result<()> {
    within(scaled(60.0), || {
        attempt()?;
        let answer = ask(c, &format!("explain {question}"))?;
        ensure!(
            answer["service"].is_object() && each(&answer["problems"], "kind") == json!(kinds),
            "{question}, for {kinds:?} and {words:?}: {answer}"
        );
        let text = run(&c.a, &format!("explain {question}"))?.stdout;
        ensure!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in\n{text}");
        ensure!(kinds.is_empty() || !text.contains("forwarded"), "{text}");
        Ok(())
    })
}

fn explain_names_each_planted_fault() -> Result<()> {
    let c = Cluster::builder().api_server().build()?;
    let api = c.api()?;
    let _controllers = api.start_controllers("endpointslice,serviceaccount")?;
    c.agent.start()?;
    run_pod(api, "web-1", "web", &c.b1)?;
    run_pod(api, "shop-1", "shop", &c.a0)?;
    let wrong_port = expose(api, "wrong-port", json!({"app": "web"}), json!(PORT + 2))?;
    let web = expose(api, "web", json!({"app": "web"}), json!("http"))?;
    expose(api, "shop", json!({"app": "shop"}), json!("http"))?;
    expose(api, "typo", json!({"app": "wbe"}), json!("http"))?;
    expose(api, "wrong-name", json!({"app": "web"}), json!("htpp"))?;
    expose(api, "no-selector", Value::Null, json!("http"))?;
    let backend = format!("{} (web-1 on node-b)", c.b1.at(V4, PORT));

    comes_to_find(&c, "wrong-port", &[], &["forwarded to"])?;
    [&c.a0, &c.a1, &c.a0].iter().try_for_each(|client| client.tcp(wrong_port).is_refused())?;
    comes_to_find(&c, "wrong-port", &["refusing"], &["targetPort", "web-1 on node-b", "ejected"])?;

    comes_to_find(&c, "typo", &["empty_slices"], &["selector"])?;
    comes_to_find(&c, "wrong-name", &["no_such_port"], &["targetPort", "named web"])?;
    comes_to_find(&c, "no-selector", &["no_slice"], &["no EndpointSlice"])?;

    comes_to_find(&c, "shop-1 web", &[], &["Pod default/shop-1", &format!("forwarded to {backend}")])?;
    let (dial, client) = (c.a0.tcp(web), c.a0.address(V4));
    let policy = format!(
        "table inet netpol {{ chain forward {{ type filter hook forward priority 0; ip saddr {client} tcp dport {PORT} drop; }}; }}"
    );
    c.a.nft(&policy)?;
    dial.is_dropped()?;
    for question in ["web", "shop web:80"] {
        comes_to_find(
            &c,
            question,
            &["blocked"],
            &["never left this node", "NetworkPolicy", "default/shop-1"],
        )?;
    }
    comes_to_find(&c, &format!("{} web", c.a1.address(V4)), &[], &[])?;
    c.a.nft("delete table inet netpol")?;
    let _held = dial.hold()?;
    // A block is noted a moment after it happens, and only a connection after that withdraws the note.
    let comes_to_recover = || comes_to_find_while(&c, "web", &[], &[], || dial.ask().map(drop));
    comes_to_recover()?;
    // Some implementations of NetworkPolicy answer with an ICMP error.
    c.a.nft(&policy.replace("drop", "reject"))?;
    comes_to_find_while(&c, "web", &["blocked"], &[], || dial.is_refused())?;
    c.a.nft("delete table inet netpol")?;
    comes_to_recover()?;

    // All of that, and the names, are there without the agent.
    c.agent.kill();
    let flow = &ask(&c, "flows web --state established")?[0];
    assert_eq!(
        [&flow["client_pod"], &flow["pod"], &flow["node_name"]],
        ["default/shop-1", "web-1", "node-b"]
    );
    for command in ["svc web", "flows -a default/web", "top web -d 0.1"] {
        let text = c.agent.lbctl(command)?;
        assert!(text.contains("web-1 on node-b") && !text.contains("wrong-port"), "{text}");
    }
    comes_to_find(&c, "typo", &["empty_slices"], &[])?;
    c.a.nft(&policy)?;
    comes_to_find_while(&c, "shop-1 web", &["blocked"], &[], || dial.is_dropped())?;

    // The next agent removes what has gone meanwhile, and the refusals are remembered beyond the ejection.
    api.kubectl("delete service shop typo", "")?;
    c.agent.start()?;
    within(scaled(60.0), || {
        let (pods, ports) = (ask(&c, "maps pods")?.to_string(), ask(&c, "maps empty_ports")?.to_string());
        ensure!(pods.contains("web-1") && !pods.contains("shop-1"), "{pods}");
        ensure!(ports.contains("no_slice") && !ports.contains("empty_slices"), "{ports}");
        ensure!(ask(&c, "svc wrong-port")?[0]["backends"][0]["state"] == "serving", "it is still ejected");
        Ok(())
    })?;
    comes_to_find(&c, "wrong-port", &["refusing"], &["targetPort", "likely to fail"])?;
    let _server = Server::start(&c.b1, &[c.b1.address(V4)], &[PORT + 2], &[Tcp])?;
    c.a0.tcp(wrong_port).ask()?;
    comes_to_find(&c, "wrong-port", &[], &["forwarded to"])
}

/// The refused, unanswered and endpointless connections of a Service.
fn failures(c: &Cluster, service: &str) -> Result<[f64; 3]> {
    let metrics = c.agent.metrics()?;
    let count = |reason| {
        metrics.sum(FAILURES, &format!(r#"namespace="default",service="{service}",reason="{reason}""#))
    };
    Ok([count("refused")?, count("unanswered")?, count("no_endpoints")?])
}

fn failures_are_counted_by_service_and_never_fall() -> Result<()> {
    let c = Cluster::start()?;
    let [fine, refusing, silent, empty, _] = c.apply_all([
        Service::new(1).backends(&[&c.a1]),
        Service::new(2).ports(&[(Tcp, 80, PORT + 2), (Tcp, 81, PORT)]).backends(&[&c.a1]),
        Service::new(3).backends(&[&c.b1]),
        Service::new(4),
        Service::new(5).only(V4).ports(&[(Tcp, 80, PORT)]).weighted(&c.a1, 1).weighted(&c.a2, 0),
    ])?;
    c.b1.nft("table inet dead { chain in { type filter hook input priority 0; tcp dport 8080 drop; }; }")?;
    let _waiting = c.a0.run(|| {
        let socket = Tcp.socket(silent.vip(V4))?;
        socket.set_nonblocking(true)?;
        // It is under way, and the kernel repeats its SYN.
        let _ = socket.connect(&silent.vip(V4).into());
        anyhow::Ok(socket)
    })?;
    c.a0.tcp(fine.vip(V4)).ask()?;
    [&c.a0, &c.a2, &c.a0].iter().try_for_each(|client| client.tcp(refusing.vip(V4)).is_refused())?;
    c.a.tcp(refusing.vip(Family::V6)).is_refused()?;
    c.a0.udp(empty.vip(V4)).is_refused()?;
    c.a.tcp(empty.vip(V4)).is_refused()?;

    assert_eq!([failures(&c, "s2")?, failures(&c, "s4")?], [[4.0, 0.0, 0.0], [0.0, 0.0, 2.0]]);
    let metrics = c.agent.metrics()?;
    assert!(!metrics.0.contains(r#"service="s1""#), "a Service with no failure has series");
    for (service, state, count) in [
        ("s2", "ejected", 1),
        ("s2", "serving", 3),
        ("s4", "serving", 0),
        ("s5", "draining", 1),
        ("s5", "serving", 1),
    ] {
        let labels = format!(r#"service="{service}",state="{state}""#);
        assert_eq!(metrics.sum("viplane_service_backends", &labels)?, f64::from(count), "{labels}");
    }

    c.apply(refusing.ports(&[(Tcp, 81, PORT)]))?;
    c.delete(&empty)?;
    eventually(|| {
        assert_eq!(failures(&c, "s2")?, [4.0, 0.0, 0.0]);
        ensure!(failures(&c, "s4").is_err(), "a deleted Service has series");
        ensure!(matches!(failures(&c, "s3")?, [0.0, (1.0..), 0.0]), "no SYN counts as unanswered");
        Ok(())
    })?;
    c.agent.restart(&[])?;
    assert_eq!(failures(&c, "s2")?, [4.0, 0.0, 0.0]);
    Ok(())
}

fn only_the_services_that_failed_last_have_series() -> Result<()> {
    let c = Cluster::start()?;
    let services: [_; 253] = c.apply_all(std::array::from_fn(|n| Service::new(n as u16 + 1).only(V4)))?;
    let fail = |services: &[Service]| {
        c.a0.run(|| services.iter().try_for_each(|it| c.a0.tcp(it.vip(V4)).is_refused()))
    };
    fail(&services[..3])?;
    // The datapath's clock is coarse.
    std::thread::sleep(Duration::from_millis(20));
    fail(&services[3..])?;
    let metrics = c.agent.metrics()?;
    assert_eq!(
        [metrics.sum(FAILURES, "")?, metrics.sum("viplane_service_series_omitted", "")?],
        [250.0, 3.0]
    );
    assert!(failures(&c, "s1").is_err());

    std::thread::sleep(Duration::from_millis(20));
    fail(&services[..1])?;
    assert_eq!(failures(&c, "s1")?, [0.0, 0.0, 2.0]);
    Ok(())
}
