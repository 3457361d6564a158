//! Barriers and exchanges among all the threads of all the processes.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use nccl::Comm;
use serde_json::Value;

use crate::Result;

pub struct ThreadBarrier<'a> {
    threads: usize,
    arrivals: AtomicUsize,
    inputs: Mutex<Vec<Value>>,
    gathered: Mutex<Vec<Value>>,
    /// Has one rank in each process. Only thread 0 uses it.
    process_comm: Option<&'a Comm>,
}

impl<'a> ThreadBarrier<'a> {
    pub fn new(threads: usize, process_comm: Option<&'a Comm>) -> Self {
        Self {
            threads,
            arrivals: AtomicUsize::new(0),
            inputs: Mutex::new(vec![Value::Null; threads]),
            gathered: Mutex::default(),
            process_comm,
        }
    }

    /// Waits for this process's other threads. It spins, because a sleeping thread would wake
    /// later than a small collective takes, and its peers would time that.
    pub fn wait_local(&self) {
        let arrival = self.arrivals.fetch_add(1, Ordering::AcqRel);
        let complete = (arrival + 1).next_multiple_of(self.threads);
        while self.arrivals.load(Ordering::Acquire) < complete {
            std::thread::yield_now();
        }
    }

    /// Waits for every thread of every process.
    pub fn wait_all(&self, thread: usize) -> Result {
        self.wait_local();
        if let Some(process_comm) = &self.process_comm {
            if thread == 0 {
                process_comm.barrier()?;
            }
            self.wait_local();
        }
        Ok(())
    }

    /// Every thread's `value`, in the order of their ranks.
    pub fn gather(&self, thread: usize, value: Value) -> Result<Vec<Value>> {
        self.inputs.lock().unwrap()[thread] = value;
        self.wait_local();
        if thread == 0 {
            let mut values = self.inputs.lock().unwrap().clone();
            if let Some(process_comm) = &self.process_comm {
                let own = serde_json::to_vec(&std::mem::take(&mut values))?;
                for process in process_comm.all_gather_bytes(&own)? {
                    values.extend(serde_json::from_slice::<Vec<Value>>(&process)?);
                }
            }
            *self.gathered.lock().unwrap() = values;
        }
        self.wait_local();
        Ok(self.gathered.lock().unwrap().clone())
    }

    /// Every thread's `number`.
    pub fn gather_numbers(&self, thread: usize, number: f64) -> Result<Vec<f64>> {
        let values = self.gather(thread, number.into())?;
        Ok(serde_json::from_value(values.into())?)
    }
}
