//! viplane's own metrics, read from the maps at each scrape.

use std::{collections::HashMap, fmt, io};

use lb_common::{Event, FailureKind, NatStatus, Path, Reason, Traffic, maps};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType::{self, Counter, Gauge},
};
use tracing::warn;

use super::{
    failures::Failures,
    served::{Shared, Totals},
    troubled::{Troubled, TroubledService},
};
use crate::{
    datapath::{self, Fill},
    host::sysctl,
};

pub(super) struct Metrics(pub Shared, pub Failures);

type Sample<'a> = (Vec<(&'static str, &'a str)>, u64);

/// A metric with its samples. The name lacks `viplane_`, and a counter's `_total`.
struct Family<'a> {
    name: &'static str,
    kind: MetricType,
    help: &'static str,
    samples: Vec<Sample<'a>>,
}

fn single(
    kind: MetricType,
    name: &'static str,
    help: &'static str,
    value: impl Into<u64>,
) -> Family<'static> {
    Family { name, kind, help, samples: vec![(Vec::new(), value.into())] }
}

fn labelled(
    kind: MetricType,
    [name, label, help]: [&'static str; 3],
    samples: impl Iterator<Item = (&'static str, u64)>,
) -> Family<'static> {
    Family { name, kind, help, samples: samples.map(|(text, value)| (vec![(label, text)], value)).collect() }
}

impl Metrics {
    fn node(&self) -> io::Result<Vec<Family<'static>>> {
        let maps = self.0.maps();
        let (totals, status, now) = (maps.totals()?, maps.status.get()?, datapath::now());
        let mut passed_over = 0_u32;
        maps.usage.scan(|_, usage| passed_over += u32::from(usage.passed_over_until > now))?;
        let mut unhealthy = 0_u32;
        if let Some(statuses) = &maps.statuses {
            statuses.scan(|_, status| unhealthy += u32::from(status.failure().is_some()))?;
        }
        let rejected = maps.manifest_status()?.map_or(0, |it| it.rejected);
        let paths = Path::ALL.iter().map(|&it| (it.name(), totals.paths[it as usize]));
        let drops = Reason::ALL.iter().map(|&it| (it.name(), totals.drops[it as usize]));
        let events = Event::ALL.iter().map(|&it| (it.name(), totals.events[it as usize]));
        Ok(vec![
            labelled(Counter, ["packets", "path", "Service packets, by the path that forwarded them"], paths),
            labelled(Counter, ["drops", "reason", "Packets that were dropped or refused"], drops),
            labelled(
                Counter,
                ["events", "event", "Events of flows and backends, such as retries and ejections"],
                events,
            ),
            single(Gauge, "flows", "Flows in the flow table", maps.census.get()?),
            single(
                Gauge,
                "flows_limit",
                "Maximum number of flows (--max-flows)",
                maps.settings.get()?.max_flows,
            ),
            single(
                Gauge,
                "frontends",
                "Combinations of Service address, port and protocol",
                status.frontends,
            ),
            single(
                Gauge,
                "frontends_limit",
                "Maximum number of frontends (--max-frontends)",
                status.max_frontends,
            ),
            single(Gauge, "backends", "Backends of all Services", status.backends),
            single(
                Gauge,
                "backends_limit",
                "Maximum number of backends (--max-backends)",
                status.max_backends,
            ),
            single(
                Gauge,
                "backends_passed_over",
                "Backends that are ejected because they do not answer or refuse connections",
                passed_over,
            ),
            single(Gauge, "backends_unhealthy", "Backends that fail their health check", unhealthy),
            single(
                Gauge,
                "manifests_rejected",
                "Manifest files that are completely or partly rejected",
                rejected,
            ),
            single(Gauge, "services", "Services that this node serves", status.services),
            single(
                Gauge,
                "services_refused",
                "Services whose latest change is not applied because it would exceed a limit",
                status.refused,
            ),
            single(Gauge, "faults", "Faults that /healthz reports", status.faults),
        ])
    }

    fn maps(&self) -> io::Result<Vec<Family<'static>>> {
        let (maps, mut fills) = (self.0.maps(), Vec::new());
        for (name, map) in maps.all() {
            // The flow table is too large to count at each scrape.
            let fill = if name == maps::FLOWS {
                let entries = Some(self.0.lock().flow_entries);
                Fill { entries, capacity: map.shape().capacity, memory: Fill::memory(map)? }
            } else {
                Fill::of(map)?
            };
            fills.push((name, fill));
        }
        let family = |name, help, value: fn(&Fill) -> Option<u64>| {
            labelled(
                Gauge,
                [name, "map", help],
                fills.iter().filter_map(|(map, fill)| Some((*map, value(fill)?))),
            )
        };
        Ok(vec![
            family("map_entries", "Entries in a BPF map", |it| it.entries.map(u64::from)),
            family("map_capacity", "Maximum number of entries in a BPF map at its current size", |it| {
                it.entries.map(|_| it.capacity.into())
            }),
            family("map_memory_bytes", "Kernel memory that a BPF map uses", |it| Some(it.memory)),
        ])
    }
}

