//! The table and the CSV rows. Each row is printed as it is measured.

use std::io::{self, ErrorKind, Write};

use super::workloads::Op;

pub struct Row {
    pub op: Op,
    pub bytes: usize,
    pub nanoseconds: f64,
}

pub struct Printer {
    csv: bool,
    pub rows: Vec<Row>,
    /// Whether the reader has closed the pipe, as `head` does.
    pub is_unread: bool,
}

impl Printer {
    pub fn start(title: &str, csv: bool) -> io::Result<Self> {
        let mut printer = Self { csv, rows: Vec::new(), is_unread: false };
        printer.print(&if csv {
            "op,bytes,ns".into()
        } else {
            format!("{title}\n{:<20}{:>9}{:>12}{:>10}", "op", "size", "latency", "GB/s")
        })?;
        Ok(printer)
    }

    pub fn add(&mut self, row: Row) -> io::Result<()> {
        let Row { op, bytes, nanoseconds } = row;
        self.rows.push(row);
        if self.csv {
            return self.print(&format!("{op},{bytes},{nanoseconds:.1}"));
        }
        let bandwidth = if op.has_bandwidth() {
            format!("{:.2}", bytes as f64 / nanoseconds)
        } else {
            "-".into()
        };
        self.print(&format!("{op:<20}{:>9}{:>12}{bandwidth:>10}", size(bytes), time(nanoseconds)))
    }

    fn print(&mut self, line: &str) -> io::Result<()> {
        match writeln!(io::stdout(), "{line}") {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => self.is_unread = true,
            written => written?,
        }
        Ok(())
    }
}

pub fn size(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let (shift, unit) = units
        .into_iter()
        .find(|(shift, _)| bytes > 0 && bytes.trailing_zeros() >= *shift)
        .unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

pub fn time(nanoseconds: f64) -> String {
    match nanoseconds {
        ..1e3 => format!("{nanoseconds:.1} ns"),
        ..1e6 => format!("{:.2} us", nanoseconds / 1e3),
        _ => format!("{:.2} ms", nanoseconds / 1e6),
    }
}
