//! The entry points of collectives and messages: their argument checks and size rules.

use nccl_sys::ncclCollConfig_t;

use super::comm::{Claim, Comm};
use super::inbox::tag;
use super::launch::Issued;
use super::operation::{Arguments, Collective, Operation};
use super::reduce::{DataType, Operator};
use super::status::{Status, refuse};
use super::{
    Result, algorithms, current_device, group, grouped_call, hardware, launch, memory_rules,
};
use crate::boundary::{Handle, Ptr, violation};
use crate::cuda::heap::Span;
use crate::faults;

/// Operators from this one on scale.
const AVERAGE: u32 = nccl_sys::ncclRedOp_t::ncclAvg.0;

/// Checks the communicator, and queues the operation that `describe` makes, if any.
pub fn issue(
    function: &str,
    comm: Handle,
    stream: Handle,
    describe: impl FnOnce(&Comm) -> Result<Option<Operation>>,
) -> Status {
    grouped_call(function, || {
        let comm = Claim::any(comm)?;
        let described = check_usable(function, &comm).and_then(|()| describe(&comm));
        if let (Err(status), false) = (&described, comm.config.blocking) {
            comm.state().status = *status;
        }
        match described? {
            Some(operation @ Operation::Collective(_)) if comm.size() == 1 => {
                if current_device()? != comm.device {
                    violation!("{function} on one rank ran while another device was current");
                }
                launch::launch(comm.clone(), vec![Issued::here(stream, operation)])?;
            }
            Some(operation) => group::queue(comm, Issued::here(stream, operation)),
            None => {}
        }
        Ok(())
    })
}

fn issue_message(
    function: &str,
    comm: Handle,
    stream: Handle,
    describe: impl FnOnce(&Comm) -> Result<Option<Operation>>,
) -> Status {
    match issue(function, comm, stream, describe) {
        Status::IN_PROGRESS if faults::MESSAGE_SAYS_LAUNCHED.is_present() => Status::SUCCESS,
        status => status,
    }
}

fn check_usable(function: &str, comm: &Comm) -> Result {
    comm.check_ready()?;
    let state = comm.state();
    if state.suspended || state.finalized {
        violation!("{function} was called on a suspended or finalized communicator");
    }
    if state.revoked {
        refuse(Status::INVALID_USAGE, "the communicator was revoked")
    } else {
        Ok(())
    }
}

/// Like NCCL, this wraps around instead of checking for overflow.
pub fn span(
    function: &'static str,
    comm: &Comm,
    address: u64,
    count: usize,
    data_type: DataType,
) -> Result<Span> {
    Ok(Span::new(
        function,
        comm.device,
        address,
        count.wrapping_mul(data_type.size()?),
    ))
}

/// Which ranks have a buffer, and how long it is.
#[derive(Clone, Copy)]
enum Side {
    /// Every rank has `count` elements.
    All,
    /// Every rank has `count` elements for each rank.
    AllWide,
    Root(i32),
    RootWide(i32),
}

impl Side {
    fn is_wide(self) -> bool {
        matches!(self, Self::AllWide | Self::RootWide(_))
    }

    fn root(self, comm: &Comm) -> Result<Option<usize>> {
        match self {
            Self::Root(root) | Self::RootWide(root) => comm.peer(root).map(Some),
            Self::All | Self::AllWide => Ok(None),
        }
    }
}

/// The list of algorithms that a call's own options give it.
fn selection(config: Ptr<ncclCollConfig_t>) -> Option<String> {
    let list = Ptr::from_field((!config.is_null()).then(|| config.get())?.algSelection);
    (!list.is_null()).then(|| list.string())
}

fn collective(
    function: &'static str,
    sides: [(u64, Side); 2],
    what: (usize, DataType, Option<u32>),
    comm: Handle,
    stream: Handle,
) -> Status {
    collective_among(None, function, sides, what, comm, stream)
}