fn conntrack() -> Vec<Family<'static>> {
    let Some(table) = sysctl::conntrack_use() else { return Vec::new() };
    vec![
        single(
            Gauge,
            "conntrack_entries",
            "Entries in the kernel's connection tracking table",
            table.entries,
        ),
        single(
            Gauge,
            "conntrack_entries_limit",
            "Maximum number of entries in the connection tracking table, or 0 for no limit",
            table.limit,
        ),
    ]
}

fn services(totals: &HashMap<[String; 2], Totals>) -> Vec<Family<'_>> {
    type Parts<'a> = &'a dyn Fn(&Totals) -> Vec<(Option<(&'static str, &'static str)>, u64)>;
    let family = |kind, name, help, parts: Parts<'_>| {
        let samples = totals.iter().flat_map(|([namespace, service], totals)| {
            let labels = [("namespace", namespace.as_str()), ("service", service.as_str())];
            parts(totals)
                .into_iter()
                .map(move |(label, value)| (labels.into_iter().chain(label).collect(), value))
        });
        Family { name, kind, help, samples: samples.collect() }
    };
    let directions = |it: &Totals, value: fn(Traffic) -> u64| {
        vec![(Some(("direction", "in")), value(it.inbound)), (Some(("direction", "out")), value(it.outbound))]
    };
    vec![
        family(Counter, "service_connections", "Connections opened to a Service", &|it| {
            vec![(None, it.connections)]
        }),
        family(Gauge, "service_flows", "Current flows of a Service", &|it| {
            vec![(Some(("state", "active")), it.active), (Some(("state", "inactive")), it.inactive)]
        }),
        family(Counter, "service_packets", "Packets forwarded for a Service", &|it| {
            directions(it, |it| it.packets)
        }),
        family(Counter, "service_bytes", "Bytes forwarded for a Service", &|it| {
            directions(it, |it| it.bytes)
        }),
    ]
}

fn troubled(troubled: &Troubled) -> Vec<Family<'_>> {
    fn sample<'a>(
        service: &'a TroubledService,
        label: (&'static str, &'static str),
        value: u64,
    ) -> Sample<'a> {
        (vec![("namespace", &service.name.namespace), ("service", &service.name.name), label], value)
    }
    let failures = troubled.services.iter().flat_map(|service| {
        let counts = FailureKind::ALL.iter().zip(service.failures.counts);
        counts.map(|(kind, count)| sample(service, ("reason", kind.name()), count))
    });
    let backends = troubled.services.iter().flat_map(|service| {
        service.backends.iter().map(|(state, &count)| sample(service, ("state", state), count))
    });
    vec![
        Family {
            name: "service_failures",
            kind: Counter,
            help: "Connection attempts to a Service that were refused, went unanswered or found no endpoints",
            samples: failures.collect(),
        },
        Family {
            name: "service_backends",
            kind: Gauge,
            help: "Backends by state, for a Service that has had a failure or has a backend that is not serving",
            samples: backends.collect(),
        },
        single(
            Gauge,
            "service_series_omitted",
            "Services whose failure and backend series are left out because too many Services have them",
            troubled.omitted as u64,
        ),
    ]
}

fn nat(status: &NatStatus) -> Family<'_> {
    let labels = vec![
        ("nat", status.in_force().name()),
        ("configured", status.configured().name()),
        ("cause", status.cause()),
    ];
    let help = "The NAT mode for new connections, and the flag or firewall rule that selected it";
    Family { name: "nat_info", kind: Gauge, help, samples: vec![(labels, 1)] }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let totals = self.0.lock().totals.clone();
        let read = |families: io::Result<_>| {
            families
                .inspect_err(|error| warn!("cannot read the maps for the metrics: {error}"))
                .unwrap_or_default()
        };
        let nat_status = self.0.maps().nat_status().unwrap_or_default();
        let in_trouble = Troubled::read(&self.0.maps(), &self.1)
            .inspect_err(|error| warn!("cannot read the failures of Services for the metrics: {error}"));
        let in_trouble = in_trouble.as_ref().map(troubled).unwrap_or_default();
        let families = [read(self.node()), read(self.maps()), conntrack(), services(&totals), in_trouble];
        let families = families.into_iter().flatten().chain(nat_status.as_ref().map(nat));
        for Family { name, kind, help, samples } in families.filter(|family| !family.samples.is_empty()) {
            let name = format!("viplane_{name}");
            let mut family = encoder.encode_descriptor(&name, help, None, kind)?;
            for (labels, value) in samples {
                let write = |sample: &mut prometheus_client::encoding::MetricEncoder<'_>| match kind {
                    Counter => sample.encode_counter::<NoLabelSet, _, u64>(&value, None),
                    _ => sample.encode_gauge(&(value as i64)),
                };
                if labels.is_empty() {
                    write(&mut family)?
                } else {
                    write(&mut family.encode_family(&labels)?)?
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Metrics")
    }
}
