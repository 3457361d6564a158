//! Streams: a queue and a worker thread each.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;

use super::context::{self, Context};
use super::heap::{self, Span};
use super::order::{Clock, Order};
use super::races::Mode;
use super::work::{self, Job, Work};
use super::{Result, Status, answer, call, capture, injected};
use crate::boundary::{Handle, Handles, Ptr, lock, new_handle, spawn, wait_until};
use crate::caller::Caller;
use crate::settings::SETTINGS;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Null,
    /// Waits for the null stream, which waits for it.
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub id: Handle,
    pub context: Arc<Context>,
    pub kind: Kind,
    queue: Mutex<Queue>,
    submitted: Condvar,
    /// A job has finished, or a blocked launch has got in.
    completed: Condvar,
}

struct Queue {
    order: Order,
    jobs: VecDeque<Job>,
    submitted: u64,
    completed: u64,
    /// The numbers of the jobs that are unfinished launches. Nothing else fills the queue.
    launches: VecDeque<u64>,
    /// A thread waits for room, and every other call that uses the queue waits behind it.
    is_blocked: bool,
    closed: bool,
    worker: Option<JoinHandle<()>>,
}

impl Queue {
    fn new(order: Order) -> Self {
        Self {
            order,
            jobs: VecDeque::new(),
            submitted: 0,
            completed: 0,
            launches: VecDeque::new(),
            is_blocked: false,
            closed: false,
            worker: None,
        }
    }

    fn is_full(&self) -> bool {
        self.launches.len() >= SETTINGS.queue_depth
    }

    fn push(&mut self, job: Job) {
        self.jobs.push_back(job);
        self.submitted += 1;
    }

    /// Returns the job's number.
    fn push_work(&mut self, work: &Work) -> u64 {
        let job = work(&mut self.order);
        self.push(job);
        self.submitted
    }

    fn complete_one(&mut self) {
        self.completed += 1;
        while self.launches.front() == Some(&self.completed) {
            self.launches.pop_front();
        }
    }
}

/// The moment at which a stream has finished its first so many jobs.
#[derive(Clone)]
pub struct Point {
    stream: Arc<Stream>,
    jobs: u64,
    clock: Clock,
}

impl Point {
    fn is_reached(&self) -> bool {
        lock(&self.stream.queue).completed >= self.jobs
    }

    fn wait(&self) {
        let Stream {
            queue, completed, ..
        } = &*self.stream;
        drop(wait_until(queue, completed, |queue| {
            queue.completed >= self.jobs
        }));
    }

    /// A wait by a graph's node.
    pub fn job_after(self, order: &mut Order) -> Job {
        order.clock.join(&self.clock);
        Box::new(move || self.wait())
    }

    /// A wait by the host.
    pub fn synchronize(&self) {
        self.wait();
        self.clock.mark_awaited();
    }

    /// A query by the host, which is as good as a wait if it succeeds.
    pub fn query(&self) -> Result {
        if !self.is_reached() {
            return Err(Status::NOT_READY);
        }
        self.clock.mark_awaited();
        Ok(())
    }
}

/// What recording an event takes down.
#[derive(Clone)]
pub enum Mark {
    Live(Point),
    Captured(capture::Position),
}

static STREAMS: Handles<Stream> = Handles::new("stream");

struct PerThread(Arc<Stream>);

impl Drop for PerThread {
    fn drop(&mut self) {
        self.0.close();
    }
}

thread_local!(static PER_THREAD: RefCell<Vec<PerThread>> = const { RefCell::new(Vec::new()) });

pub fn resolve(handle: Handle) -> Result<Arc<Stream>> {
    resolve_in(handle, context::current)
}

