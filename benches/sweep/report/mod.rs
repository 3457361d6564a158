//! The results, and the forms in which they come out.

mod json;
mod overwrite;
mod plot;
mod text;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nccl::{AllReducePath, AllReducePaths};

use self::overwrite::Format;
use crate::buffers::Memory;
use crate::case::Case;
use crate::collective::Collective;
use crate::machine::Machine;
use crate::options::{Options, name};
use crate::placement::Placement;
use crate::plan::Plan;
use crate::timing::Measurement;
use crate::{Result, refuse};

#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub options: &'a Options,
    pub placement: &'a Placement,
    pub machine: &'a Machine<'a>,
    pub plan: &'a Plan,
}

pub struct Row {
    pub case: Case,
    pub memory: Memory,
    /// Whether it is one of those that `--low-latency` adds.
    pub is_low_latency: bool,
    pub path: Option<AllReducePath>,
    pub out_of_place: Measurement,
    pub in_place: Measurement,
}

/// A measurement in microseconds and GB/s.
struct Figures {
    time: f64,
    algorithm_bandwidth: f64,
    bus_bandwidth: f64,
}

impl Row {
    fn measurements(&self) -> impl Iterator<Item = Measurement> {
        [self.out_of_place, self.in_place].into_iter()
    }

    pub fn wrong(&self) -> u64 {
        self.measurements().filter_map(|run| run.wrong).sum()
    }

    fn figures(&self, Measurement { seconds, .. }: Measurement) -> Figures {
        let algorithm_bandwidth = self.case.bytes() as f64 / 1e9 / seconds;
        let bus_factor = self.case.variant.collective.bus_factor(self.case.ranks);
        Figures {
            time: seconds * 1e6,
            algorithm_bandwidth,
            bus_bandwidth: algorithm_bandwidth * bus_factor,
        }
    }

    /// The operator and the root, as nccl-tests writes them.
    fn redop_and_root(&self) -> (String, i64) {
        let variant = self.case.variant;
        (
            variant.operator.map_or("none".into(), name),
            variant.root.map_or(-1, |root| root as i64),
        )
    }
}

fn mean_bus_bandwidth(rows: &[Row]) -> f64 {
    let each = |row| Row::measurements(row).map(move |run| row.figures(run).bus_bandwidth);
    let all: Vec<_> = rows.iter().flat_map(each).collect();
    all.iter().sum::<f64>() / all.len() as f64
}

/// For each case that ran in several kinds of memory, its rows from the fastest out of place.
fn memory_rankings(rows: &[Row]) -> Vec<Vec<&Row>> {
    let rows = &rows[..rows.partition_point(|row| !row.is_low_latency)];
    // Every kind of memory walks the same cases in the same order, though it may stop early.
    let mut kinds = rows.chunk_by(|a, b| a.memory == b.memory);
    let first = kinds.next().unwrap_or_default();
    let mut memory_rankings: Vec<_> = first.iter().map(|row| vec![row]).collect();
    for kind in kinds {
        let mut next = 0;
        for row in kind {
            if let Some(skipped) = first[next..]
                .iter()
                .position(|known| known.case == row.case)
            {
                memory_rankings[next + skipped].push(row);
                next += skipped + 1;
            }
        }
    }
    memory_rankings.retain(|ranking| ranking.len() > 1 && ranking[0].case.count > 0);
    for ranking in &mut memory_rankings {
        ranking.sort_by(|a, b| a.out_of_place.seconds.total_cmp(&b.out_of_place.seconds));
    }
    memory_rankings
}

/// The files to write at the end.
pub struct Outputs {
    json: Option<PathBuf>,
    svg: Option<PathBuf>,
}

impl Outputs {
    /// Refuses now what could not or must not be written later, and leaves the files as they are.
    pub fn new(options: &Options) -> Result<Self> {
        let (json, svg) = (options.json.clone(), options.svg.clone());
        let (mut files, mut made) = (Vec::new(), Vec::new());
        let outputs = [("-J", &json, Format::Sweep), ("--svg", &svg, Format::Plot)];
        let checked = outputs.into_iter().try_for_each(|(flag, path, format)| {
            let Some(path) = path else { return Ok(()) };
            let is_new = path.symlink_metadata().is_err();
            let file = File::options().append(true).create(true).open(path);
            let file = (file.and_then(|file| file.metadata()))
                .map_err(|error| unwritable(path, &error))?;
            made.extend(is_new.then_some(path));
            // Only the files themselves show that two paths are one.
            if files.contains(&(file.dev(), file.ino())) {
                return Err("-J and --svg name the same file. Give each its own".into());
            }
            files.push((file.dev(), file.ino()));
            overwrite::check(flag, path, format)
        });
        made.into_iter().try_for_each(fs::remove_file)?;
        checked.or_else(refuse)?;
        Ok(Self { json, svg })
    }
}