fn collective_among(
    selection: Option<String>,
    function: &'static str,
    [(from, source), (to, target)]: [(u64, Side); 2],
    (count, data_type, operator): (usize, DataType, Option<u32>),
    comm: Handle,
    stream: Handle,
) -> Status {
    issue(function, comm, stream, |comm| {
        hardware::require_algorithm(function)?;
        if function == "ncclAllReduce" && operator == Some(AVERAGE) {
            memory_rules::require_average(comm, [from, to], data_type)?;
        }
        let buffer = |address, side: Side| -> Result<Option<Span>> {
            let count = count.wrapping_mul(if side.is_wide() { comm.size() } else { 1 });
            let present = side.root(comm)?.is_none_or(|root| root == comm.rank());
            Ok(Some(span(function, comm, address, count, data_type)?).filter(|_| present))
        };
        let (input, output, collector) = (
            buffer(from, source)?,
            buffer(to, target)?,
            target.root(comm)?,
        );
        if let (Some(input), Some(output)) = (input, output) {
            check_overlap(
                comm.rank(),
                input,
                output,
                source.is_wide() && target.is_wide(),
            );
        }
        let root = source.root(comm)?.or(collector).unwrap_or(0);
        // Handles of user-made operators differ from rank to rank.
        let agreed = [
            data_type.0 as usize,
            operator.map_or(0, |code| code.min(5) as usize),
            root,
        ];
        let allows = |algorithm| algorithms::allows(selection.as_deref(), function, algorithm);
        // Here a reduce-scatter takes PAT whenever it may.
        let only_adds = function == "ncclReduceScatter"
            && faults::PAT_DOES_NOT_SCALE.is_present()
            && allows("PAT");
        let operator = operator
            .map(|code| {
                if only_adds && code >= AVERAGE {
                    0
                } else {
                    code
                }
            })
            .map(|code| Operator::resolve(comm, code, data_type))
            .transpose()?;
        let signature = tag(function, &agreed.map(|value| value as u64));
        let scatters = source.is_wide();
        let collective = Collective {
            signature,
            together: 0,
            arguments: Arguments {
                function,
                from,
                to,
                root,
                count,
                bytes: count.wrapping_mul(data_type.size()?),
                allows_nvls: allows("NVLS"),
            },
            data_type,
            input,
            scatters,
            collector,
            operator,
            output,
        };
        Ok((count > 0).then_some(Operation::Collective(collective)))
    })
}

/// Buffers may overlap only in place: the shorter is this rank's part of the longer.
fn check_overlap(rank: usize, input: Span, output: Span, never_in_place: bool) {
    let (short, long) = if input.len <= output.len {
        (input, output)
    } else {
        (output, input)
    };
    let end = |span: Span| span.address.saturating_add(span.len as u64);
    let offset = if short.len == long.len {
        0
    } else {
        rank.wrapping_mul(short.len)
    };
    let in_place = !never_in_place && short.address.wrapping_sub(long.address) == offset as u64;
    if short.address < end(long) && long.address < end(short) && !in_place {
        violation!("the buffers of {} overlap, but not in place", input.what);
    }
}

pub extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: usize,
    data_type: DataType,
    operator: u32,
    comm: Handle,
    stream: Handle,
) -> Status {
    let sides = [(from, Side::All), (to, Side::All)];
    collective(
        "ncclAllReduce",
        sides,
        (count, data_type, Some(operator)),
        comm,
        stream,
    )
}

pub extern "C" fn ncclReduce(
    from: u64,
    to: u64,
    count: usize,
    data_type: DataType,
    operator: u32,
    root: i32,
    comm: Handle,
    stream: Handle,
) -> Status {
    let sides = [(from, Side::All), (to, Side::Root(root))];
    collective(
        "ncclReduce",
        sides,
        (count, data_type, Some(operator)),
        comm,
        stream,
    )
}

pub extern "C" fn ncclReduceScatter(
    from: u64,
    to: u64,
    count: usize,
    data_type: DataType,
    operator: u32,
    comm: Handle,
    stream: Handle,
) -> Status {
    ncclReduceScatterConfig(
        from,
        to,
        count,
        data_type,
        operator,
        comm,
        stream,
        Ptr::NULL,
    )
}

