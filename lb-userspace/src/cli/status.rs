//! `lbctl status`: the agent, the attachments, the maps and the counters.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use lb_common::{Counters, Event, Path, Reason, Settings, SettingsFlags};
use serde::Serialize;

use super::{
    answer::Answer,
    names::or_dash,
    nat::NatReport,
    output::{BAD, Output, Report},
    table::Table,
    units,
};
use crate::{
    datapath::{Cell, Fill, Maps, Pins},
    hooks::{self, Attachment, Hook},
    host::{
        Hooked, Inventory,
        inspect::{self, Snapshot},
        sysctl::{self, ConntrackUse},
    },
};

#[derive(Serialize)]
struct Status {
    problems: Vec<Problem>,
    agent: Agent,
    fast_path: bool,
    fast_path_for_all: bool,
    backend_health: bool,
    nat: Option<NatReport>,
    services: u32,
    rejected_manifests: u32,
    frontends: Use,
    backends: Use,
    flows: Use,
    transit_flows: Use,
    /// `None` while conntrack is not loaded.
    conntrack: Option<Use>,
    attachments: Vec<Attachment>,
    maps: Vec<MapUse>,
    memory_bytes: u64,
    #[serde(flatten)]
    counters: Tallies<u64>,
}

/// Something that keeps Services from working, or soon will.
#[derive(Serialize)]
pub struct Problem {
    pub message: String,
    pub remedy: &'static str,
}

#[derive(Serialize)]
struct Agent {
    running: bool,
    version: String,
    layout: u32,
    started: Option<Timestamp>,
    last_sync: Option<Timestamp>,
}

#[derive(Serialize)]
struct Use {
    used: u64,
    limit: u64,
}

#[derive(Serialize)]
struct MapUse {
    name: &'static str,
    entries: Option<u32>,
    capacity: u32,
    memory_bytes: u64,
}

/// The node's counters by name, or their rates.
#[derive(Serialize)]
pub struct Tallies<T> {
    pub packets: BTreeMap<&'static str, T>,
    pub drops: BTreeMap<&'static str, T>,
    pub events: BTreeMap<&'static str, T>,
}

impl<T> Tallies<T> {
    pub fn of(counters: &Counters, convert: impl Fn(u64) -> T) -> Self {
        Self {
            packets: Path::ALL.iter().map(|&it| (it.name(), convert(counters.paths[it as usize]))).collect(),
            drops: Reason::ALL.iter().map(|&it| (it.name(), convert(counters.drops[it as usize]))).collect(),
            events: Event::ALL.iter().map(|&it| (it.name(), convert(counters.events[it as usize]))).collect(),
        }
    }
}

/// Lists the values that are not zero, such as `stack 12, tc 950`.
pub fn list_nonzero<T: Copy + Default + PartialEq>(
    values: &BTreeMap<&str, T>,
    text: impl Fn(T) -> String,
) -> String {
    let nonzero = values.iter().filter(|&(_, &value)| value != T::default());
    let words: Vec<_> = nonzero.map(|(name, &value)| format!("{name} {}", text(value))).collect();
    if words.is_empty() { "none".into() } else { words.join(", ") }
}

