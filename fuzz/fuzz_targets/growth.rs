//! A kernel heap that grows, with a host that is late, refuses or trims. See `tests/heap/protocol/heap_growth_script.h`.

#![no_main]

unsafe extern "C" {
    fn run_growth_script(bytes: *const u8, length: usize);
}

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    // SAFETY: the function only reads that many bytes, and libFuzzer calls it from one thread.
    unsafe { run_growth_script(script.as_ptr(), script.len()) }
});