/// The stream that `handle` names on this thread. The default streams are those of `context`.
pub fn resolve_in(
    handle: Handle,
    context: impl FnOnce() -> Result<Arc<Context>>,
) -> Result<Arc<Stream>> {
    match handle {
        0 | 1 => Ok(context()?.null_stream()),
        2 => {
            let context = context()?;
            let find = |streams: &RefCell<Vec<PerThread>>| {
                let mut streams = streams.borrow_mut();
                if let Some(own) = streams
                    .iter()
                    .find(|own| Arc::ptr_eq(&own.0.context, &context))
                {
                    return own.0.clone();
                }
                let stream = Stream::start(&context, Kind::Blocking, None);
                streams.push(PerThread(stream.clone()));
                stream
            };
            PER_THREAD.try_with(find).or(Err(Status::INVALID_HANDLE))
        }
        _ => Ok(STREAMS.get(handle)),
    }
}

impl Stream {
    pub fn start(context: &Arc<Context>, kind: Kind, maker: Option<Caller>) -> Arc<Self> {
        let (id, device) = (new_handle(), context.device);
        let name = match kind {
            Kind::Null => format!("the null stream of device {device}"),
            Kind::Blocking => format!("blocking or per-thread stream {id:#x} of device {device}"),
            Kind::NonBlocking => format!("stream {id:#x} of device {device}"),
        };
        let stream = Arc::new(Self {
            id,
            context: context.clone(),
            kind,
            queue: Mutex::new(Queue::new(Order::new(name, maker))),
            submitted: Condvar::new(),
            completed: Condvar::new(),
        });
        context.add_stream(stream.clone());
        let own = stream.clone();
        lock(&stream.queue).worker = Some(spawn("stream", move || own.work()));
        stream
    }

    fn work(&self) {
        let next = || {
            let ready = |queue: &mut Queue| queue.closed || !queue.jobs.is_empty();
            wait_until(&self.queue, &self.submitted, ready)
                .jobs
                .pop_front()
        };
        while let Some(job) = next() {
            job();
            lock(&self.queue).complete_one();
            self.completed.notify_all();
        }
        let clock = lock(&self.queue).order.clock.clone();
        self.context.remove_stream(self, &clock);
    }

    /// Lets queued work finish, without waiting for it.
    pub fn close(&self) {
        let mut queue = lock(&self.queue);
        queue.closed = true;
        let idle_worker = queue
            .worker
            .take()
            .filter(|_| queue.completed == queue.submitted);
        drop(queue);
        self.submitted.notify_one();
        if let Some(worker) = idle_worker {
            let _ = worker.join();
        }
    }

    pub fn device(&self) -> i32 {
        self.context.device
    }

    pub fn tail(self: &Arc<Self>) -> Point {
        let queue = lock(&self.queue);
        Point {
            stream: self.clone(),
            jobs: queue.submitted,
            clock: queue.order.clock.clone(),
        }
    }

