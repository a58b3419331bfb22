//! What each of the chart's values renders, and which are refused.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use super::helm::*;
use crate::common::*;

tests![
    probes_follow_the_health_address,
    the_fast_path_takes_a_boolean_or_all,
    pods_are_readable_only_for_their_weights,
    moving_by_label_takes_one_daemon_set_and_none_of_kube_proxys_ports,
    the_config_map_is_named_by_its_content,
    an_upgrade_takes_a_tenth_of_the_nodes_at_a_time_unless_told_otherwise,
    every_affinity_keeps_off_fargate_and_virtual_nodes,
    every_object_takes_the_common_name_and_labels,
    the_service_account_and_its_role_can_come_from_elsewhere,
    both_containers_get_the_extra_variables_and_mounts,
    a_blank_value_renders_as_its_default,
    the_chart_can_be_a_dependency_and_be_disabled,
    the_values_of_a_release_without_the_newer_ones_can_be_reused,
    bad_values_are_refused_by_name,
    a_bad_configuration_is_refused_before_it_reaches_a_node,
    every_value_is_in_the_schema_and_the_readme,
];

fn probes_follow_the_health_address() -> Result<()> {
    for (address, expected) in [
        ("", json!({"path": "/readyz", "port": 10256})),
        ("0.0.0.0:1", json!({"path": "/readyz", "port": 1})),
        ("::", json!({"path": "/readyz", "port": 10256})),
        ("127.0.0.1", json!({"path": "/readyz", "port": 10256, "host": "127.0.0.1"})),
        ("[::1]:2", json!({"path": "/readyz", "port": 2, "host": "::1"})),
    ] {
        let objects = render("plain", &[&format!("config.healthzBindAddress={address}")])?;
        assert_eq!(agent(&objects)?["readinessProbe"]["httpGet"], expected, "for {address:?}");
    }
    Ok(())
}

fn the_fast_path_takes_a_boolean_or_all() -> Result<()> {
    for (value, flag) in [("true", "on"), ("false", "off"), ("on", "on"), ("off", "off"), ("all", "all")] {
        let objects = render("plain", &[&format!("fastPath={value}")])?;
        let flags = agent(&objects)?["args"].as_array().context("no flags")?;
        assert!(flags.contains(&json!(format!("--fast-path={flag}"))), "for {value}: {flags:?}");
    }
    Ok(())
}

fn pods_are_readable_only_for_their_weights() -> Result<()> {
    for is_on in [false, true] {
        let objects = render("plain", &[&format!("podWeights={is_on}")])?;
        let rules = find(&objects, "ClusterRole", "viplane")?["rules"].to_string();
        let flags = agent(&objects)?["args"].to_string();
        assert_eq!([rules.contains("pods"), flags.contains("--pod-weights")], [is_on; 2]);
    }
    Ok(())
}

fn moving_by_label_takes_one_daemon_set_and_none_of_kube_proxys_ports() -> Result<()> {
    let objects = render("migration", &[])?;
    assert!(objects.iter().all(|object| object["kind"] != "Job"));
    assert_eq!(pod(&objects)?["nodeSelector"], json!({"kubernetes.io/os": "linux"}));
    let container = agent(&objects)?;
    for flag in [
        "--activate-on-label=viplane/proxy=viplane",
        "--status-bind-address=0.0.0.0:10350",
        "--handover-timeout=30m",
    ] {
        assert!(items(&container["args"]).any(|given| given == flag), "{flag} is missing");
    }
    assert_eq!(container["readinessProbe"]["httpGet"], json!({"path": "/readyz", "port": 10350}));
    assert_eq!(container["livenessProbe"]["httpGet"], json!({"path": "/livez", "port": 10350}));
    assert_eq!(container["ports"], json!([{"name": "metrics", "containerPort": 10350}]));
    assert_eq!(named(&container["volumeMounts"], "xtables-lock")?["mountPath"], "/run/xtables.lock");
    let lock = named(&pod(&objects)?["volumes"], "xtables-lock")?;
    assert_eq!(lock["hostPath"], json!({"path": "/run/xtables.lock", "type": "FileOrCreate"}));

    let without_label = pod(&render("plain", &["handoverTimeout=30m"])?)?.to_string();
    for word in ["activate", "handover", "status-bind", "10349", "xtables"] {
        assert!(!without_label.contains(word), "{word} in {without_label}");
    }
    Ok(())
}

