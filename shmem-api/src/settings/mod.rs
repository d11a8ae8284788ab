//! The settings of a job, and the environment variables that carry them.

mod hosts;
pub mod variables;

use std::path::PathBuf;
use std::time::Duration;

use crate::platform::Requirement;
use crate::{Error, Result};
pub use hosts::{Neighbourhood, PretendHosts};
use variables::{expand, is_default, unquoted};

/// Which implementation of the collectives a GPU backend uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collectives {
    /// Our kernels, in two levels where a team spans hosts.
    #[default]
    Auto,
    /// The vendor's, on the world, node and shared teams.
    Vendor,
}

/// One environment variable.
struct Variable {
    name: &'static str,
    expected: &'static str,
    /// Stores a trimmed value, or gives `None` if it cannot be read.
    read: fn(&mut Settings, &str) -> Option<()>,
    /// The stored value, if it is out of range.
    excess: fn(&Settings) -> Option<String>,
}

/// Makes the fields, their defaults, their variables and the manual's table from one list.
macro_rules! settings {
    ($(
        $(#[doc = $doc:literal])+
        $name:literal ($shown:literal) => $field:ident: $ty:ty = $default:expr,
        $parse:expr, $expected:literal $(, $valid:expr)?;
    )*) => {
        /// How a job runs. Start from [`Settings::from_env`] or [`Settings::default`] and change fields.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct Settings {
            /// What the program needs of the GPUs that its backend uses. It has no variable.
            pub requirement: Requirement,
            $(
                $(#[doc = $doc])+
                #[doc = concat!("\n Its variable is `", $name, "`. Default: ", $shown, ".")]
                pub $field: $ty,
            )*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { requirement: Requirement::new(), $($field: $default),* }
            }
        }

        const VARIABLES: &[Variable] = &[$(Variable {
            name: $name,
            expected: $expected,
            read: |settings, text| $parse(text).map(|value| settings.$field = value),
            excess: |settings| {
                let valid: &[fn(&$ty) -> bool] = &[$($valid)?];
                let value = &settings.$field;
                valid.iter().any(|valid| !valid(value)).then(|| shown(value))
            },
        }),*];

        #[cfg(test)]
        const TABLE: &str =
            concat!($("| `", $name, "` | ", $shown, " |", $($doc,)+ " | ", $expected, " |\n"),*);
    };
}

const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
pub(crate) const TIMEOUTS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(1)..=LONGEST_TIMEOUT;

