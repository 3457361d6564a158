//! Barriers and exchanges among all the threads of all the processes.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use nccl::Comm;
use serde_json::Value;

use crate::Result;

pub struct Crew {
    threads: usize,
    arrivals: AtomicUsize,
    offered: Mutex<Vec<Value>>,
    gathered: Mutex<Vec<Value>>,
    /// Thread 0's way to the other processes.
    link: Option<Comm>,
}

impl Crew {
    pub fn new(threads: usize, link: Option<Comm>) -> Self {
        Self {
            threads,
            arrivals: AtomicUsize::new(0),
            offered: Mutex::new(vec![Value::Null; threads]),
            gathered: Mutex::default(),
            link,
        }
    }

    /// Waits for this process's other threads. It spins, because a sleeping thread would wake
    /// later than a small collective takes, and its peers would time that.
    pub fn meet(&self) {
        let arrival = self.arrivals.fetch_add(1, Ordering::AcqRel);
        let complete = (arrival + 1).next_multiple_of(self.threads);
        while self.arrivals.load(Ordering::Acquire) < complete {
            std::thread::yield_now();
        }
    }

    /// Waits for every thread of every process.
    pub fn barrier(&self, thread: usize) -> Result {
        self.meet();
        if let Some(link) = &self.link {
            if thread == 0 {
                link.barrier()?;
            }
            self.meet();
        }
        Ok(())
    }

    /// Every thread's `value`, in the order of their ranks.
    pub fn gather(&self, thread: usize, value: Value) -> Result<Vec<Value>> {
        self.offered.lock().unwrap()[thread] = value;
        self.meet();
        if thread == 0 {
            let mut values = self.offered.lock().unwrap().clone();
            if let Some(link) = &self.link {
                let own = serde_json::to_vec(&std::mem::take(&mut values))?;
                for process in link.all_gather_bytes(&own)? {
                    values.extend(serde_json::from_slice::<Vec<Value>>(&process)?);
                }
            }
            *self.gathered.lock().unwrap() = values;
        }
        self.meet();
        Ok(self.gathered.lock().unwrap().clone())
    }

    /// Every thread's `number`.
    pub fn gather_numbers(&self, thread: usize, number: f64) -> Result<Vec<f64>> {
        let values = self.gather(thread, number.into())?;
        Ok(serde_json::from_value(values.into())?)
    }
}
