//! Plain device memory and blocking copies.
