//! The compiler that builds the kernels, which is the one that builds the host's code.

use std::{
    env,
    ffi::OsString,
    io,
    path::{Path, PathBuf},
    process::Command,
};

use rustc_version::VersionMeta;

use crate::{Error, Result, cargo::TARGET};

fn program() -> OsString {
    env::var_os("RUSTC").unwrap_or_else(|| "rustc".into())
}

/// The compiler, as cargo finds it from the package's folder, where rustup may choose another toolchain.
fn rustc(package: &Path) -> Command {
    let mut rustc = Command::new(program());
    rustc.current_dir(package);
    rustc
}

/// What `rustc --print` says about the GPU's target.
fn print(package: &Path, topic: &str) -> Result<String> {
    let answer = rustc(package).args(["--target", TARGET, "--print", topic]).output();
    let answer = answer.map_err(Error::at(program()))?;
    if !answer.status.success() {
        return Err(Error::at(program())(io::Error::other(String::from_utf8_lossy(&answer.stderr))));
    }
    Ok(String::from_utf8_lossy(&answer.stdout).trim().into())
}

/// Fails if the toolchain lacks rust-src.
pub(crate) fn require_source(package: &Path) -> Result<()> {
    let sysroot = PathBuf::from(print(package, "sysroot")?);
    let has_source = sysroot.join("lib/rustlib/src/rust/library/core").exists();
    if has_source { Ok(()) } else { Err(Error::NoRustSrc { sysroot }) }
}

/// Fails on an architecture that LLVM does not know, which it would only warn of.
pub(crate) fn require_architecture(package: &Path, architecture: &str) -> Result<()> {
    let listing = print(package, "target-cpus")?;
    let is_known = listing.lines().skip(1).any(|line| line.split_whitespace().next() == Some(architecture));
    if is_known { Ok(()) } else { Err(Error::UnknownArchitecture(architecture.into())) }
}

/// The major version of the compiler's LLVM.
pub(crate) fn llvm_version(package: &Path) -> Result<u64> {
    let version = VersionMeta::for_command(rustc(package)).map_err(io::Error::other);
    let llvm = version.and_then(|version| version.llvm_version.ok_or(io::Error::other("it has no LLVM")));
    Ok(llvm.map_err(Error::at(program()))?.major)
}
