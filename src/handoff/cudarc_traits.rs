//! cudarc's traits, so that its launches, copies and libraries take this crate's buffers as they are.

use std::sync::Arc;

use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, HostSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};

use super::{DeviceArray, DeviceView, DeviceViewMut, IntoDevice, OnDevice, Shared, ZeroCopyAlloc};

impl<C: DeviceArray> DeviceSlice<C::Element> for OnDevice<C> {
    fn len(&self) -> usize {
        self.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream()
    }
}

impl<C: DeviceArray> DevicePtr<C::Element> for OnDevice<C> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.loan.address, self.timeline().read_on(stream))
    }
}

impl<C: DeviceArray> DevicePtrMut<C::Element> for OnDevice<C> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.loan.address, self.timeline_mut().write_on(stream))
    }
}

/// The safe way to give cudarc's `memcpy_htod` and `memcpy_dtoh` pinned or managed memory.
impl<C: DeviceArray<Allocator: ZeroCopyAlloc>> HostSlice<C::Element> for OnDevice<C> {
    fn len(&self) -> usize {
        self.len()
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [C::Element], SyncOnDrop<'a>) {
        (self.loan.collection().elements(), self.timeline().read_on(stream))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [C::Element], SyncOnDrop<'a>) {
        let (collection, parts) = self.loan.collection_mut();
        (collection.elements_mut(), parts[0].timeline.write_on(stream))
    }
}

macro_rules! readable_view {
    ($view:ident) => {
        impl<T> DeviceSlice<T> for $view<'_, T> {
            fn len(&self) -> usize {
                self.len()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.stream()
            }
        }

        impl<T> DevicePtr<T> for $view<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                (self.span.address, self.timeline.read_on(stream))
            }
        }

        // SAFETY: the argument is a device address that is borrowed for as long as the builder lives.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $view<'_, T>> for LaunchArgs<'a> {
            fn arg(&mut self, view: &'b $view<'_, T>) -> &mut Self {
                view.timeline.read_at_home();
                self.arg(&view.span.address)
            }
        }
    };
}

readable_view!(DeviceView);
readable_view!(DeviceViewMut);

impl<T> DevicePtrMut<T> for DeviceViewMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.span.address, self.timeline.write_on(stream))
    }
}

// SAFETY: the argument is a device address that is borrowed for as long as the builder lives.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut DeviceViewMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b mut DeviceViewMut<'_, T>) -> &mut Self {
        view.timeline.write_at_home();
        self.arg(&view.span.address)
    }
}

// SAFETY: the argument is `DeviceRepr`, and is borrowed for as long as the builder lives.
unsafe impl<'a, 'b: 'a, C: IntoDevice> PushKernelArg<&'b OnDevice<C>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b OnDevice<C>) -> &mut Self {
        buffer.timeline().read_at_home();
        self.arg(&buffer.loan.argument)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, C: IntoDevice> PushKernelArg<&'b mut OnDevice<C>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b mut OnDevice<C>) -> &mut Self {
        buffer.timeline_mut().write_at_home();
        self.arg(&buffer.loan.argument)
    }
}

// SAFETY: as above. Only kernels use a shared array, so there is nothing to order.
unsafe impl<'a, 'b: 'a, C: DeviceArray> PushKernelArg<&'b Shared<C>> for LaunchArgs<'a> {
    fn arg(&mut self, array: &'b Shared<C>) -> &mut Self {
        self.arg(&array.loan.address)
    }
}
