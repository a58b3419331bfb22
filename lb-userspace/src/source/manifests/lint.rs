//! Finds the slips in a hand-written object that an API server would have refused or filled in.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{Node, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use serde_json::Value;

use crate::files::{self, Document};
use crate::source::check::Check;
use crate::source::item::{Item, Kind, Object};

/// Adds to the flaws of `item`, which was made from `value`, the content of `document`.
pub(super) fn lint(document: &Document, value: &Value, item: &mut Item) {
    let mut check = Check::default();
    for (field, name) in [("metadata.name", &item.name.name), ("metadata.namespace", &item.name.namespace)] {
        if !name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) || name.len() > 253 {
            check.invalid::<()>(field, "must be at most 253 letters, digits, dashes and dots");
        }
    }
    if item.name.name.is_empty() {
        check.invalid::<()>("metadata.name", "is missing");
    }
    for field in document.repeated_keys() {
        check.note("RepeatedField", field, "is repeated: the last value is used");
    }
    for field in unknown_fields(item.kind, value) {
        check.note("UnknownField", field, "unknown field, ignored");
    }
    match &item.object {
        Some(Object::Service { .. }) => service(value, &mut check),
        Some(Object::Slice { .. }) => slice(value, &mut check),
        None if item.kind == Kind::Slice && value["metadata"]["labels"][OWNER].is_null() => {
            let message = format!("the slice does not belong to any Service: add the label `{OWNER}: NAME`");
            check.note("NoService", "metadata.labels", message);
        }
        _ => {}
    }
    item.flaws.append(&mut check.flaws);
}

const OWNER: &str = "kubernetes.io/service-name";

fn elements(list: &Value) -> impl Iterator<Item = (usize, &Value)> {
    list.as_array().into_iter().flatten().enumerate()
}

fn service(value: &Value, check: &mut Check) {
    let spec = &value["spec"];
    distinct_names(&spec["ports"], "spec.ports", check);
    let without_node_port = |(_, port): &(usize, &Value)| port["nodePort"].as_i64().unwrap_or(0) == 0;
    if spec["type"] == "NodePort" {
        for (n, _) in elements(&spec["ports"]).filter(without_node_port) {
            let message = "is not set, and nothing allocates one: add a number, such as `nodePort: 30080`";
            check.note("NoNodePort", format!("spec.ports[{n}].nodePort"), message);
        }
    }
    if spec["loadBalancerIP"].is_string() && value["status"]["loadBalancer"]["ingress"].is_null() {
        let message =
            "only requests an address from a load balancer: list the address in status.loadBalancer.ingress";
        check.note("NoLoadBalancerIP", "spec.loadBalancerIP", message);
    }
}

fn slice(value: &Value, check: &mut Check) {
    distinct_names(&value["ports"], "ports", check);
    for (n, _) in elements(&value["endpoints"]).filter(|(_, it)| !it["addresses"][1].is_null()) {
        let message = "only the first address is used: list each backend as a separate endpoint";
        check.note("UnusedAddress", format!("endpoints[{n}].addresses[1]"), message);
    }
}

/// Ports are joined by name and protocol, so two that share both would lead to each other's backends.
fn distinct_names(ports: &Value, field: &str, check: &mut Check) {
    let mut seen = HashSet::new();
    for (n, port) in elements(ports) {
        if !seen.insert((port["name"].as_str().unwrap_or(""), port["protocol"].as_str().unwrap_or("TCP"))) {
            check.invalid::<()>(format!("{field}[{n}].name"), "each port needs a unique name");
        }
    }
}

/// The fields that Kubernetes does not have in objects of this kind.
fn unknown_fields(kind: Kind, value: &Value) -> Vec<String> {
    let Value::Object(mut value) = value.clone() else { return Vec::new() };
    // These types refuse any other version, such as an EndpointSlice's `v1beta1`.
    value.remove("apiVersion");
    // Any key may be a label or an annotation, and their values are often left unquoted.
    if let Some(metadata) = value.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("labels");
        metadata.remove("annotations");
    }
    let value = Value::Object(value);
    match kind {
        Kind::Service => files::unknown_fields::<Service>(value),
        Kind::Slice => files::unknown_fields::<EndpointSlice>(value),
        Kind::Node => files::unknown_fields::<Node>(value),
        Kind::ServiceCidr => files::unknown_fields::<ServiceCIDR>(value),
        Kind::Pod => Vec::new(),
    }
}
