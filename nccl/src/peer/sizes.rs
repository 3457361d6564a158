//! Which sizes take which path, once the kernels have passed their test.

use super::timing::{self, Crossovers};
use super::trial::Collective::{self, AllGather};
use crate::ffi::cuda::Span;
use crate::ffi::device;
use crate::host::exchange::Exchange;
use crate::types::agreement::groups;
use crate::types::error::Result;
use crate::types::paths::AllReducePath::{self, Direct, OneShot, Pipelined, TwoShot};
use crate::types::paths::{AllReducePaths, PartPaths};

/// The most bytes that take one-shot, either kernel with packets, and any of our kernels.
type Limits = [usize; 3];

/// Collective, and the same on all ranks.
pub(super) fn choose(
    trial: &mut Exchange<'_>,
    collectives: &[Collective],
    window: Span,
) -> Result<AllReducePaths> {
    let state = &trial.target.state;
    let (settings, ranks) = (state.params.settings.sums, state.size);
    // NCCL's window kernels then let the switch add and copy, which the set-up cannot time.
    // Ranks that share a GPU get none.
    let gpu = state.context.cu_device();
    let own = (
        device::has_multicast(gpu),
        device::uuid(gpu).map_err(trial.failed())?,
    );
    let all = trial.gather(&own)?;
    let gpus = groups(all.iter().map(|(_, uuid)| uuid)).len();
    let has_multicast = ranks > 2 && gpus == ranks && all.iter().any(|(has, _)| *has);

    let (mut plain, mut in_windows) = ([Limits::default(); 3], [Limits::default(); 3]);
    for &collective in collectives {
        let index = collective as usize;
        let found = match settings.forced_path {
            Some(path) => forced(path, collective, ranks),
            None => timing::crossovers(trial, collective, window)?,
        };
        // The ordered path is two of NCCL's calls, so it is never the faster.
        let is_needed = settings.reproducible && collective != AllGather;
        let most = if is_needed { usize::MAX } else { found.faster };
        plain[index] =
            [found.one_shot.min(found.packets), found.packets, most].map(|limit| limit.min(most));
        let is_direct = is_needed
            || found.is_direct_faster && (!has_multicast || settings.forced_path.is_some());
        in_windows[index] = plain[index].map(|limit| limit.min(found.packets_in_windows));
        in_windows[index][2] = if is_direct { usize::MAX } else { 0 };
    }
    if plain == [Limits::default(); 3] && in_windows == plain {
        return Ok(AllReducePaths::new(
            false,
            Some("NCCL was faster when both were timed".into()),
        ));
    }
    let paths = |[
        [one_shot_bytes, two_shot_bytes, large_bytes],
        scatters,
        gathers,
    ]: [Limits; 3],
                 large_path| {
        let parts = |[_, one_shot_bytes, large_bytes]: Limits| PartPaths {
            one_shot_bytes,
            large_bytes,
        };
        AllReducePaths {
            one_shot_bytes,
            two_shot_bytes,
            large_bytes,
            large_path,
            reduce_scatter: parts(scatters),
            all_gather: parts(gathers),
            ..AllReducePaths::new(settings.reproducible, None)
        }
    };
    let in_windows =
        (settings.forced_path != Some(Pipelined)).then(|| Box::new(paths(in_windows, Direct)));
    Ok(AllReducePaths {
        in_windows,
        ..paths(plain, Pipelined)
    })
}

/// As if `path` had won at every size that it holds. Only an all-reduce has a two-shot.
fn forced(path: AllReducePath, collective: Collective, ranks: usize) -> Crossovers {
    if !matches!(path, OneShot | TwoShot) {
        return Crossovers {
            faster: usize::MAX,
            is_direct_faster: true,
            ..Crossovers::default()
        };
    }
    let [one_shot, two_shot] = [OneShot, TwoShot].map(|path| collective.capacity(path, ranks));
    let packets = one_shot.max(two_shot);
    Crossovers {
        one_shot: if path == OneShot { one_shot } else { 0 },
        packets,
        packets_in_windows: packets,
        faster: packets,
        is_direct_faster: false,
    }
}
