//! Gives a test a process of its own.

use std::{env, process::Command, thread};

/// Set in the process that a test has to itself.
const MARKER: &str = "CUDA_ALLOCATOR_ALONE";

/// Whether this is that process. If not, the calling test has just passed there, as `prepare` had it started.
pub fn is_alone(prepare: impl FnOnce(&mut Command)) -> bool {
    if env::var_os(MARKER).is_some() {
        return true;
    }
    let mut again = Command::new(env::current_exe().unwrap());
    prepare(again.args(["--include-ignored", "--exact", thread::current().name().unwrap()]).env(MARKER, "1"));
    let output = again.output().unwrap();
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && log.contains("1 passed"), "{}: {log}", output.status);
    false
}
