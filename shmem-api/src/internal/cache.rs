//! Compiled kernels on disk. The cache is disposable: any trouble with it only costs a compilation.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Poller, digest};
use crate::settings::variables::{expanded, path_in};
use crate::{Result, Settings};

/// How long to wait for another process that is compiling the same source.
const PATIENCE: Duration = Duration::from_secs(120);

/// This user's folder of compiled kernels.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: Option<PathBuf>,
}

impl Cache {
    /// The cache in `SHMEM_CACHE_DIR`, or else in the user's cache folder.
    pub fn new(settings: &Settings) -> Self {
        let users = || path_in("XDG_CACHE_HOME").or_else(|| Some(path_in("HOME")?.join(".cache")));
        let chosen = settings.cache_dir.as_deref().map(expanded);
        let folder = chosen.or_else(|| Some(users()?.join("anyshmem")));
        Self { folder: folder.map(|folder| folder.join("kernels")) }
    }

    /// Gives what `make` once gave for this key, which is all that its result depends on. `name` only
    /// labels the entry.
    ///
    /// # Errors
    /// Those of `make`, which are not kept.
    pub fn get_or_make(
        &self,
        name: &str,
        key: &[&str],
        mut make: impl FnMut() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        self.get_or_make_within(PATIENCE, name, key, &mut make).unwrap_or_else(make)
    }

    /// The same, but `None` if someone else is still making the entry after `patience`.
    pub fn get_or_make_within(
        &self,
        patience: Duration,
        name: &str,
        key: &[&str],
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Option<Result<Vec<u8>>> {
        let Some(folder) = self.folder.as_ref().filter(|folder| is_private(folder)) else {
            return Some(make());
        };
        let key = format!("{}\0{}\0", key.len(), key.join("\0"));
        let label = name.chars().take(40).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
        let path = folder.join(format!("{}-{:016x}", label.collect::<String>(), digest(&key)));
        if let Some(image) = read(&path, &key) {
            return Some(Ok(image));
        }
        // All the PEs of a host miss at once, and one compilation serves them all.
        let lock = File::create(path.with_extension("lock"));
        if lock.as_ref().is_ok_and(|lock| !takes(lock, patience)) {
            return None;
        }
        let make = || make().inspect(|image| drop(write(&path, &key, image)));
        Some(read(&path, &key).map_or_else(make, Ok))
    }
}

/// A kernel's source can include the user's own files, whose changes no key would show.
pub fn includes_other_files(source: &str, options: &[&str], ours: &[&str]) -> bool {
    // A comment or a byte-order mark may come first, and a false alarm only costs a compilation.
    let is_foreign = |directive: &str| {
        let file = directive.trim_start().strip_prefix("include").map(str::trim_start);
        file.is_some_and(|file| {
            let name = file.strip_prefix(['<', '"']).and_then(|rest| rest.split(['>', '"']).next());
            name.is_none_or(|name| !ours.contains(&name))
        })
    };
    source.split('#').skip(1).any(is_foreign)
        || options.iter().any(|option| option.contains("-include"))
}

/// Entries are code that we run, so nobody else may be able to write them.
fn is_private(folder: &Path) -> bool {
    let _ = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    // A new pipe belongs to this process's user.
    let user = std::io::pipe()
        .and_then(|(end, _)| File::from(std::os::fd::OwnedFd::from(end)).metadata())
        .map(|pipe| pipe.uid());
    fs::metadata(folder)
        .is_ok_and(|found| user.is_ok_and(|user| user == found.uid()) && found.mode() & 0o022 == 0)
}

/// A file system without locks lets everyone in.
fn takes(lock: &File, patience: Duration) -> bool {
    let attempt = || Ok((!matches!(lock.try_lock(), Err(TryLockError::WouldBlock))).then_some(()));
    matches!(Poller::without_spinning().until(patience, || Ok(()), attempt), Ok(Some(())))
}

/// An entry is the whole key, a checksum of the image, and the image.
fn read(path: &Path, key: &str) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (checksum, image) = entry.strip_prefix(key.as_bytes())?.split_first_chunk()?;
    (u64::from_le_bytes(*checksum) == digest(image)).then(|| image.to_vec())
}

