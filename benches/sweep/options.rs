//! The command line. The flags that nccl-tests has keep their names and meanings.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{BoolishValueParser, RangedU64ValueParser};
use clap::{ArgAction, Parser, ValueEnum};

use crate::buffers::Memory;
use crate::collective::Collective;
use crate::number::{Number, Operator};
use crate::sizes::{self, Sizes};
use crate::{Result, refuse};

/// Times NCCL's collectives by size, and checks their results.
#[derive(Parser)]
#[command(
    name = "nccl-bench",
    bin_name = "nccl-bench",
    args_override_self = true
)]
pub struct Options {
    /// all_reduce, all_gather, reduce_scatter, broadcast, reduce, alltoall, gather, scatter or
    /// sendrecv [default: all]
    #[arg(value_name = "COLLECTIVE", value_parser = Choice::<Collective>::parse)]
    collectives: Vec<Choice<Collective>>,

    /// First size, such as 8, 64k or 1G [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = sizes::parse, allow_hyphen_values = true)]
    minbytes: Option<usize>,
    /// Last size [default: 256M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = sizes::parse, allow_hyphen_values = true)]
    maxbytes: Option<usize>,
    /// Bytes from one size to the next [default: 1M, if both -b and -e are given]
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = sizes::parse, allow_hyphen_values = true)]
    stepbytes: Option<usize>,
    /// Factor from one size to the next. It outranks -i [default: 2, unless -i applies]
    #[arg(short = 'f', long, value_name = "N", value_parser = count(1, 1 << 30))]
    stepfactor: Option<usize>,

    /// Timed iterations
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20, value_parser = count(1, 1 << 30))]
    pub iters: usize,
    /// Untimed iterations of each size, before any is timed
    #[arg(short = 'w', long = "warmup_iters", alias = "warmup-iters", value_name = "N", default_value_t = 1, value_parser = count(0, 1 << 30))]
    pub warmup_iters: usize,
    /// Operations in each iteration, launched as one group
    #[arg(short = 'm', long = "agg_iters", alias = "agg-iters", value_name = "N", default_value_t = 1, value_parser = count(1, 1 << 16))]
    pub agg_iters: usize,
    /// Checked runs of each size
    #[arg(short = 'c', long = "check", value_name = "N", default_value_t = 1, value_parser = count(0, 1 << 30))]
    pub checks: usize,

    /// How often to run and print the sizes; 0 for ever
    #[arg(short = 'N', long = "run_cycles", alias = "run-cycles", value_name = "N", default_value_t = 1, value_parser = count(0, 1 << 30))]
    pub cycles: usize,
    /// Fail when an operation makes no progress for so many seconds; 0 for no limit [default:
    /// NCCL_RS_TIMEOUT, or 600]
    #[arg(short = 'T', long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,

    /// sum, prod, max, min, avg, mulsum or all
    #[arg(short = 'o', long = "op", value_name = "OP", default_value = "sum", value_parser = Choice::<Operator>::parse)]
    pub operators: Choice<Operator>,
    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2 or all
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "float", value_parser = Choice::<Number>::parse)]
    pub numbers: Choice<Number>,
    /// A rank, or all
    #[arg(short = 'r', long, default_value = "0", value_parser = Root::parse, allow_negative_numbers = true)]
    pub root: Root,

    /// Whose time to report
    #[arg(
        short = 'a',
        long,
        value_name = "N",
        default_value = "1",
        ignore_case = true
    )]
    pub average: Average,
    /// With 1, the time is only what the host takes to launch
    #[arg(short = 'C', long = "report_cputime", alias = "report-cputime", value_name = "0|1", default_value = "0", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    pub reports_cpu_time: bool,
    /// When the host waits for the GPU
    #[arg(short = 'z', long, value_name = "N", default_value = "0")]
    pub blocking: Blocking,
    /// Capture the iterations in a CUDA graph, and time this many replays
    #[arg(short = 'G', long = "cudagraph", value_name = "N", default_value_t = 0, value_parser = count(0, 1 << 30))]
    pub replays: usize,
    /// Memory: 0 or plain, 1 or registered, 2 or window. With all, say which was fastest
    #[arg(short = 'R', long = "local_register", alias = "local-register", value_name = "KIND", default_value = "0", value_parser = Choice::<Memory>::parse)]
    pub memories: Choice<Memory>,
    /// Also time all_reduce, all_gather and reduce_scatter with this crate's own kernels, beside
    /// NCCL's. A plain `cargo bench` does
    #[arg(long, alias = "low_latency")]
    pub low_latency: bool,

    /// Threads in each process [default: one for each GPU, two on a single GPU, one under a launcher]
    #[arg(short = 't', long = "nthreads", value_name = "N", value_parser = count(1, 1024))]
    pub threads: Option<usize>,
    /// GPUs for each thread [default: 1]
    #[arg(short = 'g', long = "ngpus", value_name = "N", value_parser = count(1, 1024))]
    pub gpus_per_thread: Option<usize>,
    /// Changes nothing: the ranks always initialize in parallel
    #[arg(short = 'p', long = "parallel_init", alias = "parallel-init", value_name = "0|1", value_parser = BoolishValueParser::new())]
    _parallel_init: Option<bool>,

    /// Write the results as JSON
    #[arg(short = 'J', long = "output_file", aliases = ["output-file", "json"], value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Plot latency and bus bandwidth by size
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,

    /// Flip one bit of each result before it is checked, to see the check fail
    #[arg(long)]
    pub corrupt: bool,
    /// With no GPU, run on the test emulator. Its figures mean nothing
    #[arg(long)]
    pub emulate: bool,
    /// Passed by `cargo bench`.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

