//! Groups: what a thread has queued, and what the outermost end does with it.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::comm::{Claim, Comm};
use super::launch::{self, Batch, Issued};
use super::status::{Status, refuse};
use super::{Result, call, injected};
use crate::boundary::{inside, lock, spawn, violation};
use crate::faults;

/// How late a nonblocking job starts: enough to expose a caller that does not wait for it.
const WORKER_DELAY: Duration = Duration::from_millis(2);

type Task = Box<dyn FnOnce() -> Result + Send>;

/// One communicator's share of a group.
struct Share {
    comm: Arc<Comm>,
    tasks: Vec<Task>,
    operations: Batch,
}

#[derive(Default)]
struct Group {
    depth: usize,
    error: Option<Status>,
    claims: Vec<Claim>,
    shares: Vec<Share>,
    /// Set by destroy and abort, which block whatever the communicator's mode.
    must_block: bool,
}

thread_local! {
    /// Never dropped, so that a thread's destructors can still call NCCL.
    static GROUP: ManuallyDrop<RefCell<Group>> = ManuallyDrop::default();
    /// This thread's latest nonblocking launch.
    static JOB: ManuallyDrop<RefCell<Weak<()>>> = ManuallyDrop::default();
}

fn with_group<R>(body: impl FnOnce(&mut Group) -> R) -> R {
    GROUP.with(|group| body(&mut group.borrow_mut()))
}

fn with_share(claim: Claim, body: impl FnOnce(&mut Share)) {
    with_group(|group| {
        let known = group
            .shares
            .iter()
            .position(|share| Arc::ptr_eq(&share.comm, &claim));
        let index = known.unwrap_or_else(|| {
            group.shares.push(Share {
                comm: claim.clone(),
                tasks: Vec::new(),
                operations: Vec::new(),
            });
            group.claims.push(claim);
            group.shares.len() - 1
        });
        body(&mut group.shares[index]);
    });
}

pub fn queue(claim: Claim, issued: Issued) {
    if faults::JOB_STAYS_IN_GROUP.is_present() && JOB.with(|job| job.borrow().strong_count() > 0) {
        violation!(
            "a launch follows another communicator's nonblocking one, which is still in the thread's group"
        );
    }
    with_share(claim, |share| share.operations.push(issued));
}

/// Queues management work, which each communicator does in parallel with the others.
pub fn defer(claim: Claim, task: impl FnOnce(&Arc<Comm>) -> Result + Send + 'static) {
    let comm = claim.clone();
    with_share(claim, |share| {
        share.tasks.push(Box::new(move || task(&comm)))
    });
}

pub fn make_blocking() {
    with_group(|group| group.must_block = true);
}

pub fn start() {
    with_group(|group| group.depth += 1);
}

/// Runs `body` inside a group level of its own.
pub fn around(body: impl FnOnce() -> Result) -> Result {
    start();
    let result = body();
    let ended = end(result);
    result.and(ended)
}

fn end(result: Result) -> Result {
    let outermost = with_group(|group| {
        if group.depth == 0 {
            return refuse(Status::INVALID_USAGE, "ncclGroupEnd: not in a group call");
        }
        group.error = group.error.or(result.err());
        group.depth -= 1;
        Ok((group.depth == 0).then(|| std::mem::take(group)))
    });
    let Some(Group {
        error,
        claims,
        shares,
        must_block,
        ..
    }) = outermost?
    else {
        return Ok(());
    };
    if claims.iter().any(|comm| comm.state().released) {
        violation!("a communicator was destroyed while it was in an open group");
    }
    let comms: Vec<Arc<Comm>> = claims.iter().map(|claim| claim.0.clone()).collect();
    let nonblocking = comms.iter().filter(|comm| !comm.config.blocking).count();
    if let Some(error) = error {
        for comm in comms.iter().filter(|comm| !comm.config.blocking) {
            comm.state().status = error;
        }
        Err(error)
    } else if must_block || nonblocking == 0 {
        execute(shares)
    } else if nonblocking < comms.len() {
        refuse(
            Status::INVALID_ARGUMENT,
            "blocking and nonblocking communicators cannot share a group",
        )
    } else {
        execute_later(comms, shares);
        Err(Status::IN_PROGRESS)
    }
}

fn execute_later(comms: Vec<Arc<Comm>>, shares: Vec<Share>) {
    let worker = Arc::new(Mutex::new(None));
    let launches = shares.iter().any(|share| share.tasks.is_empty());
    let job = launches.then(Arc::default);
    JOB.with(|own| own.replace(job.as_ref().map_or_else(Weak::new, Arc::downgrade)));
    let job = Arc::new(Mutex::new(job));
    for comm in &comms {
        let mut state = comm.state();
        state.job = job.clone();
        state.status = Status::IN_PROGRESS;
        state.worker = worker.clone();
    }
    let mut slot = lock(&worker);
    *slot = Some(spawn("job", move || {
        std::thread::sleep(WORKER_DELAY);
        let status = execute(shares).err().unwrap_or(Status::SUCCESS);
        for comm in comms {
            if status != Status::SUCCESS {
                comm.complete_job();
            }
            let mut state = comm.state();
            if state.status == Status::IN_PROGRESS {
                state.status = status;
            }
        }
    }));
}

fn execute(shares: Vec<Share>) -> Result {
    let (mut task_lists, mut batches) = (Vec::new(), Vec::new());
    for Share {
        comm,
        tasks,
        operations,
    } in shares
    {
        if !tasks.is_empty() && !operations.is_empty() {
            violation!("one group both communicates on a communicator and manages it");
        } else if tasks.is_empty() {
            batches.push((comm, operations));
        } else {
            task_lists.push(tasks);
        }
    }
    let run = |tasks: Vec<Task>| tasks.into_iter().try_for_each(|task| task());
    let own = task_lists.pop();
    let others: Vec<_> = task_lists
        .into_iter()
        .map(|tasks| spawn("job", move || run(tasks)))
        .collect();
    let mut result = own.map_or(Ok(()), run);
    for other in others {
        result = result.and(other.join().unwrap());
    }
    result.and_then(|()| launch::connect_and_launch(batches))
}

pub extern "C" fn ncclGroupStart() -> Status {
    call("ncclGroupStart", || {
        start();
        Ok(())
    })
}

pub extern "C" fn ncclGroupEnd() -> Status {
    inside(|| end(injected("ncclGroupEnd")))
        .err()
        .unwrap_or(Status::SUCCESS)
}
