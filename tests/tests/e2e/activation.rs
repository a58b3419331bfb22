//! Moving from real kube-proxy and back by a label alone. The test starts and stops kube-proxy, as a DaemonSet would.

use std::net::{TcpListener, TcpStream};

use lb_tests::proxy::Metrics;
use lb_tests::wait::within;

use crate::common::*;
use crate::lbctl_doctor::finds;

tests![
    a_node_moves_from_nftables_mode_and_back_with_no_failed_request,
    a_node_moves_from_iptables_mode_and_back_and_keeps_what_others_use,
    a_node_moves_from_iptables_legacy.needs(&[Feature::LegacyIptables]),
    a_cluster_ip_is_masqueraded_as_a_source_while_ipvs_mode_is_awaited,
    a_node_moves_from_ipvs_mode_and_back.needs(&[Feature::Ipvs, Feature::Link("dummy", "")]),
    a_move_from_ipvs_mode_can_be_undone_halfway.needs(&[Feature::Ipvs, Feature::Link("dummy", "")]),
    new_flows_avoid_the_ports_of_kube_proxys_idle_connections,
];

const ACTIVATE: &str = "--activate-on-label=viplane/proxy=viplane";

/// A node with kube-proxy, an agent that stands by, and a NodePort Service.
struct Move {
    c: Cluster,
    kube_proxy: Proxy,
    service: Service,
}

impl Move {
    fn begin(mode: &str, handover_timeout: &str) -> Result<Self> {
        Self::begin_with(Cluster::builder().api_server().build()?, mode, handover_timeout)
    }

    fn begin_with(c: Cluster, mode: &str, handover_timeout: &str) -> Result<Self> {
        let kube_proxy = c.agent.with_program(Program::KubeProxy(mode.into()))?;
        let service = Service::new(1).with_node_port().backends(&[&c.a1, &c.b1]);
        c.store.put(&service)?;
        kube_proxy.start()?;
        all_ways_in(&c, &service, Udp).iter().try_for_each(Dial::await_answer)?;
        // The agent is given a copy of kube-proxy's configuration.
        let flags = [format!("--handover-timeout={handover_timeout}"), format!("--proxy-mode={mode}")];
        c.agent.set_flags(&[ACTIVATE, &flags[0], &flags[1]]);
        c.agent.spawn()?;
        let this = Self { c, kube_proxy, service };
        this.comes_to("standby")?;
        Ok(this)
    }

    fn label(&self, value: Value) -> Result<()> {
        let patch = json!({"metadata": {"labels": {"viplane/proxy": value}}});
        self.c.api()?.request("PATCH", "/api/v1/nodes/node-a", &patch).map(drop)
    }

    /// Waits until the sum of a metric has this value.
    fn comes_to_have(&self, metric: &str, labels: &str, expected: f64) -> Result<()> {
        within(scaled(30.0), || {
            self.c.agent.check_running()?;
            let found =
                Metrics(self.c.a.get("http://127.0.0.1:10349/metrics")?.into_body()).sum(metric, labels)?;
            ensure!(found == expected, "{metric}{{{labels}}} is {found}, not {expected}");
            Ok(())
        })
    }

    /// Waits until the agent is in this phase, and is ready.
    fn comes_to(&self, phase: &str) -> Result<()> {
        self.comes_to_have("viplane_phase", phase, 1.0)?;
        eventually(|| {
            let response = self.c.a.get("http://127.0.0.1:10349/readyz")?;
            ensure!(response.status() == 200, "{}", response.body());
            Ok(())
        })
    }

    /// Labels the node, and stops kube-proxy only once the agent has shown that it waits for that.
    fn take_over(&self) -> Result<()> {
        self.label("viplane".into())?;
        self.comes_to("active")?;
        self.comes_to_have("viplane_kube_proxy_running", "", 1.0)?;
        ensure!(
            self.rules()?.to_lowercase().contains("kube-"),
            "the rules of a running kube-proxy have gone"
        );
        self.kube_proxy.kill();
        self.comes_to_have("viplane_kube_proxy_running", "", 0.0)
    }

