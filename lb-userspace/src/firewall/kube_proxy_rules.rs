//! Changes to netfilter for a move: removing kube-proxy's rules, and keeping its connections translated meanwhile.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;

use super::{
    owners::{HANDOVER_TABLE, KUBE_PROXY_TABLE, is_kube_proxy_chain},
    rules::{self, Action, Chain, Change, Rule, Selection, Table, delete_legacy_chains},
};
use crate::nftables::{self, Batch, Element, Expression, Field, Nftables, Set, Type};

/// The iptables tables in which kube-proxy has chains.
const IPTABLES: [&str; 3] = ["filter", NAT, "mangle"];
const NAT: &str = "nat";
const HANDOVER_CHAIN: &str = "postrouting";
const MARK_MASQ: &str = "KUBE-MARK-MASQ";
/// It masquerades what [`MARK_MASQ`] has marked.
const POSTROUTING: &str = "KUBE-POSTROUTING";
/// It accepts Service traffic.
const FORWARD: &str = "KUBE-FORWARD";
/// They accept connections to health-check NodePorts, in iptables mode and in IPVS mode.
const HEALTH_CHECKS: [&str; 2] = ["KUBE-NODEPORTS", "KUBE-NODE-PORT"];

fn named_tables(nftables: &mut Nftables, name: &'static str) -> Result<Vec<nftables::Table>> {
    let mut found = Vec::new();
    for family in [libc::NFPROTO_IPV4, libc::NFPROTO_IPV6] {
        let table = nftables::Table { family: family as u8, name };
        found.extend(nftables.table_flags(table)?.map(|_| table));
    }
    Ok(found)
}

pub fn count_tables() -> Result<usize> {
    Ok(named_tables(&mut Nftables::connect()?, KUBE_PROXY_TABLE)?.len())
}

/// Deletes the tables of nftables mode.
pub fn remove_tables() -> Result<()> {
    let (mut nftables, mut batch) = (Nftables::connect()?, Batch::default());
    let others = rules::read(Selection::WithoutProxies)?;
    for table in named_tables(&mut nftables, KUBE_PROXY_TABLE)? {
        keep_translating(table.family, &others, &mut batch);
        batch.delete_table(table);
    }
    Ok(nftables.commit(batch)?)
}

/// Adds a table that keeps conntrack and NAT running in `family`, unless one of the node's other `tables` does.
///
/// The kernel stops both with their last chain and rule, and the connections that kube-proxy has opened would break.
fn keep_translating(family: u8, tables: &[Table], batch: &mut Batch) {
    let translates = |table: &Table| {
        let nat_chains = table.base_chains().filter(|(_, base)| base.is_nat);
        let is_nat = |rule: &Rule| matches!(rule.action, Action::Change(Change::Masquerade | Change::Snat));
        [family, libc::NFPROTO_INET as u8].contains(&table.family)
            && !table.dormant
            && nat_chains.flat_map(|(chain, _)| table.rules_from(chain)).any(is_nat)
    };
    if !tables.iter().any(translates) {
        let table = add_handover_table(family, batch);
        // No packet reaches this chain.
        batch.add_chain(table, "unused");
        batch.append_rule(table, "unused", &[Expression::Masquerade]);
    }
}

/// Masquerades new connections whose source is one of these ClusterIPs.
///
/// IPVS mode gives the node's own connections such a source from the start of its first sync, and masquerades them only
/// from the end. In between, no backend on another node could answer.
pub fn masquerade_from(cluster_ips: impl Iterator<Item = IpAddr>) -> Result<()> {
    const SET: &str = "cluster-ips";
    let octets = |ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let (keys, mut batch) = (cluster_ips.map(octets).collect::<BTreeSet<_>>(), Batch::default());
    for (family, kind, offset, len) in
        [(libc::NFPROTO_IPV4, Type::Ipv4Address, 12, 4), (libc::NFPROTO_IPV6, Type::Ipv6Address, 8, 16)]
    {
        let elements: Vec<_> =
            keys.iter().filter(|key| key.len() == len).cloned().map(Element::key).collect();
        if elements.is_empty() {
            continue;
        }
        let table = add_handover_table(family as u8, &mut batch);
        batch.add_set(table, &Set { name: SET, key: &[kind], data: None, has_ranges: false });
        batch.add_elements(table, SET, &elements);
        let source = Expression::Load(vec![Field::Network { offset, len: len as u32 }]);
        batch.append_rule(table, HANDOVER_CHAIN, &[source, Expression::IsIn(SET), Expression::Masquerade]);
    }
    Ok(Nftables::connect()?.commit(batch)?)
}

