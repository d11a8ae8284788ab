//! Finding and loading a vendor's shared library.

use std::cmp::Reverse;
use std::ffi::{OsStr, c_int, c_void};
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, fmt, fs, thread};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use shmem_api::Error;
pub use shmem_api::internal::variables::path_in as folder_in;

/// A search for one library. Each step gives the file if it finds it, and the search displays as
/// the places tried so far, one to a line.
#[derive(Debug)]
pub struct Search<'a> {
    names: &'a [&'a str],
    tried: Vec<String>,
}

impl<'a> Search<'a> {
    /// Starts a search for a file with any of these names, the best first.
    pub fn new(names: &'a [&'a str]) -> Self {
        Self { names, tried: Vec::new() }
    }

    /// Looks among the libraries that this process has already loaded.
    pub fn loaded(&mut self) -> Option<PathBuf> {
        self.note("the libraries that this process has loaded".into());
        self.names.iter().find_map(|name| loaded(name))
    }

    /// Looks in each of the `folders` of each root. A folder may hold `*`, as for [`expand`].
    pub fn under(
        &mut self,
        roots: impl IntoIterator<Item = impl AsRef<Path>>,
        folders: &[&str],
    ) -> Option<PathBuf> {
        for root in roots {
            for folder in folders {
                let place = PathBuf::from_iter(root.as_ref().join(folder).components());
                self.note(place.display().to_string());
                let files = self.names.iter().map(|name| format!("{folder}/{name}"));
                let mut found = files.flat_map(|file| expand(root.as_ref(), &file));
                if let Some(file) = found.find(|file| file.is_file()) {
                    return Some(file);
                }
            }
        }
        None
    }

    /// Looks in the `folders` of the root that `variable` names, if it is set.
    ///
    /// # Errors
    /// [`Error::Setting`] if the file is not there, since the user would not expect another copy.
    pub fn required_in(
        &mut self,
        variable: &'static str,
        folders: &[&str],
    ) -> Result<Option<PathBuf>, Error> {
        let Some(root) = folder_in(variable) else { return Ok(None) };
        self.under([&root], folders).map(Some).ok_or_else(|| {
            let files =
                self.names.iter().map(|name| format!("{}/{name}", folders[0]).replace("./", ""));
            let files = Vec::from_iter(files).join(" or ");
            let expected = format!("a folder that holds {files}; unset it to search elsewhere");
            Error::Setting { name: variable, value: root.display().to_string(), expected }
        })
    }

    /// Looks in the packages of `VIRTUAL_ENV`, and of the prefix that holds the `python3` on
    /// `PATH`, without starting Python.
    pub fn pip(&mut self, folders: &[&str]) -> Option<PathBuf> {
        let beside_python =
            programs("python3").next().and_then(|path| Some(path.parent()?.parent()?.to_owned()));
        let prefixes = folder_in("VIRTUAL_ENV").into_iter().chain(beside_python);
        self.under(prefixes.flat_map(packages), folders)
    }

    /// Looks in the active conda environment: its own libraries, then its Python packages.
    pub fn conda(&mut self, folders: &[&str]) -> Option<PathBuf> {
        let prefix = folder_in("CONDA_PREFIX")?;
        self.under([&prefix], &["lib"]).or_else(|| self.under(packages(prefix), folders))
    }

    /// Looks wherever the dynamic loader does, which loads the library if it is there.
    ///
    /// # Safety
    /// As for [`load`].
    pub unsafe fn loader(&mut self) -> Option<PathBuf> {
        self.note("LD_LIBRARY_PATH and the system's library folders".into());
        self.names.iter().find_map(|name| {
            // SAFETY: the caller vouches for libraries of these names.
            unsafe { load(Path::new(name)) }.ok()?;
            // The bare name serves for loading too, where /proc is hidden.
            Some(loaded(name).unwrap_or_else(|| name.into()))
        })
    }

    /// Looks wherever the `python3` on `PATH` imports from. That sees through shims and
    /// `PYTHONPATH`, but starts Python (once per process), so it should be the last step.
    pub fn ask_python(&mut self, folders: &[&str]) -> Option<PathBuf> {
        static IMPORT_PATH: OnceLock<Option<Vec<PathBuf>>> = OnceLock::new();
        let Some(roots) = IMPORT_PATH.get_or_init(import_path) else {
            self.note("the packages of the python3 on PATH, which is absent or did not run".into());
            return None;
        };
        self.under(roots, folders)
    }

    fn note(&mut self, place: String) {
        if !self.tried.contains(&place) {
            self.tried.push(place);
        }
    }
}

