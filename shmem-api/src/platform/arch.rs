//! GPU vendors, architectures and their generations.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use crate::vocabulary::named_enum;

named_enum! {
    /// Who made a GPU.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
    #[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
    #[non_exhaustive]
    pub enum Vendor {
        /// NVIDIA.
        Nvidia = "NVIDIA",
        /// AMD.
        Amd = "AMD",
    }
}

named_enum! {
    /// A named family of architectures.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[non_exhaustive]
    pub enum Generation {
        /// NVIDIA 8.0 to 8.8, such as the A100.
        Ampere = "Ampere",
        /// NVIDIA 8.9, such as the L40.
        AdaLovelace = "Ada Lovelace",
        /// NVIDIA 9.x, such as the H100.
        Hopper = "Hopper",
        /// NVIDIA 10.x to 12.x, such as the B200.
        Blackwell = "Blackwell",
        /// gfx90a, such as the MI250X.
        Cdna2 = "CDNA2",
        /// gfx940 to gfx942, such as the MI300X.
        Cdna3 = "CDNA3",
        /// gfx950, such as the MI355X.
        Cdna4 = "CDNA4",
    }
}

impl Generation {
    /// Its oldest architecture.
    pub const fn first(self) -> Arch {
        match self {
            Self::Ampere => Arch::nvidia(8, 0),
            Self::AdaLovelace => Arch::nvidia(8, 9),
            Self::Hopper => Arch::nvidia(9, 0),
            Self::Blackwell => Arch::nvidia(10, 0),
            Self::Cdna2 => Arch::amd(9, 0, 0xa),
            Self::Cdna3 => Arch::amd(9, 4, 0),
            Self::Cdna4 => Arch::amd(9, 5, 0),
        }
    }
}

/// A GPU architecture, written as its compilers do: `sm_90` or `gfx942`.
///
/// One vendor's architectures are ordered by version. Those of different vendors are unordered.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(into = "String", try_from = "String"))]
pub struct Arch {
    vendor: Vendor,
    version: (u32, u32, u32),
}

impl Arch {
    /// The architecture with this compute capability.
    pub const fn nvidia(major: u32, minor: u32) -> Self {
        Self { vendor: Vendor::Nvidia, version: (major, minor, 0) }
    }

    /// The architecture with this target version: gfx90a is 9, 0, 10.
    pub const fn amd(major: u32, minor: u32, step: u32) -> Self {
        Self { vendor: Vendor::Amd, version: (major, minor, step) }
    }

    /// Who makes it.
    pub const fn vendor(self) -> Vendor {
        self.vendor
    }

    /// Its major, minor and step numbers. NVIDIA's step is 0.
    pub const fn version(self) -> (u32, u32, u32) {
        self.version
    }

    /// Its generation, if that is one of those named here.
    pub const fn generation(self) -> Option<Generation> {
        Some(match (self.vendor, self.version) {
            (Vendor::Nvidia, (8, 9, _)) => Generation::AdaLovelace,
            (Vendor::Nvidia, (8, ..)) => Generation::Ampere,
            (Vendor::Nvidia, (9, ..)) => Generation::Hopper,
            (Vendor::Nvidia, (10..=12, ..)) => Generation::Blackwell,
            (Vendor::Amd, (9, 0, 0xa)) => Generation::Cdna2,
            (Vendor::Amd, (9, 4, _)) => Generation::Cdna3,
            (Vendor::Amd, (9, 5, _)) => Generation::Cdna4,
            _ => return None,
        })
    }

    /// Its generation's name, or else its vendor's and its own, as in `NVIDIA sm_75`.
    pub fn generation_name(self) -> String {
        self.generation().map_or(format!("{} {self}", self.vendor), |known| known.to_string())
    }

    /// Whether it belongs to `generation`.
    pub fn is(self, generation: Generation) -> bool {
        self.generation() == Some(generation)
    }

    /// Whether it belongs to `generation` or a successor. AMD's graphics architectures, such as
    /// gfx1100, have higher numbers than CDNA but do not succeed it.
    pub fn is_at_least(self, generation: Generation) -> bool {
        self >= generation.first() && (self.vendor == Vendor::Nvidia || self.generation().is_some())
    }
}

impl PartialOrd for Arch {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self.vendor == other.vendor).then(|| self.version.cmp(&other.version))
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor, step) = self.version;
        f.pad(&match self.vendor {
            Vendor::Nvidia => format!("sm_{major}{minor}"),
            Vendor::Amd => format!("gfx{major}{minor:x}{step:x}"),
        })
    }
}

impl fmt::Debug for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A text that names no [`Arch`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a GPU architecture; write it as in sm_90, 9.0 or gfx942")]
pub struct ParseArchError(String);

/// Reads `sm_90`, `sm_90a`, `9.0`, `gfx942` and `gfx942:sramecc+:xnack-`.
impl FromStr for Arch {
    type Err = ParseArchError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(&text.trim().to_lowercase()).ok_or_else(|| ParseArchError(text.into()))
    }
}

fn parse(text: &str) -> Option<Arch> {
    if let Some(target) = text.strip_prefix("gfx") {
        let mut digits = target.split(':').next()?.chars();
        let (step, minor) = (digits.next_back()?.to_digit(16)?, digits.next_back()?.to_digit(16)?);
        return Some(Arch::amd(digits.as_str().parse().ok()?, minor, step));
    }
    let (major, minor) = match text.strip_prefix("sm_") {
        Some(target) => {
            let digits = target.strip_suffix(['a', 'f']).unwrap_or(target);
            digits.split_at_checked(digits.len().checked_sub(1)?)?
        }
        None => text.split_once('.')?,
    };
    Some(Arch::nvidia(major.parse().ok()?, minor.parse().ok().filter(|minor| *minor < 10)?))
}

impl TryFrom<String> for Arch {
    type Error = ParseArchError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Arch> for String {
    fn from(arch: Arch) -> Self {
        arch.to_string()
    }
}
