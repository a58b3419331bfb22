//! The manual's page on canaries, followed with kubectl and Kubernetes' own controllers.

use lb_tests::apiserver::ApiServer;
use lb_tests::wait::within;

use crate::common::*;

tests![pods_get_shares_by_their_labels_and_drain_without_a_failed_request];

const PAGE: &str = "canaries.md";

/// Runs a kubectl command that the page gives, with `pod` for `$POD`.
fn follow(api: &ApiServer, command: &str, pod: &str) -> Result<String> {
    ensure!(manual(PAGE)?.contains(&format!("kubectl {command}\n")), "{PAGE} does not give `{command}`");
    api.kubectl(&command.replace("$POD", pod), "")
}

/// Does what a scheduler and a kubelet would for the Pods of a track, one for each host. Returns their names.
fn run_pods(api: &ApiServer, track: &str, hosts: &[&Host]) -> Result<Vec<String>> {
    const PODS: &str = "/api/v1/namespaces/default/pods";
    let names = within(scaled(60.0), || {
        let list = api.request("GET", &format!("{PODS}?labelSelector=track={track}"), &Value::Null)?;
        let names =
            list["items"].as_array().into_iter().flatten().filter_map(|it| it["metadata"]["name"].as_str());
        let names: Vec<_> = names.map(String::from).collect();
        ensure!(names.len() == hosts.len(), "the track {track} has the Pods {names:?}");
        Ok(names)
    })?;
    for (name, host) in names.iter().zip(hosts) {
        let binding = json!({"metadata": {"name": name}, "target": {"name": host.node_name()}});
        api.request("POST", &format!("{PODS}/{name}/binding"), &binding)?;
        api.mark_pod_ready(name, host.address(Family::V4))?;
    }
    Ok(names)
}

fn comes_to_warn(api: &ApiServer, reason: &str, text: &str) -> Result<()> {
    eventually(|| {
        let list = api.request("GET", "/api/v1/namespaces/default/events", &Value::Null)?;
        let mut events = list["items"].as_array().into_iter().flatten();
        let says_it =
            |event: &Value| event["reason"] == reason && event["message"].to_string().contains(text);
        ensure!(events.any(says_it), "no Event {reason} says {text:?}");
        Ok(())
    })
}

fn pods_get_shares_by_their_labels_and_drain_without_a_failed_request() -> Result<()> {
    let c = Cluster::builder().api_server().flags(&["--pod-weights"]).build()?;
    let api = c.api()?;
    let _controllers = api.start_controllers("deployment,replicaset,endpointslice,serviceaccount")?;
    c.agent.start()?;
    logs(&c.agent, &["--pod-weights needs the permission"])?;
    api.kubectl("create clusterrole pods --verb=list,watch --resource=pods", "")?;
    api.kubectl("create clusterrolebinding pods --clusterrole=pods --user=system:kube-proxy", "")?;

    api.kubectl("apply -f -", &block_of_manual(PAGE, "kind: Deployment")?)?;
    let stable = run_pods(api, "stable", &[&c.a1, &c.b1])?;
    let canary = run_pods(api, "canary", &[&c.b2])?.remove(0);
    let service = api.request("GET", "/api/v1/namespaces/default/services/web", &Value::Null)?;
    let dial = c.a0.tcp(SocketAddr::new(serde_json::from_value(service["spec"]["clusterIP"].clone())?, 80));
    let shares_become = |shares: &[(&Host, usize)]| {
        within(scaled(60.0), || {
            let total = shares.iter().map(|(_, share)| share).sum();
            let found = tally(dial.clone().patience(scaled(0.5)).backends(total)?);
            ensure!(found == counts(shares), "{found:?}");
            Ok(())
        })
    };
    shares_become(&[(&c.a1, 90), (&c.b1, 90), (&c.b2, 10)])?;
    follow(api, "label pods -l app=web,track=canary viplane/weight=9 --overwrite", "")?;
    shares_become(&[(&c.a1, 30), (&c.b1, 30), (&c.b2, 30)])?;

    let loads =
        [Load::connecting(&dial)?, Load::talking(&dial)?, Load::talking(&dial)?, Load::talking(&dial)?];
    follow(api, "label pod $POD viplane/weight=0 --overwrite", &stable[0])?;
    eventually(|| dial.reaches(&[&c.b1, &c.b2]))?;
    assert!(c.agent.lbctl("services -s web")?.contains("draining: its weight is 0"));
    c.agent.restart(&["--pod-weights"])?;
    dial.reaches(&[&c.b1, &c.b2])?;
    loads.into_iter().try_for_each(|load| load.finish().map(drop))?;

    // The drained Pod loses its label, and so takes its slice's weight. The others keep their own.
    api.kubectl(&format!("label pod {} viplane/weight-", stable[0]), "")?;
    api.kubectl("annotate endpointslices -l kubernetes.io/service-name=web viplane/weight=18", "")?;
    shares_become(&[(&c.a1, 20), (&c.b1, 10), (&c.b2, 10)])?;
    comes_to_warn(api, "WeightOnManagedSlice", "--pod-weights")?;
    api.kubectl(&format!("label pod {canary} viplane/weight=heavy --overwrite"), "")?;
    comes_to_warn(api, "InvalidLabel", &canary)?;
    api.kubectl("annotate service web viplane/scheduler- viplane/schedular=wrr", "")?;
    comes_to_warn(api, "InvalidAnnotation", "did you mean viplane/scheduler?")?;
    comes_to_warn(api, "WeightsIgnored", "viplane/scheduler=wrr")?;
    api.kubectl("label pods -l app=web viplane/weight=0 --overwrite", "")?;
    comes_to_warn(api, "AllBackendsDraining", "refused")?;

    follow(api, "annotate service web viplane/slow-start=60s", "")?;
    follow(api, "annotate service web viplane/close-removed-after=30s", "")?;
    eventually(|| {
        c.agent.lbctl("maps frontends")?.contains("SLOW_START").then_some(()).context("no slow start")
    })
}