impl fmt::Display for Search<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tried.iter().try_for_each(|place| write!(f, "\n  {place}"))
    }
}

/// The existing paths below `root` that match a pattern with at most one `*` in each part. Higher
/// version numbers come first.
pub fn expand(root: &Path, pattern: &str) -> Vec<PathBuf> {
    let mut paths = vec![root.to_owned()];
    for part in pattern.split('/').filter(|&part| part != ".") {
        paths = paths.iter().flat_map(|folder| children(folder, part)).collect();
    }
    paths.retain(|path| path.exists());
    paths
}

fn children(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let Some((start, end)) = pattern.split_once('*') else {
        return vec![folder.join(pattern)];
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)))
        .collect();
    names.sort_by_cached_key(|name| {
        let numbers = name.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse::<u64>);
        (Reverse(numbers.collect::<Vec<_>>()), name.clone())
    });
    names.iter().map(|name| folder.join(name)).collect()
}

/// Loads a library for good. Vendors' libraries leave threads and
/// exit handlers behind, so closing the handle does not unload it.
///
/// # Errors
/// The dynamic loader's message.
///
/// # Safety
/// The library's constructors run, and must be sound.
pub unsafe fn load(path: &Path) -> Result<Library, String> {
    const RTLD_NODELETE: i32 = 0x1000;
    // SAFETY: the caller vouches for the library.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE) };
    library.map_err(|error| root_cause(&error))
}

/// Loads a library for good and fills a table from it, or gives the dynamic loader's complaint,
/// which names any missing symbol.
///
/// # Errors
/// That complaint.
///
/// # Safety
/// The file is the vendor's library that the table describes, or one that links to it.
pub unsafe fn open<T>(
    path: &Path,
    from_library: unsafe fn(Library) -> Result<T, libloading::Error>,
) -> Result<T, String> {
    // SAFETY: the caller vouches for the library and its prototypes.
    unsafe { from_library(load(path)?) }.map_err(|error| root_cause(&error))
}

/// The message of the innermost error, which for a failed load is the dynamic loader's own.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// The file of a library that this process has loaded. Of two copies it is the earlier, whose names win. The later
/// one would call into that: PyTorch loads its own NCCL even beside one that `LD_PRELOAD` has brought.
pub fn loaded(name: &str) -> Option<PathBuf> {
    unsafe extern "C" fn add(
        object: *mut libc::dl_phdr_info,
        _: usize,
        list: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes an object, and `list` is the one below.
        unsafe { (*list.cast::<Vec<usize>>()).push((*object).dlpi_phdr.addr()) };
        0
    }
    // The loader knows the order, but only the kernel knows where a relative path has led.
    let (mut headers, maps) = (Vec::<usize>::new(), fs::read("/proc/self/maps").ok()?);
    // SAFETY: that is the list which `add` expects.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut headers).cast()) };
    let copies = maps.split(|&byte| byte == b'\n').filter_map(|line| {
        let (fields, file) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
        let file = Path::new(OsStr::from_bytes(file));
        // The kernel shows the target of a link, such as libx.so.3.4.5 for libx.so.3.
        let rest = file.file_name()?.to_str()?.strip_prefix(name)?;
        let mut ends =
            str::from_utf8(fields).ok()?.split(['-', ' ']).map(|it| usize::from_str_radix(it, 16));
        let addresses = ends.next()?.ok()?..ends.next()?.ok()?;
        let place = headers.iter().position(|header| addresses.contains(header));
        ((rest.is_empty() || rest.starts_with('.')) && file.is_file())
            .then_some((place.unwrap_or(usize::MAX), file))
    });
    copies.min().map(|(_, file)| file.to_owned())
}

