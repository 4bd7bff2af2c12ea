//! Finds the files that a build wrote, or that it found in cargo's cache.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use crate::{Error, Result, cargo::Message};

/// The files of the library that was built for the GPU.
pub(crate) struct Artifacts {
    pub ptx: PathBuf,
    pub ir: PathBuf,
    /// The rule for make in which rustc names the variables that the library reads.
    pub own_rule: PathBuf,
    /// The rule in which cargo names the sources of the library and of its path dependencies.
    pub whole_rule: PathBuf,
}

impl Artifacts {
    /// Cargo names only the archive's copy, and the PTX lies beside the original. That has a hash in its name,
    /// and other features have left other archives, so the contents must tell which one it is.
    pub fn find(messages: &[Message], target_dir: &Path) -> Result<Self> {
        let missing = || Error::at(target_dir)(io::Error::other("cargo left no PTX there"));
        let copy = messages.last().and_then(|library| library.filenames.as_ref()?.first());
        let copy = Path::new(copy.ok_or_else(missing)?);
        let archive = fs::read(copy).map_err(Error::at(copy))?;

        let is_beside_original = |ptx: &PathBuf| {
            let original =
                ptx.with_file_name(format!("lib{}.a", ptx.file_stem().unwrap_or_default().display()));
            original.metadata().is_ok_and(|file| file.len() == archive.len() as u64)
                && fs::read(original).is_ok_and(|bytes| bytes == archive)
        };
        let files = WalkDir::new(copy.with_file_name("")).into_iter().flatten().map(|file| file.into_path());
        let mut assemblies = files.filter(|file| file.extension().is_some_and(|extension| extension == "s"));
        let ptx = assemblies.find(is_beside_original).ok_or_else(missing)?;
        Ok(Self {
            ir: ptx.with_extension("ll"),
            own_rule: ptx.with_extension("d"),
            whole_rule: copy.with_extension("d"),
            ptx,
        })
    }
}

pub(crate) fn read(file: &Path) -> Result<String> {
    fs::read_to_string(file).map_err(Error::at(file))
}