/// Writers that could not take turns may mix their drafts, which the checksum then shows.
fn write(path: &Path, key: &str, image: &[u8]) -> std::io::Result<()> {
    let draft = path.with_extension("draft");
    File::create(&draft)?
        .write_all(&[key.as_bytes(), &digest(image).to_le_bytes(), image].concat())?;
    fs::rename(draft, path)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    /// A compiler whose image is its name and the source, and which counts its runs.
    struct Echo(&'static str, AtomicUsize);

    fn compile(folder: &Path, Echo(target, runs): &Echo, source: &str) -> String {
        let settings = Settings { cache_dir: Some(folder.into()), ..Settings::default() };
        let image = Cache::new(&settings).get_or_make("../k.cu", &[target, source], || {
            runs.fetch_add(1, SeqCst);
            Ok(format!("{target} {source}").into_bytes())
        });
        String::from_utf8(image.unwrap()).unwrap()
    }

    #[test]
    fn only_the_device_header_is_known_not_to_change() {
        let includes_other_files =
            |source, options| includes_other_files(source, options, &["anyshmem.cuh"]);
        assert!(!includes_other_files("#include <anyshmem.cuh>\n// include me\n", &["-DN=1"]));
        assert!(!includes_other_files("\u{feff}#include\"anyshmem.cuh\" // ours\r\n", &[]));
        for source in [
            "#include <anyshmem.cuh>\n # include \"mine.h\"\n",
            "#include \"moe_anyshmem.cuh\"",
            "#include \"util.cuh\" // wraps <anyshmem.cuh>",
            "\u{feff}#include \"mine.h\"",
            "/* first */ #include MINE",
        ] {
            assert!(includes_other_files(source, &[]), "{source}");
        }
        assert!(includes_other_files("", &["--pre-include=mine.h"]));
    }

    #[test]
    fn racing_pes_compile_once_and_other_sources_and_targets_do_not_mix() {
        let (folder, hopper) = (tempfile::tempdir().unwrap(), Echo("sm_90", 0.into()));
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert_eq!(compile(folder.path(), &hopper, "a"), "sm_90 a"));
            }
        });
        assert_eq!(hopper.1.load(SeqCst), 1);
        assert_eq!(compile(folder.path(), &hopper, "b"), "sm_90 b");
        assert_eq!(compile(folder.path(), &Echo("sm_80", 0.into()), "a"), "sm_80 a");
    }

    #[test]
    fn an_entry_that_is_being_made_can_be_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let cache =
            Cache::new(&Settings { cache_dir: Some(folder.path().into()), ..Settings::default() });
        let at_once = || cache.get_or_make_within(Duration::ZERO, "k", &["a"], || Ok(vec![2]));
        let made = cache.get_or_make("k", &["a"], || Ok(vec![u8::from(at_once().is_none())]));
        assert_eq!((made, at_once()), (Ok(vec![1]), Some(Ok(vec![1]))));
    }

    #[test]
    fn a_damaged_entry_is_replaced() {
        let (folder, compiler) = (tempfile::tempdir().unwrap(), Echo("sm_90", 0.into()));
        compile(folder.path(), &compiler, "a");
        for entry in fs::read_dir(folder.path().join("kernels")).unwrap() {
            let path = entry.unwrap().path();
            let mut bytes = fs::read(&path).unwrap();
            bytes.pop();
            fs::write(path, bytes).unwrap();
        }
        for _ in 0..2 {
            assert_eq!(compile(folder.path(), &compiler, "a"), "sm_90 a");
        }
        assert_eq!(compiler.1.load(SeqCst), 2);
    }

    #[test]
    fn a_folder_that_others_can_write_is_not_trusted() {
        let (folder, compiler) = (tempfile::tempdir().unwrap(), Echo("sm_90", 0.into()));
        compile(folder.path(), &compiler, "a");
        fs::set_permissions(folder.path().join("kernels"), fs::Permissions::from_mode(0o777))
            .unwrap();
        compile(folder.path(), &compiler, "a");
        assert_eq!(compiler.1.load(SeqCst), 2);
    }
}
