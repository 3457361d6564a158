//! How a world's ranks are arranged.

use std::fmt;
use std::str::FromStr;

/// What a rank is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// A process of its own.
    Processes,
    /// A thread of the one process that holds all ranks.
    Threads,
}

/// The shape of a world. As text it is `p3` for three processes, or `t4` for four threads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Layout {
    /// Whether the ranks are processes or threads.
    pub mode: Mode,
    /// How many there are.
    pub ranks: usize,
    /// Variables for every rank. They override the harness's own. In a value, `{rank}` stands for
    /// the first rank of the process, and `{rank/2}` for that divided by 2, or by any other number.
    pub env: Vec<(String, String)>,
}

impl Layout {
    /// One process for each rank.
    pub fn processes(ranks: usize) -> Self {
        Self {
            mode: Mode::Processes,
            ranks,
            env: Vec::new(),
        }
    }

    /// One thread for each rank.
    pub fn threads(ranks: usize) -> Self {
        Self {
            mode: Mode::Threads,
            ranks,
            env: Vec::new(),
        }
    }

    /// Adds a variable.
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.env.push((name.to_owned(), value.to_string()));
        self
    }

    /// Makes NCCL take each run of `ranks` processes for one host, even if they share a GPU. On a
    /// GPU, more than one needs [`fits_one_host`](crate::fits_one_host).
    pub fn hosts_of(self, ranks: usize) -> Self {
        self.env("NCCL_HOSTID", format!("host-{{rank/{ranks}}}"))
            .env("NCCL_MULTI_RANK_GPU_ENABLE", 1)
            .env("NCCL_MAX_CTAS", 8)
    }

    pub(crate) fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        text.split([',', ' '])
            .filter(|part| !part.is_empty())
            .map(str::parse)
            .collect()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = if self.mode == Mode::Processes {
            'p'
        } else {
            't'
        };
        write!(f, "{letter}{}", self.ranks)
    }
}

impl FromStr for Layout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text
            .split_at_checked(1)
            .map(|(letter, ranks)| (letter, ranks.parse()))
        {
            Some(("p" | "P", Ok(ranks @ 1..=64))) => Ok(Self::processes(ranks)),
            Some(("t" | "T", Ok(ranks @ 1..=64))) => Ok(Self::threads(ranks)),
            _ => Err(format!(
                "{text:?} is not a layout: write p2 for 2 processes or t4 for 4 threads, up to 64"
            )),
        }
    }
}
