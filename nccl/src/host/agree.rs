//! Finding out whether the ranks agree.

use std::panic::Location;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::exchange::{Exchange, all_gather_each};
use crate::control::{Call, Calls, LaneId};
use crate::enqueue::check::check_eager_target;
use crate::operations::call::Transfer;
use crate::operations::signature::{Kind, Signature};
use crate::state::comm_state::{CommState, HandleGuard};
use crate::state::target::StreamTarget;
use crate::supervise::history_file;
use crate::supervise::locking::lock_handle;
use crate::types::agreement::{briefly, describe, groups};
use crate::types::error::{Error, Result};

pub(crate) const NONE_LAUNCHED: &str = "none of them was launched";

/// One call, as a rank tells the others of it.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct CallText {
    /// Must be the same on all ranks.
    pub signature: String,
    /// For each peer, if the counts are uneven.
    pub transfers: Vec<Transfer>,
    /// As " at FILE:LINE", or empty.
    pub place: String,
}

impl CallText {
    pub(crate) fn new(call: &Call) -> Self {
        Self {
            place: format!(" at {}", call.location),
            ..Self::of(call.what())
        }
    }

    fn of(signature: String) -> Self {
        Self {
            signature,
            ..Self::default()
        }
    }
}

impl<'t> Exchange<'t> {
    /// Opens a call that takes several steps.
    pub(crate) fn begin(
        target: &'t StreamTarget,
        signature: &Signature,
        location: &'static Location<'static>,
    ) -> Result<Self> {
        check_eager_target(target, signature.kind.name())?;
        let mut exchange = Self::lock(target, signature.kind, location)?;
        exchange.sequence = log(target, signature, location, false)?;
        let call = Call::new(signature, location, target.label.clone());
        // NCCL checks an access to a window only against the local one's size.
        let is_window = matches!(signature.kind, Kind::Alloc | Kind::Register);
        if target.state.params.settings.check && signature.is_collective() || is_window {
            let calls = vec![CallText::new(&call)];
            agree(std::slice::from_mut(&mut exchange), &[calls], NONE_LAUNCHED)?;
        }
        // Any other has rounds, which count in its place.
        if matches!(signature.kind, Kind::Split | Kind::Suspend) {
            let guard = lock_handle(&target.state, signature.kind.name(), target.has_deadline)?;
            announce_step(&target.state, &guard, &call);
        }
        Ok(exchange)
    }

    /// Gives every rank an [`Error::Mismatch`] that ends with `advice`, unless all pass the same text.
    pub(crate) fn agree(&mut self, own: String, advice: &str) -> Result<()> {
        agree(
            std::slice::from_mut(self),
            &[vec![CallText::of(own)]],
            advice,
        )
    }

    /// Every rank's `own`, in rank order.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Result<Vec<T>> {
        let (all, name) = (self.all_gather(&encode(own))?, self.kind.name());
        let parse = |(rank, bytes): (usize, &Vec<u8>)| {
            serde_json::from_slice(bytes).map_err(|_| {
                self.origin().invalid(format!(
                    "rank {rank} made another call. Use `{name}` on all ranks or on none"
                ))
            })
        };
        all.iter().enumerate().map(parse).collect()
    }

    /// Gives all ranks the first problem that any of them has.
    pub(crate) fn first_problem(&mut self, own: Option<String>) -> Result<Option<String>> {
        let all = groups(self.gather(&own)?);
        let is_everywhere = all.len() == 1;
        Ok(all
            .into_iter()
            .find_map(|(problem, ranks)| match is_everywhere {
                true => problem,
                false => Some(format!("on {}, {}", briefly(&ranks), problem?)),
            }))
    }
}

/// Counts a collective that launches nothing, so that a rank which leaves without it is missed. The next
/// wait gives any mismatch.
pub(crate) fn announce_step(state: &CommState, _: &HandleGuard<'_>, call: &Call) {
    let add = |calls: &mut Calls<'_>| calls.add(LaneId::Collectives, call, true);
    (state.channel).launched(state.channel.announce(false, false, add), true, false);
}

/// A call that is compared goes into the history first, since the ranks may be stuck in that.
pub(crate) fn log(
    target: &StreamTarget,
    signature: &Signature,
    location: &'static Location<'static>,
    joins_group: bool,
) -> Result<u64> {
    let _guard = lock_handle(&target.state, signature.kind.name(), target.has_deadline)?;
    Ok(target.state.history.push(signature, location, joins_group))
}

/// Compares each exchange's `calls` with those of its other ranks.
pub(crate) fn agree(
    exchanges: &mut [Exchange<'_>],
    calls: &[Vec<CallText>],
    advice: &str,
) -> Result<()> {
    let encoded = Vec::from_iter(calls.iter().map(encode));
    exchanges.iter_mut().for_each(|it| it.is_comparing = true);
    let answers = all_gather_each(exchanges.iter_mut().zip(encoded.iter().map(Vec::as_slice)))?;
    exchanges.iter_mut().for_each(|it| it.is_comparing = false);
    for (exchange, answers) in exchanges.iter().zip(answers) {
        let other = || vec![CallText::of("some other call".into())];
        let decode = |bytes: &Vec<u8>| serde_json::from_slice(bytes).unwrap_or_else(|_| other());
        if let Some(calls) = first_difference(&Vec::from_iter(answers.iter().map(decode))) {
            let (state, origin) = (&exchange.target.state, exchange.origin());
            let calls = format!("{calls}\n  {advice}");
            let error = state.locate(Error::Mismatch { origin, calls });
            history_file::save(state, &error.to_string()).log();
            return Err(error);
        }
    }
    Ok(())
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("it is plain data")
}

fn first_difference(ranks: &[Vec<CallText>]) -> Option<String> {
    let longest = ranks.iter().map(Vec::len).max()?;
    (0..longest).find_map(|index| {
        let calls = Vec::from_iter(ranks.iter().map(|calls| calls.get(index)));
        let uneven = match groups(calls.iter().map(|&call| Some(&call?.signature))).len() {
            1 => Some(unequal_counts(&calls)?),
            _ => None,
        };
        let text = |call: &Option<&CallText>| match call {
            Some(call) => format!("{}{}", call.signature, call.place),
            None => "nothing more".into(),
        };
        let mut lines = vec![describe(&groups(calls.iter().map(text)))];
        lines.extend(uneven);
        lines.extend(
            (longest > 1).then(|| format!("this is collective {} of the group", index + 1)),
        );
        Some(lines.join("\n  "))
    })
}

/// The first pair of ranks that disagree on what goes from one to the other.
fn unequal_counts(calls: &[Option<&CallText>]) -> Option<String> {
    let transfers = |rank: usize| calls[rank].map_or(&[][..], |call| &call.transfers);
    (0..calls.len()).find_map(|from| {
        transfers(from)
            .iter()
            .enumerate()
            .find_map(|(to, &(sent, _))| {
                calls.get(to)?;
                let &(_, received) = transfers(to).get(from)?;
                (sent != received).then(|| {
                    format!(
                        "rank {from} sends {sent} elements to rank {to}, which expects {received}"
                    )
                })
            })
    })
}
