//! Turns Kubernetes objects into the model. A bad value is noted and skipped, and the rest is kept.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::check::Check;
use super::item::{Item, Kind, Name, Object};
use super::{annotations, wire};
use crate::model::{self, Family, NodeHint, parse_ip};

const DEFAULT_AFFINITY_SECONDS: i64 = 10_800;

/// A kind of Kubernetes object, as it is parsed.
pub(super) trait Resource: DeserializeOwned + Send + 'static {
    const KIND: Kind;

    fn metadata(&self) -> &wire::Metadata;

    /// `None` if the object is not for this proxy.
    fn convert(&self, node_name: &str, check: &mut Check) -> Option<Object>;

    fn to_item(&self, node_name: &str) -> Item {
        let mut check = Check::default();
        let object = self.convert(node_name, &mut check);
        Item { kind: Self::KIND, name: name(Self::KIND, self.metadata()), object, flaws: check.flaws }
    }
}

pub(super) fn name(kind: Kind, metadata: &wire::Metadata) -> Name {
    let namespace = match (kind, metadata.namespace.as_str()) {
        (Kind::Node | Kind::ServiceCidr, _) => "",
        (_, "") => "default",
        (_, namespace) => namespace,
    };
    Name { namespace: namespace.into(), name: metadata.name.clone() }
}

impl Resource for wire::Service {
    const KIND: Kind = Kind::Service;

    fn metadata(&self) -> &wire::Metadata {
        &self.metadata
    }

    fn convert(&self, _: &str, check: &mut Check) -> Option<Object> {
        let spec = &self.spec;
        if self.metadata.labels.proxy_name.is_some() {
            return None;
        }
        let kind =
            check.choice("spec.type", &spec.kind, &["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"]);
        if kind == Some("ExternalName") {
            return None;
        }
        let cluster_ips = cluster_ips(spec, check)?;
        let external_local = check.is_local("spec.externalTrafficPolicy", &spec.external_traffic_policy)
            && (kind != Some("ClusterIP") || !spec.external_ips.is_empty());
        let external_ips = spec.external_ips.iter().enumerate();
        let external_ips =
            external_ips.filter_map(|(n, text)| check.ip(format_args!("spec.externalIPs[{n}]"), text));
        let external_ips = distinct(external_ips);
        annotations::check_keys(&self.metadata.annotations, false, check);
        let service = model::Service {
            cluster_ips,
            external_ips,
            ports: service_ports(spec, check),
            load_balancer_ips: load_balancer_ips(&self.status.load_balancer, check),
            source_ranges: check
                .cidrs("spec.loadBalancerSourceRanges", &spec.load_balancer_source_ranges)
                .into(),
            internal_local: check.is_local("spec.internalTrafficPolicy", &spec.internal_traffic_policy),
            external_local,
            affinity: affinity(spec, check),
            scheduler: annotations::scheduler(&self.metadata.annotations, check),
            health_check_port: check
                .optional_port("spec.healthCheckNodePort", spec.health_check_node_port)
                .filter(|_| external_local && kind == Some("LoadBalancer")),
        };
        let forwarding = annotations::forwarding(self, &service, check);
        let balancing = annotations::balancing(&self.metadata.annotations, &service, check).into();
        Some(Object::Service { uid: self.metadata.uid.as_str().into(), service, forwarding, balancing })
    }
}

fn distinct(addresses: impl Iterator<Item = IpAddr>) -> Box<[IpAddr]> {
    let mut addresses: Vec<_> = addresses.collect();
    addresses.sort_unstable();
    addresses.dedup();
    addresses.into()
}

fn cluster_ips(spec: &wire::ServiceSpec, check: &mut Check) -> Option<Box<[IpAddr]>> {
    let listed = !spec.cluster_ips.is_empty();
    let texts = if listed { &spec.cluster_ips } else { std::slice::from_ref(&spec.cluster_ip) };
    match texts[0].as_str() {
        "None" => return None,
        "" => {
            let message =
                "is not set, so the Service is not served: add an address, such as `clusterIP: 10.96.0.10`";
            check.note("NoClusterIP", "spec.clusterIP", message);
            return None;
        }
        first if !spec.cluster_ip.is_empty() && spec.cluster_ip != first => {
            return check.invalid("spec.clusterIP", format!("must equal the first of clusterIPs, {first:?}"));
        }
        _ => {}
    }
    let mut found: Vec<IpAddr> = Vec::new();
    for (n, text) in texts.iter().enumerate() {
        let field = if listed { format!("spec.clusterIPs[{n}]") } else { "spec.clusterIP".into() };
        let ip = match check.ip(&field, text) {
            Some(ip) if found.iter().any(|&other| Family::of(other) == Family::of(ip)) => {
                check.invalid(field, "a Service has at most one ClusterIP in each IP family")
            }
            ip => ip,
        };
        found.extend(ip);
    }
    (!found.is_empty()).then(|| found.into())
}

