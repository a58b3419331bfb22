//! Reads viplane's annotations. A bad value is noted, and means the default.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use hyper::http::uri::PathAndQuery;
use lb_common::{Forwarding, Protocol, Scheduler};
use serde_json::Value;

use super::check::Check;
use super::wire::{
    self, ANNOTATIONS, Annotations, CLOSE_REMOVED_AFTER, FORWARDING, HEALTH_CHECK, HEALTH_CHECK_INTERVAL,
    SCHEDULER, SLOW_START, WEIGHT,
};
use crate::config::parse_duration;
use crate::model::{ActiveCheck, Balancing, Probe, Service, concentration_notice, parse_scheduler};

const INVALID_ANNOTATION: &str = "InvalidAnnotation";
const SLICE_CONTROLLER: &str = "endpointslice-controller.k8s.io";
const DEFAULT_INTERVAL: Duration = Duration::from_secs(2);
const INTERVALS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_hours(1);
const DELAYS: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_hours(24);
const LONGEST_PATH: usize = 1024;

/// The value of an annotation or a label, which in a manifest may have been left unquoted.
pub(super) fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into())
}

fn get(annotations: &Annotations, key: &str) -> Option<String> {
    annotations
        .own
        .iter()
        .find(|(given, value)| given == key && !value.is_null())
        .map(|(_, value)| text(value))
}

fn field(key: &str) -> String {
    format!("metadata.annotations.{key}")
}

fn complain(check: &mut Check, key: &str, message: impl Display) {
    check.note(INVALID_ANNOTATION, field(key), message);
}

/// Notes the keys that are misspelt, or belong on the other kind of object.
pub(super) fn check_keys(annotations: &Annotations, is_slice: bool, check: &mut Check) {
    for (key, _) in &annotations.own {
        let message = match ANNOTATIONS.contains(&key.as_str()) {
            true if (key == WEIGHT) == is_slice => continue,
            true if is_slice => "has no effect on an EndpointSlice: put it on the Service".into(),
            true => "has no effect on a Service: put it on an EndpointSlice, or on Pods as a label".into(),
            false => format!("is not a viplane annotation, and is ignored: did you mean {}?", nearest(key)),
        };
        complain(check, key, message);
    }
}

fn nearest(key: &str) -> &'static str {
    let start: String = key.to_ascii_lowercase().chars().take(64).collect();
    ANNOTATIONS.into_iter().min_by_key(|known| strsim::osa_distance(known, &start)).unwrap_or(SCHEDULER)
}

pub(super) fn scheduler(annotations: &Annotations, check: &mut Check) -> Option<Scheduler> {
    let scheduler = parse_scheduler(&get(annotations, SCHEDULER)?)
        .inspect_err(|why| complain(check, SCHEDULER, format!("{why}; using the node's default scheduler")))
        .ok()?;
    if let Some(notice) = concentration_notice(scheduler) {
        check.note("ConcentratingScheduler", field(SCHEDULER), notice);
    }
    Some(scheduler)
}

pub(super) fn forwarding(given: &wire::Service, service: &Service, check: &mut Check) -> Forwarding {
    let Some(name) = get(&given.metadata.annotations, FORWARDING) else { return Forwarding::Stack };
    let Some(forwarding) = Forwarding::from_name(&name.to_ascii_lowercase()) else {
        complain(check, FORWARDING, format!("{name:?} is not stack, edge or dsr; using stack"));
        return Forwarding::Stack;
    };
    // A load balancer gets its address later.
    let has_public_address = !service.external_ips.is_empty() || given.spec.kind == "LoadBalancer";
    let why_unused = match forwarding {
        Forwarding::Stack => None,
        _ if service.external_local => {
            Some("with externalTrafficPolicy: Local, which sends nothing to other nodes")
        }
        Forwarding::Dsr if !has_public_address => Some("without an external IP or a load balancer"),
        Forwarding::Edge if !has_public_address && given.spec.kind != "NodePort" => {
            Some("without a NodePort, an external IP or a load balancer")
        }
        _ => None,
    };
    if let Some(why) = why_unused {
        complain(check, FORWARDING, format!("{forwarding} has no effect {why}"));
    }
    forwarding
}

