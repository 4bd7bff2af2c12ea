//! Builds the mock, and runs a test in a process that takes it for the driver.

use std::{cell::Cell, env, fs, ops::Deref, process::Command, sync::atomic::AtomicUsize, thread};

use cuda_allocator::Device;
use libloading::Library;

/// Set in the process that has the mock.
const MARKER: &str = "CUDA_ALLOCATOR_MOCK_DRIVER";

/// Device attributes, with their numbers in `cuda.h`.
#[derive(Clone, Copy)]
pub enum Attribute {
    ManagedMemory = 83,
    ConcurrentManagedAccess = 89,
    HostRegister = 99,
    VirtualMemory = 102,
}

/// The mock's `controls`, where each field is explained.
#[repr(C)]
pub struct Controls {
    pub calls: Cell<usize>,
    pub held: Cell<usize>,
    pub fail_in: Cell<usize>,
    pub exhausted: Cell<usize>,
    pub trapped: Cell<usize>,
    pub misalign: Cell<usize>,
    denied_attribute: Cell<usize>,
    pub capturing: Cell<usize>,
    pub version: Cell<usize>,
    pub integrated: Cell<usize>,
}

/// The mock's `work`, where each field is explained.
#[repr(C)]
pub struct Work {
    pub entries: AtomicUsize,
    pub handles: AtomicUsize,
    pub multiprocessors: AtomicUsize,
    pub stall: AtomicUsize,
}

pub struct Mock(Library);

impl Mock {
    /// A GPU that has every attribute but one.
    pub fn device(&self, denied: Option<Attribute>) -> Device {
        self.denied_attribute.set(denied.map_or(0, |attribute| attribute as usize));
        Device::cuda(0).unwrap()
    }

    pub fn work(&self) -> &Work {
        // SAFETY: that is the variable's type, and its fields are atomic on both sides.
        unsafe { &**self.0.get::<*const Work>("work").unwrap() }
    }

    pub fn gpu_reaches(&self, address: u64, len: usize) -> bool {
        // SAFETY: that is the function's type.
        unsafe { self.0.get::<extern "C" fn(u64, usize) -> i32>("mock_gpu_reaches") }.unwrap()(address, len)
            != 0
    }
}

impl Deref for Mock {
    type Target = Controls;

    fn deref(&self) -> &Controls {
        // SAFETY: that is the variable's type, and only this thread calls the mock.
        unsafe { &**self.0.get::<*const Controls>("controls").unwrap() }
    }
}

/// Runs the calling test again in a process of its own, and `test` there.
pub fn with_mock(test: impl FnOnce(&Mock)) {
    if env::var_os(MARKER).is_some() {
        // SAFETY: the mock has no initialiser.
        return test(&Mock(unsafe { Library::new("libcuda.so") }.unwrap()));
    }
    let name = thread::current().name().unwrap().to_owned();
    let folder = env::temp_dir().join(format!("{}-{}", name.replace(':', "-"), std::process::id()));
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("libcuda.c"), include_str!("libcuda.c")).unwrap();
    fs::write(folder.join("work.c"), include_str!("work.c")).unwrap();
    let run = |command: &mut Command| {
        let output = command.current_dir(&folder).output().unwrap();
        let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "{}: {log}", output.status);
        log
    };
    run(Command::new("cc").args([
        "-shared",
        "-fPIC",
        "-finstrument-functions",
        "-o",
        "libcuda.so",
        "libcuda.c",
        "work.c",
    ]));
    // These have none of NVRTC's functions, and hide any that is installed.
    for name in ["libnvrtc.so", "libnvrtc.so.12", "libnvrtc.so.13"] {
        fs::copy(folder.join("libcuda.so"), folder.join(name)).unwrap();
    }
    let mut again = Command::new(env::current_exe().unwrap());
    let log = run(again.args(["--exact", &name]).env(MARKER, "1").env("LD_LIBRARY_PATH", &folder));
    assert!(log.contains("1 passed"), "{log}");
    fs::remove_dir_all(folder).unwrap();
}
