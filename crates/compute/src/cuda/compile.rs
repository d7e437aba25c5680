//! Compiles kernels with NVRTC, and keeps the results in the user's cache folder.

use std::ffi::{CStr, CString};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use cudarc::nvrtc::{result as nvrtc, sys};
use latentq_kernels::Source;

/// Machine code for a compute capability such as 90, from the cache if it is there.
pub fn cached(source: Source, capability: i32) -> Result<Vec<u8>> {
    let key = blake3::hash(format!("{capability}\n{}", source.text()).as_bytes());
    let path = cache_folder().map(|folder| folder.join(format!("{}.cubin", &key.to_hex()[..32])));
    let stored = path.as_ref().and_then(|path| fs::read(path).ok()).unwrap_or_default();
    if let Some((code, hash)) = stored.split_last_chunk()
        && blake3::hash(code).as_bytes() == hash
    {
        return Ok(code.to_vec());
    }
    let code = compile(source, capability)?;
    // A cache that cannot be written only costs time.
    let _ = path.map(|path| store(&path, &code));
    Ok(code)
}

/// Where compiled kernels are kept.
pub fn cache_folder() -> Option<PathBuf> {
    let caches = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(caches.join("latentq").join("kernels"))
}

fn store(path: &Path, code: &[u8]) -> Result<()> {
    let folder = path.parent().context("no folder")?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[code, blake3::hash(code).as_bytes()].concat())?;
    file.persist(path)?;
    Ok(())
}

/// Whether NVRTC is installed.
pub fn is_available() -> bool {
    // SAFETY: this only tries to load the library.
    unsafe { sys::is_culib_present() }
}

/// Machine code for a compute capability such as 90. It needs NVRTC, but no GPU.
///
/// PTX would be simpler, but a driver that is older than NVRTC rejects it.
pub fn compile(source: Source, capability: i32) -> Result<Vec<u8>> {
    ensure!(is_available(), "NVRTC was not found; {}", super::survey::TOOLKIT);
    let text = CString::new(source.text())?;
    let program = nvrtc::create_program(&text, None)?;
    let suffix = if matches!(source, Source::HopperAttention(_)) { "a" } else { "" };
    // SAFETY: the program lives until the last call, and the buffer has the size that NVRTC asks for.
    unsafe {
        let code = (|| {
            if nvrtc::compile_program(program, &[format!("-arch=sm_{capability}{suffix}"), "-std=c++17".into()])
                .is_err()
            {
                let log = nvrtc::get_program_log(program)?;
                bail!(
                    "cannot compile {source:?} for sm_{capability}: {}",
                    CStr::from_ptr(log.as_ptr()).to_string_lossy()
                );
            }
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &raw mut size).result()?;
            let mut code = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, code.as_mut_ptr().cast()).result()?;
            Ok(code)
        })();
        nvrtc::destroy_program(program)?;
        code
    }
}
