//! Waiting without blocking.

use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};

use nccl::Error;
use nccl_harness::Result;

use crate::seat::{AMPLE, Seat, pause};

struct Bell(Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// Polls only when woken, and calls `when_pending` after the first poll.
fn block_on<T>(future: impl Future<Output = T>, when_pending: impl FnOnce()) -> T {
    let ((bell, rung), mut future) = (channel(), pin!(future));
    let waker = Waker::from(Arc::new(Bell(bell)));
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(poll().is_pending(), "it was ready without the last rank");
    when_pending();
    loop {
        rung.recv_timeout(AMPLE).expect("the future was not woken");
        if let Poll::Ready(output) = poll() {
            return output;
        }
    }
}

/// In each round the last rank makes its call only once the others have seen theirs pending.
pub fn is_polled_awaited_dropped_and_forgotten(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    comm.set_timeout(AMPLE);
    for round in ["poll", "wait", "await", "drop", "forget"] {
        if seat.is_last() {
            seat.barrier();
            seat.step(&comm)?;
            continue;
        }
        seat.launch(&comm)?;
        let mut completion = comm.completion()?;
        assert!(!completion.is_complete()?);
        match round {
            "poll" => {
                seat.barrier();
                while !completion.is_complete()? {
                    pause(1);
                }
            }
            "wait" => {
                seat.barrier();
                std::thread::spawn(move || completion.wait())
                    .join()
                    .unwrap()?;
            }
            "await" => block_on(completion, || seat.barrier())?,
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
                seat.barrier();
                comm.synchronize()?;
            }
        }
        seat.assert_sum_of(seat.size);
    }
    let outliving = comm.completion()?;
    outliving.wait()?;
    seat.close(comm)?;
    assert!(outliving.is_complete()?);
    Ok(())
}

pub fn an_await_times_out(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    if seat.rank == 0 {
        seat.launch(&comm)?;
        let (awaited, polled) = (comm.completion()?, comm.completion()?);
        let error = seat.fails(|_| block_on(awaited, || ()));
        assert!(matches!(error, Error::Timeout { .. }), "{error}");

        // To CUDA the aborted kernel is a finished one.
        seat.stream.synchronize()?;
        assert!(polled.is_complete().is_err() && polled.wait().is_err());
    }
    seat.barrier();
    Ok(())
}
