//! Kernels, copies and memsets, on any stream.

use std::ops::Range;

use cuda_allocator::cudarc::driver::{LaunchArgs, PushKernelArg};

use crate::model::{
    buffers::{Buffer, Effect, Live, Part, Source, Target, each},
    contract::{Contract, Outcome},
    driver::Formula,
    rig::{Mix, Rig, Stream, no_array},
    world::World,
};

/// A slot, and elements of its buffer.
type Choice = Option<(usize, Range<usize>)>;

pub fn launch(world: &mut World<'_>) -> Outcome {
    let Some(first) = world.any_buffer(None) else { return Ok(()) };
    let (to, from) = match world.rng.u32(..4) {
        0 => (Some(first), None),
        1 => (Some(first), world.any_buffer(Some(first))),
        _ => (None, Some(first)),
    };
    let stream = stream_for(world, first);
    launch_with(world, &stream, to, from)
}

/// The buffer's home, or any other stream.
fn stream_for(world: &mut World<'_>, slot: usize) -> Stream {
    let home = world.live(slot).buffer.home();
    if world.chance(25) && world.can_queue_on(&home) { home } else { world.any_stream() }
}

/// With event tracking off, a copy in a capture must be on some buffer's home or on the origin.
fn stream_for_copy(world: &mut World<'_>, slot: usize) -> Option<Stream> {
    let (stream, home) = (stream_for(world, slot), world.live(slot).buffer.home());
    let is_free =
        world.style.is_tracking || world.contract.capture.as_ref().is_none_or(|it| it.origin == stream.id);
    Some(if is_free { stream } else { home }).filter(|stream| world.can_queue_on(stream))
}

pub fn launch_with(
    world: &mut World<'_>,
    stream: &Stream,
    to: Option<usize>,
    from: Option<usize>,
) -> Outcome {
    let [to, from] =
        [to, from].map(|slot| slot.map(|it| (it, world.any_part_of(world.live(it).buffer.len()))));
    launch_on_parts(world, stream, to, from)
}

pub fn launch_on_parts(world: &mut World<'_>, stream: &Stream, to: Choice, from: Choice) -> Outcome {
    let [written, read] = [&to, &from].map(|it| it.clone().map(|(slot, range)| world.live(slot).part(range)));
    let effect = Effect { to: written, from: read, formula: Formula::Mix(world.rng.u32(..)) };
    let World { rig, contract, buffers, .. } = world;
    let run =
        |to: Option<Target<'_, '_>>, from: Option<Source<'_>>| mix(rig, contract, stream, effect, to, from);
    match (to, from) {
        (Some((to, written)), Some((from, read))) => {
            let [to, from] = pair(buffers, to, from);
            to.with_target(&written, |to| from.with_source(&read, |from| run(Some(to), Some(from))))
        }
        (Some((to, written)), None) => buffer(buffers, to).with_target(&written, |to| run(Some(to), None)),
        (None, Some((from, read))) => buffer(buffers, from).with_source(&read, |from| run(None, Some(from))),
        (None, None) => unreachable!(),
    }
}

pub fn mix(
    rig: &Rig,
    contract: &mut Contract,
    stream: &Stream,
    effect: Effect,
    to: Option<Target<'_, '_>>,
    from: Option<Source<'_>>,
) -> Outcome {
    let Formula::Mix(salt) = effect.formula else { unreachable!() };
    let [to_len, from_len] =
        [&effect.to, &effect.from].map(|part| part.as_ref().map_or(0, |it| it.range.len()));
    let mix = Mix { skip: 0, to_len, from_len, salt: salt as usize };
    let launch = || rig.launch(stream, &mix, |it| push_target(it, to), |it| push_source(it, from));
    Ok(contract.queue("launch", stream.id, effect, launch)?)
}

fn push_target<'a, 'b: 'a>(launch: &mut LaunchArgs<'a>, to: Option<Target<'b, '_>>) {
    let Some(to) = to else { return no_array(launch) };
    each!(Target, to, it => launch.arg(it));
}

fn push_source<'a, 'b: 'a>(launch: &mut LaunchArgs<'a>, from: Option<Source<'b>>) {
    let Some(from) = from else { return no_array(launch) };
    each!(Source, from, it => launch.arg(it));
}

pub fn buffer(buffers: &mut [Option<Live>], slot: usize) -> &mut Buffer {
    &mut buffers[slot].as_mut().unwrap().buffer
}

fn pair(buffers: &mut [Option<Live>], a: usize, b: usize) -> [&mut Buffer; 2] {
    buffers.get_disjoint_mut([a, b]).unwrap().map(|live| &mut live.as_mut().unwrap().buffer)
}

/// Either cudarc's `memcpy_dtod` or the crate's `copy_from`.
pub fn copy(world: &mut World<'_>) -> Outcome {
    let Some(to) = world.any_buffer(None) else { return Ok(()) };
    let Some(from) = world.any_buffer(Some(to)) else { return Ok(()) };
    let lens = [to, from].map(|slot| world.live(slot).buffer.len());
    let (len, is_own) = (world.any_part_of(lens[0].min(lens[1])).len(), world.rng.bool());
    let [written, read] = lens.map(|within| world.any_range(len, within));
    let stream = if is_own { Some(world.live(to).buffer.home()) } else { stream_for_copy(world, to) };
    let Some(stream) = stream.filter(|stream| world.can_queue_on(stream)) else { return Ok(()) };
    let effect = Effect::copy(world.live(to).part(written.clone()), world.live(from).part(read.clone()));
    let [to, from] = pair(&mut world.buffers, to, from);
    let copy = |to: Target<'_, '_>, from: Source<'_>| -> Outcome {
        each!(Target, to, to => each!(Source, from, from => match is_own {
            true => Ok(to.copy_from(from)?),
            false => Ok(stream.memcpy_dtod(from, to)?),
        }))
    };
    world.contract.copy(if is_own { "copy_from" } else { "memcpy_dtod" }, stream.id, effect, || {
        to.with_target(&written, |to| from.with_source(&read, |from| copy(to, from)))
    })
}

