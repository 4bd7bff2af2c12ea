//! The buddy against a list of intervals.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| cuda_allocator::fuzzing::buddy(script));
