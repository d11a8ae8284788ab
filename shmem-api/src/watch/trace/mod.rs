//! A job's timeline, in the JSON of Chrome's trace format.
//!
//! All PEs append to one file, an event to a line. Viewers accept an array that is never closed, so a killed job's
//! file opens as it is. [`finish`] then adds what takes all PEs' events to know.

mod arrows;
mod blame;
mod event;
mod file;
mod stream_clock;
mod table;
mod tracer;

use std::path::Path;

pub use event::{Arguments, Event, Phase, Place, Track};
pub use file::TraceFile;
pub use tracer::note_algorithm;
pub(crate) use tracer::{Traced, Tracer};

use crate::Result;

/// Draws the arrows from signals to waits and closes the file, unless that has been done. It gives the table of
/// times, or `None` if no call was traced.
///
/// # Errors
/// [`Error::Setting`](crate::Error::Setting) if the file cannot be used, or is no trace of ours.
pub fn finish(path: &Path) -> Result<Option<String>> {
    let (mut arrows, mut table) = (arrows::Arrows::default(), table::Table::default());
    let file = TraceFile::at(path)?;
    let unclosed = file.read(|event| {
        arrows.note(event);
        table.note(event);
    })?;
    let arrows = arrows.draw();
    arrows.iter().for_each(|arrow| table.blame.note_arrow(arrow));
    if let Some(file) = unclosed {
        file.close(arrows.iter().zip(1..).flat_map(|(arrow, id)| arrow.events(id)))?;
    }
    Ok(table.into_text())
}

/// What a job says of its trace as it ends.
pub fn announcement(path: &Path, table: &str) -> String {
    format!("the trace is in {}\n{table}", super::plain(&path.display().to_string()))
}