settings! {
    /// Which backend runs the job. `anyshmem info` lists them.
    "SHMEM_BACKEND" ("detected") => backend: Option<String> = None,
    backend, "a backend's name, or auto";

    /// How many threads become PEs on the CPU when no launcher started the program.
    "SHMEM_PES" ("4") => pes: usize = 4,
    count, "a whole number from 1 to 1024", |n| (1..=1024).contains(n);

    /// The most bytes of symmetric memory per PE. Without it the heap grows while there is free
    /// memory, except on rocSHMEM and OpenSHMEM, where it is fixed.
    "SHMEM_SYMMETRIC_SIZE" ("none") => symmetric_size: Option<usize> = None,
    |text| optional(text, bytes), "a size above zero, such as 512M, 512MiB or 1.5g, or none",
    |size| *size != Some(0);

    /// How long any wait for a peer may last, except on a team that has its own timeout.
    "SHMEM_TIMEOUT" ("10 minutes") => timeout: Duration = Duration::from_secs(600),
    duration, "a time from 1ms to a year, such as 30 (seconds), 500ms, 10min, 1h30m or 01:30:00",
    |time| TIMEOUTS.contains(time);

    /// How long a call that has no other room waits for streams to let go of dropped memory or teams.
    "SHMEM_RECLAIM_TIMEOUT" ("30 seconds") => reclaim_timeout: Duration = Duration::from_secs(30),
    duration, "a time from 1ms to a year", |time| TIMEOUTS.contains(time);

    /// How long a wait lasts before the job prints what `anyshmem status` would.
    "SHMEM_STATUS_AFTER" ("1 minute") => status_after: Duration = Duration::from_secs(60),
    duration, "a time from 1ms to a year, or never", |time| TIMEOUTS.contains(time);

    /// Where the job writes its timeline, which Perfetto opens. The checker writes the schedule that fails.
    "SHMEM_TRACE" ("none") => trace: Option<PathBuf> = None,
    |text| optional(text, expand), "a file whose name ends in .json, or none",
    |path| path.as_ref().is_none_or(|path| path.extension().is_some_and(|it| it == "json"));

    /// How many teams can exist at once, beside the built-in ones. Disjoint teams count once. Each after the first 24
    /// takes 0.22 MiB of a GPU's memory.
    "SHMEM_MAX_TEAMS" ("256") => max_teams: usize = 256,
    count, "a whole number from 0 to 1024", |n| *n <= 1024;

    /// Whether a GPU uses its vendor's collectives on the world, node and shared teams.
    "SHMEM_COLLECTIVES" ("auto") => collectives: Collectives = Collectives::Auto,
    collectives, "auto or vendor";

    /// Whether a GPU's collectives cross between hosts by NCCL or RCCL, where that is installed.
    "SHMEM_NCCL" ("on") => nccl: bool = true,
    switch, "on or off";

    /// The algorithm that a GPU uses for every collective that it can run, to compare it with the others.
    "SHMEM_ALGORITHM" ("auto") => algorithm: Option<String> = None,
    |text: &str| optional(text, |name| Some(name.into())), "the name of an algorithm, such as one-shot-push, or auto";

    /// Makes PEs that share a GPU use the fences and algorithms of separate GPUs, to test those on one.
    "SHMEM_ASSUME_SEPARATE_GPUS" ("off") => assume_separate_gpus: bool = false,
    switch, "on or off";

    /// Turned off, anyshmem treats every peer as unmapped, though a GPU's library still maps them.
    "SHMEM_PEER_ACCESS" ("on") => peer_access: bool = true,
    switch, "on or off";

    /// Cuts a job into hosts that do not map each other's memory, to try on one machine what several run.
    "SHMEM_PRETEND_HOSTS" ("1") => pretend_hosts: PretendHosts = PretendHosts::Count(1),
    |text: &str| optional(text, |text| text.parse().ok()).map(|it| it.unwrap_or(1.into())),
    "a number of hosts, or each one's PEs, such as 3+5", PretendHosts::is_valid;

    /// Lets several PEs use one GPU. `anyshmem run` sets it when it must.
    "SHMEM_SHARE_GPU" ("off") => share_gpu: bool = false,
    switch, "on or off";

    /// The most multiprocessors that one of our kernels occupies. By default that is 64 in a job on
    /// several GPUs, and otherwise all.
    "SHMEM_MAX_SMS" ("auto") => max_sms: Option<usize> = None,
    |text| optional(text, count).map(|most| most.or(Some(usize::MAX))),
    "a whole number above zero, or all", |n| *n != Some(0);

    /// Where compiled kernels are kept. It can be deleted at any time, and is not used if others
    /// can write to it.
    "SHMEM_CACHE_DIR" ("`$XDG_CACHE_HOME/anyshmem`, or `~/.cache/anyshmem`")
        => cache_dir: Option<PathBuf> = None,
    cache_dir, "a folder, in which `~` and variables that are set are expanded, or none";

    /// The one schedule that the checker runs, to replay a report.
    "SHMEM_SEED" ("none") => seed: Option<u64> = None,
    |text| optional(text, number), "a whole number, or none";

    /// How many schedules `mock::run` tries.
    "SHMEM_SEEDS" ("32") => seeds: usize = 32,
    count, "a whole number above zero", |n| *n > 0;
}

impl Variable {
    fn refuse(&self, value: String) -> Error {
        Error::Setting { name: self.name, value, expected: self.expected.into() }
    }
}

