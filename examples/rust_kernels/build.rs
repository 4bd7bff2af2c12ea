fn main() {
    cuda_allocator_build::kernels();
}
