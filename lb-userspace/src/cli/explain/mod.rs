//! `lbctl explain`: the datapath's own decision about a connection that is never made.

mod problems;
mod question;

use std::{
    io::{self, Write},
    net::{IpAddr, SocketAddr},
};

use anstyle::Style;
use anyhow::{Context, Result};
use ipnet::IpNet;
use lb_common::{
    BackendState, Device, Fallback, Forwarding, Frontend, Reason, Scheduler, Suspect, Tuple, Usage, UsageKey,
    control::{Client, Decision},
};
use serde::Serialize;

pub use self::question::Options;
use self::{problems::Problem, question::Question};
use super::{
    answer::Answer,
    names::{self, ServicePort, or_dash},
    nat::NatReport,
    output::{BAD, GOOD, Output, Report, WARNING, note},
    pods::{Clients, Identity},
    services::{self, Backend},
    standing::{self, Standing},
    table::Table,
};
use crate::{
    datapath::{self, Control, Maps, Pins},
    host::inspect::Snapshot,
};

/// How the JSON's `excluded` begins for a backend that is ejected or avoided. Text has other words for that.
const PASSED_OVER: &str = "passed over";

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Forwarded,
    Refused,
    Dropped,
    NotAService,
}

#[derive(Serialize)]
struct Explanation {
    protocol: &'static str,
    client: SocketAddr,
    /// With its namespace.
    client_pod: Option<String>,
    address: SocketAddr,
    /// `None` for the node's own traffic.
    device: Option<String>,
    verdict: Verdict,
    reason: Option<&'static str>,
    problems: Vec<Problem>,
    nat: Option<NatReport>,
    #[serde(flatten)]
    choice: Option<Choice>,
}

/// What is known once a Service is found.
#[derive(Serialize)]
struct Choice {
    service: Option<ServicePort>,
    kind: &'static str,
    client_kind: Option<&'static str>,
    source_ranges: Option<Vec<IpNet>>,
    policy: &'static str,
    local_only: bool,
    scheduler: &'static str,
    affinity_seconds: Option<u32>,
    by_affinity: bool,
    backend: Option<SocketAddr>,
    snat: bool,
    /// How this connection is forwarded, what the frontend asks for, and why the two differ.
    forwarding: &'static str,
    wanted_forwarding: &'static str,
    fallback: Option<&'static str>,
    /// The address of the backend's node, where DSR needs it.
    backend_node: Option<IpAddr>,
    backends: Vec<Candidate>,
}

#[derive(Serialize)]
struct Candidate {
    address: SocketAddr,
    #[serde(flatten)]
    identity: Identity,
    weight: u16,
    active: u32,
    /// Why this connection cannot have it.
    excluded: Option<&'static str>,
    #[serde(flatten)]
    standing: Standing,
}

pub fn run(options: &Options, pins: &Pins, out: &mut Output) -> Result<Answer> {
    options.check_families();
    let (maps, node) = (Maps::open(pins)?, Snapshot::take()?);
    let question = match options.resolve(&maps, &node)? {
        Ok(question) => question,
        Err(unknown) => {
            note(&unknown);
            return Ok(Answer::No);
        }
    };
    let Question { client, address, protocol, device, .. } = question;
    let tuple = Tuple::new(client.into(), address.into(), protocol as u8);
    let hooked = device.map_or(Ok(0), |index| hooked_device(&maps, index))?;
    let answer = Control::open(pins)?.explain(tuple, hooked).context("cannot query the datapath")?;

    let reason = Reason::from_code(answer.reason as u8);
    let found = answer.decision.frontend.service.0 != 0;
    let verdict = match reason {
        Some(reason) if reason.is_answered() => Verdict::Refused,
        Some(_) => Verdict::Dropped,
        None if found => Verdict::Forwarded,
        None => Verdict::NotAService,
    };
    let (mut choice, mut problems, mut client_pod) = (None, Vec::new(), None);
    if found {
        let frontend = &answer.decision.frontend;
        let service = maps.names.get(&frontend.service)?.map(ServicePort::from);
        let backends = backends(&maps, frontend, service.as_ref())?;
        if let Some(service) = service.as_ref().filter(|_| reason == Some(Reason::NoEndpoints)) {
            problems.extend(Problem::of_empty_port(&maps, &question, frontend.service, service)?);
        }
        problems.extend(Problem::of_backends(&maps, &question, frontend.service, &backends)?);
        choice = Some(describe_choice(&maps, &answer.decision, client.ip(), verdict, service, backends)?);
    } else if reason == Some(Reason::UnusedPort) {
        problems.extend(Problem::of_unused_port(&maps, &question)?);
    }
    if found && answer.decision.client == Client::Pod as u8 {
        let ip = client.ip().to_canonical();
        client_pod = Clients::read(&maps, |it| it == ip)?.get(ip);
    }
    out.show(&Explanation {
        protocol: protocol.name(),
        client,
        client_pod,
        problems,
        address,
        device: device.map(|index| node.device_name(index)),
        verdict,
        reason: reason.map(Reason::name),
        nat: NatReport::read(&maps)?,
        choice,
    })?;
    Ok((verdict == Verdict::Forwarded).into())
}

