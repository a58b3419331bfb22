//! Which rules need netfilter NAT, and which need each packet. Each is loaded into the kernel and judged by `doctor`.

use self::Needs::{Both, EachPacket, Netfilter, Nothing};
use crate::common::*;
use crate::lbctl_doctor::findings;

tests![
    nftables_rules_are_judged,
    nftables_sets_and_maps_are_judged,
    iptables_rules_are_judged,
    legacy_rules_are_judged.needs(&[Feature::LegacyIptables]),
    a_dormant_table_counts_for_nothing,
    common_software_keeps_bpf_nat_and_the_fast_path,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Needs {
    Nothing,
    Netfilter,
    EachPacket,
    Both,
}

/// A node whose agent has left a NodePort Service on port 80, with a pod's port 8080 and the node's own 9000 behind it.
fn node_with_services() -> Result<Cluster> {
    let c = Cluster::start()?;
    c.apply_all([
        Service::new(1).with_node_port().backends(&[&c.b1]),
        Service::new(2).ports(&[(Tcp, 443, 9000)]).backends(&[&c.a]),
    ])?;
    c.agent.stop()?;
    Ok(c)
}

fn needs(node: &Host) -> Result<(Needs, String)> {
    let says =
        |level| findings(node, "doctor --nat=bpf", "firewall", level).map(|it| Value::from(it).to_string());
    let (failures, notes) = (says("failure")?, says("ok")?);
    let needs = match (failures != "[]", notes.contains("the fast path is disabled")) {
        (false, false) => Nothing,
        (true, false) => Netfilter,
        (false, true) => EachPacket,
        (true, true) => Both,
    };
    Ok((needs, failures + &notes))
}

/// Loads each row's rules in turn, and names all that are misjudged.
fn judge(
    node: &Host,
    rows: &[(Needs, &str, &str)],
    load: impl Fn(&str, &str) -> Result<String>,
) -> Result<()> {
    let mut wrong = Vec::new();
    for (expected, place, rules) in rows {
        load(place, rules).with_context(|| format!("{place}: {rules}"))?;
        let (found, findings) = needs(node)?;
        if found != *expected {
            wrong.push(format!("{place}: `{rules}` needs {expected:?}, not {found:?}: {findings}"));
        }
    }
    ensure!(wrong.is_empty(), "{}", wrong.join("\n"));
    Ok(())
}

/// `place` is a chain's type, hook and priority. The chains `idle` and `deny` are there to jump to.
fn judge_nftables(declarations: &str, rows: &[(Needs, &str, &str)]) -> Result<()> {
    let c = node_with_services()?;
    judge(&c.a, rows, |place, rules| {
        let [kind, hook, rest] = place.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{place}") };
        c.a.nft(&format!(
            "table inet wall; delete table inet wall
             table inet wall {{
                chain idle {{ counter; }}
                chain deny {{ drop; }}
                {declarations}
                chain base {{ type {kind} hook {hook} priority {rest}; {rules}; }}
             }}"
        ))
    })
}

const EARLY: &str = "filter prerouting mangle";
const LATE: &str = "filter prerouting 0";
const DNAT: &str = "nat prerouting dstnat";
const INPUT: &str = "filter input 0; policy drop";
const FORWARD: &str = "filter forward 0";
const OUTPUT: &str = "filter output 0";
const SNAT: &str = "nat postrouting srcnat";

fn nftables_rules_are_judged() -> Result<()> {
    judge_nftables(
        "ct helper files { type \"ftp\" protocol tcp; }",
        &[
            (Netfilter, EARLY, "ip daddr 10.96.0.0/16 drop"),
            (Netfilter, EARLY, "ip6 daddr fd00:96::/64 reject"),
            (Netfilter, EARLY, "ip daddr != 10.96.0.0/16 drop"),
            (Netfilter, EARLY, "ip daddr 10.244.2.0/24 drop"),
            (Netfilter, EARLY, "udp dport 30000-32767 drop"),
            (Netfilter, EARLY, "tcp dport > 29999 jump deny"),
            (Netfilter, EARLY, "tcp dport 8080 accept; drop"),
            (Netfilter, EARLY, "fib daddr type local ct mark set 1"),
            (Netfilter, EARLY, "meta mark set jhash ip daddr mod 2"),
            (Netfilter, EARLY, "udp sport 123 udp dport 30000-32767 drop"),
            (Netfilter, EARLY, "meta iifkind . tcp dport { veth . 30080 } drop"),
            (Nothing, EARLY, "tcp dport 22 drop; udp dport 61000-65535 drop"),
            (Nothing, EARLY, "ip daddr 10.0.0.0/8 tcp dport 30080 counter log"),
            (Nothing, EARLY, "tcp dport 30080 accept"),
            (Nothing, EARLY, "tcp dport 30080 jump idle; ip saddr 8.8.8.8 drop"),
            (Nothing, EARLY, "accept; tcp dport 30080 drop"),
            (
                Nothing,
                EARLY,
                "ct state invalid drop; ip protocol icmp drop; fib saddr . iif oif missing drop",
            ),
            (Nothing, LATE, "ct state established accept; ip daddr 10.96.0.0/16 drop; tcp dport 8080 drop"),
            // Host ports, and a port forward to a Service.
            (Netfilter, DNAT, "fib daddr type local tcp dport 9000 dnat ip to 10.244.1.9"),
            (Nothing, DNAT, "fib daddr type local tcp dport 8080 dnat ip to 10.244.1.9"),
            (Nothing, DNAT, "tcp dport 81 dnat ip to 10.96.0.1:80"),
            (Nothing, INPUT, "ct state established accept; tcp dport { 22, 30080 } accept"),
            (Netfilter, INPUT, "ct state established accept; ct status dnat accept"),
            (Netfilter, FORWARD, "ct status dnat accept; reject"),
            (Netfilter, FORWARD, "ct original ip daddr 10.96.0.0/16 drop"),
            (Netfilter, FORWARD, "meta l4proto tcp ct original proto-dst 30080 drop"),
            (
                Nothing,
                FORWARD,
                "ct status dnat jump idle; ct status assured accept; ip daddr 10.244.2.0/24 drop",
            ),
            (Netfilter, OUTPUT, "ip daddr 10.244.2.0/24 drop"),
            (Netfilter, OUTPUT, "ct status & dnat == 0 jump deny"),
            (Nothing, OUTPUT, "ip daddr 169.254.169.254 drop; ip daddr 10.244.2.0/24 accept"),
            (Nothing, "filter output raw", "ip daddr 10.96.0.0/16 drop"),
            (Nothing, SNAT, "ip saddr != 10.244.0.0/16 ip daddr 10.244.0.0/16 masquerade"),
            (Netfilter, SNAT, "ct status dnat masquerade"),
            (Netfilter, SNAT, "ip daddr 10.244.0.0/16 tcp dport 8080 masquerade"),
            (Netfilter, SNAT, "ip daddr 10.244.0.0/16 snat to 192.0.2.50"),
            (Netfilter, "filter postrouting 0", "oifgroup 5 drop"),
            (Netfilter, "filter postrouting 200", "oifname eth0 fib saddr type != local drop"),
            (Both, LATE, "tcp dport 8080 ct helper set files"),
            (EachPacket, FORWARD, "limit rate over 10/second drop"),
            (EachPacket, FORWARD, "limit rate 10/second accept; drop"),
            (EachPacket, FORWARD, "quota over 1 mbytes drop"),
            (EachPacket, FORWARD, "meter hosts { ip saddr limit rate over 9/second } drop"),
            (EachPacket, FORWARD, "ip dscp set cs1"),
            (EachPacket, FORWARD, "ip6 hoplimit set 9"),
            (EachPacket, FORWARD, "meta length > 1000 drop"),
            (EachPacket, FORWARD, "udp length > 1000 drop"),
            (
                Nothing,
                FORWARD,
                "limit rate 10/second log; limit rate 10/second jump idle; ip saddr 8.8.8.8 drop",
            ),
            (Nothing, FORWARD, "ct state established accept; limit rate over 10/second drop"),
            (Nothing, FORWARD, "tcp flags syn limit rate over 10/second drop"),
            (Nothing, FORWARD, "ip protocol icmp limit rate over 10/second drop"),
            (Nothing, INPUT, "limit rate 10/second accept"),
        ],
    )
}

fn nftables_sets_and_maps_are_judged() -> Result<()> {
    judge_nftables(
        "set none { type ipv4_addr; }
         set banned { type ipv4_addr; flags dynamic; }
         set limited { type ipv4_addr; flags dynamic; limit rate over 9/second; }
         set pods { type ipv4_addr; flags interval; elements = { 9.0.0.0/8, 10.244.0.0/16 }; }
         set others { type ipv4_addr; flags interval; elements = { 10.95.0.0/16, 10.97.0.0/16, 240.0.0.0/4 }; }",
        &[
            (Netfilter, EARLY, "ip saddr @banned tcp dport 30080 drop"),
            (Netfilter, EARLY, "tcp dport 30080 add @banned { ip saddr counter }"),
            (EachPacket, FORWARD, "update @limited { ip saddr } drop"),
            (Netfilter, OUTPUT, "ip daddr @pods drop"),
            (Netfilter, OUTPUT, "ip daddr != @pods drop"),
            (Nothing, OUTPUT, "ip daddr @others drop; ip daddr != @others accept; ip daddr @none drop"),
            (Netfilter, OUTPUT, "tcp dport { 22, 8080 } drop"),
            (Nothing, OUTPUT, "tcp dport { 22, 25 } drop"),
            (Netfilter, OUTPUT, "ip daddr . tcp dport { 10.244.2.11 . 8080 } drop"),
            (Nothing, OUTPUT, "ip daddr . tcp dport { 10.244.2.11 . 25 } drop"),
            (Netfilter, OUTPUT, "ip daddr . tcp dport { 10.244.0.0/16 . 8000-9000 } drop"),
            (Netfilter, OUTPUT, "tcp dport vmap { 22 : accept, 80 : jump deny }"),
            (Nothing, OUTPUT, "tcp dport vmap { 22 : drop, 80 : jump idle }"),
            (Netfilter, OUTPUT, "meta mark set tcp dport map { 80 : 1, 8080 : 2 }"),
            (Nothing, FORWARD, "ct state vmap { established : accept, invalid : drop }; quota over 1 mbytes drop"),
            (EachPacket, FORWARD, "ct state vmap { related : accept, invalid : drop }; quota over 1 mbytes drop"),
        ],
    )
}

fn iptables_rules_are_judged() -> Result<()> {
    judge_iptables("nft")
}

fn legacy_rules_are_judged() -> Result<()> {
    judge_iptables("legacy")
}

/// The place is a table and a chain. Rules are parted by semicolons.
const IPTABLES: &[(Needs, &str, &str)] = &[
    (Netfilter, "raw PREROUTING", "-d SERVICES -m comment --comment why -j DROP"),
    (Netfilter, "mangle PREROUTING", "! -d SERVICES -j deny"),
    (Netfilter, "mangle PREROUTING", "-p tcp -m multiport --dports 22,31000:31010 -g deny"),
    (Netfilter, "mangle PREROUTING", "-p udp --dport 30080 -j RETURN; -j DROP"),
    (
        Netfilter,
        "mangle PREROUTING",
        "-i eth0 -m addrtype --dst-type LOCAL --limit-iface-in -j CONNMARK --set-mark 1",
    ),
    (Nothing, "raw PREROUTING", "-p udp --dport 4789 -j NOTRACK; -m rpfilter --invert -j DROP"),
    (Nothing, "mangle PREROUTING", "-i lo -d SERVICES -j DROP; -p tcp --dport 30080 -g idle"),
    (Netfilter, "mangle PREROUTING", "-p tcp --syn --dport 30080 -m recent --set"),
    (
        Netfilter,
        "mangle PREROUTING",
        "-p tcp --syn -m hashlimit --hashlimit-above 9/s --hashlimit-mode dstport --hashlimit-name a -j DROP",
    ),
    (
        Nothing,
        "mangle PREROUTING",
        "-p tcp --syn -m hashlimit --hashlimit-above 9/s --hashlimit-mode srcip --hashlimit-name b -j DROP",
    ),
    (Netfilter, "raw PREROUTING", "-p sctp --dport 30080 -j DROP"),
    (Nothing, "raw PREROUTING", "-p sctp --dport 9 -j DROP"),
    (Both, "raw PREROUTING", "-p tcp --dport 80 -j CT --helper ftp"),
    (
        Nothing,
        "filter INPUT",
        "-d SERVICES -j RETURN; -p tcp --dport 30000:32767 -j ACCEPT; -p tcp --dport 22 -j DROP",
    ),
    (Netfilter, "filter FORWARD", "-m conntrack --ctstate ESTABLISHED,DNAT -j ACCEPT; -j REJECT"),
    (Netfilter, "filter FORWARD", "-m conntrack --ctorigdst SERVICES -j DROP"),
    (Netfilter, "filter FORWARD", "-p tcp -m conntrack ! --ctorigdstport 30080 -j DROP"),
    (Nothing, "filter FORWARD", "-m conntrack --ctstate DNAT -j idle; -d PODS -j DROP"),
    (Netfilter, "filter OUTPUT", "-m set --match-set pods dst -j DROP"),
    (
        Nothing,
        "filter OUTPUT",
        "-m set --match-set pods src -j DROP; -m set --match-set mail dst,dst -j DROP",
    ),
    (
        Nothing,
        "filter OUTPUT",
        "-d PODS -m addrtype --src-type LOCAL -j ACCEPT; -m addrtype ! --src-type LOCAL -j DROP",
    ),
    (EachPacket, "filter FORWARD", "-m limit --limit 20/s -j MARK --set-mark 1"),
    (EachPacket, "mangle FORWARD", "-j DSCP --set-dscp 8"),
    (EachPacket, "filter FORWARD", "-j NFQUEUE --queue-bypass"),
    (Nothing, "filter FORWARD", "-m limit --limit 20/s -j NFLOG; -p tcp --syn -m limit --limit 9/s -j deny"),
    (Nothing, "filter FORWARD", "-m state --state ESTABLISHED -j ACCEPT; -m limit --limit 9/s -j deny"),
];

fn judge_iptables(back_end: &str) -> Result<()> {
    let c = node_with_services()?;
    for family in FAMILIES {
        let (pods, services) =
            family.pick(("10.244.0.0/16", "10.96.0.0/16"), ("fd00:244::/56", "fd00:96::/112"));
        let (kind, restore) = (family.pick("inet", "inet6"), family.pick("iptables", "ip6tables"));
        let load = |script: &str| c.a.feed(&format!("{restore}-{back_end}-restore"), script);
        let empty = ["raw", "mangle", "filter"].map(|table| format!("*{table}\nCOMMIT\n")).concat();
        c.a.feed(
            "ipset restore",
            &format!(
                "create mail hash:net,port family {kind}\nadd mail {pods},25
                 create pods hash:net family {kind}\nadd pods {pods}\n"
            ),
        )?;
        judge(&c.a, IPTABLES, |place, rules| {
            let (table, chain) = place.split_once(' ').context("no chain")?;
            let rules = rules.replace("SERVICES", services).replace("PODS", pods);
            let rules: String = rules.split("; ").map(|rule| format!("-A {chain} {rule}\n")).collect();
            load(&format!("{empty}*{table}\n:idle -\n:deny -\n-A deny -j DROP\n{rules}COMMIT\n"))
        })?;
        load(&empty)?;
        // The kernel lets go of a deleted rule's set a moment later.
        eventually(|| c.a.exec("ipset destroy"))?;
    }
    Ok(())
}

fn a_dormant_table_counts_for_nothing() -> Result<()> {
    let c = node_with_services()?;
    c.a.nft("table netdev wall { chain in { type filter hook ingress device eth0 priority 0; tcp dport 30080 drop; }; }")?;
    let (found, findings) = needs(&c.a)?;
    assert!(
        findings.contains("rule 1 of nft netdev wall in decides by the destination port"),
        "{found:?}: {findings}"
    );
    c.a.nft("add table netdev wall { flags dormant; }")?;
    assert_eq!(needs(&c.a)?.0, Nothing);
    Ok(())
}

/// The shapes of Docker's, the kubelet's, portmap's, NodeLocal DNSCache's, ufw's and kube-proxy's own rules.
fn common_software_keeps_bpf_nat_and_the_fast_path() -> Result<()> {
    const RULES: &str = "*raw
-A PREROUTING -d 169.254.20.10 -p udp --dport 53 -j NOTRACK
-A OUTPUT -s 169.254.20.10 -p udp --sport 53 -j NOTRACK
COMMIT
*nat
:PORTS -
:KUBE-SERVICES -
-A PREROUTING -j KUBE-SERVICES
-A PREROUTING -m addrtype --dst-type LOCAL -j PORTS
-A OUTPUT ! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j PORTS
-A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
-A PORTS -i docker0 -j RETURN
-A PORTS -p tcp --dport 80 -j DNAT --to 172.17.0.2
-A KUBE-SERVICES -d 10.96.1.1 -p tcp --dport 80 -j DNAT --to 10.244.2.11:8080
COMMIT
*filter
:INPUT DROP
:FORWARD DROP
:KUBE-FIREWALL -
-A INPUT -j KUBE-FIREWALL
-A INPUT -i lo -j ACCEPT
-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A INPUT -p tcp --dport 22 -m conntrack --ctstate NEW -m recent --set
-A INPUT -p tcp -m multiport --dports 22,30000:32767 -j ACCEPT
-A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A FORWARD -m limit --limit 3/min -j LOG
-A OUTPUT -j KUBE-FIREWALL
-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
COMMIT
";
    let c = node_with_services()?;
    c.a.ip("addr add 169.254.20.10/32 dev lo")?;
    c.a.feed("iptables-restore", RULES)?;
    let (found, findings) = needs(&c.a)?;
    assert_eq!(found, Nothing, "{findings}");
    Ok(())
}
