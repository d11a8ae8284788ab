//! `anyshmem setup rocshmem`. AMD ships rocSHMEM only as a static archive, which cannot be loaded.

mod fatbin;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow, ensure};
use shmem_backend_rocshmem::setup::{self, Relinked};
use shmem_platform::{Arch, Vendor};

use self::fatbin::kernels_by_target;
use crate::say;

/// Below a prefix of ROCm, the best first: hipcc is being retired.
const COMPILERS: [&str; 3] = ["bin/amdclang++", "lib/llvm/bin/amdclang++", "bin/hipcc"];

/// Which of these rocSHMEM needs depends on how it was built. Those that exist are offered.
const OPTIONAL_LIBRARIES: [&str; 5] =
    ["numa", "rocprofiler-register", "hsakmt", "drm_amdgpu", "drm"];

#[derive(Debug, clap::Subcommand)]
pub enum Backend {
    /// Relink ROCm's librocshmem.a into a shared object that the backend can load
    Rocshmem(Args),
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GPU to link for, such as gfx942 or gfx90a:xnack-; repeat it for several [default: those here]
    #[arg(long = "arch", value_name = "TARGET", value_parser = target)]
    targets: Vec<String>,

    /// The HIP compiler [default: the amdclang++, else hipcc, of the archive's ROCm, of ROCM_PATH, or on PATH]
    #[arg(long, value_name = "PROGRAM", value_parser = crate::arguments::path())]
    compiler: Option<PathBuf>,

    /// More arguments for the compiler, such as -lmpi
    #[arg(last = true, value_name = "ARGUMENT")]
    extra: Vec<OsString>,
}

fn target(text: &str) -> Result<String, String> {
    let text = text.trim().to_lowercase();
    let is_feature = |part: &str| matches!(part, "sramecc+" | "sramecc-" | "xnack+" | "xnack-");
    let is_amds = text.parse().is_ok_and(|arch: Arch| arch.vendor() == Vendor::Amd);
    if is_amds && text.split(':').skip(1).all(is_feature) {
        return Ok(text);
    }
    Err("write an AMD target as `rocminfo` does, such as gfx942 or gfx942:sramecc+:xnack-".into())
}

pub fn main(Backend::Rocshmem(mut args): Backend) -> Result<ExitCode> {
    let relinked = Relinked::find()?;
    if args.targets.is_empty() {
        args.targets = setup::gpu_targets()
            .context("cannot tell which GPU to link for; name it with --arch")?;
    }
    let (archive, folder) = (relinked.archive.display(), &relinked.folder);
    // Jobs may be starting, so the library appears only once it is whole and has been checked.
    let scratch = fs::create_dir_all(folder)
        .and_then(|()| tempfile::tempdir_in(folder))
        .with_context(|| format!("cannot write in {}; set XDG_DATA_HOME", folder.display()))?;
    let linked = scratch.path().join("librocshmem.so");

    let mut command = link_command(&args, &relinked.archive, &linked);
    say(format_args!("relinking {archive} for {}", args.targets.join(" and ")));
    let status = command.status().with_context(|| {
        format!("cannot run {:?}; name a HIP compiler with --compiler", command.get_program())
    })?;
    ensure!(
        status.success(),
        "the link failed ({status}); if a symbol is undefined, add its library after `--`, as in \
         `-- -lmpi`. The command was {command:?}"
    );

    // A target that the archive lacks links without a word, and gives no kernels.
    let found = kernels_by_target(&fs::read(&linked)?).context("cannot read the linked library")?;
    for target in &args.targets {
        ensure!(
            found.iter().any(|(code, kernels)| *kernels > 0 && setup::runs_on(code, target)),
            "{archive} has no kernels for {target}; the xnack suffix must match too. Give --arch a \
             target that it has, or build rocSHMEM for this one"
        );
    }
    // SAFETY: it was linked from rocSHMEM's archive just now.
    let version = unsafe { setup::try_loading(&linked) }
        .map_err(|error| anyhow!("what {archive} gives cannot be used: {error}"))?;

    let library = relinked.library();
    fs::write(Relinked::targets_file(&linked), args.targets.join("\n") + "\n")?;
    fs::rename(&linked, &library)?;
    fs::rename(Relinked::targets_file(&linked), Relinked::targets_file(&library))?;
    say(format_args!("rocSHMEM {version} is at {}; try `anyshmem selftest`", library.display()));
    Ok(ExitCode::SUCCESS)
}

fn link_command(args: &Args, archive: &Path, output: &Path) -> Command {
    let own = archive.ancestors().nth(2).map(Path::to_owned);
    let named = shmem_api::internal::variables::path_in("ROCM_PATH");
    let roots = own.into_iter().chain(named).chain(["/opt/rocm".into()]);
    let prefixes: Vec<_> = roots.flat_map(|root| [root.clone(), root.join("core")]).collect();
    let below = |paths: &[&str]| -> Vec<_> {
        let all = prefixes.iter().flat_map(|prefix| paths.iter().map(|path| prefix.join(path)));
        all.filter(|path| path.exists()).collect()
    };
    let on_path = shmem_platform::internal::search::programs("amdclang++");
    let compiler = args.compiler.clone().into_iter().chain(below(&COMPILERS)).chain(on_path).next();

    let mut command = Command::new(compiler.unwrap_or("hipcc".into()));
    command.args(["-shared", "-fPIC", "-fgpu-rdc", "--hip-link", "--no-offload-compress"]);
    command.args(args.targets.iter().map(|target| format!("--offload-arch={target}")));
    // Without a HIP input nothing defines the handle of the GPU code, and without the whole archive
    // nothing is exported.
    command.args(["-x", "hip", "/dev/null", "-x", "none", "-Wl,--whole-archive"]).arg(archive);
    command.args(["-Wl,--no-whole-archive", "-Wl,-z,defs", "-o"]).arg(output);

    let folders = below(&["lib", "lib64", "lib/rocm_sysdeps/lib"]);
    for folder in &folders {
        command.arg("-L").arg(folder).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(folder);
    }
    command.args(["-lamdhip64", "-lhsa-runtime64", "-ldl", "-lpthread", "-Wl,--as-needed"]);
    let system =
        ["/usr/lib64".into(), format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH).into()];
    for name in OPTIONAL_LIBRARIES {
        let holds = |folder: &PathBuf| {
            ["so", "a"].iter().any(|end| folder.join(format!("lib{name}.{end}")).exists())
        };
        if folders.iter().chain(&system).any(holds) {
            command.arg(format!("-l{name}"));
        }
    }
    command.args(&args.extra);
    command
}
