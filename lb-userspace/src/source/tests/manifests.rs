//! Manifests as people save, break and replace them.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use tempfile::TempDir;

use super::*;
use crate::config::tests::manual::example;

const WEB: &str = include_str!("web.yaml");

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, text)| save(&folder, name, text));
    folder
}

fn save(folder: &TempDir, name: &str, text: impl AsRef<[u8]>) {
    fs::write(folder.path().join(name), text).unwrap();
}

async fn start(path: &Path) -> Result<Source> {
    Source::start(&from_flags(&format!("--manifests={}", path.display()))).await
}

/// A Service and its slice.
fn pair(name: &str, number: u8) -> String {
    format!("{}\n{}\n", service(name), slice(name, number))
}

/// The first update from a file that holds `text`, and its warnings.
async fn read(text: impl AsRef<[u8]>) -> Result<(Update, String)> {
    let folder = folder(&[]);
    save(&folder, "m.yaml", text);
    let mut source = start(folder.path()).await?;
    let notices = source.shared.lock().store.take_notices();
    Ok((next(&mut source).await, notices.into_iter().map(|notice| notice.message + "\n").collect()))
}

async fn warnings(text: &str) -> String {
    read(text).await.unwrap().1
}

#[tokio::test]
async fn every_usual_form_gives_the_same_services() {
    let (expected, _) = read(WEB).await.unwrap();
    assert_eq!(summary(&expected), ["web=10.244.1.5"]);
    let port = &expected.services[0].1.ports[0];
    assert_eq!(
        (port.node_port, port.local[0].weight, port.scheduler.unwrap().name()),
        (Some(30080), 3, "wrr")
    );

    let objects: Vec<Value> = serde_saphyr::from_multiple(WEB).unwrap();
    let list = json!({"apiVersion": "v1", "items": objects, "kind": "List", "metadata": {}});
    let typed = json!({"kind": "ServiceList", "items": [with(objects[0].clone(), "kind", Value::Null)]});
    let others = "kind: Deployment\nspec: {replicas: 2}\n---\n\
                  apiVersion: serving.knative.dev/v1\nkind: Service\nmetadata: {name: web, namespace: shop}\n";
    let forms = [
        WEB.replace('\n', "\r\n"),
        WEB.replace('\n', "  \n").trim_end().into(),
        WEB.replace("port: 80\n", "port: 80.0 # Plain HTTP.\n").replace("\"3\"", "3"),
        WEB.replace("spec:\n", "status:\nspec:\n  externalIPs: null\n"),
        WEB.replace("port: 80\n", "port: 0120\n").replace("port: 8080", "port: 08080"),
        format!("\u{feff}{WEB}"),
        format!("---\n# Source: chart/empty.yaml\n---\n{WEB}---\n{others}...\n---\n"),
        format!("{list:#}"),
        format!("[{list}]"),
        format!("{}{}", objects[0], objects[1]),
        format!("{typed}\n---\n{}", objects[1]),
        serde_saphyr::to_string(&list).unwrap(),
    ];
    let utf16 = format!("\u{feff}{WEB}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for form in forms.map(String::into_bytes).into_iter().chain([utf16]) {
        let text = String::from_utf8_lossy(&form);
        let (update, _) = read(&form).await.unwrap_or_else(|error| panic!("{error}: {text}"));
        assert_eq!(update.services, expected.services, "{text}");
    }
}

#[tokio::test]
async fn the_manuals_example_is_served_without_a_warning() {
    let (update, warnings) = read(example("kind: EndpointSlice")).await.unwrap();
    assert_eq!(warnings, "");
    assert_eq!(summary(&update), ["web=10.244.1.5,10.244.2.5"]);
}