    /// Takes the label off, and starts kube-proxy only once the agent has shown that it waits for that.
    fn hand_back(&self) -> Result<()> {
        self.label(Value::Null)?;
        self.comes_to("waiting_for_kube_proxy")?;
        self.kube_proxy.start()?;
        self.comes_to("draining")
    }

    fn rules(&self) -> Result<String> {
        Ok(self.c.a.exec("nft list ruleset")? + &self.c.a.exec("ipset list -n")?)
    }

    fn hold(&self, protocol: Protocol) -> Result<Vec<Connection>> {
        hold_all(&all_ways_in(&self.c, &self.service, protocol))
    }

    fn keep_connecting(&self) -> Result<Vec<Load>> {
        // On the way back, a connection may have to repeat its SYN. That delays its request, and does not fail it.
        all_ways_in(&self.c, &self.service, Tcp)
            .into_iter()
            .map(|dial| Load::connecting(&dial.retrying()))
            .collect()
    }

    /// Waits until so many addresses on `kube-ipvs0` are no longer the source of the node's new connections.
    fn comes_to_have_local_routes(&self, expected: usize) -> Result<()> {
        within(scaled(30.0), || {
            let routes = self.c.a.ip("route show table all type local proto 118")?;
            ensure!(routes.lines().count() == expected, "the agent's local routes are: {routes}");
            Ok(())
        })
    }

    fn has_nothing_of_viplane(&self) -> Result<()> {
        let network = self.c.a.ip("link\nroute show table all\nrule")? + &self.rules()?;
        ensure!(!network.contains("viplane"), "{network}");
        assert_eq!(self.c.a.exec("find /sys/fs/bpf -name viplane")?, "");
        assert_eq!([tc_programs(&self.c.a, "eth0")?, tc_programs(&self.c.a, "lo")?], [[0, 0]; 2]);
        self.comes_to_have("viplane_datapath_installed", "", 0.0)
    }
}

fn all_answer(connections: &mut [Connection]) -> Result<()> {
    connections.iter_mut().try_for_each(|connection| connection.ask().map(drop))
}

fn finish(loads: Vec<Load>) -> Result<()> {
    loads.into_iter().try_for_each(|load| load.finish().map(drop))
}

fn a_node_moves_from_nftables_mode_and_back_with_no_failed_request() -> Result<()> {
    let node = Move::begin("nftables", "1h")?;
    // kube-proxy is then the node's only user of conntrack and NAT.
    node.c.a.nft("delete table inet cni")?;
    node.has_nothing_of_viplane()?;
    node.comes_to_have("viplane_doctor_findings", "failure", 0.0)?;
    let (pid, loads, mut first) = (node.c.agent.pid(), node.keep_connecting()?, node.hold(Tcp)?);

    node.take_over()?;
    node.comes_to_have("viplane_kube_proxy_leftovers", "", 0.0)?;
    assert!(!node.rules()?.contains("kube-proxy"));
    all_answer(&mut first)?;
    let (mut second, mut udp) = (node.hold(Tcp)?, node.hold(Udp)?);
    all_answer(&mut second)?;

    node.hand_back()?;
    finds(&node.c.a, "kube-proxy", "ok", "going back to kube-proxy")?;
    let mut third = node.hold(Tcp)?;
    // It goes on from where the node is.
    assert_eq!(node.c.agent.pid(), pid);
    node.c.agent.kill();
    node.c.agent.spawn()?;
    node.comes_to("draining")?;
    all_answer(&mut second)?;
    second.into_iter().try_for_each(Connection::close)?;
    node.comes_to("standby")?;
    node.has_nothing_of_viplane()?;
    [&mut first, &mut third, &mut udp].into_iter().try_for_each(|connections| all_answer(connections))?;
    finish(loads)
}

