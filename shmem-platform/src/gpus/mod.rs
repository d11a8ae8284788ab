//! Detecting GPUs once, and replacing them in a test.

mod amd;
mod cuda;
mod host;
mod nvidia;
mod nvml;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::sync::{Arc, LazyLock};

use host::Host;
use shmem_api::platform::{Platform, Vendor};

static NVIDIA: LazyLock<Arc<Platform>> = LazyLock::new(|| nvidia::detect(&Host::this()).into());
static AMD: LazyLock<Arc<Platform>> = LazyLock::new(|| amd::detect(&Host::this()).into());

thread_local! {
    static REPLACEMENT: RefCell<Option<Arc<Platform>>> = const { RefCell::new(None) };
}

/// The visible GPUs: NVIDIA's if there are any, and otherwise AMD's. No GPU is a result, not an
/// error, and what could not be read is listed in [`Platform::problems`].
///
/// The first call looks, and later calls share its result. Where there is an NVIDIA GPU it
/// initialises the CUDA driver, which then ignores changes to `CUDA_VISIBLE_DEVICES` and does not
/// survive a `fork`. It creates no context.
pub fn detect() -> Arc<Platform> {
    let nvidia = detect_vendor(Vendor::Nvidia);
    if !nvidia.gpus.is_empty() {
        return nvidia;
    }
    let amd = detect_vendor(Vendor::Amd);
    if amd.gpus.is_empty() && !nvidia.problems.is_empty() { nvidia } else { amd }
}

/// Like [`detect`], for one vendor, whatever else the host has.
pub fn detect_vendor(vendor: Vendor) -> Arc<Platform> {
    match (REPLACEMENT.with_borrow(Clone::clone), vendor) {
        (Some(platform), _) if platform.vendor().is_none_or(|own| own == vendor) => platform,
        (None, Vendor::Nvidia) => NVIDIA.clone(),
        (None, Vendor::Amd) => AMD.clone(),
        _ => Arc::default(),
    }
}

/// Like [`detect_vendor`], but for a launcher: it leaves CUDA untouched unless NVML fails, and is
/// not cached. NVIDIA GPUs then come in PCI order, with no multiprocessor figures or driver features.
pub fn detect_topology(vendor: Vendor) -> Arc<Platform> {
    if vendor == Vendor::Nvidia && REPLACEMENT.with_borrow(Option::is_none) {
        return nvidia::detect_topology(&Host::this()).into();
    }
    detect_vendor(vendor)
}

/// The vendors that have a visible GPU here. It loads no driver and creates no context.
pub fn gpus_present() -> Vec<Vendor> {
    match REPLACEMENT.with_borrow(Clone::clone) {
        Some(platform) => platform.vendor().into_iter().collect(),
        None => vendors_on(&Host::this()),
    }
}

fn vendors_on(host: &Host) -> Vec<Vendor> {
    let nvidia = nvidia::is_present(host).then_some(Vendor::Nvidia);
    let amd = (!amd::detect(host).gpus.is_empty()).then_some(Vendor::Amd);
    nvidia.into_iter().chain(amd).collect()
}

/// Runs `body` with every detection in this crate giving `platform`.
///
/// It affects the calling thread alone, so tests that run at once do not disturb each other. Threads
/// that `body` starts see the real machine.
pub fn with_platform<T>(platform: Platform, body: impl FnOnce() -> T) -> T {
    struct Restore(Option<Arc<Platform>>);

    impl Drop for Restore {
        fn drop(&mut self) {
            REPLACEMENT.set(self.0.take());
        }
    }

    let _restore = Restore(REPLACEMENT.replace(Some(platform.into())));
    body()
}

/// How many of the pairs among some GPUs have a fast link.
#[derive(Clone, Copy, PartialEq)]
enum Linked {
    None,
    Some,
    All,
}

impl Linked {
    fn among<T>(gpus: &[T], is_linked: impl Fn(&T, &T) -> bool) -> Self {
        let pairs =
            gpus.iter().enumerate().flat_map(|(i, a)| gpus[..i].iter().map(move |b| (a, b)));
        let links: Vec<_> = pairs.map(|(a, b)| is_linked(a, b)).collect();
        match (links.contains(&true), links.contains(&false)) {
            (_, false) => Self::All,
            (true, true) => Self::Some,
            (false, true) => Self::None,
        }
    }
}
