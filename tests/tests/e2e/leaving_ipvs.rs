//! The change from real kube-proxy in IPVS mode, under traffic.

use lb_tests::node::Lan;
use lb_tests::wait::within;

use crate::common::*;
use crate::lbctl_doctor::finds;
use crate::predecessor;

tests![
    connections_survive_and_only_kube_proxys_state_goes
        .needs(&[Feature::Ipvs, Feature::Link("dummy", "")])
        .in_newest_vm()
];

const V4: Family = Family::V4;
/// How long IPVS remembers a connection that was closed in order.
const TIME_WAIT: Duration = Duration::from_secs(120);

/// Removes kube-proxy's chains and ipsets and nothing else. The guide to migrating gives these commands.
const TIDY: &str = r"set -e
chains='SERVICES|NODE-PORT|LOAD-BALANCER|POSTROUTING|MARK-MASQ|FORWARD|PROXY-|SOURCE-RANGES|IPVS-'
sets='CLUSTER-IP|EXTERNAL-IP|LOAD-BAL|NODE-PORT|LOOP-BACK|HEALTH-CHECK|IPVS-IPS'
for t in iptables ip6tables; do $t-save | grep -Ev KUBE-\($chains\) | $t-restore; done
ipset list -n | grep -E ^KUBE-\(6-\)?\($sets\) | xargs -rn1 ipset destroy
";

/// The test takes minutes on an emulated machine, so it says how far it is and goes on after a failure.
#[derive(Default)]
struct Checks(Vec<String>);

impl Checks {
    fn that(&mut self, claim: &str, outcomes: impl IntoIterator<Item = Result<()>>) {
        let failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
        println!("# {claim}: {}", if failures.is_empty() { "yes" } else { "no" });
        self.0.extend(failures.iter().map(|error| format!("{claim}: {error:#}")));
    }
}

fn connections_survive_and_only_kube_proxys_state_goes() -> Result<()> {
    let c = Cluster::builder().build()?;
    let (stranger, on_the_lan) = (c.a.at(V4, 6443), Lan::address(200));
    let services = [(1, &c.b1), (2, &c.a1)].map(|(n, pod)| Service::new(n).with_node_port().backends(&[pod]));
    let idle = Service::new(3).external_ips(on_the_lan).backends(&[&c.a1]);
    let excluded = format!("--ipvs-exclude-cidrs={}/32", stranger.ip());
    let old = predecessor::start(&c, "ipvs", &[&services[0], &services[1], &idle], &[&excluded])?;
    c.a.exec(&format!("ipvsadm -A -t {stranger} -s rr"))?;
    c.a.exec(&format!("ipvsadm -a -t {stranger} -r {} -m", c.a2.at(V4, PORT)))?;
    let mut check = Checks::default();
    check.that("doctor knows the mode", [finds(&c.a, "kube-proxy", "ok", "in IPVS mode")]);
    check.that("doctor warns of ARP", [finds(&c.a, "arp", "warning", &format!("{} on eth0", on_the_lan.v4))]);

    // kube-proxy writes its masquerade rules some time after its virtual servers, and each family on its own.
    FAMILIES.into_iter().try_for_each(|family| c.a.udp(services[0].vip(family)).await_answer())?;
    let hold = |protocol| hold_all(&services.each_ref().map(|it| all_ways_in(&c, it, protocol)).concat());
    let (mut tcp, mut udp, mut strangers) = (hold(Tcp)?, hold(Udp)?, hold_all(&[c.outside.tcp(stranger)])?);
    let talking = in_parallel(&ways_in(&c, &services[0], V4, Tcp), Load::talking)?;

    old.kill();
    c.agent.start()?;
    check.that("an idle address goes at once", [eventually(|| lacks(&c, &format!(" {}/", on_the_lan.v4)))]);
    check.that("TCP connections survive", answers(&mut tcp));
    check.that("UDP sockets go on", answers(&mut udp));
    check.that("doctor says to wait", [finds(&c.a, "kube-proxy", "warning", "kube-ipvs0 still exists")]);
    check.that("no request was lost", talking.into_iter().map(|load| load.finish().map(drop)));

    // New connections must follow a change that IPVS never hears of.
    let [remote, local] = services;
    let [remote, local] = c.apply_all([remote.backends(&[&c.b2]), local.backends(&[&c.a2])])?;
    let served =
        || [(&remote, &c.b2), (&local, &c.a2)].into_iter().flat_map(|(it, pod)| reaches(&c, it, pod));
    check.that("new connections work while IPVS drains", served());
    check.that("old ones keep their backends", answers(&mut tcp));
    let mut later = hold_all(&[c.a0.tcp(remote.vip(V4)), c.outside.tcp(remote.on(&c.a, V4))])?;

    tcp.into_iter().try_for_each(Connection::reset)?;
    drop(udp);
    let drained = within(TIME_WAIT + scaled(15.0), || lacks(&c, "kube-ipvs0"));
    check.that("kube-ipvs0 goes with the last connection", [drained.context(c.a.exec("ipvsadm -Lnc")?)]);
    check.that("only the stranger's virtual server stays", [virtual_servers_are(&c, &[stranger])]);
    check.that("new connections work beside the chains", served());
    check.that("doctor names the chains", [finds(&c.a, "kube-proxy", "warning", "chains and ipsets")]);

    c.a.feed("sh", TIDY)?;
    assert_eq!(c.a.exec("ipset list -n")?, "");
    check.that(
        "the commands leave no trace",
        [finds(&c.a, "kube-proxy", "ok", "no kube-proxy process or rules")],
    );
    check.that("new connections work without the chains", served());
    check.that("those opened during the change survive", answers(&mut later));
    check.that("the stranger's connection survives", answers(&mut strangers));

    old.cleanup()?;
    check.that("kube-proxy --cleanup takes the stranger's virtual server", [virtual_servers_are(&c, &[])]);
    ensure!(check.0.is_empty(), "{}", check.0.join("\n"));
    Ok(())
}

fn answers(connections: &mut [Connection]) -> impl Iterator<Item = Result<()>> {
    connections.iter_mut().map(|connection| connection.ask().map(drop))
}

fn reaches(c: &Cluster, service: &Service, backend: &Host) -> Vec<Result<()>> {
    let ask = |dial: &Dial| {
        let reached = dial.ask()?.backend;
        ensure!(reached == backend.name(), "{dial} reached {reached}");
        Ok(())
    };
    [Tcp, Udp].map(|protocol| all_ways_in(c, service, protocol)).concat().iter().map(ask).collect()
}

/// Checks that the first node's devices and addresses do not include `text`.
fn lacks(c: &Cluster, text: &str) -> Result<()> {
    ensure!(!c.a.ip("addr show")?.contains(text), "the node still has {text}");
    Ok(())
}

fn virtual_servers_are(c: &Cluster, expected: &[SocketAddr]) -> Result<()> {
    let table = c.a.exec("ipvsadm --save -n")?;
    let found = table
        .lines()
        .filter_map(|line| line.strip_prefix("-A ")?.split(' ').nth(1)?.parse::<SocketAddr>().ok());
    ensure!(found.eq(expected.iter().copied()), "{table}");
    Ok(())
}
