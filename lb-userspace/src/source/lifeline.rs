//! Keeps the `default/kubernetes` Service alive while the agent itself dials the API server through it.
//!
//! Were the agent to empty that Service, it could never learn that the endpoints are back.

use std::net::{IpAddr, SocketAddr};

use hyper::Uri;

use crate::model::{Backend, Family, Resolved, ServiceName, ServicePort, Update, parse_ip};

pub(super) fn name() -> ServiceName {
    ServiceName { namespace: "default".into(), name: "kubernetes".into() }
}

/// Whether `url` leads to that Service, given its ClusterIP.
pub(super) fn leads_to(url: &Uri, cluster_ip: IpAddr) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    matches!(host, "kubernetes" | "kubernetes.default" | "kubernetes.default.svc")
        || host.starts_with("kubernetes.default.svc.")
        || parse_ip(host) == Some(cluster_ip)
}

/// What to add to a complaint that `url` cannot be reached.
pub(super) fn hint(url: &Uri) -> &'static str {
    let cluster_ip = std::env::var("KUBERNETES_SERVICE_HOST").ok().and_then(|host| parse_ip(&host));
    if leads_to(url, cluster_ip.unwrap_or(Family::V4.unspecified())) {
        "; a ClusterIP does not work until a proxy serves it, so pass the \
         API server's real address with --master"
    } else {
        ""
    }
}

#[derive(Default)]
pub(super) struct Lifeline {
    urls: Vec<Uri>,
    /// The Service as it was when it last had a backend.
    last: Option<Resolved>,
}

impl Lifeline {
    pub fn new(urls: Vec<Uri>) -> Self {
        Self { urls, last: None }
    }

    /// Puts backends back into an update that would leave the Service none, and says whether it did.
    ///
    /// An agent that has just started remembers none, and takes the address that the server advertises.
    pub fn protect(&mut self, update: &mut Update, advertised: Option<SocketAddr>) -> bool {
        let name = name();
        let Ok(index) = update.services.binary_search_by(|(other, _)| other.cmp(&name)) else { return false };
        let resolved = &mut update.services[index].1;
        let dialled = |port: &ServicePort| self.urls.iter().any(|url| leads_to(url, port.cluster_ip));
        let empty =
            |port: &ServicePort| port.cluster.is_empty() || (port.internal_local && port.local.is_empty());
        if resolved.ports.iter().any(|port| dialled(port) && !empty(port)) {
            self.last = Some(resolved.clone());
            return false;
        }
        if let Some(last) = &self.last {
            resolved.clone_from(last);
            return true;
        }
        let Some(address) = advertised else { return false };
        let fits = |port: &&mut ServicePort| {
            dialled(port) && Family::of(port.cluster_ip) == Family::of(address.ip())
        };
        let Some(port) = resolved.ports.iter_mut().find(fits) else { return false };
        port.cluster = vec![Backend { address, weight: 1 }];
        port.serving = vec![address];
        port.internal_local = false;
        self.last = Some(resolved.clone());
        true
    }
}

#[cfg(test)]
mod tests {
    use lb_common::Protocol;

    use super::*;
    use crate::model::{Node, Port, Service, resolve};

    fn backend(last: u8) -> SocketAddr {
        ([192, 0, 2, last], 6443).into()
    }

    /// The backends that the Service is left with, after an update that gives it `given`.
    fn left(lifeline: &mut Lifeline, given: Option<SocketAddr>) -> Vec<SocketAddr> {
        let ports =
            [Port { name: "https".into(), protocol: Protocol::Tcp, port: 443, node_port: None }].into();
        let service = Service { cluster_ips: [[10, 96, 0, 1].into()].into(), ports, ..Service::default() };
        let mut resolved = resolve(&service, [].iter(), &Node::default());
        resolved.ports[0].cluster.extend(given.map(|address| Backend { address, weight: 1 }));
        let mut update = Update { services: vec![(name(), resolved)], ..Update::default() };
        lifeline.protect(&mut update, Some(backend(9)));
        update.services[0].1.ports[0].cluster.iter().map(|it| it.address).collect()
    }

    #[test]
    fn the_agent_never_empties_the_service_that_it_dials() {
        for url in ["https://10.96.0.1:443", "https://kubernetes.default.svc"] {
            let mut lifeline = Lifeline::new(vec![Uri::from_static(url)]);
            assert_eq!(left(&mut lifeline, None), [backend(9)], "the advertised address");
            assert_eq!(left(&mut lifeline, Some(backend(1))), [backend(1)]);
            assert_eq!(left(&mut lifeline, None), [backend(1)]);
        }
        let mut direct = Lifeline::new(vec![Uri::from_static("https://192.0.2.1:6443")]);
        left(&mut direct, Some(backend(1)));
        assert_eq!(left(&mut direct, None), []);
    }
}
