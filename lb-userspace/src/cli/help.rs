//! The examples and notes at the end of `--help`.

pub const MAIN: &str = "\
Examples:
  lbctl svc web                  List the backends of the Service web
  lbctl explain web              Find out why connections to web fail
  lbctl flows web                List the connections to web
  lbctl trace --drops            Watch for dropped packets
  lbctl doctor                   Check this node

Exit codes:
  0  Success
  1  Nothing matches, viplane would refuse or drop the connection, or a check fails
  2  The command line is invalid
  3  The node's state cannot be read";

pub const SERVICES: &str = "\
Examples:
  lbctl svc                      List all Services
  lbctl svc shop/web             List one Service, with the Pod and Node of each backend
  lbctl svc 10.244.1.11          List the Services that have this address or this backend
  lbctl svc --stats -n shop      Show connections, packets and bytes in one namespace";

pub const FLOWS: &str = "\
Examples:
  lbctl flows web                       List the flows of a Service
  lbctl flows web -a 10.244.1.10        List only those of one client or backend
  lbctl flows --state syn_sent          List the connections that have had no answer
  lbctl flows web --delete --dry-run    List the flows that --delete would reset";

pub const EXPLAIN: &str = "\
Examples:
  lbctl explain web                           Find out why any client on this node fails
  lbctl explain 10.244.1.10 shop/web:http     Ask about one client and one port
  lbctl explain cart-7d4b9 web                Name a Pod as the client
  lbctl explain 192.0.2.50 192.0.2.11:30080   Ask about an outside client and a NodePort
  lbctl explain -p udp kube-dns:53            Ask about UDP

No packet is sent. To see a refusal or a drop, first try the connection from the real client.";

pub const TRACE: &str = "\
Examples:
  lbctl trace web                       Watch the new flows and drops of a Service
  lbctl trace --drops --timeout 10      Watch all drops for 10 seconds
  lbctl trace 10.244.1.10 --count 1     Wait for one record with this client or backend";

pub const TOP: &str = "\
Examples:
  lbctl top -n shop                     Watch one namespace
  lbctl top --sort connections -c 1     Print one update, sorted by new connections

Keys:
  p b c a           Sort by packets, bytes, new connections or active connections
  j k, Up Down      Scroll by a line
  PgUp PgDn, g G    Scroll by a page, or go to the start or the end
  /                 Search for a Service, Pod, Node or address. Esc clears the search
  s                 Show or hide the backends
  q                 Quit";

pub const STATUS: &str = "\
Examples:
  lbctl status                   Show a summary
  lbctl status -o json           Show every counter, also those that are zero";

pub const MAPS: &str = "\
Examples:
  lbctl maps affinity web        Show the session affinity of a Service's clients
  lbctl maps suspects            Show which clients avoid which backends";

pub const DOCTOR: &str = "\
Examples:
  lbctl doctor                                  Check this node
  lbctl doctor --service-cidr 10.96.0.0/12      Also check the firewall for this Service CIDR";
