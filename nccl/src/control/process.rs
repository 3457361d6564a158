//! The process's one thread for all channels, and the lock under which any thread takes part.

use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token, Waker};

use super::connections::Connections;
use super::registrar::Listening;
use super::sockets::local_address;
use crate::net::os::{nonce, raise_open_file_limit};
use crate::os::fork::Process;
use crate::os::helper;
use crate::os::mutex::lock;

struct State {
    connections: Connections,
    /// When the thread will wake by itself.
    wakes: Option<Instant>,
}

pub(super) struct Control {
    state: Mutex<State>,
    changed: Condvar,
    waker: Waker,
    pub process: Process,
    /// Of its local socket.
    pub name: u128,
    _listening: Listening,
}

/// A forked child makes its own, and never drops its parent's.
static CONTROL: Mutex<Option<&'static Control>> = Mutex::new(None);

impl Control {
    pub fn get() -> io::Result<&'static Self> {
        let mut current = lock(&CONTROL);
        if let Some(control) = current.filter(|control| control.process.is_current()) {
            return Ok(control);
        }
        raise_open_file_limit();
        let (poll, name) = (Poll::new()?, nonce()?);
        let mut connections = Connections::new(poll.registry().try_clone()?);
        let (_listening, _) = connections.listen(&local_address(name))?;
        let control = &*Box::leak(Box::new(Self {
            state: Mutex::new(State {
                connections,
                wakes: None,
            }),
            changed: Condvar::new(),
            waker: Waker::new(poll.registry(), Token(0))?,
            process: Process::current(),
            name,
            _listening,
        }));
        helper::spawn("nccl-control", move || control.serve(poll)).map_err(io::Error::other)?;
        Ok(*current.insert(control))
    }

    pub fn running() -> Option<&'static Self> {
        lock(&CONTROL).filter(|control| control.process.is_current())
    }

    fn serve(&self, mut poll: Poll) {
        let (mut events, mut wakes) = (Events::with_capacity(1024), None::<Instant>);
        loop {
            // Its only error here is an interruption, after which there are no events.
            let _ = poll.poll(
                &mut events,
                wakes.map(|it| it.saturating_duration_since(Instant::now())),
            );
            let mut state = lock(&self.state);
            (events.iter()).for_each(|event| state.connections.serve(event.token()));
            wakes = state.connections.step();
            state.wakes = wakes;
            self.changed.notify_all();
        }
    }

    pub fn wake(&self) {
        let _ = self.waker.wake();
    }

    /// For what changes nothing.
    pub fn read<T>(&self, read: impl FnOnce(&Connections) -> T) -> T {
        read(&lock(&self.state).connections)
    }

    /// What `change` gives rise to has been handed to the sockets when this returns.
    pub fn change<T>(&self, change: impl FnOnce(&mut Connections) -> T) -> T {
        let mut state = lock(&self.state);
        let value = change(&mut state.connections);
        let next = state.connections.step();
        if next.is_some_and(|next| state.wakes.is_none_or(|wakes| next < wakes)) {
            state.wakes = next;
            self.wake();
        }
        self.changed.notify_all();
        value
    }

    /// Waits until `find` gives something, but no longer than `limit`, which counts any stop too.
    pub fn wait<T>(
        &self,
        limit: Duration,
        mut find: impl FnMut(&Connections) -> Option<T>,
    ) -> Option<T> {
        let mut found = None;
        let goes_on = |state: &mut State| {
            found = find(&state.connections);
            found.is_none()
        };
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.state), limit, goes_on);
        drop::<MutexGuard<'_, _>>(waited.unwrap_or_else(PoisonError::into_inner).0);
        found
    }
}