pub fn run(pins: &Pins, out: &mut Output) -> Result<Answer> {
    let (maps, node) = (Maps::open(pins)?, Snapshot::take()?);
    let (status, settings) = (maps.status.get()?, maps.settings.get()?);
    let attachments = hooks::list(&pins.links(), &node.inventory)?;
    let uses = maps.all().into_iter().map(|(name, map)| {
        let Fill { entries, capacity, memory } =
            maps.fill(name, map).with_context(|| format!("cannot read the map {name}"))?;
        Ok(MapUse { name, entries, capacity, memory_bytes: memory })
    });
    let uses = uses.collect::<Result<Vec<_>>>()?;
    let conntrack = sysctl::conntrack_use();
    let mut problems = problems(&maps, &node.inventory, &attachments)?;
    problems.extend(conntrack.and_then(conntrack_problem));
    let report = Status {
        problems,
        agent: Agent {
            running: inspect::agent_is_running(),
            version: status.version().into(),
            layout: status.layout,
            started: timestamp(status.started),
            last_sync: timestamp(status.synced),
        },
        fast_path: settings.flags.has(SettingsFlags::FAST_PATH),
        fast_path_for_all: settings.flags.has(SettingsFlags::FAST_PATH_FOR_ALL),
        backend_health: settings.flags.has(SettingsFlags::BACKEND_HEALTH),
        nat: NatReport::read(&maps)?,
        services: status.services,
        rejected_manifests: maps.manifest_status()?.map_or(0, |it| it.rejected),
        frontends: Use { used: status.frontends.into(), limit: status.max_frontends.into() },
        backends: Use { used: status.backends.into(), limit: status.max_backends.into() },
        flows: Use { used: maps.census.get()?, limit: settings.max_flows },
        transit_flows: Use {
            used: maps.transit_census.as_ref().map_or(Ok(0), Cell::get)?,
            limit: settings.max_flows / u64::from(Settings::FLOWS_PER_TRANSIT_FLOW),
        },
        conntrack: conntrack.map(|it| Use { used: it.entries, limit: it.limit }),
        attachments,
        memory_bytes: uses.iter().map(|map| map.memory_bytes).sum(),
        maps: uses,
        counters: Tallies::of(&maps.totals()?, |count| count),
    };
    out.show(&report)?;
    Ok(report.problems.is_empty().into())
}

fn timestamp(seconds: u64) -> Option<Timestamp> {
    Timestamp::from_second(seconds.try_into().ok().filter(|&seconds| seconds > 0)?).ok()
}

fn age(time: Timestamp) -> u64 {
    Timestamp::now().duration_since(time).as_secs().try_into().unwrap_or(0)
}

/// What is wrong with an installed datapath.
pub fn problems(maps: &Maps, inventory: &Inventory, attachments: &[Attachment]) -> Result<Vec<Problem>> {
    const READ_THE_LOG: &str = "check the agent's log";
    let status = maps.status.get()?;
    let mut problems = Vec::new();
    let mut add = |message: String, remedy| problems.push(Problem { message, remedy });
    match timestamp(status.synced).map(age) {
        _ if !inspect::agent_is_running() => add(
            "lb-agent is not running. Traffic is still forwarded, but changes \
             to Services and new Pods are not applied"
                .into(),
            "start lb-agent, or remove viplane with `lb-agent --cleanup`",
        ),
        None => add("the agent has not finished its first sync".into(), READ_THE_LOG),
        Some(age) if age > 2 * u64::from(status.sync_period) + 1 => {
            add(format!("the agent last synced {} ago", units::duration(age)), READ_THE_LOG);
        }
        Some(_) => {}
    }
    if status.faults > 0 {
        add(
            format!("the agent's /healthz reports {}", units::plural(status.faults as usize, "fault")),
            READ_THE_LOG,
        );
    }
    if let Some(manifests) = maps.manifest_status()?.filter(|it| it.rejected > 0) {
        let files = units::plural(manifests.rejected as usize, "manifest file");
        let message = format!("the agent has rejected {files}: {}", manifests.first_error());
        add(message, "correct the file. Until then, the agent uses its last valid content");
    }
    if status.refused > 0 {
        let services = units::plural(status.refused as usize, "Service");
        add(
            format!("changes to {services} are not applied because they would exceed a limit"),
            "raise --max-frontends or --max-backends",
        );
    }
    if maps.census.get()? >= maps.settings.get()?.max_flows {
        add("the flow table is full".into(), "raise --max-flows");
    }
    let bare = unattached(inventory, attachments);
    if !bare.is_empty() {
        let message = format!("a BPF program is missing from {}", units::some_of(&bare));
        add(
            message,
            "a running agent attaches the program automatically. If it does \
             not, check the agent's log for the reason",
        );
    }
    Ok(problems)
}

