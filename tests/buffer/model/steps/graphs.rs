//! Capturing, launching and dropping graphs.

use std::rc::Rc;

use cuda_allocator::{Error, Graph};

use super::making;
use crate::model::{
    buffers::{Effect, Part},
    contract::{Outcome, Script},
    driver::{Check, gpu},
    world::{BUFFERS, Captured, GRAPHS, World},
};

/// The streams that take part may come to follow each other, and no others may change.
pub fn capture(world: &mut World<'_>) -> Outcome {
    let slot = world.rng.usize(..GRAPHS);
    drop_slot(world, slot);
    // Half of the graphs are on one stream, so that they share memory.
    let index = if world.rng.bool() { 1 } else { world.rng.usize(1..world.streams.len()) };
    let origin = world.streams[index].clone();
    let seeds: Vec<_> = (0..world.rng.usize(1..10)).map(|_| world.rng.u64(..)).collect();
    world.contract.done(format!("capture g{slot} on s{}:", origin.id));
    let is_apart = world.chance(30);
    world.contract.capture =
        Some(Script { slot, origin: origin.id, is_apart, effects: vec![], streams: vec![origin.id] });
    // SAFETY: the work uses only buffers and the rig's kernel, and `made_by` keeps new buffers from being read early.
    let captured = unsafe { Graph::capture(&origin, || seeds.iter().try_for_each(|&seed| world.step(seed))) };
    let script = world.contract.capture.take().unwrap();
    world.contract.waits.may_meet(&script.streams);
    world.contract.done(format!("end of the capture of g{slot}"));
    world.graphs[slot] = Some(Captured { graph: captured?.0, script });
    world.buffers.iter().flatten().for_each(|live| world.check_apart(&live.shadow.borrow()));
    Ok(())
}

/// One graph, or all of them straight after each other.
pub fn launch(world: &mut World<'_>) -> Outcome {
    let (first, count) = (world.rng.usize(..GRAPHS), if world.chance(30) { GRAPHS } else { 1 });
    (first..first + count).try_for_each(|slot| launch_slot(world, slot % GRAPHS))
}

fn launch_slot(world: &mut World<'_>, slot: usize) -> Outcome {
    let Some(Captured { graph, script }) = &mut world.graphs[slot] else { return Ok(()) };
    script.effects.iter().for_each(|effect| world.contract.may_use(script.origin, effect));
    let parts = script.effects.iter().flat_map(Effect::parts).map(|(part, _)| part);
    let returned: Vec<_> = parts.clone().filter(|part| part.shadow.borrow().is_returned).collect();
    match graph.launch() {
        Err(Error::CannotReplay { .. }) if !returned.is_empty() => {
            world.contract.done(format!("g{slot} cannot be launched"));
            return Ok(());
        }
        result => result?,
    }
    if let Some(part) = returned.iter().find(|part| !part.range.is_empty()) {
        gpu().report(Check::Lifetime, format!("g{slot} is launched, though the CPU has {part:?}"));
    }
    let end = gpu().clock(script.origin);
    script.effects.iter().for_each(|effect| effect.apply(&end));
    let is_live =
        |part: &&Part| world.buffers.iter().flatten().any(|it| Rc::ptr_eq(&it.shadow, &part.shadow));
    parts.filter(is_live).for_each(|part| part.expect_on(script.origin));
    world.buffers.iter_mut().flatten().for_each(|live| _ = live.made_by.take_if(|graph| *graph == slot));
    world.contract.done(format!("launch g{slot} on s{}, now at {end:?}", script.origin));
    Ok(())
}

pub fn drop_any(world: &mut World<'_>) -> Outcome {
    let slot = world.rng.usize(..GRAPHS);
    drop_slot(world, slot);
    Ok(())
}

/// The buffers that the graph made go too if it was never launched, since nothing has written them.
pub fn drop_slot(world: &mut World<'_>, slot: usize) {
    let Some(Captured { graph, script }) = world.graphs[slot].take() else { return };
    let mut homes = script.streams;
    for (part, _) in script.effects.iter().flat_map(Effect::parts) {
        homes.push(part.shadow.borrow().home);
        world.contract.will_free(&part.shadow.borrow(), &[script.origin]);
    }
    world.contract.drop(format!("g{slot}"), graph, &homes);
    for buffer in 0..BUFFERS {
        if world.buffers[buffer].as_ref().is_some_and(|live| live.made_by == Some(slot)) {
            making::drop_slot(world, buffer);
        }
    }
}
