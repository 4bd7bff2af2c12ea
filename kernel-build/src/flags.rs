//! The options that keep LLVM from miscompiling kernels.

/// The flags for every crate that rustc compiles for the GPU, given the major version of its LLVM.
pub(crate) fn for_llvm(major: u64) -> Vec<&'static str> {
    // LLVM would otherwise convert between floats and 128-bit integers by library calls, which the GPU lacks.
    let mut flags = vec!["-Cllvm-args=-expand-fp-convert-bits=64"];
    // Straight-line strength reduction gives wrong addresses in LLVM 22, the first that has `-opt-disable`.
    if major == 22 {
        flags.push("-Cllvm-args=-opt-disable=slsr");
    }
    flags
}
