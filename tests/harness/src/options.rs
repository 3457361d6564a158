//! Where a test runs, and why it does not run elsewhere.

use std::time::Duration;

use nccl_emulator::has_gpu;
use nccl_sys::Version;

use crate::machine::why_unsupported;
use crate::{Layout, Mode, fits_one_host, why};

/// Where and how a registered test runs.
///
/// Wherever a declaration keeps a test from running, it is reported as `NOT RUN`, with the first
/// reason that applies. Unlike a [`skip`](crate::skip()), that never fails a run.
pub struct Options {
    layouts: Option<Vec<Layout>>,
    exceptions: Vec<Exception>,
    env: Vec<(String, String)>,
    pub(crate) timeout: Duration,
    gpu_only: bool,
}

struct Exception {
    reason: String,
    applies: Box<Condition>,
}

/// A plain test has no layout.
type Condition = dyn Fn(Option<&Layout>) -> bool;

impl Options {
    pub(crate) fn new() -> Self {
        Self {
            layouts: None,
            exceptions: Vec::new(),
            env: Vec::new(),
            timeout: Duration::from_secs(60),
            gpu_only: false,
        }
    }

    /// The layouts that the test is written for, such as `"p2,t4"`. The default is all.
    ///
    /// # Panics
    /// If the list is malformed.
    pub fn on(&mut self, layouts: &str) -> &mut Self {
        self.layouts = Some(parse(layouts));
        self
    }

    /// With a GPU, the test does not run. [`why`] has the usual reasons.
    pub fn emulator_only(&mut self, reason: &str) -> &mut Self {
        self.not_if(reason, has_gpu)
    }

    /// With a GPU, the test runs only on these of its layouts.
    ///
    /// # Panics
    /// If the list is malformed.
    pub fn gpu_layouts(&mut self, layouts: &str, reason: &str) -> &mut Self {
        let layouts = parse(layouts);
        self.not_on(reason, move |layout| has_gpu() && !layouts.contains(layout))
    }

    /// With a GPU, the test runs only as processes.
    pub fn not_as_threads_on_a_gpu(&mut self, reason: &str) -> &mut Self {
        self.not_on(reason, |layout| has_gpu() && layout.mode == Mode::Threads)
    }

    /// The test does not run on a machine where `applies` holds.
    pub fn not_if(&mut self, reason: &str, applies: impl Fn() -> bool + 'static) -> &mut Self {
        self.except(reason, Box::new(move |_| applies()))
    }

    /// The test does not run on the layouts for which `applies` holds.
    pub fn not_on(
        &mut self,
        reason: &str,
        applies: impl Fn(&Layout) -> bool + 'static,
    ) -> &mut Self {
        self.except(reason, Box::new(move |layout| layout.is_some_and(&applies)))
    }

    fn except(&mut self, reason: &str, applies: Box<Condition>) -> &mut Self {
        assert!(!reason.trim().is_empty(), "say why the test does not run");
        let reason = reason.to_owned();
        self.exceptions.push(Exception { reason, applies });
        self
    }

    /// The test does not run on one rank.
    pub fn needs_peers(&mut self) -> &mut Self {
        self.not_on(why::NO_PEER, |layout| layout.ranks == 1)
    }

    /// The test does not run on a GPU whose NCCL is older.
    pub fn needs_nccl(&mut self, since: Version) -> &mut Self {
        self.not_if(&format!("it needs NCCL {since}"), move || {
            has_gpu() && nccl::version().is_ok_and(|loaded| loaded < since)
        })
    }

    /// The test does not run where its ranks cannot be one host's.
    pub fn needs_one_host(&mut self) -> &mut Self {
        let reason = "its ranks are one host's, and this NCCL does not let those share a GPU";
        self.not_on(reason, |layout| !fits_one_host(layout.ranks))
    }

    /// The test does not run where the library's own kernels cannot.
    pub fn needs_peer_kernels(&mut self) -> &mut Self {
        self.needs_peers()
            .not_on("our kernels take 8 ranks at most", |layout| {
                layout.ranks > 8
            })
            .needs_nccl(Version::new(2, 29, 2))
            .needs_one_host()
    }

    /// With no GPU, the test is reported as skipped.
    pub fn gpu_only(&mut self) -> &mut Self {
        self.gpu_only = true;
        self
    }

    /// Adds a variable to the layout. Cases share a world only if their variables are the same.
    pub fn env(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.env.push((name.to_owned(), value.to_string()));
        self
    }

    /// How long a case may take, its world's start included. The default is a minute.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.timeout = timeout;
        self
    }

    pub(crate) fn lacks_gpu(&self) -> bool {
        self.gpu_only && !has_gpu()
    }

    /// The declared reason not to run here.
    pub(crate) fn why_not(&self, layout: Option<&Layout>) -> Option<String> {
        let mut exceptions = self.exceptions.iter();
        let exception = exceptions.find(|exception| (exception.applies)(layout))?;
        Some(exception.reason.clone())
    }

    /// Those of `chosen` that the test is written for, with its variables, and any reason not to
    /// run there. A layout that the machine cannot run is such a reason unless it `was_asked_for`.
    pub(crate) fn places(
        &self,
        chosen: &[Layout],
        was_asked_for: bool,
    ) -> Vec<(Layout, Option<String>)> {
        let is_own =
            |layout: &&Layout| self.layouts.as_ref().is_none_or(|own| own.contains(layout));
        let place = |layout: &Layout| {
            let unsupported = || why_unsupported(layout).filter(|_| !was_asked_for);
            let reason = self.why_not(Some(layout)).or_else(unsupported);
            let env = self.env.clone();
            (Layout { env, ..*layout }, reason)
        };
        chosen.iter().filter(is_own).map(place).collect()
    }
}

fn parse(layouts: &str) -> Vec<Layout> {
    Layout::parse_list(layouts).unwrap_or_else(|why| panic!("{why}"))
}
