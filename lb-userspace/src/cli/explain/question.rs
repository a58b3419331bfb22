//! The command line of `explain`, and how its names become a connection's addresses.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::{IpAddr, SocketAddr, UdpSocket},
    str::FromStr,
};

use anyhow::Result;
use clap::error::ErrorKind;
use lb_common::{FrontendKind, Protocol};

use crate::{
    cli::{
        filter::{ServicePattern, one_of},
        names::{self, ServicePort},
        pods, units,
    },
    datapath::Maps,
    host::inspect::Snapshot,
    model::{Family, printable},
    plan::service_hash,
};

/// Only `mh` looks at the client's port.
const SOME_PORT: u16 = 40_000;

#[derive(clap::Args)]
#[command(allow_missing_positional = true)]
pub struct Options {
    /// The client: IP, IP:PORT, or the [NAMESPACE/]NAME of a Pod or of its Service [default: this node]
    client: Option<Client>,
    /// What the client connects to: IP:PORT, or a Service as [NAMESPACE/]NAME[:PORT]
    #[arg(value_name = "SERVICE|ADDRESS:PORT")]
    address: Destination,
    /// The protocol [default: TCP, unless the named Service has only another]
    #[arg(short, long, ignore_case = true, value_parser = one_of(Protocol::ALL, Protocol::name))]
    protocol: Option<Protocol>,
    /// The device on which the packet arrives [default: the device of the route to the client]
    #[arg(short = 'i', long, requires = "client")]
    device: Option<String>,
}

#[derive(Clone)]
enum Client {
    Address(SocketAddr),
    Name(ServicePattern),
}

impl FromStr for Client {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = text.parse().or_else(|_| text.parse().map(|ip: IpAddr| (ip, SOME_PORT).into()));
        // Unlike a Service's name, a Pod's may have dots.
        let is_name =
            ServicePattern::in_place_of_address(&text.replace('.', "-")).is_some_and(|it| it.port.is_none());
        (address.ok().map(Self::Address).or_else(|| text.parse().ok().filter(|_| is_name).map(Self::Name)))
            .ok_or("expected an address such as 10.244.1.7, 10.244.1.7:51000 or [fd00::7]:51000, or a Pod's name")
    }
}

#[derive(Clone)]
enum Destination {
    Address(SocketAddr),
    Service(ServicePattern),
}

impl FromStr for Destination {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        (text.parse().ok().map(Self::Address))
            .or_else(|| ServicePattern::in_place_of_address(text).map(Self::Service))
            .ok_or("expected an address such as 10.96.0.1:443 or [fd00::1]:443, or a Service such as shop/web:http")
    }
}

/// The connection to explain.
pub struct Question {
    pub client: SocketAddr,
    pub address: SocketAddr,
    pub protocol: Protocol,
    /// The device by which its packets come in, or `None` if the client is the node.
    pub device: Option<u32>,
    /// Whether the user has named the client. If not, the failures of every client are of interest.
    pub has_client: bool,
}

/// A ClusterIP with one of its ports.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Listener {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub service: ServicePort,
}

impl Listener {
    /// The ports on ClusterIPs that are `wanted`, IPv4 first.
    pub fn find(maps: &Maps, wanted: impl Fn(&str, &str, IpAddr) -> bool) -> Result<Vec<Self>> {
        let (names, mut found) = (maps.names.dump::<HashMap<_, _>>()?, Vec::new());
        maps.frontends.scan(|key, frontend| {
            if frontend.kind() == FrontendKind::ClusterIp
                && let (Some(&names), Some(protocol)) =
                    (names.get(&frontend.service), Protocol::from_code(key.protocol))
                && let ([namespace, name, _], address) = (names.parts(), names::address_of(frontend))
                && wanted(namespace, name, address.ip())
            {
                found.push(Self { address, protocol, service: names.into() });
            }
        })?;
        found.sort();
        Ok(found)
    }

    /// Such as `80/TCP (http), 53/UDP (dns)`.
    pub fn list_ports(listeners: &[Self]) -> String {
        let describe = |it: &Self| match it.service.port.as_str() {
            "" => format!("{}/{}", it.address.port(), it.protocol),
            name => format!("{}/{} ({name})", it.address.port(), it.protocol),
        };
        units::some_of(&Vec::from_iter(listeners.iter().map(describe)))
    }
}

impl Options {
    /// Ends the program if two addresses are of different families. That takes no maps to see.
    pub fn check_families(&self) {
        if let (Some(Client::Address(client)), Destination::Address(address)) = (&self.client, &self.address)
            && family(*client) != family(*address)
        {
            misuse(&format!(
                "{} cannot connect to {address}: one is IPv4 and the other is IPv6",
                client.ip()
            ));
        }
    }

    /// Looks the names up. The inner error says which of them is not known.
    pub fn resolve(&self, maps: &Maps, node: &Snapshot) -> Result<Result<Question, String>> {
        let (address, protocol) = match &self.address {
            Destination::Address(address) => (*address, self.protocol.unwrap_or(Protocol::Tcp)),
            Destination::Service(pattern) => {
                let listeners = Listener::find(maps, |namespace, name, _| pattern.names(namespace, name))?;
                if listeners.is_empty() {
                    return Ok(Err(format!(
                        "this node serves no Service named {pattern}: check the name, and that the Service has a ClusterIP"
                    )));
                }
                self.choose_port(pattern, listeners)
            }
        };
        let client = match &self.client {
            None => (own_address(node, address), SOME_PORT).into(),
            Some(Client::Address(client)) => *client,
            Some(Client::Name(pattern)) => match find_pod(maps, pattern, family(address))? {
                Some(ip) => (ip, SOME_PORT).into(),
                None => {
                    return Ok(Err(format!(
                        "no Pod named {pattern} has an {} endpoint in any Service: give the Pod's IP address",
                        family(address).name()
                    )));
                }
            },
        };
        let device = self.arrival(client.ip().to_canonical(), node)?;
        Ok(Ok(Question { client, address, protocol, device, has_client: self.client.is_some() }))
    }

