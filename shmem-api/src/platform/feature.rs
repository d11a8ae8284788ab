//! What a GPU can do.

use super::{Arch, Generation, Vendor};
use crate::vocabulary::named_enum;

named_enum! {
    /// Something that a platform can have. The architecture decides some, and the rest are
    /// found at run time.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
    #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
    #[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
    #[non_exhaustive]
    pub enum Feature {
        /// NVIDIA from 7.0; CDNA3 and CDNA4.
        F16TensorCores = "f16 tensor cores",
        /// NVIDIA from 8.0.
        Int8TensorCores = "int8 tensor cores",
        /// NVIDIA from 8.9; CDNA3 and CDNA4.
        F8TensorCores = "f8 tensor cores",
        /// NVIDIA from 10.0; CDNA4.
        F4TensorCores = "f4 tensor cores",
        /// Asynchronous copies into shared memory. NVIDIA from 8.0; CDNA4.
        AsyncCopy = "async copy",
        /// The tensor memory accelerator. NVIDIA from 9.0.
        Tma = "TMA",
        /// Thread-block clusters. NVIDIA from 9.0.
        Clusters = "clusters",
        /// Streams can be captured and replayed. Found at run time.
        Graphs = "graphs",
        /// Processes can map each other's GPU memory. Found at run time.
        SymmetricMemory = "symmetric memory",
        /// NVLink joins some of the visible GPUs. Found at run time.
        #[cfg_attr(feature = "serde", serde(rename = "nvlink"))]
        NvLink = "NVLink",
        /// NVLink joins every pair of visible GPUs. Found at run time.
        #[cfg_attr(feature = "serde", serde(rename = "full_nvlink"))]
        FullNvLink = "full NVLink",
    }
}

named_enum! {
    /// Which 8-bit E4M3 format a GPU computes in. The same bits mean different numbers in each.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
    #[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
    #[non_exhaustive]
    pub enum Fp8Flavour {
        /// `e4m3fn`.
        Fn = "e4m3fn",
        /// `e4m3fnuz`, which has no negative zero and an exponent bias that is higher by one.
        Fnuz = "e4m3fnuz",
    }
}

impl Fp8Flavour {
    /// The largest value to scale to. `Fnuz` can hold 240, but its working maximum is 224, the value
    /// of the bits that mean 448 in `Fn`.
    pub const fn max(self) -> f32 {
        match self {
            Self::Fn => 448.0,
            Self::Fnuz => 224.0,
        }
    }
}

impl Arch {
    /// Whether the architecture itself gives `feature`. It gives none that is found at run time.
    pub fn has(self, feature: Feature) -> bool {
        use Feature::*;
        match (self.vendor(), feature) {
            (Vendor::Nvidia, F16TensorCores) => self >= Self::nvidia(7, 0),
            (Vendor::Nvidia, Int8TensorCores | AsyncCopy) => self.is_at_least(Generation::Ampere),
            (Vendor::Nvidia, F8TensorCores) => self.is_at_least(Generation::AdaLovelace),
            (Vendor::Nvidia, Tma | Clusters) => self.is_at_least(Generation::Hopper),
            (Vendor::Nvidia, F4TensorCores) => self.is_at_least(Generation::Blackwell),
            (Vendor::Amd, F16TensorCores | F8TensorCores) => self.is_at_least(Generation::Cdna3),
            (Vendor::Amd, F4TensorCores | AsyncCopy) => self.is_at_least(Generation::Cdna4),
            _ => false,
        }
    }

    /// Its E4M3 format.
    pub fn fp8_flavour(self) -> Fp8Flavour {
        if self.is(Generation::Cdna3) { Fp8Flavour::Fnuz } else { Fp8Flavour::Fn }
    }
}
