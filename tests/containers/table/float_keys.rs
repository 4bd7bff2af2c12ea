//! A key that both the CPU and the kernels in Rust use.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

/// As in `kernels.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Reading {
    pub sensor: u32,
    pub gain: f16,
    pub bias: bf16,
    pub place: [f32; 2],
    pub level: f64,
}