fn packages(prefix: PathBuf) -> Vec<PathBuf> {
    expand(&prefix, "lib/python3*/site-packages")
}

/// The folders of a variable such as `PATH`. A relative one would take files from wherever the user is.
pub fn folders_in(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter(|folder| folder.is_absolute()).collect()
}

/// Each program of this name on `PATH`.
pub fn programs(name: &str) -> impl Iterator<Item = PathBuf> {
    let files = folders_in("PATH").into_iter().map(move |folder| folder.join(name));
    files.filter(|file| file.is_file())
}

fn import_path() -> Option<Vec<PathBuf>> {
    const TIMEOUT: Duration = Duration::from_secs(20);
    // Start-up hooks may print too, so each folder gets a NUL on both sides. `sys` is built in,
    // and so cannot be replaced by a file in the current folder.
    const SCRIPT: &str = "import sys; print('', *sys.path, '', sep='\\0')";
    // A file needs no reading thread, and cannot be held open against us by a grandchild.
    let mut output = tempfile::tempfile().ok()?;
    let mut child = Command::new(programs("python3").next()?)
        .args(["-c", SCRIPT])
        .stdin(Stdio::null())
        .stdout(output.try_clone().ok()?)
        .stderr(Stdio::null())
        .spawn()
        .ok()?;
    let started = Instant::now();
    while let Ok(None) = child.try_wait() {
        if started.elapsed() > TIMEOUT {
            child.kill().ok()?;
        }
        thread::sleep(Duration::from_millis(2));
    }
    let mut printed = Vec::new();
    output.rewind().and_then(|()| output.read_to_end(&mut printed)).ok()?;
    let folders = printed.split(|&byte| byte == 0).map(|bytes| Path::new(OsStr::from_bytes(bytes)));
    let folders = folders.filter(|path| path.is_absolute() && path.is_dir()).map(Path::to_owned);
    Some(folders.collect::<Vec<_>>()).filter(|folders| !folders.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[&str]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for file in files.iter().map(|file| root.path().join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        root
    }

    #[test]
    fn the_highest_version_wins_and_places_are_recorded() {
        let root = tree(&["sdk-25.9/libx.so.3", "sdk-25.11/libx.so.3", "sdk-26.1/libx.so.4"]);
        let mut search = Search::new(&["libx.so.3"]);
        let found = search.under([root.path()], &["lib", "sdk-*", "never"]);
        assert_eq!(found, Some(root.path().join("sdk-25.11/libx.so.3")));
        assert_eq!(search.to_string(), format!("\n  {0}/lib\n  {0}/sdk-*", root.path().display()));
    }

    #[test]
    fn of_two_loaded_copies_the_earlier_is_found() {
        let (root, original) = (tree(&["a/x", "b/x"]), loaded("libgcc_s.so.1").unwrap());
        let copies = ["b", "a"].map(|folder| root.path().join(folder).join("libtwice.so.1"));
        for copy in &copies {
            fs::copy(&original, copy).unwrap();
            // SAFETY: it is the compiler's own library, and its names stay local.
            unsafe { load(copy) }.unwrap();
        }
        assert_eq!(loaded("libtwice.so.1"), copies[0].canonicalize().ok());
    }

    #[test]
    fn a_loaded_library_is_found_by_its_whole_name() {
        assert!(Search::new(&["libc.so.6"]).loaded().unwrap().is_file());
        assert_eq!(Search::new(&["libc.s"]).loaded(), None);
    }
}