/// Replaces the agent's table for a move with one that has only an empty NAT chain.
fn add_handover_table(family: u8, batch: &mut Batch) -> nftables::Table {
    let table = nftables::Table { family, name: HANDOVER_TABLE };
    batch.delete_table(table);
    batch.add_table(table);
    batch.add_nat_chain(table, HANDOVER_CHAIN, libc::NF_INET_POST_ROUTING, libc::NF_IP_PRI_NAT_SRC);
    table
}

/// Deletes the agent's tables for a move, if there are any.
pub fn stop_translating() -> Result<()> {
    let (mut nftables, mut batch) = (Nftables::connect()?, Batch::default());
    named_tables(&mut nftables, HANDOVER_TABLE)?.into_iter().for_each(|table| batch.delete_table(table));
    Ok(nftables.commit(batch)?)
}

/// The iptables tables among `tables` in which kube-proxy may have chains, each with its name.
fn iptables(tables: &[Table]) -> impl Iterator<Item = (&Table, &'static str)> {
    let managed = tables.iter().filter(|table| table.iptables().is_some());
    managed.filter_map(|table| Some((table, IPTABLES.into_iter().find(|&name| name == table.name)?)))
}

pub fn count_chains() -> Result<usize> {
    let tables = rules::read(Selection::WithoutProxies)?;
    Ok(iptables(&tables)
        .flat_map(|(table, _)| table.chains.keys())
        .filter(|it| is_kube_proxy_chain(it))
        .count())
}

/// Whether [`remove_nat_chains`] has anything to delete.
pub fn has_nat_chains() -> Result<bool> {
    let tables = rules::read(Selection::All)?;
    Ok(iptables(&tables).any(|(table, name)| name == NAT && !unneeded_chains(table).is_empty()))
}

/// Deletes the chains of iptables and IPVS mode, with the rules that jump to them.
pub fn remove_chains() -> Result<()> {
    remove_chains_in(&IPTABLES)
}

/// The same, in the `nat` table alone. Only a connection's first packet crosses that table.
pub fn remove_nat_chains() -> Result<()> {
    remove_chains_in(&[NAT])
}

fn remove_chains_in(names: &[&str]) -> Result<()> {
    let (tables, mut batch) = (rules::read(Selection::All)?, Batch::default());
    for (table, name) in iptables(&tables).filter(|(_, name)| names.contains(name)) {
        let unneeded = unneeded_chains(table);
        if unneeded.is_empty() {
            continue;
        }
        if name == NAT {
            let mut first = Batch::default();
            keep_translating(table.family, &rules::read(Selection::WithoutProxies)?, &mut first);
            Nftables::connect()?.commit(first)?;
        }
        if table.legacy {
            delete_legacy_chains(table.family, name, &unneeded)?;
            continue;
        }
        let place = nftables::Table { family: table.family, name };
        for (chain, _) in table.base_chains() {
            let jumps =
                chain.rules.iter().filter(|rule| rule.action.chain().is_some_and(|to| unneeded.contains(to)));
            jumps.for_each(|rule| batch.delete_rule(place, &chain.name, rule.handle));
        }
        // They jump to one another, so all must be empty before the first can go.
        unneeded.iter().for_each(|chain| batch.flush_chain(place, chain));
        unneeded.iter().for_each(|chain| batch.delete_chain(place, chain));
    }
    Ok(Nftables::connect()?.commit(batch)?)
}

/// kube-proxy's chains, less those that something else on the node relies on.
fn unneeded_chains(table: &Table) -> BTreeSet<&str> {
    let mut needed = Vec::new();
    for chain in table.chains.values().filter(|chain| !is_kube_proxy_chain(&chain.name)) {
        // kube-proxy's own jumps are in the built-in chains, and never lead straight to that chain.
        let is_foreign = |to: &&str| chain.base.is_none() || *to == MARK_MASQ;
        needed.extend(chain.rules.iter().filter_map(|rule| rule.action.chain()).filter(is_foreign));
    }
    let drops = |name| table.chains.get(name).is_some_and(Chain::drops_by_default);
    // The agent adds accept rules of its own only to the FORWARD chain of iptables-nft.
    needed.extend((table.legacy && drops("FORWARD")).then_some(FORWARD));
    needed.extend(HEALTH_CHECKS.into_iter().filter(|_| table.name == "filter" && drops("INPUT")));
    let mut unneeded: BTreeSet<_> =
        table.chains.keys().map(String::as_str).filter(|it| is_kube_proxy_chain(it)).collect();
    while let Some(name) = needed.pop() {
        if unneeded.remove(name) {
            needed.extend(table.chains[name].rules.iter().filter_map(|rule| rule.action.chain()));
            needed.extend((name == MARK_MASQ).then_some(POSTROUTING));
        }
    }
    unneeded
}