impl Settings {
    /// The defaults, changed by whichever `SHMEM_*` variables are set and not blank.
    ///
    /// # Errors
    /// [`Error::Setting`] names a variable that cannot be read, and what it accepts.
    pub fn from_env() -> Result<Self> {
        let mut settings = Self::default();
        for variable in VARIABLES {
            if let Some(value) = std::env::var_os(variable.name) {
                let text =
                    value.to_str().ok_or_else(|| variable.refuse(value.display().to_string()))?;
                settings.read(variable, text)?;
            }
        }
        Ok(settings)
    }

    fn read(&mut self, variable: &Variable, text: &str) -> Result<()> {
        if is_default(text) {
            return Ok(());
        }
        match (variable.read)(self, unquoted(text)) {
            Some(()) if (variable.excess)(self).is_none() => Ok(()),
            _ => Err(variable.refuse(text.into())),
        }
    }

    /// Checks fields that were set in code.
    ///
    /// # Errors
    /// [`Error::Setting`] names a field that is out of range, by its variable.
    pub fn validate(&self) -> Result<()> {
        VARIABLES.iter().try_for_each(|variable| match (variable.excess)(self) {
            Some(value) => Err(variable.refuse(value)),
            None => Ok(()),
        })
    }

    /// The settings that must be equal on all PEs, as numbers, each with a way to show one.
    pub(crate) fn shared(&self) -> [(&'static str, u64, Show); 7] {
        let size: Show = |bytes| if bytes == 0 { "unset".into() } else { bytes.to_string() };
        let route: Show = |is_vendor| if is_vendor == 0 { "auto" } else { "vendor" }.into();
        let switch: Show = |is_on| if is_on == 0 { "off" } else { "on" }.into();
        let time: Show = |nanoseconds| format!("{:?}", Duration::from_nanos(nanoseconds));
        // A list of sizes is told by a digest.
        let hosts = match &self.pretend_hosts {
            &PretendHosts::Count(hosts) => hosts as u64,
            PretendHosts::Sizes(sizes) => {
                sizes
                    .iter()
                    .fold(0, |sum: u64, &size| sum.wrapping_mul(1031).wrapping_add(size as u64))
                    | 1 << 63
            }
        };
        let list: Show = |hosts| {
            if hosts >> 63 == 0 { hosts.to_string() } else { format!("list {:x}", hosts << 1) }
        };
        [
            (hosts::NAME, hosts, list),
            ("SHMEM_SYMMETRIC_SIZE", self.symmetric_size.unwrap_or(0) as u64, size),
            ("SHMEM_MAX_TEAMS", self.max_teams as u64, |teams| teams.to_string()),
            ("SHMEM_RECLAIM_TIMEOUT", self.reclaim_timeout.as_nanos() as u64, time),
            ("SHMEM_COLLECTIVES", u64::from(self.collectives == Collectives::Vendor), route),
            ("SHMEM_NCCL", u64::from(self.nccl), switch),
            ("SHMEM_PEER_ACCESS", u64::from(self.peer_access), switch),
        ]
    }
}

type Show = fn(u64) -> String;

/// A field's value, without the `Some` that its variable does not have.
fn shown(value: &impl std::fmt::Debug) -> String {
    format!("{value:?}").trim_start_matches("Some(").trim_end_matches(')').into()
}

fn backend(text: &str) -> Option<Option<String>> {
    Some(Some(text.to_lowercase()).filter(|name| name != "detected"))
}

/// Whether `text` asks for no limit, seed or folder.
fn is_nothing(text: &str) -> bool {
    let words = "none null off unset all max unlimited inf infinite infinity never";
    words.split(' ').any(|word| text.eq_ignore_ascii_case(word))
}

fn optional<T>(text: &str, read: fn(&str) -> Option<T>) -> Option<Option<T>> {
    if is_nothing(text) { Some(None) } else { read(text).map(Some) }
}

fn cache_dir(text: &str) -> Option<Option<PathBuf>> {
    let keeps_nothing = is_nothing(text) || switch(text) == Some(false);
    if keeps_nothing { Some("/dev/null".into()) } else { expand(text) }.map(Some)
}

/// Reads a whole number as programs write one: `1000`, `1_000`, `1000.0` or `0x3e8`.
pub fn number(text: &str) -> Option<u64> {
    let text = text.replace('_', "").to_lowercase();
    match text.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.strip_suffix(".0").unwrap_or(&text).parse().ok(),
    }
}

