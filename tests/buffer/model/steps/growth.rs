//! Changing a buffer's length and capacity.

use cuda_allocator::{Error, OnDevice};

use super::{
    making::{describe, drop_slot, free_slot},
    uses::buffer,
};
use crate::model::{
    buffers::{Buffer, Effect, Kind, each},
    contract::Outcome,
    driver::{Formula, gpu},
    world::World,
};

/// No buffer grows beyond this many elements.
const MAX_LEN: usize = 8 << 10;

pub fn with_max_len(world: &mut World<'_>) -> Outcome {
    let (slot, home, len) = (free_slot(world, None), world.any_stream(), world.any_len());
    world.adopt(slot, Buffer::Arena(OnDevice::with_max_len(world.arena.clone(), MAX_LEN, &home)?));
    world.contract.done(format!("with_max_len {:?} on s{}", world.live(slot).whole(), home.id));
    grow(world, slot, len, true)?;
    if world.live(slot).buffer.len() == 0 {
        drop_slot(world, slot);
    }
    Ok(())
}

pub fn resize(world: &mut World<'_>) -> Outcome {
    let Some(slot) = world.any_buffer(None) else { return Ok(()) };
    let len = world.live(slot).buffer.len();
    let (longer, choice) = (MAX_LEN.min(len + world.any_len()), world.rng.u32(..4));
    if choice > 0 && longer > len {
        return grow(world, slot, longer, choice > 1);
    }
    let shorter = world.rng.usize(1..=len);
    each!(Buffer, buffer(&mut world.buffers, slot), it => it.resize(shorter))?;
    world.contract.done(format!("truncate to {:?}", world.live(slot).whole()));
    Ok(())
}

/// Calls `resize`, or else `reserve`.
fn grow(world: &mut World<'_>, slot: usize, len: usize, is_resize: bool) -> Outcome {
    let (is_held, old) = (world.live(slot).is_held(), world.live(slot).whole());
    let (shadow, target) = (&old.shadow, buffer(&mut world.buffers, slot));
    let (kind, home, before) = (target.kind(), target.home().id, target.addresses());
    let capacity = each!(Buffer, &*target, it => it.capacity());
    world.contract.may_use(home, &Effect::write(old.clone(), Formula::Zero));
    if kind == Kind::Pinned && len > capacity {
        world.contract.waits.may_block_on(home);
    }
    let taken = if len > capacity { len.max(2 * capacity) } else { 0 };
    let grown = world.contract.allocate(kind, taken, || {
        match each!(Buffer, &mut *target, it => if is_resize { it.resize(len) } else { it.reserve(len - it.len()) }) {
            Err(Error::HeldByGraph { .. }) if is_held => Ok(()),
            result => result,
        }
    })?;
    let (after, len) = (target.addresses(), target.len());
    let has_moved = after.start != before.start;
    if has_moved {
        // The old block is dropped behind the copy that reads it.
        let end = gpu().clock(home);
        shadow.borrow_mut().note_use(&end, true);
        world.contract.will_free(&shadow.borrow(), &[]);
    }
    let mut record = shadow.borrow_mut();
    (record.addresses, record.completion) = (after, None);
    let longest = len.max(record.values.len());
    record.values.resize(longest, 0);
    drop(record);
    world.check_apart(&shadow.borrow());
    if grown.is_none() {
        return Ok(());
    }
    world.contract.took_memory(&shadow.borrow());
    let name = describe(world, slot, if is_resize { "resize" } else { "reserve" });
    if len > old.range.end {
        world.contract.queued(
            &name,
            home,
            Effect::write(world.live(slot).part(old.range.end..len), Formula::Zero),
        );
    } else {
        world.contract.done(format!("{name} {old:?}"));
    }
    Ok(())
}

pub fn shrink_to_fit(world: &mut World<'_>) -> Outcome {
    let Some(slot) = world.any_buffer(None) else { return Ok(()) };
    let (is_held, part) = (world.live(slot).is_held(), world.live(slot).whole());
    world.contract.may_wait_for(&part.shadow.borrow(), true);
    world.contract.will_free(&part.shadow.borrow(), &[]);
    let target = buffer(&mut world.buffers, slot);
    match each!(Buffer, &mut *target, it => it.shrink_to_fit()) {
        Err(Error::HeldByGraph { .. }) if is_held => {}
        result => result?,
    }
    part.shadow.borrow_mut().addresses = target.addresses();
    world.contract.done(format!("shrink_to_fit {part:?}"));
    Ok(())
}
