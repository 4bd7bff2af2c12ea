//! The values that atomics give to one thread, on the heap and on the stack. `threads.rs` has their orderings.

use alloc::boxed::Box;
use core::{
    hint::black_box,
    sync::atomic::{Ordering::*, *},
};

use super::case::*;

/// Gives the results of every operation on the middle of three atomics, and then the values of all three.
macro_rules! every_operation {
    ($cells:expr, $a:ident, $b:ident) => {{
        let cells = $cells;
        let cell = &cells[1];
        let arithmetic =
            [cell.fetch_add($b, Relaxed), cell.fetch_sub($a, Release), cell.fetch_sub(1, SeqCst)];
        let logic = [cell.fetch_xor($a, AcqRel), cell.fetch_nand($b, Acquire), cell.fetch_or($a, SeqCst)];
        let others = [cell.fetch_and($b, Relaxed), cell.fetch_max($a, AcqRel), cell.fetch_min($b, Relaxed)];
        let exchanges = [
            cell.compare_exchange($b, $a, AcqRel, Acquire),
            cell.compare_exchange($b, 1, SeqCst, Relaxed),
            cell.fetch_update(Release, Acquire, |old| old.checked_add($b)),
            Ok(cell.swap($b, AcqRel)),
        ];
        cells[0].store($b, SeqCst);
        fence(SeqCst);
        (arithmetic, logic, others, exchanges, cells.each_ref().map(|it| it.load(Acquire)))
    }};
}

macro_rules! of_types {
    ($($t:ty: $atomic:ty),*) => {[$(cases! {
        |a: $t, b: $t| every_operation!(black_box(Box::new([a; 3].map(<$atomic>::new))), a, b);
        |a: $t, b: $t| { let stack = [a; 3].map(<$atomic>::new); every_operation!(black_box(&stack), a, b) };
        // Here the compiler knows that they are on the stack.
        |a: $t, b: $t, n: u8| {
            let stack = [[a; 3], [b; 3]].map(|row| row.map(<$atomic>::new));
            every_operation!(&stack[usize::from(n) % 2], a, b)
        };
    }),*]};
}

pub static CASES: &[&[Case]] = &of_types!(
    u8: AtomicU8, i8: AtomicI8, u16: AtomicU16, i16: AtomicI16,
    u32: AtomicU32, i32: AtomicI32, u64: AtomicU64, i64: AtomicI64
);
