//! Tells compute-sanitizer where blocks begin and end, through the memory extension of NVTX.
//!
//! NVTX has no library: a tool names its own in the environment, and that fills in a table of functions. The crate
//! `nvtx-sys` binds none of these, and would have every user install libclang. The structs are those of
//! `nvToolsExtMem.h`. The sanitizer takes them from any thread, also during a capture. Only a heap needs a current context.

use std::{
    env,
    ffi::{c_int, c_void},
    mem, ptr,
    sync::OnceLock,
};

use libloading::Library;

use super::driver::stream::StreamRef;

const COMPATIBILITY: u16 = 0x0102;
/// A type of heap or region, a heap's use as a suballocator, and a reference by address all have this number.
const PLAIN: u32 = 1;

#[repr(C)]
struct ModuleInfo {
    version: u16,
    size: u16,
    module: u16,
    compatibility: u16,
    segment_count: usize,
    segments: *const Segment,
    unused: [usize; 2],
}

#[repr(C)]
struct Segment {
    id: usize,
    slot_count: usize,
    slots: *mut Option<Function>,
}

#[repr(C)]
struct Bytes {
    len: usize,
    address: u64,
}

/// What every description starts with.
#[repr(C)]
struct Head {
    compatibility: u16,
    size: u16,
}

impl Head {
    fn of<Description>() -> Self {
        Self { compatibility: COMPATIBILITY, size: size_of::<Description>() as u16 }
    }
}

#[repr(C)]
struct HeapDescription<'a> {
    head: Head,
    reserved: u32,
    usage: u32,
    kind: u32,
    bytes_size: usize,
    bytes: &'a Bytes,
    category_and_name: [usize; 2],
}

/// A batch of one element.
#[repr(C)]
struct One<'a, T>(usize, usize, &'a T);

impl<'a, T> One<'a, T> {
    fn of(element: &'a T) -> Self {
        Self(1, size_of::<T>(), element)
    }
}

#[repr(C)]
struct NewRegions<'a> {
    head: Head,
    kind: u32,
    heap: HeapHandle,
    regions: One<'a, Bytes>,
    handles_out: usize,
}

#[repr(C)]
struct KnownRegions<'a, T> {
    head: Head,
    kind: u32,
    regions: One<'a, T>,
}

