//! Texts that the status and the trace share.

use std::fmt::Write;

/// Writes ranks as `0-3, 6`, keeping their order.
pub fn list_of(pes: &[usize]) -> String {
    let mut list = String::new();
    for run in pes.chunk_by(|one, next| one.checked_add(1) == Some(*next)) {
        let comma = if list.is_empty() { "" } else { ", " };
        let _ = match run {
            [first, _, .., last] => write!(list, "{comma}{first}-{last}"),
            [first, last] => write!(list, "{comma}{first}, {last}"),
            _ => write!(list, "{comma}{}", run[0]),
        };
    }
    list
}

/// Undoes [`list_of`], for ranks below `n_pes`.
pub(super) fn ranks_in(list: &str, n_pes: usize) -> Vec<usize> {
    let run = |run: &str| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        Some(first.parse().ok()?..n_pes.min(last.parse::<usize>().ok()?.saturating_add(1)))
    };
    list.split(", ").filter_map(run).flatten().collect()
}

/// `PE 2`, or `PEs 0-3, 6`.
pub(super) fn pes(ranks: impl IntoIterator<Item = usize>) -> String {
    let ranks = Vec::from_iter(ranks);
    format!("PE{} {}", if ranks.len() == 1 { "" } else { "s" }, list_of(&ranks))
}

/// A name from a program, with whatever a terminal would act on spelled out.
pub fn plain(text: &str) -> String {
    let is_harmless = |letter: char| {
        !letter.is_control() && !matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let spell =
        |it: char| if is_harmless(it) { it.into() } else { it.escape_default().to_string() };
    text.chars().map(spell).collect()
}

/// Three digits or so, and a unit.
pub(super) fn time(seconds: f64) -> String {
    let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")];
    let (scale, unit) = units.into_iter().find(|(scale, _)| seconds >= *scale).unwrap_or(units[3]);
    let value = seconds / scale;
    format!("{value:.*} {unit}", usize::from(value < 100.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_keeps_its_ranks_and_their_order() {
        let ranks = [7, 0, 1, 2, 3, 5, 9, 10];
        assert_eq!(list_of(&ranks), "7, 0-3, 5, 9, 10");
        assert_eq!(ranks_in(&list_of(&ranks), 11), ranks);
        assert_eq!(ranks_in("x, 1-18446744073709551615", 3), [1, 2]);
    }

    #[test]
    fn a_name_cannot_steer_a_terminal() {
        assert_eq!(plain("é\u{1b}[2J\n\u{202e}.py"), r"é\u{1b}[2J\n\u{202e}.py");
    }
}
