//! Where one rank's buffers lie in the arenas, and what the arenas hold before and after a program.

use std::ops::Range;

use nccl_harness::Result;

use super::program::Program;
use super::reference::{Reference, Run, length};
use super::step::{BufferKind, KINDS, Step};

const TRAILING_GUARD: usize = 32;
const SLOT_ALIGNMENT: usize = 256;

/// A value for each of `KINDS`.
pub type PerArena<T> = [T; KINDS.len()];

/// A buffer with guard elements around it. Ranges are in bytes from the start of the arena.
#[derive(Clone)]
pub struct Slot {
    pub kind: BufferKind,
    pub buffer: Range<usize>,
    guarded: Range<usize>,
}

pub struct PlacedStep {
    pub reference: Reference,
    /// The input and the output.
    pub slots: [Slot; 2],
}

impl PlacedStep {
    pub fn has_foreign_memory(&self) -> bool {
        use BufferKind::*;
        (self.slots.iter())
            .any(|slot| matches!(slot.kind, Foreign | ForeignRegistered | ForeignWindow))
    }
}

pub struct ArenaLayout {
    pub steps: Vec<PlacedStep>,
    /// How many bytes the program uses.
    pub ends: PerArena<usize>,
    rank: usize,
}

/// The input and the output, before the step or after it.
fn buffers(reference: &Reference, rank: usize, is_after: bool) -> [Vec<Run>; 2] {
    let contents = reference.contents(rank);
    match is_after {
        true => [contents.input, contents.output_after],
        false => [contents.input, contents.output_before],
    }
}

impl ArenaLayout {
    pub fn new(program: &Program, rank: usize, size: usize) -> Self {
        let unplaced = |step: &Step| PlacedStep {
            reference: Reference {
                step: step.supported(size),
                size,
            },
            slots: [0, 1].map(|argument| Slot {
                kind: step.kind(rank, argument),
                buffer: 0..0,
                guarded: 0..0,
            }),
        };
        let mut steps = Vec::from_iter(program.steps().map(unplaced));
        let mut ends = PerArena::default();
        // Buffers whose kind may differ come last, so that the others have one offset on all ranks.
        for may_differ in [false, true] {
            for PlacedStep { reference, slots } in &mut steps {
                let step = reference.step;
                for argument in (0..2).filter(|&at| step.form.may_differ()[at] == may_differ) {
                    let element = step.data_type.size();
                    let bytes = |rank| element * length(&buffers(reference, rank, false)[argument]);
                    let longest = (0..size).map(bytes).fold(0, usize::max);
                    let slot = &mut slots[argument];
                    let end: &mut usize = &mut ends[slot.kind as usize];
                    let start = *end + element * step.offsets[argument];
                    let guard_end = start + longest + element * TRAILING_GUARD;
                    slot.buffer = start..start + bytes(rank);
                    slot.guarded = *end..guard_end.next_multiple_of(SLOT_ALIGNMENT);
                    *end = slot.guarded.end;
                }
            }
        }
        Self { steps, ends, rank }
    }

    /// Each slot with its step and its argument's number, in the order of their addresses.
    fn slots(&self, kind: BufferKind) -> Vec<(&Slot, &Reference, usize)> {
        let mut all = Vec::new();
        for PlacedStep { reference, slots } in &self.steps {
            all.extend([0, 1].map(|argument| (&slots[argument], reference, argument)));
        }
        all.retain(|(slot, ..)| slot.kind == kind);
        all.sort_by_key(|(slot, ..)| slot.guarded.start);
        all
    }

    pub fn contents(&self, is_after: bool) -> PerArena<Vec<u8>> {
        KINDS.map(|kind| {
            let mut bytes = Vec::with_capacity(self.ends[kind as usize]);
            for (slot, reference, argument) in self.slots(kind) {
                let guard = |len| Run::filler(self.rank, len / reference.step.data_type.size());
                reference.write(guard(slot.buffer.start - slot.guarded.start), &mut bytes);
                for &run in &buffers(reference, self.rank, is_after)[argument] {
                    reference.write(run, &mut bytes);
                }
                reference.write(guard(slot.guarded.end - slot.buffer.end), &mut bytes);
            }
            bytes
        })
    }

    /// Compares every element of an arena, guards included.
    pub fn compare(&self, kind: BufferKind, actual: &[u8], expected: &[u8]) -> Result {
        for (slot, reference, argument) in self.slots(kind) {
            let [actual, expected] = [actual, expected].map(|all| &all[slot.guarded.clone()]);
            if actual == expected {
                continue;
            }
            let size = reference.step.data_type.size();
            let widen = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
            let element =
                |all: &[u8], index: usize| all[index * size..][..size].iter().rfold(0, widen);
            let mut wrong = (0..actual.len() / size).filter(|&index| {
                !reference.accepts(element(actual, index), element(expected, index))
            });
            if let Some(index) = wrong.next() {
                return Err(format!(
                    "element {} of the {}, which has {}, is {:#x} and not {:#x}; {} more are wrong\n  in {:?}",
                    index as isize - reference.step.offsets[argument] as isize,
                    ["input", "output"][argument],
                    slot.buffer.len() / size,
                    element(actual, index),
                    element(expected, index),
                    wrong.count(),
                    reference.step,
                )
                .into());
            }
        }
        Ok(())
    }
}
