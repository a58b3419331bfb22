//! Joins the objects of all manifest files, and names what no controller is there to supply.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use crate::model::{Family, Port, Service, ServiceName, Slice};
use crate::source::check::Check;
use crate::source::item::{Flaw, Item, Kind, Object};

/// Each object once. Of two with one name the later wins, as with `kubectl apply`.
pub(super) fn link<'a>(all: impl Iterator<Item = (&'a Path, &'a Item)>) -> Vec<Item> {
    let mut latest = HashMap::new();
    for (path, item) in all {
        let mut item = item.clone();
        let key = (item.kind, item.name.clone());
        if let Some((earlier, _)) = latest.get(&key) {
            let message =
                format!("is defined in {earlier:?} and again in {path:?}; using the later definition");
            item.flaws.push(Flaw::new("Duplicate", "metadata.name", message));
        }
        latest.insert(key, (path, item));
    }

    let mut slices: HashMap<ServiceName, Vec<&Slice>> = HashMap::new();
    let mut services = HashSet::new();
    for (_, item) in latest.values() {
        match (&item.object, item.service()) {
            (Some(Object::Slice { slice, .. }), Some(owner)) => slices.entry(owner).or_default().push(slice),
            (_, service) => services.extend(service),
        }
    }
    let flaws = |item: &Item| match (&item.object, item.service()) {
        (Some(Object::Service { service, .. }), _) => {
            unserved(&item.name, service, slices.get(&item.name).map_or(&[], Vec::as_slice))
        }
        (Some(Object::Slice { .. }), Some(owner)) if !services.contains(&owner) => {
            vec![Flaw::new("NoService", "metadata.labels", format!("there is no Service {owner}"))]
        }
        _ => Vec::new(),
    };
    let found: Vec<_> = latest.values().map(|(_, item)| flaws(item)).collect();
    let attach = |((path, mut item), flaws): ((&Path, Item), Vec<Flaw>)| {
        for mut flaw in flaws {
            let subject = if item.kind == Kind::Slice {
                format!("EndpointSlice {}: ", item.name.name)
            } else {
                String::new()
            };
            flaw.located = Some(format!("{}: {subject}{}", path.display(), flaw.message));
            item.flaws.push(flaw);
        }
        item
    };
    latest.into_values().zip(found).map(attach).collect()
}

/// Names the ports of a Service that no slice has.
fn unserved(name: &ServiceName, service: &Service, slices: &[&Slice]) -> Vec<Flaw> {
    let mut check = Check::default();
    if slices.is_empty() {
        let ServiceName { namespace, name } = name;
        let message = format!(
            "the Service has no EndpointSlice, so it refuses connections: \
             add one in namespace {namespace} with the label `kubernetes.io/service-name: {name}`"
        );
        check.note("NoEndpointSlice", "spec", message);
    }
    // A slice without endpoints is how a Service is emptied on purpose.
    if slices.iter().all(|slice| slice.endpoints.is_empty()) {
        return check.flaws;
    }
    let mut served = HashSet::new();
    for slice in slices {
        if let Some(endpoint) = slice.endpoints.first() {
            let family = Family::of(endpoint.ip);
            served.extend(slice.ports.iter().map(|port| (family, &port.name, port.protocol)));
        }
    }
    for family in service.cluster_ips.iter().map(|&ip| Family::of(ip)) {
        for Port { name, protocol, port, .. } in &service.ports {
            if !served.contains(&(family, name, *protocol)) {
                let message = format!(
                    "port {port} has no {} endpoints: \
                     add a port with `name: {name:?}` and `protocol: {protocol}` to a slice of that addressType",
                    family.name(),
                );
                check.note("NoEndpointSlice", "spec", message);
            }
        }
    }
    check.flaws
}
