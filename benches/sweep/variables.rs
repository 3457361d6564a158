//! The environment variables of nccl-tests.

use crate::{Result, refuse};

const SPLIT: &str = "NCCL_TESTS_SPLIT";
const MASK: &str = "NCCL_TESTS_SPLIT_MASK";

/// With what to do instead. Its other variables concern only `alltoallv`, which the sweep lacks.
const UNSUPPORTED: [(&str, &str); 2] = [
    ("NCCL_TESTS_DEVICE", "choose GPUs with CUDA_VISIBLE_DEVICES"),
    (
        "NCCL_TESTS_MIN_BW",
        "compare `average_bus_bandwidth` in the file that -J writes",
    ),
];

/// Its value, unless it is unset or blank.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

pub fn refuse_unsupported() -> Result {
    match UNSUPPORTED
        .iter()
        .find(|(name, _)| variable(name).is_some())
    {
        Some((name, instead)) => {
            refuse(format!("{name} is not supported. Unset it, and {instead}"))
        }
        None => Ok(()),
    }
}

/// The number of the group that `process` is in, if a split is asked for.
pub fn group_of(process: usize) -> Result<Option<usize>> {
    let (name, text, group, expected) = if let Some(text) = variable(MASK) {
        let mask = usize::from_str_radix(text.to_lowercase().trim_start_matches("0x"), 16);
        let group = mask.ok().map(|mask| process & mask);
        (MASK, text, group, "a hexadecimal mask, such as 0x7")
    } else if let Some(text) = variable(SPLIT) {
        let group = apply(&text.to_lowercase(), process);
        let expected =
            "AND or OR and a number, or MOD or DIV and a number above 0, such as \"MOD 8\"";
        (SPLIT, text, group, expected)
    } else {
        return Ok(None);
    };
    match group {
        None => refuse(format!("{name} is {text:?}. Write {expected}")),
        group => Ok(group),
    }
}

fn apply(rule: &str, process: usize) -> Option<usize> {
    let (operator, operand) = rule.split_at(rule.find(|c: char| c.is_ascii_digit())?);
    let operand = number(operand)?;
    match operator.trim() {
        "and" | "&" => Some(process & operand),
        "or" | "|" => Some(process | operand),
        "mod" | "%" => process.checked_rem(operand),
        "div" | "/" => process.checked_div(operand),
        _ => None,
    }
}

/// As C writes it, so a leading 0 makes it octal.
fn number(text: &str) -> Option<usize> {
    let (digits, radix) = match text.split_at_checked(2) {
        Some(("0x", digits)) => (digits, 16),
        Some(("0b", digits)) => (digits, 2),
        _ if text.starts_with('0') => (text, 8),
        _ => (text, 10),
    };
    usize::from_str_radix(digits, radix).ok()
}
