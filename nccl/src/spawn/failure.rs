//! Why a rank failed, in the words that its peers and the watchdog are given.

use std::any::Any;
use std::fmt::Debug;
use std::panic::resume_unwind;

pub(super) enum Failure<E> {
    Error(E),
    Panic(Box<dyn Any + Send>),
}

impl<E: Debug> Failure<E> {
    pub(super) fn of<T>(outcome: std::thread::Result<Result<T, E>>) -> Result<T, Self> {
        outcome.map_err(Self::Panic)?.map_err(Self::Error)
    }

    pub(super) fn reason(&self) -> String {
        let payload = match self {
            Self::Error(error) => return format!("it returned the error {error:?}"),
            Self::Panic(payload) => payload,
        };
        let text = (payload.downcast_ref::<&str>().copied())
            .or(payload.downcast_ref::<String>().map(String::as_str));
        text.map_or("it panicked".into(), |text| format!("it panicked: {text}"))
    }

    /// A panic is resumed.
    pub(super) fn into_error(self) -> E {
        match self {
            Self::Error(error) => error,
            Self::Panic(payload) => resume_unwind(payload),
        }
    }
}
