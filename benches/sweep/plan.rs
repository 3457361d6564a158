//! What to measure on this machine. Every rank comes to the same plan.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::case::Variant;
use crate::collective::Collective;
use crate::job::Groups;
use crate::machine::Machine;
use crate::number::Operator;
use crate::options::Options;
use crate::sizes::{self, Sizes};
use crate::{Result, refuse};

/// Keeps the nine default tables within a minute on a slow link.
const TIME_LIMIT: Duration = Duration::from_secs(4);

pub struct Plan {
    pub sizes: Sizes,
    /// The bytes of each of a rank's two buffers.
    pub capacity: usize,
    /// The rows of each collective's table, but for their sizes.
    pub tables: Vec<(Collective, Vec<Variant>)>,
    /// How long a variant's sizes may take, unless the user named the last.
    pub time_limit: Option<Duration>,
    pub notes: Vec<String>,
}

impl Plan {
    pub fn new(options: &Options, machine: &Machine<'_>) -> Result<Self> {
        let (mut sizes, mut notes) = (options.sizes(), Vec::new());
        // The operations of one group must not overlap.
        let largest =
            machine.room(1 + usize::from(options.low_latency)) / 2 / options.agg_iters / 1024
                * 1024;
        let fits = format!(
            "the free GPU memory holds sizes up to {}",
            sizes::display(largest)
        );
        if sizes.first > largest {
            return refuse(format!("{fits}. Lower -b or -m"));
        }
        if sizes.last > largest {
            sizes.last = largest;
            notes.push(format!("Ending early: {fits}"));
        }

        let groups = machine.groups;
        if groups.count() > 1 {
            notes.push(format!(
                "The groups run at once. Times are over all of them, and bandwidths are for the {} \
                 rank(s) of rank 0's group alone",
                groups.ranks_in_first()
            ));
        }
        if groups.ranks_in_first() == 1 {
            let note = "With one rank no data crosses a link, so where bus bandwidth counts the \
                        other ranks it is 0. Algorithm bandwidth is that of a copy";
            notes.push(note.into());
        }

        let is_named = !options.numbers.is_all && !options.operators.is_all;
        let (mut tables, mut reasons) = (Vec::new(), BTreeSet::new());
        for collective in options.collectives() {
            let mut variants = variants(collective, options, groups);
            variants.retain(|variant| {
                let why = why_not(variant, machine);
                reasons.extend(why);
                why.is_none()
            });
            if let Some(why) = reasons.first().filter(|_| is_named || variants.is_empty()) {
                return refuse(format!("{why}. Choose another -d"));
            }
            tables.push((collective, variants));
        }
        notes.extend((reasons.iter()).map(|why| format!("Leaving out some types: {why}")));
        Ok(Self {
            sizes,
            capacity: sizes.last.max(1) * options.agg_iters,
            tables,
            time_limit: (!options.names_last_size()).then_some(TIME_LIMIT),
            notes,
        })
    }
}

/// Enough of what was asked for to connect each pair of ranks that will exchange messages.
pub fn between_pairs(options: &Options, groups: &Groups) -> Vec<Variant> {
    let collectives = options.collectives().into_iter();
    (collectives.filter(|collective| collective.connects_pairs()))
        .flat_map(|collective| variants(collective, options, groups))
        .filter(|variant| variant.number == options.numbers.values[0])
        .collect()
}

fn why_not(variant: &Variant, machine: &Machine<'_>) -> Option<&'static str> {
    match variant.operator.filter(|_| variant.number.is_fp8())? {
        _ if !machine.reduces_fp8() => {
            Some("reducing fp8 needs NCCL 2.24.3 and compute capability 9.0")
        }
        Operator::MulSum if machine.groups.ranks_in_smallest() == 1 => {
            Some("mulsum of fp8 needs two ranks")
        }
        _ => None,
    }
}

fn variants(collective: Collective, options: &Options, groups: &Groups) -> Vec<Variant> {
    let operators = if collective.reduces() {
        options.operators.values.iter().copied().map(Some).collect()
    } else {
        vec![None]
    };
    let roots = if collective.has_root() {
        options
            .root
            .among(groups.ranks_in_smallest())
            .map(Some)
            .collect()
    } else {
        vec![None]
    };
    let mut variants = Vec::new();
    for &number in &options.numbers.values {
        for &operator in &operators {
            variants.extend(roots.iter().map(|&root| Variant {
                collective,
                number,
                operator,
                root,
            }));
        }
    }
    variants
}