pub(super) fn balancing(annotations: &Annotations, service: &Service, check: &mut Check) -> Balancing {
    Balancing {
        check: active_check(annotations, service, check),
        slow_start: duration(annotations, SLOW_START, DELAYS, check).filter(|it| !it.is_zero()),
        close_removed_after: duration(annotations, CLOSE_REMOVED_AFTER, DELAYS, check),
    }
}

fn duration(
    annotations: &Annotations,
    key: &str,
    allowed: RangeInclusive<Duration>,
    check: &mut Check,
) -> Option<Duration> {
    let text = get(annotations, key)?;
    let why = match parse_duration(&text) {
        Ok(duration) if allowed.contains(&duration) => return Some(duration),
        Ok(_) => {
            let (seconds, hours) = (allowed.start().as_secs_f64(), allowed.end().as_secs() / 3600);
            format!("{text:?} is not between {seconds}s and {hours}h")
        }
        Err(why) => why,
    };
    complain(check, key, format!("{why}; ignoring it"));
    None
}

fn active_check(annotations: &Annotations, service: &Service, check: &mut Check) -> Option<ActiveCheck> {
    let interval = duration(annotations, HEALTH_CHECK_INTERVAL, INTERVALS, check);
    let Some(text) = get(annotations, HEALTH_CHECK) else {
        if interval.is_some() {
            complain(check, HEALTH_CHECK_INTERVAL, format!("has no effect without {HEALTH_CHECK}"));
        }
        return None;
    };
    let (probe, port) = parse_check(&text, service)
        .inspect_err(|why| {
            complain(
                check,
                HEALTH_CHECK,
                format!("{text:?} {why}; health checks are disabled for this Service"),
            )
        })
        .ok()?;
    Some(ActiveCheck { probe, port, interval: interval.unwrap_or(DEFAULT_INTERVAL) })
}

fn parse_check(text: &str, service: &Service) -> Result<(Probe, Option<u16>), &'static str> {
    let (head, path) = text.split_at(text.find('/').unwrap_or(text.len()));
    let (kind, port) = head.split_once(':').map_or((head, None), |(kind, port)| (kind, Some(port)));
    let has_udp = service.ports.iter().any(|port| port.protocol == Protocol::Udp);
    let probe = match (kind.to_ascii_lowercase().as_str(), path) {
        ("tcp", "") => Probe::Tcp,
        ("dns", "") => Probe::Dns { protocol: if has_udp { Protocol::Udp } else { Protocol::Tcp } },
        ("http", "") => Probe::Http { path: "/".into() },
        ("http", path) if is_request_path(path) => Probe::Http { path: path.into() },
        ("http", _) => {
            return Err("has a path that is too long, or has characters that must be percent-encoded");
        }
        _ => return Err("is not tcp[:PORT], http[:PORT]/PATH or dns[:PORT]"),
    };
    let number = |port: &str| {
        port.parse().ok().filter(|&number| number != 0).ok_or("does not have a port between 1 and 65535")
    };
    Ok((probe, port.map(number).transpose()?))
}

/// Whether `path` goes into a request line just as it is.
fn is_request_path(path: &str) -> bool {
    path.len() <= LONGEST_PATH
        && path.bytes().all(|byte| byte.is_ascii_graphic())
        && PathAndQuery::try_from(path).is_ok_and(|parsed| parsed == path)
}

pub(super) fn parse_weight(text: &str) -> Result<u16, String> {
    text.parse().map_err(|_| format!("{text:?} is not a whole number between 0 and 65535"))
}

pub(super) fn slice_weight(metadata: &wire::Metadata, check: &mut Check) -> u16 {
    let Some(text) = get(&metadata.annotations, WEIGHT) else { return 1 };
    if metadata.labels.managed_by.as_ref().is_some_and(|owner| owner == SLICE_CONTROLLER) {
        let message = "applies to whichever Pods the EndpointSlice controller puts into this slice, even \
                       after a rollout: label the Pods with viplane/weight instead, and run the agent with \
                       --pod-weights";
        check.note("WeightOnManagedSlice", field(WEIGHT), message);
    }
    parse_weight(&text).inspect_err(|why| complain(check, WEIGHT, format!("{why}; using 1"))).unwrap_or(1)
}
