//! Finding the host's C++ compiler, and building a source with it.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs, io};

use parking_lot::Mutex;
use shmem_api::internal::{Cache, digest, includes_other_files};
use shmem_api::{Error, Result, Support};
use tempfile::TempDir;

use super::symbols::{dynamic_arrays_in, kernels_in, namespaces_of};
use super::{Flavour, SHARED_BYTES, headers};

/// The name under which the compiler sees the program's source.
pub(super) const SOURCE_FILE: &str = "anyshmem_source.cu";

const COMMON: &str = "-std=c++20 -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti \
                      -fno-threadsafe-statics -fno-strict-aliasing -fdiagnostics-color=never";
/// Arithmetic as on a GPU, where nothing is fused either.
const KERNEL: &str =
    "-x c++ -DANYSHMEM_ON_CPU -fsigned-char -fwrapv -ffp-contract=off -fno-math-errno";
/// A fortified `longjmp` refuses to jump down the stack.
const RUNTIME: &str = "-O2 -U_FORTIFY_SOURCE -shared -Wl,-z,defs,-z,now,--as-needed";

pub(super) struct Compiler {
    /// The program, and any arguments that `CXX` gives it.
    words: Vec<String>,
    version: String,
}

/// The compiler, or why there is none and what to do.
pub(super) static COMPILER: LazyLock<Result<Compiler, String>> = LazyLock::new(|| {
    let named = env::var_os("CXX").map(|name| name.to_string_lossy().into_owned());
    match named.filter(|name| !name.trim().is_empty()) {
        Some(name) => Compiler::probe(&name).map_err(|why| {
            format!("CXX={name:?} does not run ({why}); set CXX to g++ or clang++, or unset it")
        }),
        None => ["c++", "g++", "clang++"].iter().find_map(|it| Compiler::probe(it).ok()).ok_or(
            "it needs a C++ compiler, and none of c++, g++ and clang++ is on PATH; install one \
             (`apt install g++`), or name it in CXX"
                .into(),
        ),
    }
});

/// Whether kernels can be built here.
pub(crate) fn support() -> Support {
    if COMPILER.is_ok() { Support::Native } else { Support::Missing }
}

impl Compiler {
    fn probe(command: &str) -> Result<Self, String> {
        let words = command.split_whitespace().map(String::from).collect();
        let compiler = Self { words, version: String::new() };
        let version = output_of(compiler.command().arg("--version"))?;
        // A driver can be installed without its C++ half.
        output_of(compiler.command().args(["-E", "-x", "c++", "-"]))?;
        Ok(Self { version, ..compiler })
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]);
        // g++ finds its own parts through PATH.
        if env::var_os("PATH").is_none() {
            command.env("PATH", "/bin:/usr/bin");
        }
        command
    }

    /// The options that put a call of `hooks.cpp` before each access.
    fn hooks(&self) -> &'static str {
        match self.version.contains("clang") {
            true => "-fsanitize=thread -mllvm -tsan-distinguish-volatile",
            false => "-fsanitize=thread --param=tsan-distinguish-volatile=1",
        }
    }

    fn options(&self, flavour: Flavour) -> String {
        // An optimizer would move and invent accesses. But g++ misses those of a struct that is passed
        // to or from a call, unless it inlines the call, for which it needs its lowest level. In a
        // template, it would call an `extern __shared__` array's initializer, which does not exist.
        let (always, checked) = match self.version.contains("clang") {
            true => ("-c", "-O0"),
            false => ("-c -fno-extern-tls-init", "-Og"),
        };
        match flavour {
            Flavour::Fast => format!("{always} -O2"),
            Flavour::Checked => format!("{always} {checked} -gdwarf-4 -DANYSHMEM_CHECKED"),
        }
    }

    /// Gives a shared object.
    pub fn build(
        &self,
        cache: &Cache,
        flavour: Flavour,
        name: &str,
        source: &str,
        (options, kernels): (&[&str], &[&str]),
    ) -> Result<Vec<u8>> {
        let failed = |log: String| {
            let advice =
                headers::advice(&log).map(|it| format!("\nhelp: {it}")).unwrap_or_default();
            Error::Compile { name: name.into(), log: log.replace(SOURCE_FILE, name) + &advice }
        };
        let workshop = || Workshop::new(self, source, options);
        // A checked test builds for each PE and seed, so it pays to put included files in the key.
        let known = Vec::from_iter(headers::unchanging());
        let expanded =
            includes_other_files(source, options, &known).then(|| workshop()?.preprocess());
        let expanded = expanded.transpose().map_err(failed)?.unwrap_or_default();
        // This file has the options, and writes some of the code.
        let ours =
            digest((Vec::from_iter(headers::files()), include_str!("compiler.rs"), SHARED_BYTES))
                .to_string();
        let (command, own) = (self.words.join(" "), self.options(flavour));
        let mut key = vec![&command, &self.version, env::consts::ARCH, &ours, &own];
        let names = kernels.join("\n");
        key.extend([source, &expanded, &names].iter().chain(options));
        let build = || workshop().and_then(|it| it.build(flavour, kernels)).map_err(failed);
        cache.get_or_make(name, &key, || recent_or(key.join("\0"), build))
    }
}

