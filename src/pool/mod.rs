//! The pool behind all three allocators.
