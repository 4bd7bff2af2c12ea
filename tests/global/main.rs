//! The process-wide pools. A process chooses each only once, so every test runs in one of its own.

#![cfg_attr(feature = "nightly", feature(allocator_api))]

mod gpu;
mod host;
#[cfg(target_os = "linux")]
mod mock_driver;

use std::{env, process::Command, thread};

const MIB: usize = 1 << 20;

/// Set in the process that a test has to itself.
const MARKER: &str = "CUDA_ALLOCATOR_ALONE";

/// Runs the calling test again in a new process with these variables, and `test` there.
fn alone(variables: &[(&str, &str)], test: impl FnOnce()) {
    if env::var_os(MARKER).is_some() {
        return test();
    }
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
    let output = again.env(MARKER, "1").envs(variables.iter().copied()).output().unwrap();
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && log.contains("1 passed"), "{}: {log}", output.status);
}

/// Runs `action` on eight threads at the same moment.
fn racing<T: Send>(action: impl Fn(usize) -> T + Sync) -> [T; 8] {
    let (start, action) = (&std::sync::Barrier::new(8), &action);
    let run = move |index| {
        start.wait();
        action(index)
    };
    thread::scope(|scope| {
        std::array::from_fn(|index| scope.spawn(move || run(index))).map(|thread| thread.join().unwrap())
    })
}
