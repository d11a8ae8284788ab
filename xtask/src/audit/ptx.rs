//! The audit of PTX. Its fences are cumulative, so it is enough that each is in its place.

use super::{Flow, Function};

/// A kind of instruction: what to call it, and texts of which it contains one.
#[derive(Clone, Copy)]
pub struct Step(pub &'static str, pub &'static [&'static str]);

pub enum Rule {
    /// The kernel can do these in this order.
    Sequence(&'static [Step]),
    /// It does `step`, and never without `guard` since its start and since its last plain store.
    Guarded { guard: Step, step: Step },
}

/// Gives the faults of a module whose kernels must keep these rules.
pub fn faults(ptx: &str, rules: &[(&str, Rule)]) -> Vec<String> {
    let check = |(name, rule): &(&str, Rule)| match parse(ptx, name) {
        Some(kernel) => rule.broken_by(&kernel).map(|fault| format!("{name} {fault}")),
        None => Some(format!("{name} is missing")),
    };
    rules.iter().filter_map(check).collect()
}

impl Step {
    fn is(&self, text: &str) -> bool {
        self.1.iter().any(|part| text.contains(part))
    }
}

impl Rule {
    fn broken_by(&self, kernel: &Function) -> Option<String> {
        match self {
            Self::Sequence(steps) => {
                let (mut places, mut last) = (vec![0], "its start");
                for step in *steps {
                    let later = kernel.reach(&places, |_| false).into_iter();
                    places = later.filter(|&at| step.is(kernel.text(at))).collect();
                    if places.is_empty() {
                        return Some(format!("has no {} after {last}", step.0));
                    }
                    last = step.0;
                }
                None
            }
            Self::Guarded { guard, step } => {
                let starts = [vec![0], kernel.all(|text| text.starts_with("st.global"))].concat();
                let unguarded = kernel.reach(&starts, |at| guard.is(kernel.text(at)));
                let places = kernel.all(|text| step.is(text));
                (places.is_empty() || places.iter().any(|at| unguarded.contains(at)))
                    .then(|| format!("has no {} before each {}", guard.0, step.0))
            }
        }
    }
}

/// A call takes several lines, and each counts as an instruction.
fn parse<'a>(ptx: &'a str, name: &'a str) -> Option<Function<'a>> {
    let (_, rest) = ptx.split_once(&format!(".entry {name}("))?;
    let mut kernel = Function { name, ..Function::default() };
    for text in rest.lines().take_while(|line| *line != "}").map(str::trim) {
        if let Some(label) = text.strip_suffix(':') {
            kernel.label_next(label);
            continue;
        }
        let mut words = text.trim_end_matches(';').split_whitespace();
        let jumps_to = words.find(|word| matches!(*word, "bra" | "bra.uni")).and(words.next());
        let goes_on = !["bra", "ret;", "exit;"].iter().any(|end| text.starts_with(end));
        kernel.instructions.push((text, Flow { jumps_to, goes_on }));
    }
    Some(kernel)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FENCE: Step = Step("fence", &["membar.sys"]);
    const ATOMIC: Step = Step("atomic", &["atom."]);

    fn audit(body: &str) -> Vec<String> {
        let rules = [
            ("k", Rule::Guarded { guard: FENCE, step: ATOMIC }),
            ("k", Rule::Sequence(&[FENCE, ATOMIC])),
        ];
        faults(&format!(".entry k()\n{{\n{}\n}}", body.replace("; ", ";\n")), &rules)
    }

    #[test]
    fn a_fence_must_be_on_every_path_and_after_the_stores() {
        let unguarded = "k has no fence before each atomic";
        assert_eq!(audit("st.global.u8; membar.sys; atom.add;"), [""; 0]);
        assert_eq!(audit("@%p1 bra $L; membar.sys; $L:\natom.add;"), [unguarded]);
        assert_eq!(audit("membar.sys; st.global.u8; atom.add;"), [unguarded]);
        assert_eq!(audit("atom.add; membar.sys;"), [unguarded, "k has no atomic after fence"]);
    }
}
