//! A connection's first packet: it gets a backend, and a flow. So does the first after its flow has expired.

use bytemuck::Zeroable;
use lb_common::{
    AddressFlags, DeviceFlags, Event, Fallback, FlowFlags, Forwarding, LOOPBACK_IFINDEX, Protocol, Reason,
    Tuple,
};

use super::{host, netfilter};
use crate::flows::entry::Original;
use crate::flows::open::{self, NewFlow};
use crate::flows::{conntrack, expired, non_service};
use crate::proto::{Packet, Result, same_mac};
use crate::select::frontend::SERVED;
use crate::select::{self, Mode, Outcome, Selection, forwarding};
use crate::state::adjacency::{self, Fib, Target};
use crate::state::packet_info::PacketInfo;
use crate::state::{node, report};
use crate::sys::{Scratch, Skb, map, scramble, subprogram};

#[derive(Zeroable)]
struct Plan {
    selection: Selection,
    flow: NewFlow,
    /// Where the packets go, if they skip the stack.
    target: Target,
}

scramble!(Plan: selection, flow, target);

map! {
    static SCRATCH["new_flow_scratch"]: Scratch<Plan> = Scratch::new(1);
}

/// Opens a flow for a packet that has come in for this node with none, if it dials a Service at `destination`.
#[inline(always)]
pub fn forwarded(
    fib: &mut impl Fib,
    packet: &mut PacketInfo,
    destination: AddressFlags,
) -> Result<Option<Original>> {
    if !may_get_flow(packet)
        || is_martian(&packet.headers.tuple)
        || non_service::is_reply(packet, destination)
    {
        return Ok(None);
    }
    let mut plan = SCRATCH.borrow()?;
    if make_plan(packet, &mut plan)? == Outcome::NoService {
        return Ok(None);
    }
    let Plan { selection, flow, target } = &mut *plan;
    if packet.headers.may_open_flow() && forwarding::choose_target(packet, &mut selection.decision, target) {
        let way = adjacency::find(fib, target, packet.now)?;
        forwarding::settle(&mut selection.decision, &way);
        let is_dsr = selection.decision.forwarding() == Forwarding::Dsr;
        if selection.decision.forwarding() != Forwarding::Stack {
            flow.to.source = if is_dsr { target.destination } else { way.snat_source };
        }
    }
    complete_plan(packet, &mut plan);
    open::flow(packet, &plan.flow).map(Some)
}

/// Whether no packet from the wire may have this tuple. The kernel drops such a one, if it sees it as it is.
#[inline(always)]
pub fn is_martian(tuple: &Tuple) -> bool {
    tuple.destination.is_v4_loopback() || !tuple.source.is_unicast()
}

subprogram!(
    /// Gives the flow of a packet that has come in the flags for its way through the node.
    fn complete_plan(packet: &mut PacketInfo, plan: &mut Plan) {
        let Plan { selection: Selection { decision, .. }, flow, .. } = plan;
        flow.in_ifindex = packet.ifindex;
        packet.label.snat = decision.snat != 0;
        match decision.forwarding() {
            Forwarding::Edge => return flow.flags |= FlowFlags::EDGE,
            Forwarding::Dsr => return flow.flags = FlowFlags::DSR,
            Forwarding::Stack => {}
        }
        match decision.fallback() {
            None | Some(Fallback::InsideClient) => {}
            Some(Fallback::LocalBackend) => flow.flags.set(FlowFlags::SNAT, decision.snat != 0),
            Some(_) => report::event(packet, Event::ForwardingFallback),
        }
        let is_from_pod = node::device_flags(packet.ifindex).contains(DeviceFlags::POD);
        flow.flags |= FlowFlags::FROM_POD.when(is_from_pod);
        if node::uses_netfilter_nat() && !flow.flags.contains(FlowFlags::RESUMED) {
            flow.flags |= FlowFlags::NETFILTER;
        }
    }
);