fn count(text: &str) -> Option<usize> {
    number(text)?.try_into().ok()
}

fn switch(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "on" | "1" | "true" | "yes" | "y" | "enable" | "enabled" => Some(true),
        "off" | "0" | "false" | "no" | "n" | "disable" | "disabled" => Some(false),
        _ => None,
    }
}

fn collectives(text: &str) -> Option<Collectives> {
    text.eq_ignore_ascii_case("vendor").then_some(Collectives::Vendor)
}

/// Splits `1.5 h 20 Min` into 1.5 and `h`, and 20 and `min`.
fn quantities(text: &str) -> Option<Vec<(f64, String)>> {
    let text = text.replace('_', "").to_lowercase();
    let (mut rest, mut parts) = (text.as_str(), Vec::new());
    while !rest.is_empty() {
        let digits = rest.find(|c: char| !c.is_ascii_digit() && !".e+".contains(c));
        let (number, after) = rest.split_at(digits.unwrap_or(rest.len()));
        let unit;
        (unit, rest) =
            after.split_at(after.find(|c: char| c.is_ascii_digit()).unwrap_or(after.len()));
        parts.push((number.parse().ok()?, unit.trim().into()));
    }
    Some(parts)
}

/// Reads a size such as `512M`. Every unit is a power of 1024, as in OpenSHMEM.
pub fn bytes(text: &str) -> Option<usize> {
    let [(number, unit)] = &quantities(text)?[..] else { return None };
    let shift = match unit.as_str() {
        "" | "b" | "byte" | "bytes" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return None,
    };
    let bytes = (number * (1_u64 << shift) as f64).ceil();
    (bytes < isize::MAX as f64).then_some(bytes as usize)
}

