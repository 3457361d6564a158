use nccl_emulator::faults as emulated;
use nccl_sys::Version;

use super::table::{Fault, Row, TABLE};

/// A row of the manual's table.
fn line(
    Row {
        fault,
        releases,
        condition,
        cure,
        ..
    }: &Row,
) -> String {
    let range = |&(first, fixed): &(Version, Option<Version>)| match fixed {
        Some(fixed) if first == Version::OLDEST_SUPPORTED => format!("before {fixed}"),
        Some(fixed) => format!("from {first}, before {fixed}"),
        None => format!("from {first}"),
    };
    let releases = Vec::from_iter(releases.iter().map(range)).join("; ");
    format!("| `{fault:?}` | {releases} | {condition} | {cure} |")
}

#[test]
fn the_manual_has_the_table() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/workarounds.md");
    let page = std::fs::read_to_string(path).unwrap();
    let rows = Vec::from_iter(page.lines().filter(|line| line.starts_with("| `")));
    let expected = Vec::from_iter(TABLE.iter().map(line));
    assert!(
        rows == expected,
        "its rows should be:\n{}",
        expected.join("\n")
    );
}

/// The rows that between them cure one of the emulator's faults. `None` if every release is treated
/// alike, so that there is no range to get wrong.
fn cures(fault: &emulated::Fault) -> Option<&'static [Fault]> {
    use super::table::Fault::*;
    use emulated::*;
    Some(match *fault {
        MIXED_REGISTRATION
        | MIXED_NETWORK_MESSAGE
        | MIXED_NETWORK_COLLECTIVE
        | MIXED_NVLS
        | MIXED_WINDOWS
        | RING_NEEDS_INPUT => &[MixedKinds],
        UNCHECKED_PARTS => &[MixedKindsInParts],
        CAPTURE_REGISTERS | CAPTURE_REGISTERS_LEGACY | CAPTURE_MAY_REGISTER_LEGACY => {
            &[CaptureRegisters]
        }
        SEVERAL_SEGMENTS => &[PartOfAllocation],
        WINDOW_ALIGNMENT => &[WindowKernels, MisalignedWindows],
        WINDOW_GROUPS => &[WindowKernels],
        WINDOW_STARTS_EARLY => &[WindowKernels, WindowKernelsStartEarly],
        WINDOW_AVERAGE => &[NoAverageInWindows],
        WINDOW_OFFSETS => &[WindowOffsets],
        COPY_ENGINE_WINDOW => &[WindowKernels, CopyEngineWindow],
        COPY_ENGINE_ADDRESSES => &[CopyEngineParts],
        COPY_ENGINE_STALE_FLAG => &[WindowKernels, CopyEnginesStartEarly],
        COPY_ENGINE_NULL_STREAM => &[CopyEnginesOnDefaultStream],
        PUT_OFFSET => &[WindowInsideAllocation],
        FIRST_SIGNAL_WAITS => &[FirstSignalWaits],
        LL128_ALIGNMENT => &[MisalignedLl128],
        LL128_RELAXED_ORDERING => &[RelaxedOrdering],
        COLLNET => &[CollNet],
        ONE_RANK_TAIL => &[ScalingOnOneRank],
        NVLS_ORDER => &[NvlsOrder],
        PAT_DOES_NOT_SCALE => &[PatDoesNotScale],
        DIRECT_WRITE_TO_POOL => &[WritesToPeerPools],
        MESSAGES_TO_SELF => &[MessagesToSelf],
        PROXY_ORDER | PROXY_ORDER_AGAIN => &[LastGraphEnds],
        ABORT_FREES_EARLY => &[AbortFreesEarly],
        MESSAGE_SAYS_LAUNCHED
        | JOB_STAYS_IN_GROUP
        | FAILED_CHILD_STAYS_LINKED
        | DEEP_STACK
        | DESTROY_LEAVES_GROUP => return None,
        _ => panic!("nothing cures {}", fault.name),
    })
}

#[test]
fn our_ranges_cover_the_emulators() {
    let versions =
        (12..40).flat_map(|minor| (0..13).map(move |patch| Version::new(2, minor, patch)));
    for (fault, cures) in emulated::ALL
        .iter()
        .filter_map(|fault| Some((fault, cures(fault)?)))
    {
        for version in versions.clone().filter(|&version| fault.is_in(version)) {
            assert!(
                cures.iter().any(|cure| cure.is_in(version)),
                "{} on {version}",
                fault.name
            );
        }
    }
}