/// Keeps the last few builds in memory, for a user whose cache cannot be written.
fn recent_or(key: String, build: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    const KEPT: usize = 16;
    static RECENT: Mutex<Vec<(String, Vec<u8>)>> = Mutex::new(Vec::new());
    if let Some((_, image)) = RECENT.lock().iter().find(|(known, _)| *known == key) {
        return Ok(image.clone());
    }
    let (image, mut recent) = (build()?, RECENT.lock());
    recent.insert(0, (key, image.clone()));
    recent.truncate(KEPT);
    Ok(image)
}

/// A temporary folder with one source and our own files. An `Err` is a log.
struct Workshop<'a> {
    compiler: &'a Compiler,
    options: &'a [&'a str],
    folder: TempDir,
}

impl<'a> Workshop<'a> {
    fn new(compiler: &'a Compiler, source: &str, options: &'a [&'a str]) -> Result<Self, String> {
        let workshop = Self { compiler, options, folder: tempfile::tempdir().map_err(no_room)? };
        let mut files = headers::files().chain([(SOURCE_FILE, source)]);
        files.try_for_each(|(name, text)| workshop.write(name, text))?;
        Ok(workshop)
    }

    fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    fn write(&self, file: &str, text: &str) -> Result<(), String> {
        let path = self.path(file);
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(&path, text))
            .map_err(no_room)
    }

    /// Runs the compiler, and takes this folder out of what it says.
    fn run(&self, command: &mut Command) -> Result<String, String> {
        let tidy = |text: String| text.replace(&*self.path("").to_string_lossy(), "");
        output_of(command).map(tidy).map_err(tidy)
    }

    /// The command for a file that holds the source.
    fn compile(&self, own: &str, file: &str) -> Command {
        let mut command = self.compiler.command();
        command.args([COMMON, KERNEL, own].iter().flat_map(|it| it.split_whitespace()));
        command.arg("-isystem").arg(self.folder.path()).arg("-include");
        command.arg(self.path("anyshmem_warp.h")).args(self.options).arg(self.path(file));
        command
    }

    fn preprocess(&self) -> Result<String, String> {
        self.run(&mut self.compile("-E -DANYSHMEM_LISTING", SOURCE_FILE))
    }

    /// The entry of each of `named` is called by its index.
    fn build(&self, flavour: Flavour, named: &[&str]) -> Result<Vec<u8>, String> {
        let mut entries = format!("#include \"{SOURCE_FILE}\"\n");
        for (index, kernel) in named.iter().enumerate() {
            let _ = writeln!(entries, "ANYSHMEM_ENTRY({index}, {kernel})");
        }
        // Calling a kernel takes code that names it, so a first pass finds those that are `extern "C"`.
        self.write("entries.cpp", &entries)?;
        let hooks = self.compiler.hooks();
        let list = |hooks| {
            self.run(
                &mut self.compile(&format!("-S -o - -DANYSHMEM_LISTING {hooks}"), "entries.cpp"),
            )
        };
        // An old compiler refuses the hooks, and so does one that `CXX` gives another sanitizer.
        let assembly = list(hooks).or_else(|_| list(""))?;
        // A thread that spins on a volatile or atomic word must let the others of its block run.
        let may_spin =
            assembly.contains("__tsan_volatile_read") || assembly.contains("__tsan_atomic");
        let is_hooked = flavour == Flavour::Checked || may_spin;
        let expanded = self.preprocess()?;
        for kernel in kernels_in(&assembly) {
            let namespaces = namespaces_of(kernel, &expanded);
            let _ = writeln!(entries, "ANYSHMEM_ENTRY({kernel}, {namespaces}::{kernel})");
        }
        self.write("entries.cpp", &entries)?;
        let mut compile = self.compile(&self.compiler.options(flavour), "entries.cpp");
        compile.args(hooks.split_whitespace().filter(|_| is_hooked));
        self.run(compile.arg("-o").arg(self.path("kernels.o")))?;

        let mut main = format!("#define ANYSHMEM_SHARED_BYTES {SHARED_BYTES}\n");
        if flavour == Flavour::Checked {
            main += "#define ANYSHMEM_CHECKED\n";
        }
        main += "#include \"runtime.cpp\"\n";
        if is_hooked {
            main += "#include \"hooks.cpp\"\n";
        }
        for (number, array) in dynamic_arrays_in(&expanded, &assembly).iter().enumerate() {
            let _ = writeln!(main, "ANYSHMEM_ALIAS({number}, \"{array}\")");
        }
        self.write("main.cpp", &main)?;
        let mut link = self.compiler.command();
        link.args([COMMON, RUNTIME].iter().flat_map(|it| it.split_whitespace()));
        link.args([self.path("main.cpp"), self.path("kernels.o")]);
        self.run(link.arg("-o").arg(self.path("module.so")))?;
        fs::read(self.path("module.so")).map_err(no_room)
    }
}

fn no_room(error: io::Error) -> String {
    let folder = env::temp_dir();
    format!("cannot build in {}: {error}; set TMPDIR to a folder with room", folder.display())
}

/// What a program prints, or else its log.
pub(super) fn output_of(command: &mut Command) -> Result<String, String> {
    let output = command.stdin(Stdio::null()).output().map_err(|error| error.to_string())?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_string();
    match text(&output.stderr) {
        _ if output.status.success() => Ok(text(&output.stdout)),
        log if log.is_empty() => Err(output.status.to_string()),
        log => Err(log),
    }
}