static_assertions::const_assert!(size_of::<ModuleInfo>() == 40 && size_of::<HeapDescription<'_>>() == 48);
static_assertions::const_assert!(
    size_of::<NewRegions<'_>>() == 48 && size_of::<KnownRegions<'_, u64>>() == 32
);

/// The sanitizer's name for an allocation that is shared out.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct HeapHandle(usize);

/// The first parameter of each is a domain, for which null is the default.
type Function<Result = ()> = unsafe extern "system" fn(usize, *const c_void) -> Result;

/// After the domain it takes a stream, and whether null is the per-thread one.
type MarkInitialized = unsafe extern "system" fn(usize, *mut c_void, u8, *const c_void);

/// A compute-sanitizer that runs this process.
pub(crate) struct Sanitizer {
    register_heap: Function<HeapHandle>,
    unregister_heap: Function,
    register_regions: Function,
    unregister_regions: Function,
    mark_initialized: Option<MarkInitialized>,
}

impl Sanitizer {
    /// The driver must have started.
    pub(crate) fn attached() -> Option<&'static Self> {
        static ATTACHED: OnceLock<Option<Sanitizer>> = OnceLock::new();
        ATTACHED.get_or_init(Self::load).as_ref()
    }

    fn load() -> Option<Self> {
        const SLOTS: usize = 63;
        let path = env::var_os("NVTX_INJECTION64_PATH")?;
        // The tool may keep the table's address, and its functions are called until the process ends.
        let slots = Box::into_raw(Box::new([None::<Function>; SLOTS]));
        let segment = Segment { id: 1, slot_count: SLOTS, slots: slots.cast() };
        let (size, segments) = (size_of::<ModuleInfo>() as u16, &raw const segment);
        let compatibility = COMPATIBILITY;
        let mut info = ModuleInfo {
            version: 3,
            size,
            module: 1,
            compatibility,
            segment_count: 1,
            segments,
            unused: [0; 2],
        };
        // SAFETY: by NVTX's convention that variable names a library with this entry, which fills each slot with null
        // or with the function of that number. Two of them have the types that they are given here.
        unsafe {
            let library = Box::leak(Box::new(Library::new(path).ok()?));
            let initialize = library.get::<unsafe extern "system" fn(*mut ModuleInfo) -> c_int>(
                c"InitializeInjectionNvtxExtension",
            );
            let slots = (initialize.ok()?(&raw mut info) != 0).then(|| *slots)?;
            Some(Self {
                register_heap: mem::transmute::<Function, Function<HeapHandle>>(slots[0]?),
                unregister_heap: slots[1]?,
                register_regions: slots[3]?,
                unregister_regions: slots[5]?,
                mark_initialized: mem::transmute::<Option<Function>, Option<MarkInitialized>>(slots[16]),
            })
        }
    }

    /// From now on kernels may touch only the blocks in this memory. The sanitizer refuses memory that is mapped by VMM.
    pub(crate) fn add_heap(&self, address: u64, len: usize) -> HeapHandle {
        let heap = HeapDescription {
            head: Head::of::<HeapDescription<'_>>(),
            reserved: 0,
            usage: PLAIN,
            kind: PLAIN,
            bytes_size: size_of::<Bytes>(),
            bytes: &Bytes { len, address },
            category_and_name: [0; 2],
        };
        // SAFETY: that is the description which the function takes.
        unsafe { (self.register_heap)(0, ptr::from_ref(&heap).cast()) }
    }

    /// Its blocks go with it.
    pub(crate) fn remove_heap(&self, heap: HeapHandle) {
        // SAFETY: the function takes a handle, and only `add_heap` makes one.
        unsafe { (self.unregister_heap)(0, ptr::with_exposed_provenance(heap.0)) }
    }

    /// The block counts as not yet written. There is no call to resize one, since after NVTX's initcheck 2025.3 has taken
    /// written bytes for unwritten ones.
    pub(crate) fn add_block(&self, heap: HeapHandle, address: u64, len: usize) {
        let (head, bytes) = (Head::of::<NewRegions<'_>>(), Bytes { len, address });
        let batch = NewRegions { head, kind: PLAIN, heap, regions: One::of(&bytes), handles_out: 0 };
        // SAFETY: that is the description which the function takes.
        unsafe { (self.register_regions)(0, ptr::from_ref(&batch).cast()) }
    }

    /// Has initcheck count these bytes of a block as written, from now on in `stream`, which does not capture.
    pub(crate) fn mark_written(&self, address: u64, len: usize, stream: StreamRef<'_>) {
        let Some((mark, _entered)) = self.mark_initialized.zip(stream.context().enter().ok()) else { return };
        let (head, bytes) = (Head::of::<KnownRegions<'_, Bytes>>(), Bytes { len, address });
        let batch = KnownRegions { head, kind: PLAIN, regions: One::of(&bytes) };
        // SAFETY: the stream is alive, and that is the description which the function takes.
        unsafe { mark(0, stream.raw().cast(), 0, ptr::from_ref(&batch).cast()) }
    }

    /// Kernels that have been launched may still touch it, since each is checked against the blocks at its launch.
    pub(crate) fn remove_block(&self, address: u64) {
        let head = Head::of::<KnownRegions<'_, u64>>();
        let batch = KnownRegions { head, kind: PLAIN, regions: One::of(&address) };
        // SAFETY: that is the description which the function takes.
        unsafe { (self.unregister_regions)(0, ptr::from_ref(&batch).cast()) }
    }
}
