//! Whether a Service has a healthy backend, for whoever announces its address.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
};

use lb_common::{BackendState, Frontend, ServiceId, UsageKey};

use crate::{
    datapath::{self, Condition, Maps},
    model::ServiceName,
};

/// For the name of each of the Service's ports, how many backends take connections and are not known to fail.
pub(super) fn healthy_backends(maps: &Maps, service: &ServiceName) -> io::Result<BTreeMap<String, usize>> {
    let mut ports = HashMap::<ServiceId, String>::new();
    maps.names.scan(|&id, names| {
        let [namespace, name, port] = names.parts();
        if namespace == service.namespace && name == service.name {
            ports.insert(id, port.into());
        }
    })?;
    let mut frontends = Vec::new();
    maps.frontends
        .scan(|_, frontend| frontends.extend(ports.contains_key(&frontend.service).then_some(*frontend)))?;

    let (mut healthy, mut seen) = (BTreeMap::new(), HashSet::new());
    for frontend in frontends {
        let count = healthy.entry(ports[&frontend.service].clone()).or_default();
        for backend in [maps.members(&frontend.cluster)?, maps.members(&frontend.local)?].concat() {
            let key = UsageKey { service: frontend.service, backend: backend.endpoint() };
            *count += usize::from(seen.insert(key) && is_healthy(maps, &frontend, &key)?);
        }
    }
    Ok(healthy)
}

fn is_healthy(maps: &Maps, frontend: &Frontend, backend: &UsageKey) -> io::Result<bool> {
    let (status, usage) = (maps.backend_status(backend)?, maps.usage.get(backend)?.unwrap_or_default());
    let condition = Condition::of(frontend, status.as_ref(), &usage, true, datapath::now());
    Ok(matches!(condition, Condition::Plain(BackendState::Serving) | Condition::SlowStart(_)))
}