/// cudarc's copies with a whole pinned buffer as their `HostSlice`.
pub fn copy_with_pinned(world: &mut World<'_>) -> Outcome {
    let Some(host) = world.any_buffer(None) else { return Ok(()) };
    let Some(device) = world.any_buffer(Some(host)) else { return Ok(()) };
    let [len, within] = [host, device].map(|slot| world.live(slot).buffer.len());
    let Some(stream) = stream_for_copy(world, device).filter(|_| len <= within) else { return Ok(()) };
    let (range, is_upload) = (world.any_range(len, within), world.rng.bool());
    let (whole, part) = (world.live(host).whole(), world.live(device).part(range.clone()));
    let [Buffer::Pinned(host), device] = pair(&mut world.buffers, host, device) else { return Ok(()) };
    Ok(match is_upload {
        true => world.contract.copy("memcpy_htod", stream.id, Effect::copy(part, whole), || {
            device.with_target(&range, |to| each!(Target, to, to => stream.memcpy_htod(host, to)))
        }),
        false => world.contract.copy("memcpy_dtoh", stream.id, Effect::copy(whole, part), || {
            device.with_source(&range, |from| each!(Source, from, from => stream.memcpy_dtoh(from, host)))
        }),
    }?)
}

pub fn memset(world: &mut World<'_>) -> Outcome {
    let Some(slot) = world.any_buffer(None) else { return Ok(()) };
    let Some(stream) = stream_for_copy(world, slot) else { return Ok(()) };
    let range = world.any_part_of(world.live(slot).buffer.len());
    let effect = Effect::write(world.live(slot).part(range.clone()), Formula::Zero);
    Ok(world.contract.copy("memset_zeros", stream.id, effect, || {
        buffer(&mut world.buffers, slot)
            .with_target(&range, |to| each!(Target, to, to => stream.memset_zeros(to)))
    })?)
}

/// A slot, and the two equal halves of its buffer.
fn halves(world: &mut World<'_>) -> Option<(usize, [Part; 2])> {
    let slot = world.any_buffer(None)?;
    let (live, mid) = (world.live(slot), world.live(slot).buffer.len() / 2);
    (mid > 0).then(|| (slot, [0..mid, mid..2 * mid].map(|range| live.part(range))))
}

pub fn copy_within(world: &mut World<'_>) -> Outcome {
    let Some((slot, [left, right])) = halves(world) else { return Ok(()) };
    let (home, mid) = (world.live(slot).buffer.home(), left.range.end);
    if !world.can_queue_on(&home) {
        return Ok(());
    }
    let copy = || each!(Buffer, buffer(&mut world.buffers, slot), it => it.copy_within(..mid, mid));
    Ok(world.contract.queue("copy_within", home.id, Effect::copy(right, left), copy)?)
}

/// Two views that are alive at once take turns on several streams.
pub fn split(world: &mut World<'_>) -> Outcome {
    let Some((slot, [left, right])) = halves(world) else { return Ok(()) };
    let (mid, streams) = (left.range.end, [(); 2].map(|()| stream_for(world, slot)));
    let (last, formula) = (stream_for_copy(world, slot), Formula::Mix(world.rng.u32(..)));
    let World { rig, contract, buffers, .. } = world;
    let mut both = each!(Buffer, buffer(buffers, slot), it => it.slice_mut(..2 * mid))?;
    let (mut first, mut second) = both.split_at_mut(mid)?;
    let effect = Effect::write(left.clone(), formula.clone());
    mix(rig, contract, &streams[0], effect, Some(Target::View(&mut first)), None)?;
    let effect = Effect { to: Some(right.clone()), from: Some(left.clone()), formula };
    let from = Source::View(&first.as_view());
    mix(rig, contract, &streams[1], effect, Some(Target::View(&mut second)), Some(from))?;
    let Some(last) = last else { return Ok(()) };
    Ok(contract
        .copy("memcpy_dtod", last.id, Effect::copy(left, right), || last.memcpy_dtod(&second, &mut first))?)
}

pub fn move_to(world: &mut World<'_>) -> Outcome {
    let Some(slot) = world.any_buffer(None) else { return Ok(()) };
    let (stream, Part { shadow, .. }) = (world.any_stream(), world.live(slot).whole());
    let earlier = shadow.borrow().earlier_work(true);
    world.contract.waits.may_follow(stream.id, &earlier);
    each!(Buffer, buffer(&mut world.buffers, slot), it => it.move_to(&stream))?;
    let name = format!("move b{} to s{}", shadow.borrow().name, stream.id);
    if world.contract.capture.is_some() {
        // The graph may hold the buffer, though it touches no element.
        world.contract.queued(&name, stream.id, Effect::read(world.live(slot).part(0..0)));
    } else {
        world.contract.done(name);
    }
    let mut record = shadow.borrow_mut();
    record.home = stream.id;
    // After a move in a capture, the work on the old home may be left for the next use to follow.
    record.note_use(&earlier, true);
    Ok(())
}