pub extern "C" fn ncclReduceScatterConfig(
    from: u64,
    to: u64,
    count: usize,
    data_type: DataType,
    operator: u32,
    comm: Handle,
    stream: Handle,
    config: Ptr<ncclCollConfig_t>,
) -> Status {
    let (sides, what) = (
        [(from, Side::AllWide), (to, Side::All)],
        (count, data_type, Some(operator)),
    );
    collective_among(
        selection(config),
        "ncclReduceScatter",
        sides,
        what,
        comm,
        stream,
    )
}

pub extern "C" fn ncclBroadcast(
    from: u64,
    to: u64,
    count: usize,
    data_type: DataType,
    root: i32,
    comm: Handle,
    stream: Handle,
) -> Status {
    let sides = [(from, Side::Root(root)), (to, Side::All)];
    collective(
        "ncclBroadcast",
        sides,
        (count, data_type, None),
        comm,
        stream,
    )
}

pub extern "C" fn ncclBcast(
    buffer: u64,
    count: usize,
    data_type: DataType,
    root: i32,
    comm: Handle,
    stream: Handle,
) -> Status {
    ncclBroadcast(buffer, buffer, count, data_type, root, comm, stream)
}

pub extern "C" fn ncclAllGather(
    from: u64,
    to: u64,
    count: usize,
    data_type: DataType,
    comm: Handle,
    stream: Handle,
) -> Status {
    ncclAllGatherConfig(from, to, count, data_type, comm, stream, Ptr::NULL)
}

pub extern "C" fn ncclAllGatherConfig(
    from: u64,
    to: u64,
    count: usize,
    data_type: DataType,
    comm: Handle,
    stream: Handle,
    config: Ptr<ncclCollConfig_t>,
) -> Status {
    let sides = [(from, Side::All), (to, Side::AllWide)];
    collective_among(
        selection(config),
        "ncclAllGather",
        sides,
        (count, data_type, None),
        comm,
        stream,
    )
}

pub extern "C" fn ncclAlltoAll(
    from: u64,
    to: u64,
    count: usize,
    data_type: DataType,
    comm: Handle,
    stream: Handle,
) -> Status {
    let sides = [(from, Side::AllWide), (to, Side::AllWide)];
    collective(
        "ncclAlltoAll",
        sides,
        (count, data_type, None),
        comm,
        stream,
    )
}

pub extern "C" fn ncclGather(
    from: u64,
    to: u64,
    count: usize,
    data_type: DataType,
    root: i32,
    comm: Handle,
    stream: Handle,
) -> Status {
    let sides = [(from, Side::All), (to, Side::RootWide(root))];
    collective("ncclGather", sides, (count, data_type, None), comm, stream)
}

pub extern "C" fn ncclScatter(
    from: u64,
    to: u64,
    count: usize,
    data_type: DataType,
    root: i32,
    comm: Handle,
    stream: Handle,
) -> Status {
    let sides = [(from, Side::RootWide(root)), (to, Side::All)];
    collective("ncclScatter", sides, (count, data_type, None), comm, stream)
}

pub extern "C" fn ncclSend(
    from: u64,
    count: usize,
    data_type: DataType,
    peer: i32,
    comm: Handle,
    stream: Handle,
) -> Status {
    issue_message("ncclSend", comm, stream, |comm| {
        let input = span("ncclSend", comm, from, count, data_type)?;
        Ok(Some(Operation::Send {
            peer: comm.peer(peer)?,
            input,
            data_type,
        }))
    })
}

pub extern "C" fn ncclRecv(
    to: u64,
    count: usize,
    data_type: DataType,
    peer: i32,
    comm: Handle,
    stream: Handle,
) -> Status {
    issue_message("ncclRecv", comm, stream, |comm| {
        let output = span("ncclRecv", comm, to, count, data_type)?;
        Ok(Some(Operation::Recv {
            peer: comm.peer(peer)?,
            output,
            data_type,
        }))
    })
}
