//! What the agent tells a Service's owner, and the wording that several places share.

use lb_common::Scheduler;

use super::resolved::ServiceName;

/// Something about a Service that its owner should know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The Service concerned.
    pub service: ServiceName,
    /// The Event's reason, in UpperCamelCase.
    pub reason: &'static str,
    /// What is wrong, and what to do.
    pub message: String,
}

/// Escapes control characters, so that other people's text cannot forge a log line or drive a terminal.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Looks a scheduler up by name. The error lists the choices.
pub fn parse_scheduler(name: &str) -> Result<Scheduler, String> {
    Scheduler::from_name(name.trim()).ok_or_else(|| {
        let names: Vec<_> = Scheduler::ALL.iter().map(|scheduler| scheduler.name()).collect();
        format!("{name:?} is not a scheduler: choose from {}", names.join(", "))
    })
}

/// What to tell someone who chose a scheduler that does not spread a Service's load.
pub fn concentration_notice(scheduler: Scheduler) -> Option<String> {
    scheduler.concentrates().then(|| {
        format!(
            "{scheduler} picks a backend by the destination address, so it sends all \
             of a Service's traffic to one backend or a few"
        )
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_are_escaped_and_letters_are_not() {
        assert_eq!(super::printable("é\n\x1b[2J\u{202e}\"a\""), r#"é\n\u{1b}[2J\u{202e}"a""#);
    }
}
