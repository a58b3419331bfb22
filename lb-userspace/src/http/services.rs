//! `/services/NAMESPACE/NAME`: whether a Service has a healthy backend, for keepalived's `track_script` and the like.

use std::collections::BTreeMap;
use std::io;

use hyper::{Response, StatusCode};
use serde_json::json;

use super::server::{pass_or_fail, text};
use crate::model::ServiceName;

/// Counts the healthy backends of each of a Service's ports, by the port's name. It may read the maps.
pub(crate) type CountHealthy = Box<dyn Fn(&ServiceName) -> io::Result<BTreeMap<String, usize>> + Send + Sync>;

/// Answers for `path`, which is `NAMESPACE/NAME` or `NAMESPACE/NAME/PORT_NAME`. Each port must have a healthy backend.
pub(super) fn answer(path: &str, count_healthy: Option<&CountHealthy>) -> Response<String> {
    let (namespace, name, port) = match path.split('/').collect::<Vec<_>>()[..] {
        [namespace, name] => (namespace, name, None),
        [namespace, name, port] => (namespace, name, Some(port)),
        _ => return text(StatusCode::NOT_FOUND, "expected /services/NAMESPACE/NAME\n"),
    };
    let Some(count_healthy) = count_healthy else {
        return text(StatusCode::SERVICE_UNAVAILABLE, "the agent is starting\n");
    };
    let mut ports = match count_healthy(&ServiceName { namespace: namespace.into(), name: name.into() }) {
        Ok(ports) => ports,
        Err(error) => {
            return text(StatusCode::INTERNAL_SERVER_ERROR, &format!("cannot read the maps: {error}\n"));
        }
    };
    ports.retain(|name, _| port.is_none_or(|port| port == name));
    if ports.is_empty() {
        return text(StatusCode::NOT_FOUND, "this node does not serve that Service or port\n");
    }
    let healthy = ports.values().all(|&count| count > 0);
    pass_or_fail(healthy, &json!({"healthy": healthy, "healthyBackends": ports}))
}
