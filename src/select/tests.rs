use shmem_api::platform::{Arch, Feature, Gpu, Interconnect, Platform, Requirement};
use shmem_platform::with_platform;

use super::*;

/// A provider that can only be probed, and its oldest architecture.
struct Probed(&'static str, Option<Arch>, Result<String>);

impl Provider for Probed {
    type Backend = AnyShmem;

    fn name(&self) -> &'static str {
        self.0
    }

    fn priority(&self) -> Option<i32> {
        Some(0)
    }

    fn requirement(&self) -> Requirement {
        self.1.into_iter().fold(Requirement::new(), Requirement::at_least)
    }

    fn probe(&self, _: &Settings) -> Result<String> {
        self.2.clone()
    }

    fn start(&self, _: &Settings) -> Result<Vec<AnyShmem>> {
        Err(Error::other("selection must not start a backend"))
    }
}

const H100: Arch = Arch::nvidia(9, 0);
const MI300X: Arch = Arch::amd(9, 4, 2);
const GPU_BACKENDS: [(&str, Arch, Arch); 2] =
    [("nvshmem", Arch::nvidia(7, 0), H100), ("rocshmem", Arch::amd(9, 0, 0xa), MI300X)];

/// Selects on a host with this GPU, whose own backend's probe gives `probed`.
fn choose(
    gpu: Option<Arch>,
    probed: Result<String>,
    launcher: Option<&str>,
    requirement: Requirement,
) -> Result<Selection> {
    let gpu_backend = |(name, least, _): (_, Arch, _)| {
        let is_for_it = gpu.is_some_and(|gpu| gpu.vendor() == least.vendor());
        Probed(name, Some(least), if is_for_it { probed.clone() } else { absent() })
    };
    let all = GPU_BACKENDS.map(gpu_backend).into_iter().chain([Probed("mock", None, usable())]);
    let candidates = all.map(|provider| Box::new(provider) as Candidate).collect();
    let mut settings = Settings::default();
    settings.requirement = requirement;
    let gpus = gpu.into_iter().map(|arch| Gpu::new("a GPU", arch, 1 << 30)).collect();
    with_platform(Platform::new(gpus, Interconnect::SingleGpu), || {
        detect(candidates, &settings, launcher)
    })
}

fn usable() -> Result<String> {
    Ok("3.5.0".into())
}

fn absent() -> Result<String> {
    Err(Error::Unavailable { backend: "any", reason: "no library in:\n  /usr/lib".into() })
}

#[test]
fn a_usable_gpu_backend_wins() {
    for (name, _, gpu) in GPU_BACKENDS {
        let selection = choose(Some(gpu), usable(), None, Requirement::new()).unwrap();
        assert_eq!(selection.to_string(), format!("{name} (3.5.0)"));
    }
}

#[test]
fn with_no_gpu_the_mock_needs_no_warning() {
    let selection = choose(None, absent(), Some("mpirun"), Requirement::new()).unwrap();
    assert_eq!((selection.name(), selection.warning), ("mock", None));
}

#[test]
fn a_laptops_gpu_without_the_library_gets_the_mock_and_one_line() {
    for (name, _, gpu) in GPU_BACKENDS {
        let selection = choose(Some(gpu), absent(), None, Requirement::new()).unwrap();
        assert_eq!(selection.name(), "mock");
        let warning = selection.warning.unwrap();
        assert!(warning.contains(&format!("{name} is not usable: no library")), "{warning}");
        assert!(!warning.contains('\n'), "{warning}");
    }
}

#[test]
fn a_launched_job_does_not_leave_its_gpu_unused() {
    for (name, _, gpu) in GPU_BACKENDS {
        let error = choose(Some(gpu), absent(), Some("srun"), Requirement::new()).unwrap_err();
        let message = error.to_string();
        assert!(["srun", name, "/usr/lib"].iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn a_broken_library_ends_detection() {
    let broken = Error::Vendor { call: "dlopen", message: "bad ELF".into() };
    for (.., gpu) in GPU_BACKENDS {
        let error = choose(Some(gpu), Err(broken.clone()), None, Requirement::new()).unwrap_err();
        assert_eq!(error, broken);
    }
}

#[test]
fn a_gpu_that_is_too_old_for_its_backend_is_named() {
    let selection = choose(Some(Arch::nvidia(6, 1)), usable(), None, Requirement::new()).unwrap();
    assert_eq!(selection.name(), "mock");
    let warning = selection.warning.unwrap();
    assert!(warning.contains("sm_70 or later, but a GPU here is sm_61"), "{warning}");
}

#[test]
fn a_programs_requirement_is_met_or_each_shortfall_is_named() {
    let f8 = Requirement::new().feature(Feature::F8TensorCores);
    assert_eq!(choose(Some(MI300X), usable(), None, f8.clone()).unwrap().name(), "rocshmem");

    let blackwell = f8.at_least(Arch::nvidia(10, 0)).feature(Feature::F4TensorCores);
    let message = choose(Some(H100), usable(), None, blackwell).unwrap_err().to_string();
    for part in ["sm_100 or later, but a GPU here is sm_90", "f4 tensor", "mock: it uses no GPU"] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn a_gpu_that_the_backend_would_not_use_meets_no_requirement() {
    let hopper = Requirement::new().at_least(H100);
    let message = choose(Some(H100), absent(), None, hopper).unwrap_err().to_string();
    assert!(message.contains("no backend is usable\n"), "{message}");
}

#[test]
fn a_backend_that_is_not_built_in_names_its_feature() {
    let mock_alone = vec![Box::new(Probed("mock", None, usable())) as Candidate];
    let Err(error) = named_among(mock_alone, " NVSHMEM ") else { panic!("it fell back") };
    assert!(error.to_string().contains("turn on anyshmem's `nvshmem` feature"), "{error}");
}

#[test]
fn the_checker_comes_with_the_mocks_feature() {
    let Err(error) = named_among(Vec::new(), "check") else { panic!("it fell back") };
    assert!(error.to_string().contains("turn on anyshmem's `mock` feature"), "{error}");
}

#[test]
fn auto_in_the_field_detects_as_it_does_in_the_variable() {
    let outcome = |name: Option<&str>| {
        let mut settings = Settings::default();
        settings.backend = name.map(String::from);
        select_for(&settings, None).map(|selection| selection.name())
    };
    assert_eq!([outcome(Some(" Auto")), outcome(Some(""))], [outcome(None), outcome(None)]);
}
