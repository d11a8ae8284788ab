//! Choosing a backend. It never falls back to the mock in silence.

use std::cmp::Reverse;
use std::fmt;

use shmem_api::backend::{Provider, registered};
use shmem_api::internal::Wrapped;
use shmem_api::platform::Requirement;
use shmem_api::{Error, Result, Settings};
use shmem_platform::{Launch, detect_vendor, gpus_present};

use crate::AnyShmem;
use crate::dispatch::Backend;

// It registers itself, as an outside backend does.
#[cfg(feature = "openshmem")]
use shmem_backend_openshmem as _;

pub(crate) type Candidate = Box<dyn Provider<Backend = AnyShmem>>;

/// Our backends. The feature of the same name builds each in.
pub(crate) const OURS: &[&str] = &["nvshmem", "rocshmem", "mock", "openshmem"];

/// Every backend in this program, the most preferred first.
pub(crate) fn candidates() -> Vec<Candidate> {
    fn wrap<P: Provider<Backend: Into<Backend>> + ?Sized>(provider: &'static P) -> Candidate {
        Box::new(Wrapped { provider, wrap: AnyShmem::new })
    }
    // The built-ins are listed, not registered, so that the linker cannot drop them.
    let built_in: [Candidate; _] = [
        #[cfg(feature = "mock")]
        wrap(&shmem_backend_mock::Mock),
        #[cfg(feature = "mock")]
        wrap(&shmem_backend_mock::Check),
        #[cfg(feature = "nvshmem")]
        wrap(&shmem_backend_nvshmem::Nvshmem),
        #[cfg(feature = "rocshmem")]
        wrap(&shmem_backend_rocshmem::Rocshmem),
    ];
    let mut all: Vec<_> = built_in.into_iter().chain(registered().map(wrap)).collect();
    all.sort_by_key(|candidate| (Reverse(candidate.priority()), candidate.name()));
    all
}

/// The backend that a job would use, from [`select`].
pub struct Selection {
    pub(crate) provider: Candidate,
    found: String,
    /// Why a GPU that is here goes unused.
    pub(crate) warning: Option<String>,
}

impl Selection {
    /// The backend's name.
    pub fn name(&self) -> &'static str {
        self.provider.name()
    }
}

/// The backend's name, and what its probe found.
impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.found)
    }
}

impl fmt::Debug for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Chooses the backend that [`run_with`](crate::run_with) would start, without starting it: the one
/// that the settings name, or else the usable one with the highest priority. A backend is usable only
/// if its GPUs meet both its own requirement and [`Settings::requirement`].
///
/// # Errors
/// - [`Error::UnknownBackend`] or [`Error::Unavailable`] if the named backend cannot be used.
/// - A probe's error, if a GPU and its library are here but do not work.
/// - [`Error::Launch`], with what was tried, if no backend is usable, or if a launcher started this
///   process on a host with a GPU that no backend can use.
pub fn select(settings: &Settings) -> Result<Selection> {
    select_for(settings, Launch::detect()?.as_ref())
}

pub(crate) fn select_for(settings: &Settings, launch: Option<&Launch>) -> Result<Selection> {
    settings.validate()?;
    match named_in(settings) {
        Some(name) => {
            let provider = by_name(name)?;
            Ok(Selection { found: examine(&provider, settings)?, provider, warning: None })
        }
        None => detect(candidates(), settings, launch.map(Launch::launcher)),
    }
}

/// The backend that `settings` name. As in the variable, a blank or `auto` names none.
pub(crate) fn named_in(settings: &Settings) -> Option<&str> {
    let name = settings.backend.as_deref()?.trim();
    (!name.is_empty() && !name.eq_ignore_ascii_case("auto")).then_some(name)
}

pub(crate) fn by_name(name: &str) -> Result<Candidate> {
    named_among(candidates(), name)
}