fn duration(text: &str) -> Option<Duration> {
    if is_nothing(text) {
        return Some(LONGEST_TIMEOUT);
    }
    // With one colon, it could be hours and minutes or minutes and seconds.
    if let [hours, minutes, seconds] = text.split(':').collect::<Vec<_>>()[..] {
        return duration(&format!("{hours}h{minutes}m{seconds}s"));
    }
    let parts = quantities(text)?;
    let seconds_in = |unit: &str| match unit {
        "" if parts.len() == 1 => Some(1.0),
        "ms" | "msec" | "millisecond" | "milliseconds" => Some(1e-3),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(1.0),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60.0),
        "h" | "hr" | "hrs" | "hour" | "hours" => Some(3600.0),
        "d" | "day" | "days" => Some(86_400.0),
        _ => None,
    };
    let seconds = parts.iter().map(|(number, unit)| Some(number * seconds_in(unit)?));
    Duration::try_from_secs_f64(seconds.sum::<Option<_>>()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, text: &str) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.read(VARIABLES.iter().find(|variable| variable.name == name).unwrap(), text)?;
        Ok(settings)
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        for text in ["NVSHMEM", " nvshmem ", "\"nvshmem\"\r"] {
            assert_eq!(read("SHMEM_BACKEND", text).unwrap().backend.unwrap(), "nvshmem");
        }
        for (text, bytes) in [
            ("512M", 512 << 20),
            ("512MiB", 512 << 20),
            ("1.5g", 3 << 29),
            ("2 KB", 2048),
            ("77", 77),
            ("2e9", 2_000_000_000),
            ("1_000_000 bytes", 1_000_000),
        ] {
            assert_eq!(read("SHMEM_SYMMETRIC_SIZE", text).unwrap().symmetric_size, Some(bytes));
        }
        for (text, millis) in [
            ("30", 30_000),
            ("500ms", 500),
            ("1.5 min", 90_000),
            ("1h 30m", 5_400_000),
            ("01:30:00", 5_400_000),
            ("1d", 86_400_000),
            ("inf", LONGEST_TIMEOUT.as_millis()),
        ] {
            assert_eq!(read("SHMEM_TIMEOUT", text).unwrap().timeout.as_millis(), millis);
        }
        assert!(!read("SHMEM_PEER_ACCESS", "OFF").unwrap().peer_access);
        assert_eq!(read("SHMEM_PES", " ").unwrap(), Settings::default());
        assert_eq!(read("SHMEM_BACKEND", "Auto").unwrap(), Settings::default());
    }

    #[test]
    fn each_default_can_be_typed_as_the_manual_shows_it() {
        for (variable, row) in VARIABLES.iter().zip(TABLE.lines()) {
            let shown = row.split(" | ").nth(1).filter(|shown| !shown.contains('`'));
            for text in ["default", "Auto"].into_iter().chain(shown) {
                assert_eq!(read(variable.name, text), Ok(Settings::default()), "{text}");
            }
        }
        assert_eq!(read("SHMEM_SEED", "None"), Ok(Settings::default()));
        assert_eq!(read("SHMEM_SEED", "0xFF").unwrap().seed, Some(255));
    }

    #[test]
    fn a_folder_is_expanded_as_a_shell_would_have() {
        let (home, name) = (std::env::home_dir().unwrap(), env!("CARGO_PKG_NAME"));
        for (text, folder) in [
            ("~", home.clone()),
            ("'~/kc'", home.join("kc")),
            ("/a/$CARGO_PKG_NAME/b-${CARGO_PKG_NAME}2", format!("/a/{name}/b-{name}2").into()),
            ("/Old~/c$/kc", "/Old~/c$/kc".into()),
            ("none", "/dev/null".into()),
        ] {
            assert_eq!(read("SHMEM_CACHE_DIR", text).unwrap().cache_dir, Some(folder));
        }
    }

    #[test]
    fn unreadable_values_are_refused_by_name() {
        let sizes = ["-1M", "0", "1,5g", "lots", "5X", "1e99", "99999999999t", "1.2.3"];
        let sizes = sizes.map(|text| ("SHMEM_SYMMETRIC_SIZE", text));
        let others = [
            ("SHMEM_PES", "0"),
            ("SHMEM_PES", "1025"),
            ("SHMEM_TIMEOUT", "0"),
            ("SHMEM_TIMEOUT", "99999999999999999999999h"),
            ("SHMEM_COLLECTIVES", "nccl"),
            ("SHMEM_PEER_ACCESS", "maybe"),
            ("SHMEM_TIMEOUT", "10:00"),
            ("SHMEM_TIMEOUT", "1h30"),
            ("SHMEM_TIMEOUT", "1 000"),
            ("SHMEM_SEEDS", "1.000"),
            ("SHMEM_MAX_SMS", "50%"),
            ("SHMEM_CACHE_DIR", "$SHMEM_NEVER_SET/kc"),
            ("SHMEM_CACHE_DIR", "~somebody/kc"),
        ];
        for (name, text) in sizes.into_iter().chain(others) {
            let message = read(name, text).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name}={text:?}")), "{message}");
        }
    }

    #[test]
    fn the_manual_has_this_table() {
        let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
        let page = std::fs::read_to_string(page).unwrap();
        assert!(page.contains(&format!("---|\n{TABLE}\n")), "docs/settings.md needs:\n{TABLE}");
    }

    #[test]
    fn fields_set_in_code_are_checked_too() {
        let settings = Settings { pes: 0, ..Settings::default() };
        assert!(matches!(settings.validate(), Err(Error::Setting { name: "SHMEM_PES", .. })));
        assert_eq!(Settings::default().validate(), Ok(()));
    }
}
