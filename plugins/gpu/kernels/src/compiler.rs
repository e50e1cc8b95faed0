//! Compiles the kernels in a build script. NVRTC and hiprtc have nearly the same interface.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::{env, fs, ptr, thread};

use anyhow::{Context, Result, ensure};
use libloading::{Library, Symbol};

type Program = *mut c_void;
type Texts = *const *const c_char;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;

/// A vendor's run-time compiler, which needs no GPU.
pub struct Compiler {
    library: Library,
    /// The prefix of the compiler's function names.
    prefix: &'static str,
    toolkit: PathBuf,
}

impl Compiler {
    /// Opens any version of `lib{prefix}.so` from the toolkit that the environment `variable`
    /// names, or else from the toolkit at `default`.
    pub fn find(prefix: &'static str, variable: &str, default: &str) -> Result<Self> {
        println!("cargo::rerun-if-env-changed={variable}");
        let toolkit = PathBuf::from(env::var_os(variable).unwrap_or_else(|| default.into()));
        let library = open(&toolkit, prefix)
            .with_context(|| format!("set {variable}, or build with `cargo xtask`"))?;
        Ok(Self { library, prefix, toolkit })
    }

    /// The architectures for which NVRTC makes machine code, such as `sm_90`.
    pub fn nvidia_architectures(&self) -> Result<Vec<String>> {
        type Get = unsafe extern "C" fn(*mut c_int) -> c_int;
        let mut count = 0;
        // SAFETY: the types are those of nvrtc.h, and the first function sizes the buffer.
        unsafe {
            let counted = self.function::<Get>("GetNumSupportedArchs")?(&mut count);
            let mut numbers = vec![0; count.try_into()?];
            let listed = self.function::<Get>("GetSupportedArchs")?(numbers.as_mut_ptr());
            ensure!((counted, listed) == (0, 0), "NVRTC does not list its architectures");
            Ok(numbers.iter().map(|number| format!("sm_{number}")).collect())
        }
    }

    /// The architectures for which hiprtc makes code, such as `gfx942`. It crashes on any other,
    /// and has no list, so this asks the code object manager through which it compiles.
    pub fn amd_architectures(&self) -> Result<Vec<String>> {
        // Keep it loaded: LLVM aborts if the library registers its options a second time.
        let manager = Box::leak(Box::new(open(&self.toolkit, "amd_comgr")?));
        let mut count = 0;
        // SAFETY: the types are those of amd_comgr.h, and each name is a static string.
        unsafe {
            type Count = unsafe extern "C" fn(*mut usize) -> c_int;
            type Name = unsafe extern "C" fn(usize, *mut *const c_char) -> c_int;
            let counted = manager.get::<Count>(b"amd_comgr_get_isa_count")?(&mut count);
            ensure!(counted == 0, "comgr does not list its architectures");
            let get_name = manager.get::<Name>(b"amd_comgr_get_isa_name")?;
            let architecture = |index| {
                let mut name = ptr::null();
                ensure!(get_name(index, &mut name) == 0, "comgr has no architecture {index}");
                Ok(CStr::from_ptr(name).to_str()?.trim_start_matches("amdgcn-amd-amdhsa--").into())
            };
            (0..count).map(architecture).collect()
        }
    }

    /// Compiles the kernels for each architecture in the environment `variable`, or else in
    /// `default`. Writes `$OUT_DIR/images.rs`, an array of each architecture's name and code.
    ///
    /// `options_for` returns an architecture's options, and the compiler's name for the output.
    pub fn embed(
        &self,
        variable: &str,
        default: &str,
        options_for: fn(&str) -> (Vec<String>, &'static str),
    ) -> Result<()> {
        println!("cargo::rerun-if-env-changed={variable}");
        let architectures = env::var(variable).unwrap_or_else(|_| default.into());
        let directory = PathBuf::from(env::var_os("OUT_DIR").context("not in a build script")?);
        let build = &|architecture: &str| -> Result<String> {
            let (options, output) = options_for(architecture);
            let code = self.compile(&options, output).context(format!("for {architecture:?}"))?;
            let path = directory.join(architecture);
            fs::write(&path, code)?;
            Ok(format!("({architecture:?}, include_bytes!({path:?})),"))
        };
        let entries: Result<String> = thread::scope(|scope| {
            let start = |architecture| scope.spawn(move || build(architecture));
            let builds: Vec<_> = architectures.split(',').map(str::trim).map(start).collect();
            builds.into_iter().map(|build| build.join().expect("a compiler panicked")).collect()
        });
        Ok(fs::write(directory.join("images.rs"), format!("[{}]", entries?))?)
    }

    fn compile(&self, options: &[String], output: &str) -> Result<Vec<u8>> {
        let source = CString::new(crate::gpu_source())?;
        let options = options.iter().map(|option| CString::new(option.as_str()));
        let options = options.collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (mut program, none) = (ptr::null_mut(), ptr::null());
        // SAFETY: the types are those of nvrtc.h and hiprtc.h, and the strings outlive the calls.
        unsafe {
            let create = self.function::<Create>("CreateProgram")?;
            let status = create(&mut program, source.as_ptr(), c"oxccl.cu".as_ptr(), 0, none, none);
            ensure!(status == 0, "{} cannot start (error {status})", self.prefix);
            let compile = self.function::<unsafe extern "C" fn(Program, c_int, Texts) -> c_int>(
                "CompileProgram",
            )?;
            let status = compile(program, pointers.len().try_into()?, pointers.as_ptr());
            let log = self.get(program, "ProgramLog")?;
            ensure!(status == 0, "error {status}:\n{}", String::from_utf8_lossy(&log));
            self.get(program, output)
        }
    }

    /// # Safety
    /// `program` must belong to this compiler, and `what` must name one of its outputs.
    unsafe fn get(&self, program: Program, what: &str) -> Result<Vec<u8>> {
        type Get<T> = unsafe extern "C" fn(Program, *mut T) -> c_int;
        let mut size = 0;
        // SAFETY: each such pair of functions has these types, and the first sizes the buffer.
        unsafe {
            let measured =
                self.function::<Get<usize>>(&format!("Get{what}Size"))?(program, &mut size);
            let mut bytes = vec![0; size];
            let got = self.function::<Get<u8>>(&format!("Get{what}"))?(program, bytes.as_mut_ptr());
            ensure!(size == 0 || (measured, got) == (0, 0), "{} gave no {what}", self.prefix);
            Ok(bytes)
        }
    }

    /// # Safety
    /// `F` is the function's type.
    unsafe fn function<F>(&self, name: &str) -> Result<Symbol<'_, F>> {
        // SAFETY: the caller guarantees that `F` is the function's type.
        Ok(unsafe { self.library.get(format!("{}{name}", self.prefix).as_bytes()) }?)
    }
}

/// Opens any version of `lib{stem}.so` in `toolkit`.
fn open(toolkit: &Path, stem: &str) -> Result<Library> {
    let name = format!("lib{stem}.so");
    let directories = ["lib64", "lib"].into_iter().flat_map(|lib| fs::read_dir(toolkit.join(lib)));
    let files = directories.flatten().flatten();
    let named = files.filter(|file| file.file_name().to_string_lossy().starts_with(&name));
    let path = named.map(|file| file.path()).min();
    let path = path.with_context(|| format!("{toolkit:?} has no {name}"))?;
    // SAFETY: the user named this toolkit, and trusts it like any other compiler.
    unsafe { Library::new(&path) }.with_context(|| format!("in {path:?}"))
}