fn named_among(mut all: Vec<Candidate>, name: &str) -> Result<Candidate> {
    let name = name.trim().to_lowercase();
    if let Some(index) = all.iter().position(|candidate| candidate.name() == name) {
        return Ok(all.swap_remove(index));
    }
    let mut features = OURS.iter().map(|&ours| (ours, ours)).chain([("check", "mock")]);
    Err(match features.find(|&(backend, _)| backend == name) {
        Some((backend, feature)) => Error::Unavailable {
            backend,
            reason: format!(
                "it is not built into this program; turn on anyshmem's `{feature}` feature"
            ),
        },
        None => Error::UnknownBackend {
            name,
            known: all.iter().map(|candidate| candidate.name()).collect(),
        },
    })
}

fn detect(
    candidates: Vec<Candidate>,
    settings: &Settings,
    launcher: Option<&str>,
) -> Result<Selection> {
    let mut tried = Vec::new();
    for provider in candidates.into_iter().filter(|candidate| candidate.priority().is_some()) {
        let found = match examine(&provider, settings) {
            Err(Error::Unavailable { reason, .. }) => {
                tried.push((provider, reason));
                continue;
            }
            other => other?,
        };
        let serves_a_gpu_here = |other: &Candidate| {
            other.requirement().vendors().iter().any(|vendor| gpus_present().contains(vendor))
        };
        let unused = tried
            .iter()
            .find(|(other, _)| provider.name() == "mock" && serves_a_gpu_here(other))
            .map(|(other, reason)| (other.name(), reason));
        let warning = match (unused, launcher) {
            (None, _) => None,
            (Some((backend, reason)), None) => Some(format!(
                "running on the CPU, because {backend} is not usable: {}; SHMEM_BACKEND={backend} says more, and \
                 SHMEM_BACKEND=mock silences this",
                reason.lines().next().unwrap_or_default().trim_end_matches([':', '.'])
            )),
            (Some((backend, reason)), Some(launcher)) => {
                return Err(Error::Launch {
                    reason: format!(
                        "{launcher} started it on a host with a GPU, but {backend} is not usable: {reason}\n\
                         To run on the CPU instead, set SHMEM_BACKEND=mock"
                    ),
                });
            }
        };
        return Ok(Selection { provider, found, warning });
    }
    let fix = match tried.iter().any(|(provider, _)| provider.name() == "mock") {
        true => "",
        false => "; anyshmem's `mock` feature adds one that needs no GPU",
    };
    let tried: String =
        tried.iter().map(|(provider, reason)| format!("\n{}: {reason}", provider.name())).collect();
    Err(Error::Launch { reason: format!("no backend is usable{fix}{tried}") })
}

/// Probes a backend, and checks both requirements.
pub(crate) fn examine(provider: &Candidate, settings: &Settings) -> Result<String> {
    let found = provider.probe(settings)?;
    check_requirements(provider, settings).map(|()| found)
}

/// Holds the GPUs that a backend would use against its requirement and the program's.
pub(crate) fn check_requirements(provider: &Candidate, settings: &Settings) -> Result<()> {
    let own = provider.requirement();
    let mut platforms = own.vendors().iter().map(|&vendor| detect_vendor(vendor));
    let platform = platforms.find(|platform| !platform.gpus.is_empty()).unwrap_or_default();
    let shortfalls = |requirement: &Requirement| {
        let missing: Vec<_> =
            requirement.missing(&platform).iter().map(|s| s.to_string()).collect();
        (!missing.is_empty()).then(|| missing.join("; "))
    };
    // A sandbox can hide from detection a GPU that the driver has, so absence is the probe's to judge.
    let reason = match shortfalls(&own).filter(|_| !platform.gpus.is_empty()) {
        Some(missing) => missing,
        None => match shortfalls(&settings.requirement) {
            None => return Ok(()),
            Some(missing) if own.vendors().is_empty() => {
                format!("it uses no GPU, so the program's requirement is not met: {missing}")
            }
            Some(missing) => format!("the program's requirement is not met: {missing}"),
        },
    };
    Err(Error::Unavailable { backend: provider.name(), reason })
}

#[cfg(test)]
mod tests;
