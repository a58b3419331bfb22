//! Handing the node back: waiting until kube-proxy serves every Service, and then until viplane's connections end.

use std::{
    collections::{BTreeSet, HashSet},
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use hyper::StatusCode;
use lb_common::{Endpoint, FlowFlags, FrontendFlags, FrontendKind, Protocol, control::Target};
use tokio::time::sleep;
use tracing::{info, warn};

use super::{
    healthz,
    pace::{PERIOD, pause_after},
};
use crate::{
    config::{Config, Mode, Phase},
    datapath::{Control, Maps, Pins},
    firewall::{self, kube_proxy_rules},
    host::{
        conntrack::{Conntrack, Status},
        inspect::Snapshot,
    },
    kube_proxy,
    model::Family,
};

/// The phase of a node that has a datapath and no label.
pub(super) async fn phase(config: &Config, kube_proxy_is_ready: bool) -> Phase {
    match maps().and_then(|maps| remaining_connections(&maps)) {
        Ok(Some(connections)) if connections.is_empty() => Phase::Standby,
        Ok(Some(_)) => Phase::Draining,
        _ if kube_proxy_is_ready || check_kube_proxy(config, &mut None).await.is_ok() => {
            if let Err(error) = release_own_udp_flows() {
                warn!("the node's open UDP sockets may not reach their Services: {error:#}");
            }
            Phase::Draining
        }
        _ => Phase::WaitingForKubeProxy,
    }
}

pub(super) async fn wait_for_kube_proxy(config: &Config) {
    if config.mode == Mode::Ipvs
        && let Err(error) =
            cluster_ips().and_then(|it| kube_proxy_rules::masquerade_from(it.iter().map(SocketAddr::ip)))
    {
        warn!("the node's own connections may fail while kube-proxy starts: {error:#}");
    }
    let (mut awaited, mut logged) = (None, String::new());
    while let Err(why) = check_kube_proxy(config, &mut awaited).await {
        let why = format!("{why:#}");
        if why != logged {
            info!("still serving Services, because {why}");
            logged = why;
        }
        sleep(PERIOD).await;
    }
    info!("kube-proxy serves every Service");
}

/// Fails, with the reason, unless kube-proxy is alive and serves the `awaited` ClusterIPs.
///
/// Its health check passes before it has written any rule, so that alone would not do. `awaited` holds those that the
/// datapath has served at every call, so that new Services cannot put the moment off for ever.
async fn check_kube_proxy(config: &Config, awaited: &mut Option<BTreeSet<SocketAddr>>) -> Result<()> {
    let answer =
        healthz::ask(config, "/livez").await.context("kube-proxy does not answer on its health port")?;
    ensure!(answer == StatusCode::OK, "kube-proxy's /livez answers {answer}");
    let served = cluster_ips()?;
    let awaited = awaited.get_or_insert_with(|| served.clone());
    awaited.retain(|address| served.contains(address));
    let (tables, ipvs) = (firewall::read()?, Snapshot::take()?.ipvs_mode()?);
    let theirs: HashSet<_> = kube_proxy::frontends(&tables, ipvs.as_ref())?.into_iter().collect();
    for address in &*awaited {
        ensure!(theirs.contains(address), "kube-proxy has no rule for {address} yet");
        let masquerades =
            ipvs.is_none() || kube_proxy::has_masquerade_rules(&tables, Family::of(address.ip()));
        ensure!(masquerades, "kube-proxy has not written its masquerade rules yet");
    }
    Ok(())
}

/// The ClusterIPs, each with a port, at which the datapath has a backend.
fn cluster_ips() -> Result<BTreeSet<SocketAddr>> {
    let mut served = BTreeSet::new();
    maps()?.frontends.scan(|key, frontend| {
        if frontend.kind() == FrontendKind::ClusterIp && frontend.flags.has(FrontendFlags::HAS_BACKENDS) {
            served.insert(Endpoint::new(key.addr, key.port).into());
        }
    })?;
    Ok(served)
}

/// Conntrack knows the node's own UDP flows as untranslated, so kube-proxy's rules would never see them.
fn release_own_udp_flows() -> Result<()> {
    let (maps, mut conntrack, mut own) = (maps()?, Conntrack::connect()?, Vec::new());
    conntrack.scan(Status::empty(), |entry| {
        let tuple = entry.key.tuple;
        let is_untranslated_udp =
            tuple.protocol == Protocol::Udp as u8 && !entry.status.contains(Status::DNAT);
        if is_untranslated_udp && matches!(maps.frontend_at(tuple.receiver(), tuple.protocol), Ok(Some(_))) {
            own.push(entry.key);
        }
    })?;
    own.iter().try_for_each(|key| conntrack.delete(key, None))
}

/// Waits until the datapath carries no connection. After `handover_timeout` it closes those that remain.
pub(super) async fn drain(handover_timeout: Duration) {
    let (since, mut pause) = (Instant::now(), PERIOD);
    loop {
        sleep(pause).await;
        let started = Instant::now();
        match is_drained(since.elapsed() >= handover_timeout) {
            Ok(true) => return info!("the last of viplane's connections has ended"),
            Ok(false) => {}
            Err(error) => warn!("cannot drain the node's connections: {error:#}"),
        }
        pause = pause_after(started.elapsed());
    }
}

fn is_drained(is_overdue: bool) -> Result<bool> {
    let maps = maps()?;
    let Some(connections) = remaining_connections(&maps)? else { return Ok(false) };
    if is_overdue && !connections.is_empty() {
        let closed = Control::open(&Pins::default())?.close(&maps, &connections)?;
        warn!("closed {closed} connections, which were still open at the end of --handover-timeout");
    }
    Ok(connections.is_empty())
}

/// The open connections that need the datapath, or `None` while that still takes new ones.
///
/// Conntrack translates a connection of netfilter NAT without it.
fn remaining_connections(maps: &Maps) -> Result<Option<Vec<Target>>> {
    let mut takes_new_connections = false;
    maps.frontends.scan(|_, _| takes_new_connections = true)?;
    if takes_new_connections {
        return Ok(None);
    }
    Ok(Some(maps.open_flows(|flow| !flow.flags.has(FlowFlags::NETFILTER))?))
}

/// The maps as they are now. The Service loop replaces those that it outgrows.
fn maps() -> Result<Maps> {
    Maps::open(&Pins::default())
}