    /// Locks the queue, once no launch is blocked on it.
    fn enter(&self) -> MutexGuard<'_, Queue> {
        wait_until(&self.queue, &self.completed, |queue| !queue.is_blocked)
    }

    /// Queues a job that touches no memory and orders nothing.
    pub fn delay(&self, job: Job) {
        self.enter().push(job);
        self.submitted.notify_one();
    }

    fn follow(&self, point: Point) {
        self.enter().order.clock.join(&point.clock);
        if point.stream.id != self.id && !point.is_reached() {
            self.delay(Box::new(move || point.wait()));
        }
    }

    /// Orders what comes next as the null stream's rules demand.
    fn follow_implicitly(&self) -> Result {
        drop(self.enter());
        let other = match self.kind {
            Kind::NonBlocking => return Ok(()),
            Kind::Blocking => Kind::Null,
            Kind::Null => capture::forbid_null_stream(&self.context).map(|()| Kind::Blocking)?,
        };
        let (tails, closed) = self.context.tails(|kind| kind == other);
        tails.into_iter().for_each(|tail| self.follow(tail));
        self.enter().order.clock.join(&closed);
        Ok(())
    }

    /// Queues a kernel or a graph, or adds it to the capture. Blocks while the queue is full.
    pub fn launch(&self, work: Work) -> Result {
        self.launch_taking(1, work)
    }

    /// The same for a launch that takes so many places.
    pub fn launch_taking(&self, places: usize, work: Work) -> Result {
        if capture::add(self, &work)? {
            return Ok(());
        }
        self.follow_implicitly()?;
        let mut queue = self.enter();
        if queue.is_full() {
            queue.is_blocked = true;
            let wait = || self.completed.wait_while(queue, |queue| queue.is_full());
            queue = self.context.block_launch(wait).unwrap();
            queue.is_blocked = false;
            self.completed.notify_all();
        }
        let number = queue.push_work(&work);
        queue.launches.extend(std::iter::repeat_n(number, places));
        drop(queue);
        self.submitted.notify_one();
        Ok(())
    }

    /// The same for work that takes no room in the queue.
    pub fn submit(&self, work: Work) -> Result {
        if !capture::add(self, &work)? {
            self.follow_implicitly()?;
            self.enter().push_work(&work);
            self.submitted.notify_one();
        }
        Ok(())
    }

    /// The same for a job that touches no device memory.
    pub fn run(&self, job: impl Fn() + Send + Sync + 'static) -> Result {
        self.submit(work::new(Vec::new(), job))
    }

    /// Gives fresh memory its place in the stream's order. There is nothing to run.
    pub fn allocated(&self, memory: Span) -> Result {
        self.follow_implicitly()?;
        let uses = work::by_this_call(vec![(memory, Mode::Allocate)]);
        heap::submit(&uses, &mut self.enter().order);
        Ok(())
    }

    pub fn mark(self: &Arc<Self>) -> Result<Mark> {
        match capture::position(self)? {
            Some(position) => Ok(Mark::Captured(position)),
            None => self.follow_implicitly().map(|()| Mark::Live(self.tail())),
        }
    }

    pub fn wait_for(self: &Arc<Self>, mark: &Mark) -> Result {
        match mark {
            Mark::Captured(position) => capture::join(self, position),
            Mark::Live(point) => {
                capture::forbid_on(self, Status::STREAM_CAPTURE_ISOLATION)?;
                self.follow(point.clone());
                Ok(())
            }
        }
    }

    /// The point that the host must wait for to have synchronized with this stream.
    pub fn host_point(self: &Arc<Self>) -> Result<Point> {
        capture::forbid_on(self, Status::STREAM_CAPTURE_UNSUPPORTED)?;
        capture::forbid_by_mode()?;
        drop(self.enter());
        if self.kind == Kind::Null {
            self.follow_implicitly()?;
        }
        Ok(self.tail())
    }
}

pub extern "C" fn cuStreamCreate(out: Ptr<Handle>, flags: u32) -> Status {
    let kind = if flags & 1 == 0 {
        Kind::Blocking
    } else {
        Kind::NonBlocking
    };
    answer(out, || {
        injected("cuStreamCreate")?;
        let context = context::current_when_unblocked()?;
        Ok(STREAMS.add(Stream::start(&context, kind, Some(Caller::here()))))
    })
}

pub extern "C" fn cuStreamCreateWithPriority(
    out: Ptr<Handle>,
    flags: u32,
    _priority: i32,
) -> Status {
    cuStreamCreate(out, flags)
}

pub extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    call(|| {
        let stream = STREAMS.remove(stream);
        capture::abandon(&stream);
        stream.close();
        Ok(())
    })
}

pub extern "C" fn cuStreamGetCtx(stream: Handle, out: Ptr<Handle>) -> Status {
    answer(out, || {
        Ok(context::CONTEXTS.handle_of(&resolve(stream)?.context))
    })
}

pub extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    call(|| {
        resolve(stream)?
            .host_point()
            .map(|point| point.synchronize())
    })
}

pub extern "C" fn cuStreamQuery(stream: Handle) -> Status {
    call(|| resolve(stream)?.host_point()?.query())
}

pub extern "C" fn cuLaunchHostFunc(
    stream: Handle,
    function: extern "C" fn(usize),
    data: usize,
) -> Status {
    call(|| resolve(stream)?.run(move || function(data)))
}