fn a_node_moves_from_iptables_mode_and_back_and_keeps_what_others_use() -> Result<()> {
    let node = Move::begin("iptables", "3s")?;
    let iptables = |arguments: &str| node.c.a.exec(&format!("iptables -t nat {arguments}"));
    iptables("-N CNI-HOSTPORT")?;
    iptables("-A CNI-HOSTPORT -j KUBE-MARK-MASQ")?;
    iptables("-N KUBE-KUBELET-CANARY")?;
    node.c.a.exec("iptables -A FORWARD -j REJECT")?;
    node.c.a.exec("iptables -I FORWARD -s 10.244.0.0/16 -j ACCEPT")?;
    let (loads, mut first) = (node.keep_connecting()?, node.hold(Tcp)?);

    node.take_over()?;
    node.comes_to_have("viplane_kube_proxy_leftovers", "", 2.0)?;
    assert!(iptables("-S POSTROUTING")?.contains("-j KUBE-POSTROUTING"));
    // The chains that stay do not keep the agent's own table past the timeout.
    node.c.a.nft("add table ip viplane-handover")?;
    eventually(|| {
        ensure!(!node.rules()?.contains("viplane-handover"), "the table for the handover is still there");
        Ok(())
    })?;
    iptables("-F CNI-HOSTPORT")?;
    node.comes_to_have("viplane_kube_proxy_leftovers", "", 0.0)?;
    let chains = iptables("-S")?;
    assert!(chains.lines().filter(|line| line.contains("KUBE-")).eq(["-N KUBE-KUBELET-CANARY"]), "{chains}");
    all_answer(&mut first)?;

    let never_ending = node.hold(Tcp)?;
    node.hand_back()?;
    node.comes_to("standby")?;
    node.has_nothing_of_viplane()?;
    crate::draining::all_hear_a_reset(never_ending)?;
    all_answer(&mut first)?;
    finish(loads)
}

fn a_node_moves_from_iptables_legacy() -> Result<()> {
    let c = Cluster::builder().api_server().build()?;
    // Only this node sees the mount.
    c.a.feed("sh -e", "mount --bind $(which xtables-legacy-multi) $(which xtables-nft-multi)")?;
    let node = Move::begin_with(c, "iptables", "1h")?;
    let run = |line: &str| node.c.a.exec(line);
    for program in ["iptables-legacy", "ip6tables-legacy"] {
        for rule in
            ["-N A", "-N Z", "-A FORWARD -j Z", "-A Z -c 7 700 -p sctp", "-A Z -g A", "-A A -j ACCEPT"]
        {
            run(&format!("{program} {rule}"))?;
        }
    }
    run("iptables-legacy -P FORWARD DROP")?;
    let (loads, mut first) = (node.keep_connecting()?, node.hold(Tcp)?);
    node.label("viplane".into())?;
    node.kube_proxy.kill();
    node.comes_to_have("viplane_kube_proxy_leftovers", "", 1.0)?;
    assert!(run("iptables-legacy -S FORWARD")?.contains("-j KUBE-FORWARD"));
    for program in ["iptables-legacy-save", "ip6tables-legacy-save"] {
        let rules = run(&format!("{program} -c"))?;
        let own = ["-A FORWARD -j Z", "[7:700] -A Z -p sctp", "-A Z -g A", "-A A -j ACCEPT"];
        assert!(own.iter().all(|rule| rules.contains(rule)) && !rules.contains("KUBE-SERVICES"), "{rules}");
    }
    all_answer(&mut first)?;
    finish(loads)
}

