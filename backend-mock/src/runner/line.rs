//! Lines of a program in another language, which its binding describes once and then names by number.

use parking_lot::RwLock;

static LINES: RwLock<Vec<&'static SourceLine>> = RwLock::new(Vec::new());

/// A place in a program's source, as a report shows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceLine {
    /// The file's path.
    pub file: String,
    /// From 1. Zero stands for a call that no line of the program makes.
    pub number: u32,
    /// The line without its indentation, if it is known.
    pub text: Option<String>,
    /// How many characters of `text` come before the call, and how many to mark.
    pub marked: (usize, usize),
    /// What the program calls there, if the operation's own name would not tell.
    pub name: Option<String>,
    /// The fix to give if what it does races with something else of its PE.
    pub advice: Option<String>,
}

/// The number of a [`SourceLine`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LineId(pub(super) u32);

impl LineId {
    /// It keeps `line` until the process ends, so make one for each place and not for each call.
    pub fn new(line: SourceLine) -> Self {
        let mut lines = LINES.write();
        lines.push(Box::leak(Box::new(line)));
        Self(lines.len() as u32 - 1)
    }

    pub(crate) fn get(self) -> &'static SourceLine {
        LINES.read()[self.0 as usize]
    }
}