/// Opens a flow for a packet that the node itself is sending, if it dials a Service at `destination`.
#[inline(always)]
pub fn from_host(
    skb: &mut Skb,
    packet: &mut PacketInfo,
    destination: AddressFlags,
) -> Result<Option<Original>> {
    let may_be_served = destination.intersects(SERVED) || packet.headers.tuple.destination.is_v4_loopback();
    if !may_be_served || !may_get_flow(packet) || non_service::is_reply(packet, destination) {
        return Ok(None);
    }
    // Netfilter cannot route a packet from 127.0.0.1 to another host, so such a NodePort is always served here.
    let is_netfilters = node::uses_netfilter_nat() && !packet.headers.tuple.destination.is_v4_loopback();
    if is_netfilters && packet.headers.may_open_flow() {
        return refuse_untranslated(packet, destination.contains(AddressFlags::CLUSTER_IP)).map(|()| None);
    }
    let mut plan = SCRATCH.borrow()?;
    if make_plan(packet, &mut plan)? == Outcome::NoService {
        return Ok(None);
    }
    plan.flow.in_ifindex = skb.bound_ifindex();
    host::choose_source(skb, packet, &mut plan.flow)?;
    open::flow(packet, &plan.flow).map(Some)
}

/// Opens a flow for a packet that is leaving, if a port forward has sent it to a Service at `destination`.
#[inline(always)]
pub fn port_forward(
    skb: &Skb,
    packet: &mut PacketInfo,
    destination: AddressFlags,
) -> Result<Option<Original>> {
    if !may_get_flow(packet) || non_service::is_reply(packet, destination) {
        return Ok(None);
    }
    packet.client_ifindex = skb.ingress_ifindex();
    let mut plan = SCRATCH.borrow()?;
    if make_plan(packet, &mut plan)? == Outcome::NoService {
        return Ok(None);
    }
    plan.flow.flags |= FlowFlags::PORT_FORWARD;
    plan.flow.in_ifindex = LOOPBACK_IFINDEX;
    open::flow(packet, &plan.flow).map(Some)
}

#[inline(always)]
fn may_get_flow(packet: &PacketInfo) -> bool {
    packet.headers.may_open_flow() || expired::may_resume(&packet.headers) && has_expired(packet)
}

subprogram!(
    fn has_expired(packet: &PacketInfo) -> bool {
        expired::of_request(&packet.headers).is_some()
    }
);

#[inline(always)]
fn make_plan(packet: &mut PacketInfo, plan: &mut Plan) -> Result<Outcome> {
    if packet.headers.may_open_flow() {
        return choose_backend(packet, plan);
    }
    // The Service must still admit the client.
    match select::backend(packet, Mode::DryRun, &mut plan.selection)? {
        Outcome::Selected => Ok(recall_backend(packet, plan)),
        Outcome::NoService => Ok(Outcome::NoService),
    }
}

subprogram!(
    /// Plans a flow like the one that has expired, if its backend still serves.
    fn recall_backend(packet: &mut PacketInfo, plan: &mut Plan) -> Outcome {
        let Plan { selection: Selection { decision, .. }, flow, .. } = plan;
        let Some(earlier) = expired::of_request(&packet.headers) else { return Outcome::NoService };
        if !select::is_member(decision, earlier.backend()) {
            return Outcome::NoService;
        }
        let (backend, flags) = (earlier.backend().read(), earlier.flags().read());
        flow.to = packet.headers.tuple;
        flow.to.destination = backend.addr;
        flow.to.ports.destination = backend.port;
        // A forwarded flow with SNAT gets its port as its first request leaves.
        if flags.contains(FlowFlags::OUTBOUND) || !flags.contains(FlowFlags::SNAT) {
            flow.to.ports.source = earlier.source_port().read();
        }
        flow.service = decision.frontend.service;
        flow.flags = FlowFlags::RESUMED | flags & FlowFlags::SNAT;
        // It keeps its NAT, since conntrack may still have its entry. The agent's tables outlast all such entries.
        if flags.contains(FlowFlags::NETFILTER) && netfilter::knows_backend(backend) {
            flow.flags |= FlowFlags::NETFILTER;
        }
        Outcome::Selected
    }
);

