//! Stream capture, and the calls that invalidate one.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::context::Context;
use super::graph::{GRAPHS, Graph, Node};
use super::stream::{Kind, Stream, resolve};
use super::work::Work;
use super::{Result, Status, answer, call};
use crate::boundary::{Handle, Ptr, lock, new_handle, this_thread};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

/// For each stream of a capture, its latest node that some point depends on.
type Clock = BTreeMap<Handle, usize>;

/// A point within a capture.
#[derive(Clone)]
pub struct Position {
    pub capture: Handle,
    clock: Clock,
}

struct Capture {
    id: Handle,
    origin: Handle,
    thread: usize,
    mode: u32,
    valid: bool,
    graph: Graph,
    members: BTreeMap<Handle, (Arc<Stream>, Clock)>,
}

static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());

thread_local!(static MODE: Cell<u32> = const { Cell::new(GLOBAL) });

impl Capture {
    fn has(&self, stream: &Stream) -> bool {
        self.members.contains_key(&stream.id)
    }

    fn streams_in<'a>(&'a self, context: &'a Context) -> impl Iterator<Item = &'a Arc<Stream>> {
        let streams = self.members.values().map(|(stream, _)| stream);
        streams.filter(move |stream| std::ptr::eq(&*stream.context, context))
    }

    fn clock(&mut self, stream: &Stream) -> &mut Clock {
        &mut self.members.get_mut(&stream.id).unwrap().1
    }
}

fn with_capture<T>(stream: &Stream, body: impl FnOnce(&mut Capture) -> T) -> Result<Option<T>> {
    match lock(&CAPTURES)
        .iter_mut()
        .find(|capture| capture.has(stream))
    {
        Some(capture) if !capture.valid => Err(Status::STREAM_CAPTURE_INVALIDATED),
        capture => Ok(capture.map(body)),
    }
}

/// Adds `work` to the stream's capture, and says whether there is one.
pub fn add(stream: &Stream, work: &Work) -> Result<bool> {
    let added = with_capture(stream, |capture| {
        let after = capture.clock(stream).values().copied().collect();
        let (work, branch) = (work.clone(), stream.id);
        capture.graph.nodes.push(Node {
            work,
            branch,
            after,
        });
        let node = capture.graph.nodes.len();
        capture.clock(stream).insert(stream.id, node);
    });
    Ok(added?.is_some())
}

pub fn note_nccl_kernel(stream: &Stream) -> Result {
    with_capture(stream, |capture| capture.graph.has_nccl_kernel = true).map(drop)
}

pub fn position(stream: &Stream) -> Result<Option<Position>> {
    with_capture(stream, |capture| Position {
        capture: capture.id,
        clock: capture.clock(stream).clone(),
    })
}

/// Makes `stream` depend on `position`, which draws it into that capture.
pub fn join(stream: &Arc<Stream>, position: &Position) -> Result {
    forbid(Status::STREAM_CAPTURE_MERGE, |capture| {
        capture.has(stream) && capture.id != position.capture
    })?;
    if stream.kind == Kind::Null {
        forbid(Status::STREAM_CAPTURE_IMPLICIT, |capture| {
            capture.id == position.capture
        })?;
    }
    let mut captures = lock(&CAPTURES);
    let capture = captures
        .iter_mut()
        .find(|capture| capture.id == position.capture);
    let members = &mut capture.ok_or(Status::INVALID_VALUE)?.members;
    let (_, clock) = members
        .entry(stream.id)
        .or_insert((stream.clone(), Clock::new()));
    for (&other, &node) in &position.clock {
        let known = clock.entry(other).or_default();
        *known = node.max(*known);
    }
    Ok(())
}

/// Invalidates the captures that a call conflicts with, and then fails it.
fn forbid(status: Status, conflicts: impl Fn(&Capture) -> bool) -> Result {
    let mut result = Ok(());
    for capture in lock(&CAPTURES)
        .iter_mut()
        .filter(|capture| conflicts(capture))
    {
        capture.valid = false;
        result = Err(status);
    }
    result
}

pub fn forbid_on(stream: &Stream, status: Status) -> Result {
    forbid(status, |capture| capture.has(stream))
}

pub fn forbid_in(context: &Context) -> Result {
    forbid(Status::STREAM_CAPTURE_UNSUPPORTED, |capture| {
        capture.streams_in(context).next().is_some()
    })
}