/// Programs run on a bridge's ports, so any of them stands in for the bridge.
fn hooked_device(maps: &Maps, index: u32) -> io::Result<u32> {
    let devices: Vec<(u32, Device)> = maps.devices.dump()?;
    let ports = devices.iter().filter(|(_, device)| device.routed_ifindex == index);
    Ok(ports.map(|&(port, _)| port).max().unwrap_or(index))
}

fn backends(maps: &Maps, frontend: &Frontend, service: Option<&ServicePort>) -> io::Result<Vec<Backend>> {
    let usages = services::by_service(maps.usage.dump()?).remove(&frontend.service).unwrap_or_default();
    let mut backends = services::backends(maps, frontend, &usages, &services::left_out(maps)?, false)?;
    services::identify(maps, service, &mut backends)?;
    Ok(backends)
}

fn describe_choice(
    maps: &Maps,
    decision: &Decision,
    client: IpAddr,
    verdict: Verdict,
    service: Option<ServicePort>,
    backends: Vec<Backend>,
) -> io::Result<Choice> {
    let frontend = &decision.frontend;
    let chosen = names::endpoint(decision.backend.endpoint()).filter(|_| verdict == Verdict::Forwarded);
    let candidate = |backend: Backend| {
        // When every backend is ejected, one is chosen anyway.
        let excluded =
            if chosen == Some(backend.address) { None } else { exclusion(maps, decision, client, &backend)? };
        let Backend { address, identity, weight, active, standing, .. } = backend;
        Ok(Candidate { address, identity, weight, active, excluded, standing })
    };
    let ranges = services::source_ranges(maps)?.remove(&frontend.ranges).unwrap_or_default();
    Ok(Choice {
        service,
        kind: frontend.kind().name(),
        client_kind: Client::from_code(decision.client).map(Client::name),
        source_ranges: (frontend.ranges != 0).then_some(ranges),
        policy: services::policy(frontend),
        local_only: decision.local != 0,
        scheduler: frontend.scheduler().name(),
        affinity_seconds: Some(frontend.affinity_seconds).filter(|&seconds| seconds > 0),
        by_affinity: decision.remembered != 0,
        backend: chosen,
        snat: chosen.is_some() && decision.snat != 0,
        forwarding: decision.forwarding().name(),
        wanted_forwarding: frontend.forwarding().name(),
        fallback: decision.fallback().map(Fallback::name),
        backend_node: chosen.and_then(|chosen| backends.iter().find(|it| it.address == chosen)?.node),
        backends: backends.into_iter().map(candidate).collect::<io::Result<_>>()?,
    })
}

fn exclusion(
    maps: &Maps,
    decision: &Decision,
    client: IpAddr,
    backend: &Backend,
) -> io::Result<Option<&'static str>> {
    let key = UsageKey { service: decision.frontend.service, backend: backend.address.into() };
    let suspected = maps.suspects.get(&Suspect { backend: key, client: client.into() })?;
    let refusal = maps.last_refusals.as_ref().map_or(Ok(None), |map| map.get(&key))?;
    let is_avoided = suspected > Some(datapath::now());
    Ok(match (decision.local != 0, backend) {
        _ if backend.standing.state == BackendState::Unhealthy.name() => Some("unhealthy"),
        (_, Backend { weight: 0, .. }) => Some("draining"),
        (true, Backend { local: false, .. }) => Some("not among this node's backends"),
        (false, Backend { cluster: false, .. }) => Some("only for the Local policy"),
        _ if backend.standing.why.as_deref() == Some(standing::REFUSES) => {
            Some("passed over: it refuses connections")
        }
        (_, Backend { passed_over_seconds: Some(_), .. }) => Some("passed over: it answers nobody"),
        _ if is_avoided && refusal.map(|it| it.time + Usage::EJECTION_TIME) >= suspected => {
            Some("passed over: it refused this client")
        }
        _ if is_avoided => Some("passed over: it did not answer this client"),
        _ => None,
    })
}