fn unwritable(path: &Path, error: &std::io::Error) -> String {
    format!("cannot write {}: {error}", path.display())
}

/// Every thread has one, but only the one with outputs says anything.
pub struct Report<'a> {
    setting: Setting<'a>,
    outputs: Option<Outputs>,
    progress: ProgressBar,
    rows: Vec<Row>,
    table_start: usize,
    notes: Vec<String>,
    /// The tables of `--low-latency` have begun.
    pub is_low_latency: bool,
}

impl<'a> Report<'a> {
    pub fn start(setting: Setting<'a>, outputs: Option<Outputs>) -> Result<Self> {
        let Setting {
            options,
            placement,
            plan,
            ..
        } = setting;
        let runs = |collective: &Collective| {
            1 + usize::from(options.low_latency && collective.has_own_kernels())
        };
        let tables = plan.tables.iter();
        let variants: usize = tables
            .map(|(collective, variants)| runs(collective) * variants.len())
            .sum();
        let rows = options.memories.values.len() * variants * plan.sizes.iter().count();
        let progress = match outputs {
            Some(_) if options.cycles > 0 => {
                ProgressBar::new(rows.saturating_mul(options.cycles) as u64)
            }
            _ => ProgressBar::hidden(),
        };
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} rows, {elapsed}")?;
        let mut report = Self {
            setting,
            outputs,
            progress: progress
                .with_style(style)
                .with_finish(ProgressFinish::AndClear),
            rows: Vec::new(),
            table_start: 0,
            notes: Vec::new(),
            is_low_latency: false,
        };
        report.print(|| text::starting(plan.tables[0].0) + &text::preamble(setting))?;
        if placement.group.is_some() && placement.launch.size() == 1 {
            report.note("A split divides processes, so it leaves this one's ranks together")?;
        }
        for note in placement.note.iter().chain(&plan.notes) {
            report.note(note)?;
        }
        Ok(report)
    }

    fn print(&self, lines: impl FnOnce() -> String) -> Result {
        if self.outputs.is_some() {
            let print = || std::io::stdout().write_all(lines().as_bytes());
            (self.progress.suspend(print)).map_err(|error| format!("cannot print: {error}"))?;
        }
        Ok(())
    }

    pub fn note(&mut self, note: &str) -> Result {
        self.notes.push(note.to_owned());
        self.print(|| format!("# {note}\n"))
    }

    pub fn begin_low_latency(&mut self, paths: &AllReducePaths) -> Result {
        self.is_low_latency = true;
        self.note(&format!("With low_latency, {paths}"))
    }

    pub fn stop_early(&mut self, why: &str, rows_left: usize) -> Result {
        self.progress.dec_length(rows_left as u64);
        self.note(why)
    }

    pub fn open_table(&mut self, collective: Collective, memory: Memory) -> Result {
        self.table_start = self.rows.len();
        self.progress.set_message(name(collective));
        if self.table_start > 0 {
            self.print(|| text::starting(collective))?;
        }
        self.print(|| text::heading(collective, memory, self.is_low_latency, self.setting))
    }

    pub fn add(&mut self, row: Row) -> Result {
        self.progress.inc(1);
        self.print(|| text::row(&row, self.setting.options.reports_cpu_time))?;
        self.rows.push(row);
        Ok(())
    }

    pub fn close_table(&self, collective: Collective) -> Result {
        self.print(|| text::footer(collective, &self.rows[self.table_start..]))
    }

    pub fn finish(self) -> Result {
        self.progress.finish_and_clear();
        let Some(Outputs { json, svg }) = &self.outputs else {
            return Ok(());
        };
        self.print(|| text::fastest_memory(&memory_rankings(&self.rows)))?;
        self.print(|| text::beside_nccl(&self.rows))?;
        let write = |path: &Path, text: String| {
            fs::write(path, text).map_err(|error| unwritable(path, &error))
        };
        if let Some(path) = json {
            write(
                path,
                format!(
                    "{:#}\n",
                    json::document(self.setting, &self.rows, &self.notes)
                ),
            )?;
        }
        if let Some(path) = svg {
            write(path, plot::svg(self.setting, &self.rows)?)?;
        }
        Ok(())
    }
}