fn service_ports(spec: &wire::ServiceSpec, check: &mut Check) -> Box<[model::Port]> {
    if spec.ports.is_empty() {
        check.invalid::<()>("spec.ports", "a Service needs at least one port");
    }
    let mut seen = HashSet::new();
    let convert = |(n, given): (usize, &wire::Port)| {
        let protocol = check.protocol(format_args!("spec.ports[{n}].protocol"), &given.protocol)?;
        let port = check.port(format_args!("spec.ports[{n}].port"), given.port)?;
        let node_port = check.optional_port(format_args!("spec.ports[{n}].nodePort"), given.node_port);
        if !seen.insert((protocol, port)) {
            return check.invalid(
                format_args!("spec.ports[{n}].port"),
                format!("{protocol} port {port} is listed twice"),
            );
        }
        Some(model::Port { name: given.name.as_str().into(), protocol, port, node_port })
    };
    spec.ports.iter().enumerate().filter_map(convert).collect()
}

fn load_balancer_ips(status: &wire::LoadBalancer, check: &mut Check) -> Box<[IpAddr]> {
    distinct(status.ingress.iter().enumerate().filter(|(_, it)| !it.ip.is_empty()).filter_map(|(n, it)| {
        let field = format_args!("status.loadBalancer.ingress[{n}]");
        let mode = check.choice(format_args!("{field}.ipMode"), &it.ip_mode, &["VIP", "Proxy"])?;
        // Balancers for desktop clusters publish 127.0.0.1, which is theirs to serve.
        let ours = mode == "VIP" && !parse_ip(&it.ip).is_some_and(|ip| ip.is_loopback());
        if ours { check.ip(format_args!("{field}.ip"), &it.ip) } else { None }
    }))
}

fn affinity(spec: &wire::ServiceSpec, check: &mut Check) -> Option<Duration> {
    check
        .choice("spec.sessionAffinity", &spec.session_affinity, &["None", "ClientIP"])
        .filter(|&it| it == "ClientIP")?;
    let seconds = match spec.session_affinity_config.client_ip.timeout_seconds {
        seconds @ (Some(1..=86_400) | None) => seconds,
        Some(_) => {
            check.invalid("spec.sessionAffinityConfig.clientIP.timeoutSeconds", "must be between 1 and 86400")
        }
    };
    Some(Duration::from_secs(seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS).unsigned_abs()))
}

impl Resource for wire::Slice {
    const KIND: Kind = Kind::Slice;

    fn metadata(&self) -> &wire::Metadata {
        &self.metadata
    }

    fn convert(&self, node_name: &str, check: &mut Check) -> Option<Object> {
        let labels = &self.metadata.labels;
        if labels.headless.is_some() || labels.service_name.is_empty() || self.address_type == "FQDN" {
            return None;
        }
        let family = Family::ALL.into_iter().find(|family| family.name() == self.address_type);
        let family = family.or_else(|| check.invalid("addressType", "must be IPv4, IPv6 or FQDN"))?;
        let ports = self.ports.iter().flatten().enumerate().filter_map(|(n, given)| {
            let protocol = check.protocol(format_args!("ports[{n}].protocol"), &given.protocol)?;
            let port = check.optional_port(format_args!("ports[{n}].port"), given.port)?;
            Some(model::SlicePort { name: given.name.as_str().into(), protocol, port })
        });
        let ports = ports.collect();
        let given = self.endpoints.as_deref().unwrap_or_default();
        let mut endpoints = Vec::with_capacity(given.len());
        let (mut nodes, mut pods) = (String::new(), String::new());
        for (n, given) in given.iter().enumerate() {
            if let Some(endpoint) = endpoint(n, given, family, node_name, check) {
                endpoints.push(endpoint);
                nodes += given.node_name.as_deref().filter(|name| is_object_name(name)).unwrap_or_default();
                nodes.push('\n');
                let pod = given.target_ref.as_ref().filter(|it| it.kind == "Pod" && is_object_name(&it.name));
                pods += pod.map_or("", |pod| &pod.name);
                pods.push('\n');
            }
        }
        annotations::check_keys(&self.metadata.annotations, true, check);
        let weight = annotations::slice_weight(&self.metadata, check);
        let triggered = self.metadata.annotations.trigger_time.as_ref();
        let triggered = triggered.and_then(|time| time.parse::<jiff::Timestamp>().ok());
        Some(Object::Slice {
            owner: labels.service_name.clone(),
            slice: model::Slice { ports, endpoints: endpoints.into(), weight },
            nodes,
            pods,
            triggered: triggered.map(|time| (time.into(), family)),
        })
    }
}