impl Report for Explanation {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut table = Table::default();
        table.row(["Connection", &format!("{} {} -> {}", self.protocol, self.client, self.address)]);
        let kind = self.choice.as_ref().and_then(|choice| choice.client_kind);
        let client = match (&self.device, kind) {
            (None, _) => "this node".into(),
            (Some(device), Some("pod")) => match &self.client_pod {
                Some(pod) => format!("Pod {pod}, arriving on {device}"),
                None => format!("a Pod, arriving on {device}"),
            },
            (Some(device), Some(_)) => format!("not a known Pod, arriving on {device}"),
            (Some(device), None) => format!("arriving on {device}"),
        };
        table.row(["Client", &client]);
        if let Some(choice) = &self.choice {
            choice.describe(&mut table);
            if let Some(nat) = self.nat.as_ref().filter(|_| choice.forwarding == Forwarding::Stack.name()) {
                table.row(["NAT", &nat.to_string()]);
                if nat.is_netfilter() && self.device.is_none() {
                    table.row([
                        "",
                        "nftables chooses the backend for the node's own connections, and may choose another one",
                    ]);
                }
            }
        }
        let reason = self.reason.and_then(Reason::from_name).map(|it| format!("({it}). {}", it.describe()));
        let (style, verdict) = match self.verdict {
            Verdict::Forwarded => self.describe_forwarded(),
            Verdict::Refused => (BAD, format!("refused {}", or_dash(reason))),
            Verdict::Dropped => (BAD, format!("dropped {}", or_dash(reason))),
            Verdict::NotAService => {
                (WARNING, "no Service has this address, so viplane does not change the packet".into())
            }
        };
        table.styled_row(style, ["Verdict", &verdict]);
        for Problem { message, remedy, .. } in &self.problems {
            table.styled_row(BAD, ["Problem", message]);
            table.row(["", remedy]);
        }
        table.write(out)
    }
}

impl Explanation {
    fn describe_forwarded(&self) -> (Style, String) {
        let mut all = self.choice.iter().flat_map(|choice| &choice.backends);
        let address = self.choice.as_ref().and_then(|choice| choice.backend);
        let chosen = all.find(|it| Some(it.address) == address);
        let backend = chosen.map_or_else(|| or_dash(address), |it| it.identity.label(it.address));
        match self.problems.iter().find(|it| address.is_some_and(|address| it.backends.contains(&address))) {
            Some(problem) => {
                (BAD, format!("likely to fail: it goes to {backend}, {}", problem.qualification()))
            }
            None if self.problems.is_empty() => (GOOD, format!("forwarded to {backend}")),
            None => (WARNING, format!("forwarded to {backend}, but other backends have been failing")),
        }
    }
}

impl Choice {
    fn describe(&self, table: &mut Table) {
        table.row(["Service", &format!("{} ({})", or_dash(self.service.as_ref()), self.kind)]);
        if let Some(ranges) = &self.source_ranges {
            table.row(["Sources", &format!("only from {}", services::list_ranges(ranges))]);
        }
        let policy = match (self.policy, self.local_only) {
            (_, true) => "Local: only this node's backends",
            ("Local", false) if self.backend.is_some() => {
                "Local, which applies only to clients outside the cluster"
            }
            (policy, false) => policy,
        };
        table.row(["Policy", policy]);
        let how = Scheduler::from_name(self.scheduler).map_or("", Scheduler::describe);
        table.row(["Scheduler", &format!("{}. {how}", self.scheduler)]);
        if let Some(seconds) = self.affinity_seconds {
            let state = if self.by_affinity { "already has a backend" } else { "has no backend yet" };
            table.row(["Affinity", &format!("ClientIP for {seconds}s; this client {state}")]);
        }

        let mut backends = Table::default();
        for Candidate { address, identity, weight, active, excluded, standing } in &self.backends {
            let admitted = if self.backend == Some(*address) { "chosen" } else { "eligible" };
            let role = match (excluded, standing.describe()) {
                (Some(_), Some(description)) if *weight == 0 || standing.is_ejected() => {
                    format!("excluded, {description}")
                }
                (Some(why), _) => format!("excluded, {}", why.replace(PASSED_OVER, "avoided")),
                (None, Some(description)) => format!("{admitted} ({description})"),
                (None, None) => admitted.into(),
            };
            backends.row([
                identity.label(address),
                format!("weight {weight}"),
                format!("{active} active"),
                role,
            ]);
        }
        for (n, (_, line)) in backends.lines().enumerate() {
            table.row([if n == 0 { "Backends" } else { "" }, &line]);
        }
        if self.backend.is_some() {
            let snat = if self.snat {
                "yes: the backend sees this node's address"
            } else {
                "no: the backend sees the client's address"
            };
            table.row(["SNAT", snat]);
            if self.wanted_forwarding != Forwarding::Stack.name() {
                table.row(["Forwarding", &self.describe_forwarding()]);
            }
            if let Some(node) = self.backend_node {
                table.row(["Backend's node", &node.to_string()]);
            }
        }
    }

    fn describe_forwarding(&self) -> String {
        match self.fallback.and_then(Fallback::from_name) {
            Some(why) => format!("stack, instead of {} ({why}). {}", self.wanted_forwarding, why.describe()),
            None => {
                let how = Forwarding::from_name(self.forwarding).map_or("", Forwarding::describe);
                format!("{}. {how}", self.forwarding)
            }
        }
    }
}
