//! The kernels that group rows by expert.

use super::arithmetic::Float;
use super::routing::{Matrix, bytes, numbers, part};
use crate::cuda::heap::Span;
use crate::cuda::kernel::{Kernel, Launch};
use crate::cuda::races::Mode::{Read, Write};
use crate::cuda::work::Uses;

const GROUPS_BYTES: usize = 64;

struct Groups {
    ids: Span,
    weights: Span,
    places: Span,
    counts: Span,
    offsets: Span,
    top_k: usize,
    first_expert: usize,
    alignment: usize,
    /// What the kernel copies or weighs, and where to.
    rows: Option<(Span, Span, Matrix)>,
}

impl Groups {
    fn read(launch: &Launch) -> Self {
        let fields = &mut launch.fields();
        let [ids, weights, places, counts, offsets] = [(); 5].map(|()| fields.u64());
        let [rows, top_k, first_expert, experts, alignment, capacity] =
            [(); 6].map(|()| fields.u32());
        let [ids, weights, places] =
            [ids, weights, places].map(|address| launch.memory(address, 4 * rows * top_k));
        let (from, to) = if launch.name == FILL.name {
            (rows, capacity)
        } else {
            (capacity, rows)
        };
        let spans = |matrix: Matrix| {
            (
                matrix.rows(launch, matrix.from, from),
                matrix.rows(launch, matrix.to, to),
                matrix,
            )
        };
        Self {
            ids,
            weights,
            places,
            counts: launch.memory(counts, 4 * experts),
            offsets: launch.memory(offsets, 4 * (experts + 1)),
            top_k,
            first_expert,
            alignment,
            rows: (launch.parameters.len() > 1).then(|| spans(Matrix::read(fields))),
        }
    }

    fn uses(launch: &Launch) -> Uses {
        let it = Self::read(launch);
        let mut uses = vec![
            (it.ids, Read),
            (it.weights, Read),
            (it.places, Write),
            (it.counts, Write),
            (it.offsets, Write),
        ];
        uses.extend(
            it.rows
                .iter()
                .flat_map(|&(from, to, _)| [(from, Read), (to, Write)]),
        );
        uses
    }

    /// Each choice's group, if it is this rank's.
    fn groups(&self) -> Vec<Option<usize>> {
        let group = |id| {
            usize::try_from(id)
                .ok()?
                .checked_sub(self.first_expert)
                .filter(|group| *group < self.counts.len / 4)
        };
        numbers(&self.ids.read()).into_iter().map(group).collect()
    }

    /// Each choice's grouped row.
    fn grouped_rows(&self) -> Vec<Option<usize>> {
        let (offsets, places) = (numbers(&self.offsets.read()), numbers(&self.places.read()));
        let row = |(group, place): (Option<usize>, i32)| Some((offsets[group?] + place) as usize);
        self.groups().into_iter().zip(places).map(row).collect()
    }
}

pub const COUNT: Kernel = Kernel {
    name: "nccl_rs_count_groups",
    parameter_sizes: &[GROUPS_BYTES],
    uses: Groups::uses,
    run: |launch| {
        let groups = Groups::read(launch);
        let mut counts = vec![0; groups.counts.len / 4];
        let place = |group: Option<usize>| {
            group.map_or(0, |group| {
                counts[group] += 1;
                counts[group] - 1
            })
        };
        groups.places.write(&bytes(&Vec::from_iter(
            groups.groups().into_iter().map(place),
        )));
        groups.counts.write(&bytes(&counts));
    },
};

pub const PLACE: Kernel = Kernel {
    name: "nccl_rs_place_groups",
    run: |launch| {
        let (groups, mut offsets) = (Groups::read(launch), vec![0]);
        for count in numbers(&groups.counts.read()) {
            offsets.push(
                offsets[offsets.len() - 1]
                    + (count as usize).next_multiple_of(groups.alignment) as i32,
            );
        }
        groups.offsets.write(&bytes(&offsets));
    },
    ..COUNT
};

pub const FILL: Kernel = Kernel {
    name: "nccl_rs_fill_groups",
    parameter_sizes: &[GROUPS_BYTES, 32],
    uses: Groups::uses,
    run: |launch| {
        let groups = Groups::read(launch);
        let (from, to, Matrix { row_bytes, .. }) = *groups.rows.as_ref().expect("it has them");
        let used = row_bytes * numbers(&groups.offsets.read()).pop().unwrap_or(0) as usize;
        part(to, 0, used).write(&vec![0; used]);
        for (choice, row) in groups.grouped_rows().into_iter().enumerate() {
            row.inspect(|&row| {
                part(to, row, row_bytes).write(&part(from, choice / groups.top_k, row_bytes).read())
            });
        }
    },
};

pub const WEIGH: Kernel = Kernel {
    name: "nccl_rs_weigh_groups",
    run: |launch| {
        let groups = Groups::read(launch);
        let (
            from,
            to,
            Matrix {
                row_bytes, float, ..
            },
        ) = *groups.rows.as_ref().expect("it has them");
        let (float, weights) = (
            float.expect("results are floats"),
            Float::F32.widen(&groups.weights.read()),
        );
        let choices = Vec::from_iter(
            groups
                .grouped_rows()
                .into_iter()
                .zip(weights)
                .map(|(row, weight)| row.zip(Some(weight))),
        );
        for (row, choices) in choices.chunks(groups.top_k).enumerate() {
            let mut totals = vec![-0.0; row_bytes / float.size()];
            for &(grouped, weight) in choices.iter().flatten() {
                let terms = float.widen(&part(from, grouped, row_bytes).read());
                (totals.iter_mut().zip(terms))
                    .for_each(|(total, term)| *total = term.mul_add(weight, *total));
            }
            if choices.iter().any(Option::is_some) {
                part(to, row, row_bytes).write(&float.narrow(totals));
            }
        }
    },
    ..FILL
};
