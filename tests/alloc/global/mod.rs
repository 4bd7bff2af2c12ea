//! The process-wide pools. A process chooses each only once, so every test runs in one of its own.

mod gpu;
mod host;
#[cfg(target_os = "linux")]
mod mock_driver;

use std::thread;

use crate::support::alone::is_alone;

/// Runs the calling test again in a new process with these variables, and `test` there.
fn alone(variables: &[(&str, &str)], test: impl FnOnce()) {
    if is_alone(|command| _ = command.envs(variables.iter().copied())) {
        test();
    }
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
