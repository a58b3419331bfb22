//! What conntrack's entry for a connection should be. These are the rules of `nf_conntrack_proto_tcp.c` and
//! `nf_conntrack_proto_udp.c`, applied to what the datapath has seen.

use lb_common::{Hop, SECOND, State};

use super::connections::Connection;
use crate::host::{
    conntrack::{Change, Entry, TcpState},
    sysctl::Timeouts,
};

/// Conntrack reports whole seconds, and its last packet may be a second older than the connection's.
const TOLERANCE: u32 = 2;

/// What must change in the `entry` of `connection`, if anything.
pub(super) fn correction(
    entry: &Entry,
    connection: &Connection,
    timeouts: &Timeouts,
    now: u64,
) -> Option<Change> {
    if !connection.has_been_fast {
        return None;
    }
    let usual = match (entry.tcp_state, connection.state) {
        (Some(TcpState::Established), state) if state.is_over() => {
            return Some(Change::Close { timeout: timeouts.close });
        }
        // The end that seemed to reset the connection has talked on.
        (Some(TcpState::Close), State::Established) => {
            return Some(Change::Reopen { timeout: timeouts.established });
        }
        (Some(TcpState::Established), State::Established) => timeouts.established,
        (Some(TcpState::CloseWait), state) if state.is_half_closed() => timeouts.close_wait,
        (None, State::Streaming) => timeouts.udp_stream,
        _ => return None,
    };
    // Each packet through the stack sets the timeout anew, so that of a busy connection does not matter.
    let idle = idle_seconds(connection, now);
    if idle == 0 {
        return None;
    }
    let allowed = allowed_idle_time(connection, usual, timeouts);
    let remaining = allowed.saturating_sub(idle - 1);
    let granted = entry.timeout.saturating_add(idle);
    // Any other timeout was set by a rule for this entry. Conntrack's last packet may be older by a hop's grace.
    let is_from_sysctl = granted
        <= timeouts.unacknowledged.max(timeouts.max_retrans).saturating_add(TOLERANCE)
        || granted.saturating_add(TOLERANCE + u32::from(Hop::MOST_GRACE)) >= usual;
    let is_too_short = is_from_sysctl && entry.timeout.saturating_add(TOLERANCE) <= remaining;
    let is_too_long = allowed < usual && entry.timeout > remaining.saturating_add(TOLERANCE);
    (is_too_short || is_too_long).then_some(Change::Timeout(remaining))
}

/// The whole seconds since a packet last took the stack.
pub(super) fn idle_seconds(connection: &Connection, now: u64) -> u32 {
    (now.saturating_sub(connection.seen) / SECOND).try_into().unwrap_or(u32::MAX)
}

/// A connection that has stalled is forgotten sooner than the `usual` for its state.
fn allowed_idle_time(connection: &Connection, usual: u32, timeouts: &Timeouts) -> u32 {
    let Connection { client, backend, .. } = connection;
    if client.outstanding(backend) > 0 || backend.outstanding(client) > 0 {
        usual.min(timeouts.unacknowledged)
    } else if client.has_zero_window() || backend.has_zero_window() {
        usual.min(timeouts.max_retrans)
    } else {
        usual
    }
}

#[cfg(test)]
mod tests {
    use lb_common::{Sequence, Tuple};

    use super::*;
    use crate::host::conntrack::{Key, Status};

    const TIMEOUTS: Timeouts = Timeouts {
        established: 86_400,
        close_wait: 3_600,
        close: 10,
        unacknowledged: 300,
        max_retrans: 200,
        udp: 30,
        udp_stream: 120,
    };

    fn quiet(state: State) -> Connection {
        let end = Sequence::default().after(1000, 1000, 512);
        Connection { state, seen: 0, has_been_fast: true, client: end, backend: end }
    }

    /// The correction ten seconds after conntrack has `granted` a timeout.
    fn after_idling(tcp_state: Option<TcpState>, granted: u32, connection: Connection) -> Option<Change> {
        let entry = Entry {
            key: Key::new(Tuple::default()),
            reply: Default::default(),
            status: Status::ASSURED,
            timeout: granted - 10,
            tcp_state,
            has_unacknowledged_data: false,
            id: 0,
        };
        correction(&entry, &connection, &TIMEOUTS, 10 * SECOND)
    }

    #[test]
    fn a_connection_that_only_seemed_stalled_gets_the_timeout_of_its_state() {
        let established =
            |granted| after_idling(Some(TcpState::Established), granted, quiet(State::Established));
        assert_eq!([300, 200].map(established), [Some(Change::Timeout(86_391)); 2]);
        assert_eq!(established(86_401), None);
        let half_closed = after_idling(Some(TcpState::CloseWait), 300, quiet(State::BackendClosed));
        assert_eq!(half_closed, Some(Change::Timeout(3_591)));
    }

    #[test]
    fn a_stalled_connection_gets_the_short_timeout_that_conntrack_missed() {
        let open = quiet(State::Established);
        let unacknowledged = Connection { backend: open.backend.after(1001, 1000, 512), ..open };
        let zero_window = Connection { client: open.client.after(1000, 1000, 0), ..open };
        let corrections =
            [unacknowledged, zero_window].map(|it| after_idling(Some(TcpState::Established), 86_400, it));
        assert_eq!(corrections, [Some(Change::Timeout(291)), Some(Change::Timeout(191))]);
    }

    #[test]
    fn a_connection_gets_the_seconds_for_which_its_renewal_was_deferred() {
        let established = after_idling(Some(TcpState::Established), 86_400 - 19, quiet(State::Established));
        assert_eq!(established, Some(Change::Timeout(86_391)));
        assert_eq!(after_idling(None, 120 - 19, quiet(State::Streaming)), Some(Change::Timeout(111)));
    }

    #[test]
    fn a_udp_stream_gets_the_second_that_conntrack_missed() {
        assert_eq!(after_idling(None, 119, quiet(State::Streaming)), Some(Change::Timeout(111)));
    }

    #[test]
    fn the_state_follows_a_reset_and_its_retraction() {
        let reset = after_idling(Some(TcpState::Established), 300, quiet(State::BackendReset));
        assert_eq!(reset, Some(Change::Close { timeout: 10 }));
        let retracted = after_idling(Some(TcpState::Close), 11, quiet(State::Established));
        assert_eq!(retracted, Some(Change::Reopen { timeout: 86_400 }));
    }

    #[test]
    fn conntrack_is_trusted_where_it_saw_everything_or_a_rule_set_the_timeout() {
        let open = quiet(State::Established);
        assert_eq!(
            after_idling(Some(TcpState::Established), 300, Connection { has_been_fast: false, ..open }),
            None
        );
        assert_eq!(after_idling(Some(TcpState::Established), 7_200, open), None);
    }
}
