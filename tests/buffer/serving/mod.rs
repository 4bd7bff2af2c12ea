//! What a server does to buffers: many streams, graphs and awaits, and pools at their limits.

mod limits;
mod memory;
mod waits;
