//! Why kernels did not build.

use std::{
    env, io,
    path::{Path, PathBuf},
};

/// The result of building kernels.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why kernels did not build. `Debug` gives the same text as `Display`, so that `unwrap` and a `main` that
/// returns the error keep the compiler's messages readable.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The toolchain lacks the source from which `core` and `alloc` are built for the GPU.
    #[error(
        "kernels need the standard library's source, which the toolchain in {} lacks. Install it with:\n\n    \
         rustup component add rust-src{}",
        sysroot.display(),
        env::var("RUSTUP_TOOLCHAIN").map(|name| format!(" --toolchain {name}")).unwrap_or_default()
    )]
    NoRustSrc {
        /// The toolchain's folder.
        sysroot: PathBuf,
    },
    /// Cargo or the compiler refused the package.
    #[error("the library in {} did not build for the GPU\n\n{messages}{}", package.display(), crate::advice::for_messages(messages))]
    Compile {
        /// The package's folder.
        package: PathBuf,
        /// What cargo and the compiler printed.
        messages: String,
    },
    /// The compiler does not know the architecture.
    #[error(
        "rustc does not know the architecture `{0}`; \
         `rustc --target nvptx64-nvidia-cuda --print target-cpus` lists those that it does"
    )]
    UnknownArchitecture(String),
    /// A variable that cargo sets for a build script is missing.
    #[error("{0} is not set; outside a build script, use `Builder::for_package` and `compile`")]
    NotInBuildScript(&'static str),
    /// A file could not be used, or a program could not be run.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or the program.
        path: PathBuf,
        /// What went wrong with it.
        cause: io::Error,
    },
}

impl Error {
    /// For `map_err`, to name the file or the program that an error is about.
    pub(crate) fn at(path: impl AsRef<Path>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.as_ref().into(), cause }
    }
}

impl std::fmt::Debug for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, formatter)
    }
}
