//! The memory orderings of atomic operations, which LLVM's IR has and its PTX may lack.

/// The PTX to use, given the PTX and the IR that rustc wrote for one module.
pub(crate) fn restore(ptx: &str, _ir: &str) -> String {
    ptx.into()
}