fn the_config_map_is_named_by_its_content() -> Result<()> {
    let render = |settings| config_map(&render("plain", settings)?).cloned();
    let plain = render(&[])?;
    assert_eq!(plain["immutable"], true);
    assert_ne!(render(&["config.mode=ipvs"])?["metadata"]["name"], plain["metadata"]["name"]);
    assert_eq!(plain["metadata"]["annotations"], Value::Null, "uninstalling must leave nothing");

    let kept = render(&["updateStrategy.type=OnDelete"])?;
    assert_eq!(kept["metadata"]["name"], plain["metadata"]["name"]);
    assert_eq!(kept["metadata"]["annotations"]["helm.sh/resource-policy"], "keep", "old pods still need it");
    Ok(())
}

fn an_upgrade_takes_a_tenth_of_the_nodes_at_a_time_unless_told_otherwise() -> Result<()> {
    let rolling = |most: Value| json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": most}});
    for (settings, expected) in [
        (&[][..], rolling(json!("10%"))),
        (&["rollingUpdate.maxUnavailable=1"], rolling(json!(1))),
        (&["updateStrategy.rollingUpdate.maxUnavailable=7"], rolling(json!(7))),
        (&["updateStrategy.type=OnDelete"], json!({"type": "OnDelete"})),
    ] {
        assert_eq!(daemon_set(&render("plain", settings)?)?["updateStrategy"], expected, "for {settings:?}");
    }
    Ok(())
}

fn every_affinity_keeps_off_fargate_and_virtual_nodes() -> Result<()> {
    let required = |terms: Value| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    let fargate =
        json!({"key": "eks.amazonaws.com/compute-type", "operator": "NotIn", "values": ["fargate"]});
    let virtual_node = json!({"key": "type", "operator": "NotIn", "values": ["virtual-kubelet"]});
    let expected = required(json!([{"matchExpressions": [fargate, virtual_node]}]));
    assert_eq!(pod(&render("plain", &[])?)?["affinity"], expected);

    let [pool, zone] = ["pool", "zone"].map(|key| json!({"key": key, "operator": "Exists"}));
    let own = required(json!([{"matchExpressions": [pool]}, {"matchExpressions": [zone]}]));
    let objects =
        render_file("--values", &json!({"affinity": own, "excludeNodes": {"type": []}}).to_string())?;
    let expected =
        required(json!([{"matchExpressions": [pool, fargate]}, {"matchExpressions": [zone, fargate]}]));
    assert_eq!(pod(&objects)?["affinity"], expected);
    Ok(())
}

fn every_object_takes_the_common_name_and_labels() -> Result<()> {
    for example in ["migration", "cleanup"] {
        let objects = render(example, &["fullnameOverride=proxy", "commonLabels.team=network"])?;
        assert!(!objects.is_empty());
        for object in &objects {
            assert!(text(&object["metadata"]["name"]).starts_with("proxy"), "{object}");
            for metadata in [Some(&object["metadata"]), object.pointer("/spec/template/metadata")] {
                assert!(metadata.is_none_or(|it| it["labels"]["team"] == "network"), "{object}");
            }
            assert_eq!(object.pointer("/spec/selector/matchLabels/team"), None, "a selector cannot change");
        }
    }
    Ok(())
}