#[tokio::test]
async fn an_error_names_the_file_line_and_field() {
    for (old, new, expected) in [
        ("port: 80\n", "port: 70000\n", "m.yaml:13: spec.ports[0].port: must be a port number"),
        ("port: 8080", "port: '8080'", "m.yaml:28: ports[0].port: invalid type: string \"8080\""),
        ("10.96.0.10", "10.96.0", "m.yaml:10: spec.clusterIP: \"10.96.0\" is not an IP address"),
        (
            "10.244.2.5",
            "'fd00::5'",
            "m.yaml:32: endpoints[1].addresses[0]: fd00::5 does not match the slice's",
        ),
        ("30080\n", "30080\n  - {name: http, port: 81}\n", "m.yaml:15: spec.ports[1].name: each port needs"),
        ("kind: Service", "kind: service", "m.yaml:2: kind: must be spelt Service"),
        ("  name: web\n", "", "m.yaml:3: metadata.name: is missing"),
        ("name: web\n", "name: \"w\\e[2Jb\"\n", "m.yaml:4: metadata.name: must be"),
        ("  name: web\n", "\tname: web\n", "m.yaml:4: tabs"),
    ] {
        let error = read(WEB.replacen(old, new, 1)).await.expect_err(new).to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn what_is_missing_or_misspelt_is_named_with_its_remedy() {
    assert_eq!(warnings(WEB).await, "");
    for (old, new, expected) in [
        (
            "  clusterIP: 10.96.0.10\n",
            "",
            "m.yaml:8: spec.clusterIP: is not set, so the Service is not served",
        ),
        ("clusterIP", "clusterIp", "m.yaml:10: spec.clusterIp: unknown field, ignored"),
        ("    nodePort: 30080\n", "", "m.yaml:12: spec.ports[0].nodePort: is not set"),
        ("viplane/scheduler", "viplane.io/scheduler", "m.yaml:7: metadata.annotations.viplane.io/scheduler"),
        ("EndpointSlice", "Endpoints", "with the label `kubernetes.io/service-name: web`"),
        ("service-name: web", "service-name: wbe", "there is no Service shop/wbe"),
        (
            "- name: http\n  port: 8080",
            "- port: 8080",
            "port 80 has no IPv4 endpoints: add a port with `name:",
        ),
        ("[10.244.1.5]", "[10.244.1.5, 10.244.1.6]", "m.yaml:30: endpoints[0].addresses[1]: only the first"),
    ] {
        let warnings = warnings(&WEB.replacen(old, new, 1)).await;
        assert!(warnings.contains(expected), "{warnings}");
    }
}

#[tokio::test]
async fn a_misspelt_field_is_named_at_any_depth() {
    let node = "---\nkind: Node\nmetadata: {name: node-a}\nspec: {podCidrs: []}\n";
    let cidr = "---\nkind: ServiceCIDR\nmetadata: {name: main}\nspec: {cidr: 10.96.0.0/12}\n";
    // A value of the wrong type in a field that the agent does not read hides nothing behind it.
    let unread = WEB.replace("\"3\"", "3").replace("  type:", "  selector: {version: 1}\n  type:");
    for (text, expected) in [
        (format!("{WEB}  hints:\n    forZone: [{{name: a}}]\n"), "m.yaml:36: endpoints[1].hints.forZone"),
        (
            format!("{WEB}  hints: {{forZones: [{{nam: a}}]}}\n"),
            "m.yaml:35: endpoints[1].hints.forZones[0].nam",
        ),
        (format!("{WEB}{node}"), "m.yaml:38: spec.podCidrs"),
        (format!("{WEB}{cidr}"), "m.yaml:38: spec.cidr"),
        (
            unread.replacen("---", "status: {loadBalancer: {ingress: [{IP: 203.0.113.1}]}}\n---", 1),
            "m.yaml:16: status.loadBalancer.ingress[0].IP",
        ),
    ] {
        let warnings = warnings(&text).await;
        assert!(warnings.ends_with(&format!("{expected}: unknown field, ignored\n")), "{warnings}");
        assert_eq!(warnings.lines().count(), 1, "{warnings}");
    }
}

#[tokio::test]
async fn of_a_repeated_key_the_last_counts_with_a_warning() {
    let (update, warnings) = read(WEB.replace("port: 80\n", "port: 81\n    port: 82\n")).await.unwrap();
    assert_eq!(update.services[0].1.ports[0].port, 82);
    assert!(
        warnings.ends_with("m.yaml:14: spec.ports[0].port: is repeated: the last value is used\n"),
        "{warnings}"
    );
}

#[tokio::test]
async fn nothing_inside_a_skipped_kind_is_an_error() {
    let too_deep = format!("spec: {}{}", "[".repeat(100), "]".repeat(100));
    for field in [
        "spec: [18446744073709551616, -9223372036854775809, 1e999, .nan]",
        "spec: {a: 1, a: 2}",
        "spec: {? [a, b] : c, ~: d}",
        "spec: [!!binary /w==, !!timestamp 2026-01-01, !!int many, !Ref é]",
        "spec: &loop [*loop]",
        "items: [1, {a: b}, {kind: Service}, [[[[[]]]]]]",
        &too_deep,
    ] {
        let thing = format!("{field}\nkind: Thing\nstatus:");
        let item = format!("- {}", thing.replace('\n', "\n  "));
        let list =
            format!("kind: List\nitems:\n{item}\n- {}\n{item}\n- {}\n", service("web"), slice("web", 5));
        for (text, expected) in
            [(format!("{thing}\n---\n{WEB}---\n{thing}"), "web=10.244.1.5"), (list, "web=10.0.0.5")]
        {
            let (update, warnings) = read(&text).await.unwrap_or_else(|error| panic!("{error}: {text}"));
            assert_eq!((summary(&update), warnings), (vec![expected.into()], String::new()), "{text}");
        }
    }
    let json = format!(r#"{{"kind": "Thing", "a": 1e999, "\ud800": 1}} {}"#, pair("web", 5));
    assert_eq!(summary(&read(json).await.unwrap().0), ["web=10.0.0.5"]);
}

#[tokio::test]
async fn a_skipped_kind_hides_no_other_error() {
    let secret = "kind: Secret\ndata: {key: !!binary /w==}\n";
    let error = read(format!("{secret}---\n{}", WEB.replace("port: 80\n", "port: 0\n"))).await.unwrap_err();
    assert!(error.to_string().contains("m.yaml:16: spec.ports[0].port"), "{error}");
    assert!(read(format!("{secret}cut: [short,")).await.is_err());
}

#[tokio::test]
async fn files_come_change_and_go() {
    let folder = folder(&[("a.json", &pair("a", 1)), (".a.yaml", "{"), ("a.yaml~", "{"), ("README.md", "{")]);
    let mut source = start(folder.path()).await.unwrap();
    expect(&mut source, &["a=10.0.0.1"]).await;
    save(&folder, "b.YML", pair("b", 1));
    expect(&mut source, &["b=10.0.0.1"]).await;
    fs::rename(folder.path().join("b.YML"), folder.path().join("c.yaml")).unwrap();
    save(&folder, "a.json", pair("a", 2));
    expect(&mut source, &["a=10.0.0.2"]).await;
    fs::remove_file(folder.path().join("a.json")).unwrap();
    save(&folder, "c.yaml", "---\n");
    expect(&mut source, &["a gone", "b gone"]).await;
}

#[tokio::test]
async fn a_broken_file_keeps_its_last_good_state_and_holds_up_no_other() {
    let folder = folder(&[("a.yaml", WEB)]);
    let mut source = start(folder.path()).await.unwrap();
    next(&mut source).await;
    let unfinished_list = format!("apiVersion: v1\nitems:\n- {}\n", service("other"));
    let broken = ["", "\r\n", &WEB[..60], &WEB[..WEB.len() - 40], &unfinished_list, "\0\0\0"];
    for (number, text) in (1..).zip(broken) {
        save(&folder, "a.yaml", text);
        save(&folder, "b.json", pair("b", number));
        expect(&mut source, &[&format!("b=10.0.0.{number}")]).await;
    }
    save(&folder, "a.yaml", WEB.replace("1.5", "1.6"));
    expect(&mut source, &["web=10.244.1.6"]).await;
}

#[tokio::test]
async fn an_invalid_object_keeps_its_last_good_state_and_the_rest_of_its_file_goes_on() {
    let folder = folder(&[("m.json", &(pair("a", 1) + &pair("b", 1) + &pair("c", 1)))]);
    let mut source = start(folder.path()).await.unwrap();
    next(&mut source).await;
    save(&folder, "m.json", pair("a", 1).replace(":80}", ":0}") + &pair("b", 2));
    expect(&mut source, &["b=10.0.0.2"]).await;
    save(&folder, "m.json", pair("a", 1) + &pair("b", 2));
    expect(&mut source, &["c gone"]).await;
}

#[tokio::test]
async fn a_file_is_not_read_until_its_writer_closes_it() {
    let folder = folder(&[("m.json", &(pair("a", 1) + &pair("b", 1)))]);
    let path = folder.path().join("m.json");
    let mut source = start(&path).await.unwrap();
    next(&mut source).await;
    let mut writer = fs::File::create(&path).unwrap();
    writer.write_all(pair("a", 2).as_bytes()).unwrap();
    expect_nothing(&mut source).await;
    writer.write_all(pair("b", 1).as_bytes()).unwrap();
    drop(writer);
    expect(&mut source, &["a=10.0.0.2"]).await;
}

#[tokio::test]
async fn a_config_maps_swap_is_followed() {
    let folder = folder(&[]);
    let at = |name: &str| folder.path().join(name);
    let publish = |number| {
        let version = format!("..{number}");
        fs::create_dir(at(&version)).unwrap();
        fs::write(at(&version).join("m.json"), pair("a", number)).unwrap();
        symlink(&version, at("..data_tmp")).unwrap();
        fs::rename(at("..data_tmp"), at("..data")).unwrap();
    };
    publish(1);
    symlink("..data/m.json", at("m.json")).unwrap();
    let mut sources = [start(folder.path()).await.unwrap(), start(&at("m.json")).await.unwrap()];
    publish(2);
    fs::remove_dir_all(at("..1")).unwrap();
    for source in &mut sources {
        expect(source, &["a=10.0.0.2"]).await;
    }
}
