//! Finds the rules that need each packet of a connection, and the devices by which those packets come or go.

use std::slice;

use super::{
    entries::{self, Entry},
    packets::Packets,
    views::{Packet, Party, Variable},
    walk::{Budget, Walk},
};
use crate::firewall::{
    findings::{Devices, FastPathLimits},
    ranges,
    rules::{Action, Attribute, Change, Field, Rule, Table},
    traffic::ServiceTraffic,
};

/// A rule that names more hosts than this is taken to be about every device.
const MOST_HOSTS: u128 = 1024;

/// They hold for either NAT, since connections of both may be open.
pub fn limits(tables: &[Table], traffic: &ServiceTraffic) -> FastPathLimits {
    let (budget, mut limits) = (Budget::default(), FastPathLimits::default());
    entries::for_each(tables, traffic, |entry| {
        let need = |rule: &Rule| need(rule, entry.case.packet);
        if !entry.case.is_forwarded() || !entry.rules.iter().any(|rule| need(rule).is_some()) {
            return;
        }
        let is_first = entry.case.packet == Packet::First;
        let packets = if is_first { entry.packets.clone() } else { entry.packets.clone().routine() };
        for view in &entry.views {
            let walk = Walk { table: entry.table, views: slice::from_ref(view), budget: &budget };
            let walked = walk.visit(entry.chain, packets.clone(), &mut |at, packets| {
                if let Some(need) = need(at.rule())
                    && let Some(matching) = packets.matching(at.rule(), view)
                    && walk.matters(at, matching.clone(), [view, view], None)
                {
                    limits.add(
                        format!("{} {need}", entry.name(at.chain, at.rule())),
                        devices(entry, &matching),
                    );
                }
                Ok(())
            });
            if walked.is_err() {
                limits.turn_off_everywhere(entry.too_large());
            }
        }
    });
    limits
}

/// Why a rule that such a packet reaches may need all later ones.
fn need(rule: &Rule, packet: Packet) -> Option<&'static str> {
    let varies = || rule.matches.iter().any(|asked| asked.fields().any(|field| field == Field::PerPacket));
    match (packet, &rule.action) {
        (Packet::First, Action::Change(Change::Helper)) => Some("gives connections a conntrack helper"),
        (Packet::First, _) | (_, Action::None) => None,
        (_, Action::Change(Change::Queue)) => Some("sends every packet to a userspace queue (NFQUEUE)"),
        (_, Action::Change(Change::Mirror)) => Some("mirrors every packet"),
        (_, Action::Change(Change::Rewrite)) => Some("rewrites the headers of every packet"),
        _ => varies().then_some("must see every packet (for example, for a rate limit or a quota)"),
    }
}

/// The fast path needs both of a packet's devices, so the narrowest description of either will do.
fn devices(entry: &Entry<'_>, packets: &Packets) -> Devices {
    let few = |variable| Some(packets.get(variable)).filter(|values| values.count() <= MOST_HOSTS);
    // No device has the greatest name, so a rule that lets it in has excluded some devices rather than named any.
    let named = |variable| Some(packets.get(variable)).filter(|values| !values.contains(u128::MAX));
    let narrowed = |variable| few(variable).filter(|&values| values != entry.packets.get(variable));
    let names =
        [Variable::InName, Variable::OutName].into_iter().filter_map(named).min_by_key(|it| it.count());
    let indexes = [Variable::InIndex, Variable::OutIndex].into_iter().find_map(few);
    let hosts = [Party::Client, Party::Backend].map(|party| Variable::Party(party, Attribute::Address));

    let mut devices = Devices::default();
    match (names, indexes, hosts.into_iter().find_map(narrowed)) {
        (Some(names), ..) => devices.names = names.clone(),
        (_, Some(indexes), _) => devices.indexes = indexes.clone(),
        (.., Some(hosts)) => {
            devices.hosts =
                hosts.iter().flat_map(|(first, last)| first..=last).map(ranges::to_address).collect();
        }
        _ => devices.all = true,
    }
    devices
}
