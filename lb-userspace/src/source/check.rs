//! Parses the fields that several kinds share, and collects what is wrong with them.

use std::fmt::Display;
use std::net::IpAddr;

use ipnet::IpNet;
use lb_common::Protocol;

use super::item::{Flaw, INVALID_FIELD};
use crate::model::{parse_cidr, parse_ip};

/// For one object. It may have a hundred thousand bad addresses, and each flaw becomes an Event.
const MAX_FLAWS_OF_A_REASON: usize = 20;

/// Each method takes the field's path, and returns `None` after noting a flaw.
#[derive(Default)]
pub(super) struct Check {
    pub flaws: Vec<Flaw>,
}

impl Check {
    pub fn note(&mut self, reason: &'static str, field: impl Display, message: impl Display) {
        if self.flaws.iter().filter(|flaw| flaw.reason == reason).count() < MAX_FLAWS_OF_A_REASON {
            self.flaws.push(Flaw::new(reason, field, message));
        }
    }

    pub fn invalid<T>(&mut self, field: impl Display, message: impl Display) -> Option<T> {
        self.note(INVALID_FIELD, field, message);
        None
    }

    /// An address that traffic can be sent to. Claiming any other would capture the node's own traffic.
    pub fn ip(&mut self, field: impl Display, text: &str) -> Option<IpAddr> {
        match parse_ip(text) {
            Some(ip) if ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() => {
                self.invalid(field, format!("{ip} is an unspecified, loopback or multicast address"))
            }
            Some(ip) => Some(ip),
            None => self.invalid(field, format!("{text:?} is not an IP address")),
        }
    }

    pub fn cidrs(&mut self, field: &str, texts: &[String]) -> Vec<IpNet> {
        let parse = |(n, text): (usize, &String)| {
            parse_cidr(text)
                .or_else(|| self.invalid(format!("{field}[{n}]"), format!("{text:?} is not a CIDR")))
        };
        texts.iter().enumerate().filter_map(parse).collect()
    }

    pub fn port(&mut self, field: impl Display, number: i64) -> Option<u16> {
        let port = u16::try_from(number).ok().filter(|&port| port > 0);
        port.or_else(|| self.invalid(field, "must be a port number between 1 and 65535"))
    }

    pub fn optional_port(&mut self, field: impl Display, number: i64) -> Option<u16> {
        if number == 0 { None } else { self.port(field, number) }
    }

    pub fn protocol(&mut self, field: impl Display, text: &str) -> Option<Protocol> {
        Protocol::from_name(self.choice(field, text, &["TCP", "UDP", "SCTP"])?)
    }

    /// One of `choices`, of which the first is the default.
    pub fn choice(
        &mut self,
        field: impl Display,
        text: &str,
        choices: &[&'static str],
    ) -> Option<&'static str> {
        let found = choices.iter().copied().find(|&choice| text.is_empty() || choice == text);
        found.or_else(|| self.invalid(field, format!("{text:?} is not one of {}", choices.join(", "))))
    }

    pub fn is_local(&mut self, field: &str, policy: &str) -> bool {
        self.choice(field, policy, &["Cluster", "Local"]) == Some("Local")
    }
}
