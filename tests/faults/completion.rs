//! Waiting without blocking.

use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};

use nccl::{Completion, Error};
use nccl_harness::{Result, processor_time};

use crate::member::{LONG_DEADLINE, Member, pause};

struct ChannelWaker(Sender<()>);

impl Wake for ChannelWaker {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// Polls only when woken, and calls `when_pending` after the first poll.
fn block_on<T>(future: impl Future<Output = T>, when_pending: impl FnOnce()) -> T {
    let ((sender, woken), mut future) = (channel(), pin!(future));
    let waker = Waker::from(Arc::new(ChannelWaker(sender)));
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(poll().is_pending(), "it was ready without the last rank");
    when_pending();
    loop {
        woken
            .recv_timeout(LONG_DEADLINE)
            .expect("the future was not woken");
        if let Poll::Ready(output) = poll() {
            return output;
        }
    }
}

/// In each round the last rank makes its call only once the others have seen theirs pending.
pub fn is_polled_awaited_dropped_and_forgotten(member: &mut Member) -> Result {
    let comm = member.join()?;
    comm.set_timeout(LONG_DEADLINE);
    for round in ["poll", "wait", "await", "drop", "forget"] {
        if member.is_last() {
            member.barrier();
            member.step(&comm)?;
            continue;
        }
        member.launch(&comm)?;
        let mut completion = comm.completion()?;
        assert!(!completion.is_complete()?);
        match round {
            "poll" => {
                member.barrier();
                while !completion.is_complete()? {
                    pause(1);
                }
            }
            "wait" => {
                member.barrier();
                std::thread::spawn(move || completion.wait())
                    .join()
                    .unwrap()?;
            }
            "await" => block_on(completion, || member.barrier())?,
            _ => {
                let context = &mut Context::from_waker(Waker::noop());
                assert!(
                    std::pin::Pin::new(&mut completion)
                        .poll(context)
                        .is_pending()
                );
                match round {
                    "drop" => drop(completion),
                    _ => std::mem::forget(completion),
                }
                member.barrier();
                comm.synchronize()?;
            }
        }
        member.assert_sum_of(member.size());
    }
    let outliving = comm.completion()?;
    outliving.wait()?;
    member.close(comm)?;
    assert!(outliving.is_complete()?);
    Ok(())
}

pub fn an_await_times_out(member: &mut Member) -> Result {
    let comm = member.join()?;
    if member.rank() == 0 {
        member.launch(&comm)?;
        let (awaited, polled) = (comm.completion()?, comm.completion()?);
        let error = member.fails(|_| block_on(awaited, || ()));
        assert!(matches!(error, Error::Timeout { .. }), "{error}");

        // To CUDA the aborted kernel is a finished one.
        member.stream.synchronize()?;
        assert!(polled.is_complete().is_err() && polled.wait().is_err());
    }
    member.barrier();
    Ok(())
}

/// Also prints what they cost while they are pending. A unit test counts their polls.
pub fn a_thousand_are_all_woken(member: &mut Member) -> Result {
    let comm = member.join()?;
    comm.set_timeout(LONG_DEADLINE);
    if member.rank() != 0 {
        member.barrier();
        return Ok(member.step(&comm)?);
    }
    member.launch(&comm)?;
    let (sender, woken) = channel();
    let waker = Waker::from(Arc::new(ChannelWaker(sender)));
    let poll = |one: &mut Completion| pin!(one).poll(&mut Context::from_waker(&waker));
    let mut futures = (0..1000)
        .map(|_| comm.completion())
        .collect::<nccl::Result<Vec<_>>>()?;
    // Not in the order in which they finish.
    assert!(futures.iter_mut().rev().all(|one| poll(one).is_pending()));
    let before = processor_time();
    pause(1000);
    let share = (processor_time() - before).as_secs_f64() * 100.0;
    member.measured(format!("used {share:.1}% of a core"));
    assert!(woken.try_recv().is_err(), "one was woken too early");
    member.barrier();
    // Between hosts, each is woken to start its confirmation, and again when that has ended.
    while !futures.is_empty() {
        for _ in &futures {
            woken.recv_timeout(LONG_DEADLINE)?;
        }
        futures.retain_mut(|one| poll(one).map(nccl::Result::unwrap).is_pending());
    }
    Ok(())
}