/// Says so if conntrack's table is nearly full, by the threshold of the chart's alert.
pub fn conntrack_problem(ConntrackUse { entries, limit }: ConntrackUse) -> Option<Problem> {
    const NEARLY_FULL_PERCENT: u64 = 80;
    let percent = (100 * entries).checked_div(limit).filter(|&percent| percent >= NEARLY_FULL_PERCENT)?;
    Some(Problem {
        message: format!(
            "conntrack is {percent}% full, with {entries} of {limit} entries. When \
             it is full, the node drops new connections"
        ),
        remedy: "find out what creates the entries with `conntrack -L`, or raise --conntrack-max-per-core",
    })
}

fn unattached<'a>(inventory: &'a Inventory, attachments: &[Attachment]) -> Vec<&'a str> {
    let has = |index, hook| attachments.iter().any(|it| it.index == index && it.hook == hook);
    let bare = inventory.links.values().filter(|link| match link.hooked {
        Hooked::No => false,
        Hooked::EgressOnly => !has(link.index, Hook::Egress),
        Hooked::Both => !has(link.index, Hook::Egress) || !has(link.index, Hook::Ingress),
    });
    bare.map(|link| link.name.as_str()).collect()
}

impl Report for Status {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.summary().write(out)?;
        writeln!(out)?;
        self.attachment_table().write(out)?;
        writeln!(out)?;
        self.map_table().write(out)
    }
}

impl Status {
    fn summary(&self) -> Table {
        let Agent { running, version, started, last_sync, .. } = &self.agent;
        let since = |time: &Option<Timestamp>| time.map(age).map(units::duration);
        let state =
            if *running { format!("running for {}", or_dash(since(started))) } else { "not running".into() };
        let switch = |on| if on { "on" } else { "off" };
        let mut table = Table::default();
        table.row(["Agent", &format!("{version}, {state}")]);
        table.row(["Last sync", &since(last_sync).map_or("never".into(), |age| age + " ago")]);
        table.row([
            "Fast path",
            if self.fast_path && self.fast_path_for_all { "all" } else { switch(self.fast_path) },
        ]);
        if let Some(nat) = &self.nat {
            table.row(["NAT", &nat.to_string()]);
        }
        table.row(["Backend health", switch(self.backend_health)]);
        table.row(["Services", &self.services.to_string()]);
        for (name, it) in [
            ("Frontends", &self.frontends),
            ("Backends", &self.backends),
            ("Flows", &self.flows),
            ("Transit flows", &self.transit_flows),
        ] {
            table.row([name, &format!("{} of {}", it.used, it.limit)]);
        }
        if let Some(Use { used, limit }) = &self.conntrack {
            table.row([
                "Conntrack",
                &if *limit == 0 { used.to_string() } else { format!("{used} of {limit}") },
            ]);
        }
        let Tallies { packets, drops, events } = &self.counters;
        for (name, counts) in [("Packets", packets), ("Drops", drops), ("Events", events)] {
            table.row([name, &list_nonzero(counts, |count| count.to_string())]);
        }
        for Problem { message, remedy } in &self.problems {
            table.styled_row(BAD, ["Problem", &format!("{message} ({remedy})")]);
        }
        table
    }

    fn attachment_table(&self) -> Table {
        let mut table = Table::new(&["DEVICE", "XDP", "INGRESS", "EGRESS"]);
        for device in self.attachments.chunk_by(|a, b| a.index == b.index) {
            let mode = |hook| or_dash(device.iter().find(|it| it.hook == hook).map(|it| it.mode));
            table.row([device[0].device.clone(), mode(Hook::Xdp), mode(Hook::Ingress), mode(Hook::Egress)]);
        }
        table
    }

    fn map_table(&self) -> Table {
        let mut table = Table::new(&["MAP", ">ENTRIES", ">CAPACITY", ">FULL", ">MEMORY"]);
        for &MapUse { name, entries, capacity, memory_bytes } in &self.maps {
            let full =
                entries.map(|entries| format!("{:.1}%", 100.0 * f64::from(entries) / f64::from(capacity)));
            table.row([
                name.into(),
                or_dash(entries),
                capacity.to_string(),
                or_dash(full),
                units::bytes(memory_bytes),
            ]);
        }
        table.row(["total", "", "", "", &units::bytes(self.memory_bytes)]);
        table
    }
}