fn the_service_account_and_its_role_can_come_from_elsewhere() -> Result<()> {
    let objects = render("plain", &["serviceAccount.create=false", "serviceAccount.name=own"])?;
    assert_eq!(kinds(&objects), ["ClusterRole", "ClusterRoleBinding", "ConfigMap", "DaemonSet"].into());
    assert_eq!(pod(&objects)?["serviceAccountName"], "own");
    assert_eq!(find(&objects, "ClusterRoleBinding", "viplane")?["subjects"][0]["name"], "own");

    let objects = render("plain", &["rbac.create=false", "serviceAccount.annotations.role=proxy"])?;
    assert_eq!(kinds(&objects), ["ConfigMap", "DaemonSet", "ServiceAccount"].into());
    assert_eq!(find(&objects, "ServiceAccount", "viplane")?["metadata"]["annotations"]["role"], "proxy");
    Ok(())
}

fn both_containers_get_the_extra_variables_and_mounts() -> Result<()> {
    let objects = render("everything", &["prepareNode=true"])?;
    let pod = pod(&objects)?;
    assert_eq!(named(&pod["volumes"], "hosts")?["hostPath"]["path"], "/etc/hosts");
    for container in [&pod["initContainers"][0], &pod["containers"][0]] {
        assert_eq!(named(&container["env"], "NO_COLOR")?["value"], "1");
        assert_eq!(named(&container["volumeMounts"], "hosts")?["mountPath"], "/etc/hosts");
    }
    Ok(())
}

fn a_blank_value_renders_as_its_default() -> Result<()> {
    let defaults = render("plain", &[])?;
    let others = "enabled commonLabels configFile fastPath nat backendHealth extraEnv serviceAccount rbac \
                  prepareNode affinity podAnnotations updateStrategy rollingUpdate monitoring task";
    for names in ["config", "podLabels", others] {
        let values: String = names.split(' ').map(|name| format!("{name}:\n")).collect();
        assert_eq!(render_file("--values", &values)?, defaults, "for {names}");
    }
    Ok(())
}

fn the_chart_can_be_a_dependency_and_be_disabled() -> Result<()> {
    let parent = tempfile::tempdir()?;
    let dependency =
        json!({"name": "viplane", "version": env!("CARGO_PKG_VERSION"), "condition": "viplane.enabled"});
    let chart = json!({"apiVersion": "v2", "name": "up", "version": "1.0.0", "dependencies": [dependency]});
    let values = json!({"viplane": {"enabled": true, "apiServers": ["https://192.0.2.1:6443"]}});
    fs::write(parent.path().join("Chart.yaml"), chart.to_string())?;
    fs::write(parent.path().join("values.yaml"), values.to_string())?;
    fs::create_dir(parent.path().join("charts"))?;
    run(Command::new("cp").args(["-R", CHART]).arg(parent.path().join("charts")))?;
    assert_eq!(template(Command::new("helm").current_dir(&parent))?, render("plain", &[])?);

    for example in ["everything", "cleanup"] {
        assert_eq!(render(example, &["enabled=false"])?, [] as [Value; 0]);
    }
    Ok(())
}

/// `helm upgrade --reuse-values` puts the installed chart's defaults in the place of this one's.
fn the_values_of_a_release_without_the_newer_ones_can_be_reused() -> Result<()> {
    let mut values = json!({"configFile": "", "rollingUpdate": {"maxUnavailable": 1}});
    let newer = "enabled fullnameOverride commonLabels activateOnLabel handoverTimeout statusPort podWeights \
                 extraEnv extraVolumes extraVolumeMounts serviceAccount rbac excludeNodes updateStrategy";
    newer.split(' ').for_each(|name| values[name] = Value::Null);
    let objects = render_file("--values", &values.to_string())?;
    assert_eq!(kinds(&objects), kinds(&render("plain", &[])?));
    assert_eq!(daemon_set(&objects)?["updateStrategy"]["rollingUpdate"]["maxUnavailable"], 1);
    Ok(())
}

