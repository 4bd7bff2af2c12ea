//! Lists and the checks of their gather, compiled as C++ and run by simulated warps. See
//! `tests/heap/protocol/list_script.h`.

#![no_main]

unsafe extern "C" {
    fn run_list_script(bytes: *const u8, length: usize);
}

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    // SAFETY: the function only reads that many bytes, and libFuzzer calls it from one thread.
    unsafe { run_list_script(script.as_ptr(), script.len()) }
});
