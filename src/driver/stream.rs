//! Streams, events and asynchronous copies.
