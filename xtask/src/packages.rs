//! Pinned vendor packages, installed under `target/` on first use.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::output::root;

/// A package's name and version.
#[derive(Clone, Copy)]
pub enum Package {
    /// From pip.
    Wheel(&'static str, &'static str),
    /// From conda-forge.
    Conda(&'static str, &'static str),
    /// From conda-forge, with the packages that it needs.
    CondaWithDependencies(&'static str, &'static str),
}

impl Package {
    /// The path of a file or folder of the package.
    pub fn path(self, inside: &str) -> Result<PathBuf> {
        let (Self::Wheel(name, version)
        | Self::Conda(name, version)
        | Self::CondaWithDependencies(name, version)) = self;
        let kind = if matches!(self, Self::Wheel(..)) { "wheels" } else { "conda" };
        let parent = root().join("target").join(kind);
        let folder = parent.join(format!("{name}-{version}"));
        if !folder.exists() {
            println!("installing {name} {version}");
            fs::create_dir_all(&parent)?;
            // An interrupted installation must not pass for a whole one.
            let scratch = tempfile::tempdir_in(&parent)?;
            let partial = scratch.path().join("package");
            let mut installer = self.installer(name, version);
            installer.arg(&partial);
            let status = installer.status().with_context(|| format!("cannot run {installer:?}"))?;
            ensure!(status.success(), "{installer:?} failed: {status}");
            fs::rename(&partial, &folder)?;
        }
        let path = folder.join(inside);
        ensure!(path.exists(), "{name} {version} has no {inside}");
        Ok(path)
    }

    /// The command that installs the package, lacking only the folder.
    fn installer(self, name: &str, version: &str) -> Command {
        let pip =
            "-m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all:";
        let conda = format!("--quiet --yes -c conda-forge {name}={version} --prefix");
        let (program, arguments) = match self {
            Self::Wheel(..) => ("python3", format!("{pip} {name}=={version} --target")),
            Self::Conda(..) => ("micromamba", format!("create --no-deps {conda}")),
            Self::CondaWithDependencies(..) => ("micromamba", format!("create {conda}")),
        };
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).env("PIP_ROOT_USER_ACTION", "ignore");
        command
    }
}