subprogram!(
    /// Fails if the node's first packet is for a frontend, although nftables should have translated it by now.
    ///
    /// That is how a Service with no backend for the node refuses it. Translating the packet here instead would take it
    /// past the rules and IPsec policies for which netfilter NAT is in force.
    fn refuse_untranslated(packet: &mut PacketInfo, is_for_cluster_ip: bool) -> Result {
        let selection = &mut SCRATCH.borrow()?.selection;
        let outcome = select::backend(packet, Mode::DryRun, selection);
        packet.label_with(&selection.decision);
        // Any other frontend may be some Service's backend, to which nftables has just sent the packet.
        if outcome? == Outcome::NoService || !is_for_cluster_ip {
            return Ok(());
        }
        conntrack::report_untranslated(&packet.headers);
        Err(Reason::Untranslated)
    }
);

/// Names a backend to netfilter for a packet from the middle of a connection, if that dials a Service at `destination`.
///
/// It counts only if conntrack does not know the connection either. As under kube-proxy, the connection then goes on
/// if that is its old backend, and is reset by any other.
#[inline(always)]
pub fn offer_to_netfilter(skb: &mut Skb, packet: &PacketInfo, destination: AddressFlags) {
    let headers = &packet.headers;
    if destination.intersects(SERVED)
        && headers.has_transport_header()
        && !headers.may_open_flow()
        && node::uses_netfilter_nat()
    {
        name_any_backend(skb, packet);
    }
}

subprogram!(
    fn name_any_backend(skb: &mut Skb, packet: &PacketInfo) {
        let Ok(mut plan) = SCRATCH.borrow() else { return };
        if select::backend(packet, Mode::DryRun, &mut plan.selection) == Ok(Outcome::Selected) {
            let decision = &plan.selection.decision;
            netfilter::name_backend(skb, decision.backend.endpoint(), decision.snat != 0);
        }
    }
);

/// Whether the frame is addressed to this node, and not merely crossing its bridge.
///
/// A bridge's port does not count the bridge's MAC address as its own. And no other host has a ClusterIP, although a
/// pod on a bridge may send to one by way of a router.
#[inline(always)]
pub fn is_for_node(skb: &Skb, destination: AddressFlags) -> bool {
    if skb.is_for_device() {
        return true;
    }
    let Some(port) = node::device(skb.ifindex()) else { return false };
    // A pod's device may have joined its bridge since the agent last looked.
    if !port.flags().read().intersects(DeviceFlags::BRIDGE_PORT | DeviceFlags::POD) {
        return false;
    }
    destination.contains(AddressFlags::CLUSTER_IP)
        || skb.load(0).is_ok_and(|mac| same_mac(mac, port.mac().read()))
}

subprogram!(
    /// Selects the backend, and plans a flow that takes the packet there.
    fn choose_backend(packet: &mut PacketInfo, plan: &mut Plan) -> Result<Outcome> {
        let Plan { selection, flow, .. } = plan;
        let outcome = select::backend(packet, Mode::Commit, selection);
        let decision = &selection.decision;
        // The trace of a refusal names the Service too.
        packet.label_with(decision);
        if outcome != Ok(Outcome::Selected) {
            return outcome;
        }
        if selection.affinity_is_full {
            report::event(packet, Event::AffinityFull);
        }

        flow.to = packet.headers.tuple;
        flow.to.destination = decision.backend.addr;
        flow.to.ports.destination = decision.backend.port;
        flow.service = decision.frontend.service;
        // A datagram that gets no answer may not have needed one.
        let retriable = selection.retriable && !packet.headers.is(Protocol::Udp);
        flow.flags = FlowFlags::SNAT.when(decision.snat != 0)
            | FlowFlags::RETRIABLE.when(retriable)
            | FlowFlags::SESSION.when(decision.remembered != 0);
        outcome
    }
);
