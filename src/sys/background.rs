//! A thread that polls jobs until they are done. It runs only while there are any, and a moment longer.

use std::{
    io,
    panic::{self, AssertUnwindSafe},
    sync::{
        Condvar, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use super::{
    lock,
    os::{self, PerProcess},
};

/// How long the thread outlasts its jobs, so that a loop of short ones does not start a thread for each.
const LINGER: Duration = Duration::from_millis(500);
/// A few times what it takes to ask about an event.
const PAUSE_PER_JOB: Duration = Duration::from_micros(2);
/// A pause is this share of the time that nothing has happened.
const AGE_PER_PAUSE: u32 = 16;
/// How long the end of the process waits for a job that is being polled.
const EXIT_PATIENCE: Duration = Duration::from_millis(200);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static POLLS_UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

/// Says whether it is done.
type Job = Box<dyn FnMut() -> bool + Send>;

#[derive(Default)]
struct Inbox {
    jobs: Vec<Job>,
    has_thread: bool,
    /// When something last happened. The pauses grow from then on.
    newest: Option<Instant>,
}

pub(crate) struct Background {
    name: &'static str,
    longest_pause: Duration,
    inbox: PerProcess<(Mutex<Inbox>, Condvar)>,
}

impl Background {
    pub(crate) const fn new(name: &'static str, longest_pause: Duration) -> Self {
        Self { name, longest_pause, inbox: PerProcess::new() }
    }

    /// Calls `job` on the thread until it returns true. If the system refuses the thread, the job waits for the next call.
    pub(crate) fn poll(&'static self, job: impl FnMut() -> bool + Send + 'static) -> io::Result<()> {
        static HAS_EXIT_HANDLER: AtomicBool = AtomicBool::new(false);
        if !HAS_EXIT_HANDLER.swap(true, SeqCst) {
            os::at_exit(stop_polling);
        }
        let (inbox, arrival) = self.inbox.get();
        let mut inbox = lock(inbox);
        inbox.jobs.push(Box::new(job));
        if !inbox.has_thread {
            thread::Builder::new().name(self.name.into()).spawn(|| self.run())?;
            inbox.has_thread = true;
        }
        arrival.notify_one();
        Ok(())
    }

    /// Has the thread's pauses start again from `pause`, unless they are about as short.
    pub(crate) fn hurry(&'static self, pause: Duration) {
        let (inbox, arrival) = self.inbox.get();
        let (mut inbox, age) = (lock(inbox), pause * AGE_PER_PAUSE);
        if inbox.newest.is_none_or(|newest| newest.elapsed() > 2 * age) {
            inbox.newest = Instant::now().checked_sub(age);
            arrival.notify_one();
        }
    }

    fn run(&'static self) {
        let (inbox, arrival) = self.inbox.get();
        let mut jobs = Vec::new();
        loop {
            let mut inbox = lock(inbox);
            if jobs.is_empty() {
                let waited = arrival.wait_timeout_while(inbox, LINGER, |inbox| inbox.jobs.is_empty());
                inbox = waited.unwrap_or_else(|poisoned| poisoned.into_inner()).0;
                if inbox.jobs.is_empty() {
                    return inbox.has_thread = false;
                }
            }
            if !inbox.jobs.is_empty() {
                inbox.newest = Some(Instant::now());
                jobs.append(&mut inbox.jobs);
            }
            drop(inbox);
            jobs.retain_mut(|job| !is_done(job));
            if !jobs.is_empty() {
                self.pause(jobs.len());
            }
        }
    }

    fn pause(&'static self, jobs: usize) {
        let (inbox, arrival) = self.inbox.get();
        let inbox = lock(inbox);
        let pause = pause_after(inbox.newest.map_or(Duration::MAX, |it| it.elapsed()), self.longest_pause);
        // Many jobs take only a share of a core.
        let shortest = PAUSE_PER_JOB * jobs.min(1 << 16) as u32;
        if pause > shortest {
            drop(arrival.wait_timeout(inbox, pause));
        } else {
            drop(inbox);
            thread::sleep(shortest);
        }
    }
}

/// How long to sleep before the next look, so that short work is seen to end soon.
pub(crate) fn pause_after(waited: Duration, longest: Duration) -> Duration {
    (waited / AGE_PER_PAUSE).min(longest)
}

/// A job that panics counts as done, so that the others go on.
fn is_done(job: &mut Job) -> bool {
    POLLS_UNDER_WAY.fetch_add(1, SeqCst);
    let is_done = !IS_EXITING.load(SeqCst) && panic::catch_unwind(AssertUnwindSafe(job)).unwrap_or(true);
    POLLS_UNDER_WAY.fetch_sub(1, SeqCst);
    is_done
}

/// The driver must not be called while the process tears it down.
extern "C" fn stop_polling() {
    IS_EXITING.store(true, SeqCst);
    let start = Instant::now();
    while POLLS_UNDER_WAY.load(SeqCst) != 0 && start.elapsed() < EXIT_PATIENCE {
        thread::yield_now();
    }
}
