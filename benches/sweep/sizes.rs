//! Sizes as people type and read them, and the series that a sweep walks.

use crate::{Result, refuse};

const UNITS: [&str; 5] = ["", "K", "M", "G", "T"];
const LARGEST: f64 = (1_u64 << 50) as f64;
const MOST_SIZES: usize = 100_000;

const DEFAULT_FIRST: usize = 8;
const DEFAULT_LAST: usize = 256 << 20;

/// Reads `8`, `64k`, `1.5 MiB` or `1GB`. Every unit is a power of 1024.
pub fn parse(text: &str) -> Result<usize> {
    let text = text.trim().to_ascii_uppercase().replace('_', "");
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[number.len()..];
    let power = UNITS.iter().position(|prefix| {
        let rest = unit.strip_prefix(prefix);
        matches!(rest, Some("" | "B")) || !prefix.is_empty() && matches!(rest, Some("I" | "IB"))
    });
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number >= 0.0 && (power > 0 || number.fract() == 0.0) => {
            match number * 1024_f64.powi(power as i32) {
                bytes if bytes <= LARGEST => Ok(bytes as usize),
                _ => refuse("the largest size is 1024T"),
            }
        }
        _ => refuse("write a number of bytes, such as 8, 64k, 1.5M or 1G"),
    }
}

/// `bytes` in the largest unit that divides it.
pub fn display(bytes: usize) -> String {
    match (bytes.trailing_zeros() as usize / 10).min(UNITS.len() - 1) {
        power if power > 0 && bytes > 0 => format!("{} {}iB", bytes >> (10 * power), UNITS[power]),
        _ => format!("{bytes} B"),
    }
}

#[derive(Clone, Copy)]
pub enum Step {
    Bytes(usize),
    Factor(usize),
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub first: usize,
    pub last: usize,
    pub step: Step,
}

impl Sizes {
    /// Fills in what `-b`, `-e`, `-i` and `-f` leave unsaid.
    pub fn new(
        first: Option<usize>,
        last: Option<usize>,
        bytes: Option<usize>,
        factor: Option<usize>,
    ) -> Self {
        let step = match (factor, bytes) {
            (Some(factor @ 2..), _) => Step::Factor(factor),
            (_, Some(bytes)) => Step::Bytes(bytes),
            (None, None) if first.is_none() || last.is_none() => Step::Factor(2),
            _ => Step::Bytes(1 << 20),
        };
        let first = first.unwrap_or(DEFAULT_FIRST.min(last.unwrap_or(DEFAULT_FIRST)));
        let last = last.unwrap_or(DEFAULT_LAST.max(first));
        Self { first, last, step }
    }

    pub fn check(self) -> Result {
        let (first, last) = (display(self.first), display(self.last));
        if self.first > self.last {
            refuse(format!("-b ({first}) must not be larger than -e ({last})"))
        } else if matches!(self.step, Step::Bytes(0)) {
            refuse("-i must be at least 1 byte")
        } else if self.iter().nth(MOST_SIZES).is_some() {
            refuse(format!(
                "that is more than {MOST_SIZES} sizes from {first} to {last}. Raise -i, or use -f 2"
            ))
        } else {
            Ok(())
        }
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        let next = move |&size: &usize| match self.step {
            Step::Bytes(bytes) => size.checked_add(bytes),
            Step::Factor(factor) => size.checked_mul(factor).map(|size| size.max(1)),
        };
        std::iter::successors(Some(self.first), next).take_while(move |&size| size <= self.last)
    }
}
