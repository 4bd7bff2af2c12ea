//! The pool, with a source and fences that fail on cue.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| cuda_allocator::fuzzing::pool(script));