fn a_node_moves_from_ipvs_mode_and_back() -> Result<()> {
    let timeout = format!("{}s", scaled(6.0).as_secs());
    let node = Move::begin("ipvs", &timeout)?;
    let stranger = node.c.a.at(Family::V4, 6443);
    let (loads, mut never_ending) = (node.keep_connecting()?, node.hold(Tcp)?);
    // Both ends of this connection have the Service's address, so resetting one closes the other.
    let local = SocketAddr::new(node.service.vip(Family::V4).ip(), 8443);
    let listener = node.c.a.run(|| TcpListener::bind("0.0.0.0:8443"))?;
    node.c.a.exec("iptables -I INPUT -p tcp --dport 8443 -j ACCEPT")?;
    let _ends = (node.c.a.run(|| TcpStream::connect(local))?, listener.accept()?);
    let own = hold_all(&FAMILIES.map(|family| node.c.a.tcp(node.service.vip(family))))?;
    node.label("viplane".into())?;
    node.kube_proxy.kill();
    node.c.a.exec(&format!("ipvsadm -A -t {stranger} -s rr"))?;
    node.comes_to("active")?;
    node.comes_to_have_local_routes(2)?;
    let mut later = node.hold(Tcp)?;
    all_answer(&mut never_ending)?;
    assert!(node.c.a.ip("link")?.contains("kube-ipvs0"), "the timeout came too soon for this test");
    node.comes_to_have("viplane_kube_proxy_leftovers", "", 0.0)?;
    node.comes_to_have_local_routes(0)?;
    all_answer(&mut later)?;
    later.into_iter().try_for_each(Connection::close)?;
    node.c.a.run(|| TcpStream::connect("127.0.0.1:8443")).context("the listener was closed too")?;
    for connection in own {
        let error = connection.socket.take_error()?.map(|error| error.kind());
        assert_eq!(error, Some(std::io::ErrorKind::ConnectionAborted), "{connection}");
    }
    assert_eq!(node.c.a.exec("ipvsadm --save -n")?, format!("-A -t {stranger} -s rr\n"));
    assert_eq!(node.c.a.exec("ipset list -n")?, "");

    let mut second = node.hold(Tcp)?;
    node.hand_back()?;
    all_answer(&mut second)?;
    second.into_iter().try_for_each(Connection::close)?;
    node.comes_to("standby")?;
    node.has_nothing_of_viplane()?;
    finish(loads)
}

fn a_move_from_ipvs_mode_can_be_undone_halfway() -> Result<()> {
    let node = Move::begin("ipvs", "1h")?;
    let kernels_routes = || node.c.a.feed("sh", "ip route show table all | grep kube-ipvs0 | sort");
    let (before, loads, mut first) = (kernels_routes()?, node.keep_connecting()?, node.hold(Tcp)?);
    node.label("viplane".into())?;
    node.kube_proxy.kill();
    node.comes_to_have_local_routes(2)?;
    node.label(Value::Null)?;
    node.comes_to("waiting_for_kube_proxy")?;
    node.kube_proxy.start()?;
    node.comes_to("standby")?;
    node.has_nothing_of_viplane()?;
    node.comes_to_have_local_routes(0)?;
    assert_eq!(kernels_routes()?, before);
    all_answer(&mut first)?;
    finish(loads)
}

fn new_flows_avoid_the_ports_of_kube_proxys_idle_connections() -> Result<()> {
    let c = Cluster::builder().build()?;
    let service = Service::new(1).with_node_port().backends(&[&c.b1]);
    let kube_proxy = crate::predecessor::start(&c, "nftables", &[&service], &[])?;
    let dial = c.outside.tcp(service.on(&c.a, Family::V4));
    let mut idle = hold_all(&vec![dial.clone(); 300])?;
    kube_proxy.kill();
    c.agent.start()?;
    // While its rules are there, netfilter chooses the ports.
    kube_proxy.cleanup()?;
    // By chance, about nine of these would get the port of an idle connection.
    dial.backends(2000)?;
    all_answer(&mut idle)
}

/// It stops where kube-proxy's first sync would be half done: the node holds the ClusterIP, and has no masquerade rule.
fn a_cluster_ip_is_masqueraded_as_a_source_while_ipvs_mode_is_awaited() -> Result<()> {
    let c = Cluster::builder().api_server().flags(&["--proxy-mode=ipvs"]).start()?;
    let service = c.apply(Service::new(1).backends(&[&c.b1]))?;
    c.agent.stop()?;
    c.agent.set_flags(&["--proxy-mode=ipvs", ACTIVATE]);
    c.agent.spawn()?;
    logs(&c.agent, &["still serving Services, because kube-proxy does not answer"])?;
    logs(&c.agent, &["new connections use netfilter NAT: kube-proxy is starting in IPVS mode"])?;
    for family in FAMILIES {
        c.a0.tcp(service.vip(family)).reaches(&[&c.b1])?;
        let source = service.vip(family).ip();
        c.a.ip(&format!("addr add {source} dev lo{}", family.pick("", " nodad")))?;
        eventually(|| c.a.tcp(c.b1.at(family, PORT)).from(source).reaches(&[&c.b1]))?.masqueraded_by(&c.a)?;
    }
    Ok(())
}