    fn choose_port(&self, pattern: &ServicePattern, mut all: Vec<Listener>) -> (SocketAddr, Protocol) {
        require_one_namespace(pattern, all.iter().map(|it| it.service.namespace.as_str()).collect());
        let wanted = match self.client {
            Some(Client::Address(client)) => family(client),
            _ => family(all[0].address),
        };
        all.retain(|it| family(it.address) == wanted);
        let Some(first) = all.first() else {
            misuse(&format!(
                "{pattern} has no {} ClusterIP, so this client cannot connect to it",
                wanted.name()
            ));
        };
        let has_port = |it: &&Listener| {
            pattern.port.as_ref().is_none_or(|port| *port == it.service.port)
                || pattern.port_number() == Some(it.address.port())
        };
        let mut ports: Vec<_> = all.iter().filter(has_port).collect();
        let has_tcp = ports.iter().any(|it| it.protocol == Protocol::Tcp);
        let protocol = self.protocol.or(has_tcp.then_some(Protocol::Tcp));
        ports.retain(|it| protocol.is_none_or(|protocol| protocol == it.protocol));
        match (ports.as_slice(), pattern.port_number()) {
            ([only], _) => (only.address, only.protocol),
            // The datapath says what becomes of a connection to a port that the Service lacks.
            ([], Some(number)) => ((first.address.ip(), number).into(), protocol.unwrap_or(Protocol::Tcp)),
            _ => misuse(&format!(
                "choose a port, as in {pattern}:{}. The Service's ports are {}",
                first.address.port(),
                Listener::list_ports(&all)
            )),
        }
    }

    fn arrival(&self, ip: IpAddr, node: &Snapshot) -> Result<Option<u32>> {
        if let Some(name) = &self.device {
            let link = node.inventory.links.values().find(|link| link.name == *name);
            return Ok(Some(link.unwrap_or_else(|| misuse(&format!("there is no device {name}"))).index));
        }
        if node.holds(ip) {
            return Ok(None);
        }
        let no_route =
            || misuse(&format!("there is no route to {ip}: specify the incoming device with --device"));
        Ok(Some(node.device_towards(ip)?.unwrap_or_else(no_route)))
    }
}

fn family(address: SocketAddr) -> Family {
    Family::of(address.ip().to_canonical())
}

fn misuse(message: &str) -> ! {
    clap::Error::raw(ErrorKind::ValueValidation, printable(message) + "\n").exit()
}

fn require_one_namespace(pattern: &ServicePattern, namespaces: BTreeSet<&str>) {
    if namespaces.len() > 1 {
        let choices: Vec<_> = namespaces.iter().map(|it| format!("{it}/{}", pattern.name)).collect();
        misuse(&format!(
            "{pattern} exists in several namespaces: choose one of {}",
            units::some_of(&choices)
        ));
    }
}

/// The address from which the node would connect to `destination`.
fn own_address(node: &Snapshot, destination: SocketAddr) -> IpAddr {
    // Connecting a UDP socket looks the route up, and sends nothing.
    let socket = UdpSocket::bind((family(destination).unspecified(), 0));
    let routed = socket.and_then(|socket| socket.connect(destination).and_then(|()| socket.local_addr()));
    let held = node.inventory.addresses.iter().map(|it| it.ip).filter(|ip| !ip.is_loopback());
    let mut candidates = routed.ok().map(|it| it.ip()).into_iter().chain(held);
    let own = candidates.find(|&ip| Family::of(ip) == family(destination) && node.holds(ip));
    own.unwrap_or_else(|| {
        misuse(&format!("this node has no {} address: specify a client", family(destination).name()))
    })
}

/// The address of the Pod with this name, or else of an endpoint of the Service with this name, on this node if any is.
fn find_pod(maps: &Maps, pattern: &ServicePattern, wanted: Family) -> Result<Option<IpAddr>> {
    let (mut named, mut of_service) = (Vec::new(), Vec::new());
    pods::scan(maps, |key, names| {
        let ([namespace, pod, _], ip) = (names.parts(), IpAddr::from(key.addr));
        if Family::of(ip) != wanted || !pattern.names(namespace, &pattern.name) {
            return;
        }
        if pod == pattern.name {
            named.push((namespace.to_owned(), ip));
        } else if key.service == service_hash(namespace, &pattern.name) {
            of_service.push((namespace.to_owned(), ip));
        }
    })?;
    let found = if named.is_empty() { of_service } else { named };
    require_one_namespace(pattern, found.iter().map(|(namespace, _)| namespace.as_str()).collect());
    let mut here = HashSet::new();
    if let Some(locations) = &maps.locations {
        locations.scan(|key, location| here.extend(location.is_here().then(|| IpAddr::from(key.addr))))?;
    }
    Ok(found.iter().map(|&(_, ip)| ip).min_by_key(|ip| (!here.contains(ip), *ip)))
}