/// Such a name may become part of a URL, or a line of text.
fn is_object_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

fn endpoint(
    n: usize,
    given: &wire::Endpoint,
    family: Family,
    node_name: &str,
    check: &mut Check,
) -> Option<model::Endpoint> {
    let address = given.addresses.first();
    let address = address
        .or_else(|| check.invalid(format_args!("endpoints[{n}].addresses"), "must list an address"))?;
    let field = format_args!("endpoints[{n}].addresses[0]");
    let ip = check.ip(field, address)?;
    if Family::of(ip) != family {
        return check
            .invalid(field, format!("{ip} does not match the slice's addressType, {}", family.name()));
    }
    let node_hint = match given.hints.for_nodes.as_slice() {
        [] => NodeHint::Absent,
        nodes if nodes.iter().any(|node| node.name == node_name) => NodeHint::ThisNode,
        _ => NodeHint::OtherNodes,
    };
    Some(model::Endpoint {
        ip,
        ready: given.conditions.ready.unwrap_or(true),
        serving: given.conditions.serving.unwrap_or(true),
        terminating: given.conditions.terminating.unwrap_or(false),
        local: given.node_name.as_deref() == Some(node_name),
        node_hint,
        zone_hints: given.hints.for_zones.iter().map(|zone| zone.name.as_str().into()).collect(),
    })
}

impl wire::Node {
    /// The primary address, then the first of the other family.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let of_kind = |kind| self.status.addresses.iter().filter(move |it| it.kind == kind);
        let mut all =
            of_kind("InternalIP").chain(of_kind("ExternalIP")).filter_map(|it| parse_ip(&it.address));
        let primary = all.next();
        let second = all.find(|&other| Some(Family::of(other)) != primary.map(Family::of));
        primary.into_iter().chain(second).collect()
    }
}

impl Resource for wire::Node {
    const KIND: Kind = Kind::Node;

    fn metadata(&self) -> &wire::Metadata {
        &self.metadata
    }

    fn convert(&self, node_name: &str, check: &mut Check) -> Option<Object> {
        if self.metadata.name != node_name {
            return None;
        }
        let pod_cidrs = match &self.spec.pod_cidr {
            single if self.spec.pod_cidrs.is_empty() && !single.is_empty() => {
                check.cidrs("spec.podCIDR", std::slice::from_ref(single))
            }
            _ => check.cidrs("spec.podCIDRs", &self.spec.pod_cidrs),
        };
        let doomed = self.spec.taints.iter().any(|taint| taint.key == "ToBeDeletedByClusterAutoscaler");
        Some(Object::Node(model::Node {
            addresses: self.addresses(),
            pod_cidrs,
            zone: self.metadata.labels.zone.clone().filter(|zone| !zone.is_empty()),
            seen: true,
            eligible: !doomed && self.metadata.deletion_timestamp.is_none(),
        }))
    }
}

impl Resource for wire::Pod {
    const KIND: Kind = Kind::Pod;

    fn metadata(&self) -> &wire::Metadata {
        &self.metadata
    }

    fn convert(&self, _: &str, _: &mut Check) -> Option<Object> {
        let label = annotations::text(self.metadata.labels.weight.as_ref()?);
        Some(Object::PodWeight(annotations::parse_weight(&label)))
    }
}

impl Resource for wire::ServiceCidr {
    const KIND: Kind = Kind::ServiceCidr;

    fn metadata(&self) -> &wire::Metadata {
        &self.metadata
    }

    fn convert(&self, _: &str, check: &mut Check) -> Option<Object> {
        Some(Object::ServiceCidr(check.cidrs("spec.cidrs", &self.spec.cidrs)))
    }
}
