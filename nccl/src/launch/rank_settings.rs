//! What the ranks of a job should have in common, and when two values mean the same.

use std::collections::BTreeMap;

use nccl_sys::Version;

use crate::state::settings::Settings;
use crate::types::digest::Digest;

pub(super) const VERSION: &str = "the NCCL version";
const CHECKING: &str = "checking mode (NCCL_RS_CHECK)";
const SUMS: &str =
    "the choice of this crate's own kernels (NCCL_RS_LOW_LATENCY, NCCL_RS_REPRODUCIBLE)";

/// From this release on, NCCL's init refuses a peer of any other.
const FIRST_TO_REFUSE_OTHERS: Version = Version::new(2, 23, 4);

/// Each rank picks a call's kernel and lays out its peers' buffers by its own value of these.
const MUST_AGREE: [(&str, Form); 5] = [
    ("NCCL_ALGO", Form::List(ALGORITHMS, "ring,tree")),
    ("NCCL_PROTO", Form::List("ll,ll128,simple", "ll,simple")),
    ("NCCL_BUFFSIZE", Form::Bytes(4 << 20)),
    ("NCCL_LL_BUFFSIZE", Form::Bytes(512 << 10)),
    ("NCCL_LL128_BUFFSIZE", Form::Bytes(4800 << 10)),
];

const ALGORITHMS: &str = "collnet,collnetchain,collnetdirect,nvls,nvlstree,pat,ring,tree";

/// NCCL does not reconcile these either, but whether two values act alike depends on the machines.
const SHOULD_AGREE: &str = "\
    NCCL_MIN_NCHANNELS NCCL_MAX_NCHANNELS NCCL_MIN_NRINGS NCCL_MAX_NRINGS NCCL_MIN_CTAS \
    NCCL_MAX_CTAS NCCL_MIN_P2P_NCHANNELS NCCL_MAX_P2P_NCHANNELS NCCL_NCHANNELS_PER_NET_PEER \
    NCCL_NVLS_NCHANNELS NCCL_NTHREADS NCCL_LL128_NTHREADS NCCL_THREAD_THRESHOLDS NCCL_CHUNK_SIZE \
    NCCL_P2P_NET_CHUNKSIZE NCCL_P2P_NVL_CHUNKSIZE NCCL_P2P_PCI_CHUNKSIZE NCCL_NVLS_CHUNKSIZE \
    NCCL_P2P_LL_THRESHOLD NCCL_ALLOC_P2P_NET_LL_BUFFERS NCCL_CTA_POLICY NCCL_TUNER_PLUGIN \
    NCCL_NVLS_ENABLE NCCL_COLLNET_ENABLE NCCL_PAT_ENABLE NCCL_MNNVL_ENABLE NCCL_CUMEM_ENABLE \
    NCCL_WIN_ENABLE NCCL_LOCAL_REGISTER NCCL_GRAPH_REGISTER NCCL_RUNTIME_CONNECT NCCL_P2P_DISABLE \
    NCCL_P2P_LEVEL NCCL_SHM_DISABLE NCCL_PXN_DISABLE NCCL_CROSS_NIC NCCL_NET NCCL_IB_DISABLE \
    NCCL_IB_QPS_PER_CONNECTION NCCL_OOB_NET_ENABLE NCCL_SOCKET_MAGIC";

/// A longer value is cut, and ends with a digest of the whole.
const VALUE_CHARS: usize = 160;

#[derive(Clone, Copy)]
enum Form {
    /// Some of the first names, or after `^` the others. The second are those that every machine has.
    List(&'static str, &'static str),
    /// With this default.
    Bytes(i64),
}

/// This rank's settings, as a line of `name=value` for each that is set.
pub(super) fn of_this_rank(version: Option<Version>, settings: &Settings) -> String {
    let Settings { check, sums, .. } = *settings;
    let variables = nccl_search::settings::read();
    let line = |name| {
        let value = match name {
            VERSION => version?.to_string(),
            CHECKING => u8::from(check).to_string(),
            SUMS => (sums.low_latency || sums.reproducible).then(|| sums.to_string())?,
            _ => variables.get(name)?.0.trim().escape_default().to_string(),
        };
        Some(match value.split_at_checked(VALUE_CHARS) {
            Some((start, _)) => {
                let digest = Digest::of(value.as_bytes()).value() as u32;
                format!("{name}={start}... (#{digest:08x})\n")
            }
            None => format!("{name}={value}\n"),
        })
    };
    names().filter_map(line).collect()
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    ([VERSION, CHECKING, SUMS].into_iter())
        .chain(MUST_AGREE.map(|(name, _)| name))
        .chain(SHOULD_AGREE.split(' '))
}

fn form(name: &str) -> Option<Form> {
    let found = MUST_AGREE.into_iter().find(|(known, _)| *known == name);
    found.map(|(_, form)| form)
}

/// Whether ranks with these values, which differ in meaning, cannot work together.
pub(super) fn conflict(name: &str, values: &[&str]) -> bool {
    let refuses = |value: &&str| {
        value
            .parse()
            .is_ok_and(|own: Version| own >= FIRST_TO_REFUSE_OTHERS)
    };
    match form(name) {
        Some(Form::List(_, everywhere)) => {
            (values.windows(2)).any(|pair| lists(pair[0], everywhere) != lists(pair[1], everywhere))
        }
        Some(Form::Bytes(_)) => true,
        None => [CHECKING, SUMS].contains(&name) || name == VERSION && values.iter().any(refuses),
    }
}

/// The same text for all spellings of one value. An empty value is one that is not set.
pub(super) fn meaning(name: &str, value: &str) -> String {
    let value = value.to_lowercase();
    match (form(name), integer(&value)) {
        // An unset list differs from a full one, which forces LL128 on. A cut one has lost names.
        (Some(Form::List(all, _)), _) if (1..VALUE_CHARS).contains(&value.len()) => {
            lists(&value, all)
        }
        (Some(Form::Bytes(default)), _) if value.is_empty() => default.to_string(),
        (_, Some(number)) => number.to_string(),
        (_, None) => value,
    }
}

/// Which of `names` a value turns on: in general, and then for each function that it treats otherwise.
fn lists(value: &str, names: &str) -> String {
    let (value, mut general) = (value.to_lowercase(), names.to_owned());
    let mut functions = BTreeMap::new();
    for entry in value.split(';').filter(|entry| !entry.is_empty()) {
        match entry.split_once(':') {
            Some((function, list)) => drop(functions.insert(function, enabled(list, names))),
            None => general = enabled(entry, names),
        }
    }
    functions.retain(|_, list| *list != general);
    format!("{general} {functions:?}")
}

fn enabled(list: &str, names: &str) -> String {
    let is_listed = |name| {
        list.trim_start_matches('^')
            .split(',')
            .any(|one| one == name)
    };
    let on = names
        .split(',')
        .filter(|&name| is_listed(name) != list.starts_with('^'));
    Vec::from_iter(on).join(",")
}

/// As C reads it: decimal, hexadecimal after `0x`, or octal after `0`.
fn integer(text: &str) -> Option<i64> {
    match text.strip_prefix("0x") {
        Some(digits) => i64::from_str_radix(digits, 16),
        None => i64::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }),
    }
    .ok()
}