fn bad_values_are_refused_by_name() -> Result<()> {
    for (example, setting, complaint) in [
        ("cleanup", "task.run=", "set apiServers"),
        ("plain", "apiServers={192.0.2.1}", "apiServers"),
        ("plain", "scheduler=fastest", "scheduler"),
        ("plain", "fastPath=some", "fastPath"),
        ("plain", "fastpath=false", "fastpath"),
        ("plain", "configFile=kind: ConfigMap", "config.conf by itself"),
        ("plain", "configFile=[", "configFile is not a YAML mapping"),
        ("plain", "task.run=kube-proxy-cleanup", "the nodes that kube-proxy has left"),
        ("plain", "task.run=check", "no node was found"),
        ("cleanup", "task.run=kube-proxy-cleanup", "task.kubeProxyImage"),
        ("everything", "config.metricsBindAddress=127.0.0.1:10249", "Prometheus cannot reach"),
        ("plain", "config.conntrack.udpTimeout=30", "udpTimeout"),
        ("plain", "activateOnLabel=viplane/proxy", "activateOnLabel"),
        ("migration", "handoverTimeout=1d", "handoverTimeout"),
        ("migration", "statusPort=10256", "statusPort cannot be 10256"),
        ("plain", "serviceAccount.create=false", "set serviceAccount.name"),
        ("plain", "updateStrategy.rollingUpdate.maxSurge=1", "maxSurge"),
    ] {
        let error = render(example, &[setting]).err().with_context(|| format!("{setting} was accepted"))?;
        assert!(error.to_string().contains(complaint), "{setting}: {error}");
    }
    Ok(())
}

fn a_bad_configuration_is_refused_before_it_reaches_a_node() -> Result<()> {
    for (flag, content, complaints) in [
        ("--values", "config:\n  clusterCidr: 10.244.0.0/16\n  mode: IPVS\n", &["clusterCidr", "mode"][..]),
        ("--set-file=configFile", "", &["configFile is empty"]),
        ("--set-file=configFile", "# Nothing.\n", &["configFile is empty"]),
        ("--set-file=configFile", "kind: KubeProxyConfiguration\nmode: IPVS\n", &["the mode IPVS"]),
    ] {
        let error = render_file(flag, content).err().with_context(|| format!("{content:?} was accepted"))?;
        assert!(complaints.iter().all(|it| error.to_string().contains(it)), "{content:?}: {error}");
    }
    Ok(())
}

fn every_value_is_in_the_schema_and_the_readme() -> Result<()> {
    /// The schema refuses values that it lacks, so this walk misses none.
    fn names(schema: &Value, values: &Value, prefix: &str) -> Vec<String> {
        let properties = schema["properties"].as_object().into_iter().flatten();
        let properties = properties.filter(|(name, _)| *name != "global");
        assert_eq!(schema["additionalProperties"], false, "in {prefix}");
        properties
            .flat_map(|(name, schema)| {
                assert!(values.get(name).is_some(), "values.yaml lacks {prefix}{name}");
                match schema.get("properties") {
                    Some(_) => names(schema, &values[name], &format!("{prefix}{name}.")),
                    None => vec![format!("{prefix}{name}")],
                }
            })
            .collect()
    }
    let schema = serde_json::from_str(&read("values.schema.json")?)?;
    let values = BTreeSet::from_iter(names(&schema, &serde_saphyr::from_str(&read("values.yaml")?)?, ""));
    let readme = read("README.md")?;
    let table = readme.split("\n## ").find(|section| section.starts_with("Values")).context("no Values")?;
    let rows = table.lines().filter_map(|line| Some(line.strip_prefix("| `")?.split_once('`')?.0.to_owned()));
    assert_eq!(rows.collect::<BTreeSet<_>>(), values);
    Ok(())
}

fn kinds(objects: &[Value]) -> BTreeSet<&str> {
    objects.iter().map(|object| text(&object["kind"])).collect()
}
