//! Setting the variables that a vendor's library reads.

use std::{env, fs};

use shmem_api::warnings::warn;

/// Sets these variables and says so, unless the process has other threads, beside which that is
/// unsound. Starting a GPU driver makes some.
pub fn set(variables: &[(&str, &str)]) -> bool {
    // Listing the tasks would miss some while another exits.
    if !fs::read_to_string("/proc/self/status").is_ok_and(|text| text.contains("\nThreads:\t1\n")) {
        return false;
    }
    // SAFETY: this is the only thread, and it starts no other meanwhile.
    variables.iter().for_each(|(name, value)| unsafe { env::set_var(name, value) });
    true
}

/// Tries to [`set`] those that have no value, and says whether all now have one.
pub fn set_defaults(variables: &[(&str, impl AsRef<str>)]) -> bool {
    let unset = variables.iter().filter(|(name, _)| env::var_os(name).is_none());
    let unset: Vec<_> = unset.map(|(name, value)| (*name, value.as_ref())).collect();
    unset.is_empty() || set(&unset)
}

/// Warns of those that have no value, and says what they are for.
pub fn warn_if_unset(purpose: &str, variables: &[(&str, &str)]) {
    let unset = variables.iter().filter(|(name, _)| env::var_os(name).is_none());
    let unset: Vec<_> = unset.map(|(name, value)| format!("{name}={value}")).collect();
    if !unset.is_empty() {
        warn(format_args!("{purpose}, set {}", unset.join(" ")));
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn the_environment_is_left_alone_beside_other_threads() {
        let set = thread::spawn(|| set_defaults(&[("SHMEM_NEVER_SET", "1")])).join().unwrap();
        assert_eq!((set, env::var_os("SHMEM_NEVER_SET")), (false, None));
    }
}
