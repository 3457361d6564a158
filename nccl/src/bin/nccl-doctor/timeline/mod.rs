//! Where a job's time went, from its ranks' profiles.

mod clocks;
mod lines;
mod profile;
mod stragglers;
mod trace;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use self::profile::Profile;
use super::files::unreadable;
use super::newest::Newest;
use super::report::{Check, counted};

/// One check for each communicator, and one for the trace if that is asked for.
pub fn examine(files: &BTreeSet<PathBuf>, trace: Option<&Path>) -> Vec<Check> {
    // The largest communicator comes first, and sets the clock for the others.
    let (mut found, mut checks) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for file in files {
        match Profile::read(file) {
            Ok(profile) => {
                let key = (
                    Reverse(profile.header.size),
                    profile.header.communicator.clone(),
                );
                found.entry(key).or_default().push(profile);
            }
            Err(why) => checks.push(unreadable(file, why)),
        }
    }
    let mut communicators = Vec::new();
    for profiles in found.into_values() {
        let moment = |profile: &Profile| (profile.header.start, profile.launches.len());
        let newest = Newest::of(profiles, |profile| profile.header.rank, moment);
        let ranks = Vec::from_iter(newest.ranks.into_values());
        checks.push(summarize(&ranks).details(newest.note));
        communicators.push(ranks);
    }
    let communicators = Vec::from_iter(communicators.iter().map(Vec::as_slice));
    checks.extend(trace.map(|path| trace::write(path, &communicators)));
    checks
}

fn summarize(ranks: &[Profile]) -> Check {
    let header = &ranks[0].header;
    let launches = ranks.iter().map(|rank| rank.launches.len()).sum();
    let summary = format!(
        "{}, with {} from {} of {} ranks",
        ranks[0].label(),
        counted(launches, "call"),
        ranks.len(),
        header.size
    );
    let mut check = Check::new("timeline", summary).data("communicator", &*header.communicator);
    let untimed: u64 = ranks.iter().map(|rank| rank.untimed).sum();
    if untimed > 0 {
        check = check.warning(
            format!("{untimed} more came too fast to be timed"),
            "put the profile on a faster disk, or wait for the GPU more often",
        );
    }
    stragglers::report(lines::report(check, ranks), ranks)
}
