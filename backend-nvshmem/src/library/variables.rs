//! NVSHMEM's variables, read as it reads them.

use std::env;

/// The name of the transport that NVSHMEM tries.
pub fn transport() -> String {
    env::var("NVSHMEM_REMOTE_TRANSPORT").map_or("ibrc".into(), |name| name.to_lowercase())
}

/// Whether kernels drive the adapter themselves, beside or without that transport.
pub fn has_ibgda() -> bool {
    is_on("NVSHMEM_IB_ENABLE_IBGDA")
}

/// The value of one of NVSHMEM's variables that hold a size, if it is set.
pub fn size_setting(name: &str) -> Option<usize> {
    parse_size(&env::var(name).ok()?)
}

/// Reads a switch as NVSHMEM does.
pub fn is_on(variable: &str) -> bool {
    env::var(variable).is_ok_and(|text| !text.starts_with(['0', 'n', 'N', 'f', 'F']))
}

/// Reads a size as NVSHMEM does: only the first letter after the number counts.
fn parse_size(text: &str) -> Option<usize> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = match unit.chars().next() {
        Some(letter) => "kmgt".find(letter.to_ascii_lowercase())? + 1,
        None => 0,
    };
    Some((number.trim().parse::<f64>().ok()? * (1_u64 << (10 * power)) as f64) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn sizes_are_read_as_nvshmem_reads_them() {
        let sizes = ["2097152", "64M", "0.5g", "4kk", "lots"].map(parse_size);
        assert_eq!(sizes, [Some(2 * MIB), Some(64 * MIB), Some(512 * MIB), Some(4096), None]);
    }
}