pub fn forbid_null_stream(context: &Context) -> Result {
    forbid(Status::STREAM_CAPTURE_IMPLICIT, |capture| {
        capture
            .streams_in(context)
            .any(|stream| stream.kind == Kind::Blocking)
    })
}

/// For calls that wait, query or allocate, which the capture modes govern on any stream.
pub fn forbid_by_mode() -> Result {
    forbid(Status::STREAM_CAPTURE_UNSUPPORTED, |capture| {
        if capture.thread == this_thread() {
            MODE.get() != RELAXED && capture.mode != RELAXED
        } else {
            MODE.get() == GLOBAL && capture.mode == GLOBAL
        }
    })
}

/// The host asked about a captured event.
pub fn invalidate(position: &Position) -> Status {
    let _ = forbid(Status::CAPTURED_EVENT, |capture| {
        capture.id == position.capture
    });
    Status::CAPTURED_EVENT
}

pub fn abandon(stream: &Stream) {
    lock(&CAPTURES).retain(|capture| capture.origin != stream.id);
}

pub extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    call(|| {
        let stream = resolve(stream)?;
        if stream.kind == Kind::Null {
            return Err(Status::STREAM_CAPTURE_UNSUPPORTED);
        }
        if position(&stream)?.is_some() {
            return Err(Status::ILLEGAL_STATE);
        }
        lock(&CAPTURES).push(Capture {
            id: new_handle(),
            origin: stream.id,
            thread: this_thread(),
            mode,
            valid: true,
            graph: Graph::default(),
            members: BTreeMap::from([(stream.id, (stream, Clock::new()))]),
        });
        Ok(())
    })
}

pub extern "C" fn cuStreamEndCapture(stream: Handle, out: Ptr<Handle>) -> Status {
    out.set(0);
    answer(out, || {
        let stream = resolve(stream)?;
        forbid(Status::STREAM_CAPTURE_UNMATCHED, |capture| {
            capture.has(&stream) && capture.origin != stream.id
        })?;
        let ended = lock(&CAPTURES)
            .extract_if(.., |capture| capture.has(&stream))
            .next();
        let capture = ended.ok_or(Status::ILLEGAL_STATE)?;
        let seen = &capture.members[&stream.id].1;
        if capture.mode != RELAXED && capture.thread != this_thread() {
            Err(Status::STREAM_CAPTURE_WRONG_THREAD)
        } else if !capture.valid {
            Err(Status::STREAM_CAPTURE_INVALIDATED)
        } else if capture
            .members
            .iter()
            .any(|(id, (_, clock))| seen.get(id) < clock.get(id))
        {
            Err(Status::STREAM_CAPTURE_UNJOINED)
        } else {
            Ok(GRAPHS.add(capture.graph))
        }
    })
}

pub extern "C" fn cuStreamIsCapturing(stream: Handle, out: Ptr<u32>) -> Status {
    answer(out, || {
        let stream = resolve(stream)?;
        let captures = lock(&CAPTURES);
        let mut neighbours = captures
            .iter()
            .flat_map(|capture| capture.streams_in(&stream.context));
        if stream.kind == Kind::Null && neighbours.any(|other| other.kind == Kind::Blocking) {
            return Err(Status::STREAM_CAPTURE_IMPLICIT);
        }
        let capture = captures.iter().find(|capture| capture.has(&stream));
        Ok(capture.map_or(0, |capture| if capture.valid { 1 } else { 2 }))
    })
}

/// A capture's id names its graph too. It tells of no nodes.
pub extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: Handle,
    status: Ptr<u32>,
    id: Ptr<Handle>,
    graph: Ptr<Handle>,
    _nodes: Ptr<usize>,
    count: Ptr<usize>,
) -> Status {
    answer(status, || {
        let Some(position) = position(&*resolve(stream)?)? else {
            return Ok(0);
        };
        id.set(position.capture);
        graph.set(position.capture);
        count.set(0);
        Ok(1)
    })
}

/// Only for the graph of a capture.
pub extern "C" fn cuGraphAddEventRecordNode(
    out: Ptr<Handle>,
    graph: Handle,
    _after: Ptr<Handle>,
    _count: usize,
    event: Handle,
) -> Status {
    answer(out, || {
        let mut captures = lock(&CAPTURES);
        let capture = captures.iter_mut().find(|capture| capture.id == graph);
        (capture.ok_or(Status::INVALID_VALUE)?.graph.records).push(event);
        Ok(new_handle())
    })
}

pub extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Ptr<u32>) -> Status {
    let new = mode.get();
    answer(mode, || Ok(MODE.replace(new)))
}