fn count(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    (least..=most).into()
}

fn seconds(text: &str) -> Result<Duration> {
    let number = text.trim().trim_end_matches('s').parse().ok();
    (number.and_then(|number| Duration::try_from_secs_f64(number).ok()))
        .map_or_else(|| refuse("write seconds, such as 30 or 2.5"), Ok)
}

impl Options {
    /// The refusals that need no GPU.
    pub fn check(&self) -> Result {
        if self.replays > 0 && self.blocking != Blocking::Never {
            return refuse("-z waits for each iteration, which a graph cannot do. Drop -z or -G");
        }
        if self.corrupt && self.checks == 0 {
            return refuse("--corrupt tries the check, which -c 0 turns off. Drop one of them");
        }
        if self.low_latency
            && !self
                .collectives()
                .into_iter()
                .any(Collective::has_own_kernels)
        {
            return refuse(
                "--low-latency changes only all_reduce, all_gather and reduce_scatter. Name one of those too",
            );
        }
        if self.cycles == 0 && (self.json.is_some() || self.svg.is_some()) {
            return refuse("-N 0 never ends, so no file would be written. Give -N a number");
        }
        let program = program();
        if self.collectives.is_empty() && program.contains("_perf") {
            Choice::<Collective>::parse(&program).or_else(|choices| {
                refuse(format!("the name {program} stands for no collective of the sweep's. As an argument, {choices}"))
            })?;
        }
        self.sizes().check()
    }

    pub fn sizes(&self) -> Sizes {
        Sizes::new(
            self.minbytes,
            self.maxbytes,
            self.stepbytes,
            self.stepfactor,
        )
    }

    pub fn names_last_size(&self) -> bool {
        self.maxbytes.is_some()
    }

    pub fn collectives(&self) -> Vec<Collective> {
        if self.collectives.is_empty() {
            return Choice::parse(&program()).map_or_else(
                |_| Collective::value_variants().to_vec(),
                |choice| choice.values,
            );
        }
        distinct(self.collectives.iter().flat_map(|choice| &choice.values))
    }
}

/// A link called all_reduce_perf stands in for that program of nccl-tests'.
fn program() -> String {
    let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// One name, several with commas between them, or `all`.
#[derive(Clone)]
pub struct Choice<T> {
    pub values: Vec<T>,
    pub is_all: bool,
}

impl<T: ValueEnum + Copy + PartialEq> Choice<T> {
    fn parse(text: &str) -> Result<Self> {
        let plain = |name: &str| name.trim().to_lowercase().replace(['_', '-'], "");
        let is_all = plain(text) == "all";
        let all = T::value_variants();
        let find = |typed: &str| {
            // nccl-tests' programs are called all_reduce_perf and so on, with any suffix.
            let typed = plain(typed.split_once("_perf").map_or(typed, |(name, _)| name));
            all.iter().find(|value| {
                let value = value.to_possible_value().unwrap_or_default();
                value
                    .get_name_and_aliases()
                    .any(|name| plain(name) == typed)
            })
        };
        let values = match text.split(',').map(find).collect::<Option<Vec<_>>>() {
            _ if is_all => all.to_vec(),
            Some(values) => distinct(values),
            None => {
                let names: Vec<_> = all.iter().copied().map(name).collect();
                return refuse(format!("choose from {}, or all", names.join(", ")));
            }
        };
        Ok(Self { values, is_all })
    }
}

fn distinct<'a, T: Copy + PartialEq + 'a>(values: impl IntoIterator<Item = &'a T>) -> Vec<T> {
    let mut kept = Vec::new();
    for value in values {
        if !kept.contains(value) {
            kept.push(*value);
        }
    }
    kept
}

/// What the command line and the output call `value`.
pub fn name(value: impl ValueEnum) -> String {
    let value = value.to_possible_value().unwrap_or_default();
    value.get_name().to_owned()
}

#[derive(Clone, Copy)]
pub enum Root {
    Rank(usize),
    All,
}

impl Root {
    fn parse(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "all" | "-1" => Ok(Self::All),
            rank => (rank.parse().map(Self::Rank)).or_else(|_| refuse("write a rank, or all")),
        }
    }

    pub fn check(self, ranks: usize) -> Result {
        match self {
            Self::Rank(root) if root >= ranks => {
                refuse(format!("-r is {root}, but the last rank is {}", ranks - 1))
            }
            _ => Ok(()),
        }
    }

    pub fn among(self, ranks: usize) -> std::ops::Range<usize> {
        match self {
            Self::Rank(root) => root..root + 1,
            Self::All => 0..ranks,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Average {
    /// Rank 0's
    #[value(name = "0", alias = "rank0")]
    First,
    /// The mean over the ranks
    #[value(name = "1", aliases = ["avg", "mean"])]
    Mean,
    /// The fastest rank's
    #[value(name = "2", alias = "min")]
    Least,
    /// The slowest rank's
    #[value(name = "3", alias = "max")]
    Greatest,
}

impl Average {
    pub fn of(self, times: &[f64]) -> f64 {
        match self {
            Self::First => times[0],
            Self::Mean => times.iter().sum::<f64>() / times.len() as f64,
            Self::Least => times.iter().copied().fold(f64::INFINITY, f64::min),
            Self::Greatest => times.iter().copied().fold(0.0, f64::max),
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Blocking {
    /// After the last iteration
    #[value(name = "0")]
    Never,
    /// After each iteration, then a barrier
    #[value(name = "1")]
    WithBarrier,
    /// After each iteration
    #[value(name = "2")]
    WithoutBarrier,
    /// After each iteration, then a barrier that is not timed
    #[value(name = "3")]
    WithUntimedBarrier,
}
