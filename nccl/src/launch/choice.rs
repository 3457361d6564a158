//! Which rendezvous a launch uses.

use std::fmt::Write;

use super::claim::Claim;
use super::detect::Launch;
use super::launcher::Launcher;
use super::rendezvous::agent_store::AgentStoreOrTcp;
use super::rendezvous::file::FileRendezvous;
use super::rendezvous::meeting::{Meeting, Rendezvous};
use super::rendezvous::pmi::PmiRendezvous;
use super::rendezvous::pmix::PmixRendezvous;
use super::rendezvous::tcp::TcpRendezvous;
use super::rendezvous::torch::TorchRendezvous;
use super::slurm::first_node_address;
use super::variables::half_set;
use crate::net::socket::Address;
use crate::os::variable::expand_home;
use crate::types::error::Result;
use crate::types::launch_error::LaunchError;
use crate::types::unique_id::UniqueId;

const CHOICE: &str = "NCCL_RS_RENDEZVOUS";

struct SingleRank;

impl Rendezvous for SingleRank {
    fn share(&self, meeting: &Meeting, make_id: &dyn Fn() -> Result<UniqueId>) -> Result<UniqueId> {
        meeting.check_rank_and_size("the launch", (0, 1))?;
        make_id()
    }
}

#[derive(Debug, PartialEq)]
enum Route {
    Pmi,
    Pmix,
    Torch(Address),
    AgentStore(Address),
    Tcp(Address),
    Folder(std::path::PathBuf),
}

impl Launch {
    /// Opens the rendezvous that [`Comm::from_env`](crate::Comm::from_env) would use.
    ///
    /// That is the one that `NCCL_RS_RENDEZVOUS` names, else the first of these that there is: the
    /// launcher's own channel; TCP at `MASTER_ADDR` and `MASTER_PORT`; the temporary folder, for a
    /// job on one host; TCP on the first node of a Slurm step.
    ///
    /// A rank 0 whose `MASTER_ADDR` is `localhost` listens beyond loopback only if the job is known to span
    /// hosts: by `LOCAL_WORLD_SIZE`, or because its pod itself is rank 0.
    ///
    /// # Errors
    /// [`LaunchError::NoRendezvous`] lists what was tried. It is an error too if this process
    /// only inherited its rank, from one that has gone to meet as that rank.
    pub fn rendezvous(&self) -> Result<Box<dyn Rendezvous + Send + Sync>> {
        if self.size() == 1 {
            return Ok(Box::new(SingleRank));
        }
        self.claim().take()?;
        if let Some(route) = self.named_route()? {
            return self.open(route);
        }
        let mut tried = String::new();
        for route in self.launcher_routes()? {
            match self.open(route) {
                Ok(rendezvous) => return Ok(rendezvous),
                Err(error) => {
                    log::warn!("{error}");
                    let _ = writeln!(tried, "  {error}");
                }
            }
        }
        let Some(route) = self.fallback_route()? else {
            if tried.is_empty() {
                tried = format!(
                    "  the launch ({}) brings no channel of its own\n",
                    self.launcher()
                );
            }
            return Err(LaunchError::NoRendezvous { tried }.into());
        };
        self.open(route)
    }

    pub(super) fn claim(&self) -> Claim {
        let own = format!("{} {} {}", self.rank(), self.size(), self.job);
        let place = [CHOICE, "MASTER_ADDR", "MASTER_PORT"].map(|name| self.variables.get(name));
        Claim::of(place.into_iter().chain([Some(own.as_str())]))
    }

    fn open(&self, route: Route) -> Result<Box<dyn Rendezvous + Send + Sync>> {
        log::debug!(
            "rank {} of {} under {} meets through {route:?}",
            self.rank(),
            self.size(),
            self.launcher()
        );
        let store = |address| TorchRendezvous::at(address).job(&self.job);
        Ok(match route {
            Route::Pmi => Box::new(PmiRendezvous::connect()?),
            Route::Pmix => Box::new(PmixRendezvous::connect()?),
            Route::Torch(address) => Box::new(store(address)),
            Route::AgentStore(address) => Box::new(AgentStoreOrTcp {
                store: store(address.clone()),
                tcp: self.tcp(address)?,
            }),
            Route::Tcp(address) => Box::new(self.tcp(address)?),
            Route::Folder(path) => Box::new(FileRendezvous::new(path).job(&self.job)),
        })
    }

    fn tcp(&self, address: Address) -> Result<TcpRendezvous, LaunchError> {
        let is_master = self.master().ok().flatten().as_ref() == Some(&address);
        let is_too_near = is_master && self.spans_hosts && Address::is_loopback(address.host());
        // By hand, ranks of one host often each call themselves its first.
        let is_elsewhere =
            self.rank() > 0 && self.local_rank() == Some(0) && !self.launcher().is_set_by_hand();
        if is_too_near && is_elsewhere {
            let expected = "the address of rank 0's host, since this rank runs on another";
            return Err(self.variables.invalid("MASTER_ADDR", expected));
        }
        let secret = self.variables.get("NCCL_RS_SECRET").unwrap_or_default();
        let tcp = TcpRendezvous::at(address).job(&self.job).secret(secret);
        Ok(tcp.on_every_interface(is_too_near))
    }

    fn named_route(&self) -> Result<Option<Route>, LaunchError> {
        let Some(text) = self.variables.get(CHOICE) else {
            return Ok(None);
        };
        let master = || {
            self.master()?
                .ok_or_else(|| half_set(CHOICE, "MASTER_ADDR"))
        };
        let forms = "`pmix`, `pmi`, `torch`, `tcp`, `tcp://host:port`, or a folder as `/path`, `./path` or `~/path`";
        let address =
            |text| Address::parse(text).map_err(|_| self.variables.invalid(CHOICE, forms));
        let (scheme, rest) = text.split_once("://").unwrap_or((text, ""));
        Ok(Some(match (scheme.to_lowercase().as_str(), rest) {
            ("pmi", "") => Route::Pmi,
            ("pmix", "") => Route::Pmix,
            ("torch", "") => Route::Torch(master()?),
            ("tcp" | "env", "") => Route::Tcp(master()?),
            ("file", path) if !path.is_empty() => Route::Folder(expand_home(path.as_ref())),
            _ if text.starts_with(['/', '.', '~']) => Route::Folder(expand_home(text.as_ref())),
            _ => Route::Tcp(address(text)?),
        }))
    }

    /// Only the innermost launcher's channel counts: an outer one joins other processes.
    fn launcher_routes(&self) -> Result<Vec<Route>, LaunchError> {
        let pmix = self.variables.has("PMIX_NAMESPACE").then_some(Route::Pmix);
        let pmi = self.variables.has("PMI_FD").then_some(Route::Pmi);
        let agent_listens = self
            .variables
            .get("TORCHELASTIC_USE_AGENT_STORE")
            .is_some_and(|value| value.eq_ignore_ascii_case("true"));
        Ok(match self.launcher() {
            Launcher::OpenMpi => pmix.into_iter().collect(),
            Launcher::Hydra => pmi.into_iter().collect(),
            Launcher::Flux => pmi.into_iter().chain(pmix).collect(),
            Launcher::Slurm | Launcher::Pals => pmix.into_iter().chain(pmi).collect(),
            Launcher::Torchrun if agent_listens => {
                self.master()?.map(Route::AgentStore).into_iter().collect()
            }
            _ => Vec::new(),
        })
    }

    fn fallback_route(&self) -> Result<Option<Route>, LaunchError> {
        // Batch scripts often export just one of the two, which matters only if nothing else serves.
        let is_half_set = self.variables.has("MASTER_ADDR") != self.variables.has("MASTER_PORT");
        match self.master() {
            Ok(Some(address)) => Ok(Some(Route::Tcp(address))),
            Ok(None) => Ok(self.default_route()),
            Err(error) if is_half_set && !self.launcher().is_set_by_hand() => {
                self.default_route().map(Some).ok_or(error)
            }
            Err(error) => Err(error),
        }
    }

    fn default_route(&self) -> Option<Route> {
        // Without a name, two jobs in the temporary folder could not be told apart.
        if self.local_size() == Some(self.size()) && !self.job.is_empty() {
            return Some(Route::Folder(std::env::temp_dir()));
        }
        let first_node =
            first_node_address(&self.variables).filter(|_| self.launcher() == Launcher::Slurm);
        Address::parse(&first_node?).ok().map(Route::Tcp)
    }

    fn master(&self) -> Result<Option<Address>, LaunchError> {
        let (host, port) = match (
            self.variables.get("MASTER_ADDR"),
            self.variables.get("MASTER_PORT"),
        ) {
            (Some(host), Some(port)) => (host, port),
            (Some(_), None) => return Err(half_set("MASTER_ADDR", "MASTER_PORT")),
            (None, Some(_)) => return Err(half_set("MASTER_PORT", "MASTER_ADDR")),
            (None, None) => return Ok(None),
        };
        let port = port.parse().map_err(|_| {
            self.variables
                .invalid("MASTER_PORT", "a port from 1 to 65535")
        })?;
        let address = Address::new(host, port);
        address.map(Some).ok_or_else(|| {
            self.variables
                .invalid("MASTER_ADDR", "a host name or an IP address, with no port")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launch::tests::launch;

    const PLAIN: &str = "RANK=0 WORLD_SIZE=2";
    const SRUN: &str =
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_NODEID=0 SLURM_JOB_ID=1 SLURM_STEP_ID=2";

    fn address(text: &str) -> Address {
        Address::parse(text).unwrap()
    }

    #[test]
    fn a_rendezvous_can_be_named() {
        for (name, route) in [
            ("PMIx", Route::Pmix),
            ("pmi", Route::Pmi),
            ("torch", Route::Torch(address("m:1"))),
            ("tcp", Route::Tcp(address("m:1"))),
            ("tcp://a:2", Route::Tcp(address("a:2"))),
            ("[::1]:2", Route::Tcp(address("[::1]:2"))),
            ("file:///Run/a", Route::Folder("/Run/a".into())),
            (
                "~/a",
                Route::Folder(std::env::home_dir().unwrap().join("a")),
            ),
            ("./a:1", Route::Folder("./a:1".into())),
        ] {
            let launch = launch(&format!(
                "{PLAIN} MASTER_ADDR=m MASTER_PORT=1 {CHOICE}={name}"
            ))
            .unwrap();
            assert_eq!(launch.named_route().unwrap(), Some(route));
        }
    }

    #[test]
    fn only_the_innermost_launchers_channel_is_used() {
        let srun = format!("{SRUN} PMIX_NAMESPACE=a PMI_FD=9");
        assert_eq!(
            launch(&srun).unwrap().launcher_routes().unwrap(),
            [Route::Pmix, Route::Pmi]
        );
        let torchrun = format!("{srun} {PLAIN} TORCHELASTIC_RUN_ID=a MASTER_ADDR=m MASTER_PORT=1");
        assert_eq!(launch(&torchrun).unwrap().launcher_routes().unwrap(), []);
        let with_store = launch(&format!("{torchrun} TORCHELASTIC_USE_AGENT_STORE=True")).unwrap();
        assert_eq!(
            with_store.launcher_routes().unwrap(),
            [Route::AgentStore(address("m:1"))]
        );
    }

    #[test]
    fn srun_needs_no_mpi_plugin() {
        let route = |more| {
            launch(&format!("{SRUN} {more}"))
                .unwrap()
                .fallback_route()
                .unwrap()
                .unwrap()
        };
        assert_eq!(
            route("SLURM_STEP_TASKS_PER_NODE=2"),
            Route::Folder(std::env::temp_dir())
        );
        assert_eq!(
            route("SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_STEP_NODELIST=n[3-4]"),
            Route::Tcp(address("n3:20033"))
        );
        assert_eq!(
            route("SLURM_STEP_TASKS_PER_NODE=2 MASTER_ADDR=m MASTER_PORT=1"),
            Route::Tcp(address("m:1"))
        );
    }

    #[test]
    fn half_a_master_address_matters_only_with_no_other_way() {
        let nodes = "SLURM_STEP_TASKS_PER_NODE=1(x2)";
        for half in ["MASTER_ADDR=m", "MASTER_PORT=1"] {
            let route = |more| launch(&format!("{SRUN} {nodes} {half} {more}"))?.fallback_route();
            assert_eq!(
                route("SLURM_STEP_NODELIST=n[3-4]").unwrap(),
                Some(Route::Tcp(address("n3:20033")))
            );
            assert!(route("").unwrap_err().to_string().contains("Set both"));
        }
    }

    #[test]
    fn loopback_is_refused_on_another_host_than_rank_0s() {
        let step = format!(
            "{SRUN} SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_LOCALID=0 MASTER_ADDR=localhost MASTER_PORT=1"
        );
        assert!(launch(&step).unwrap().rendezvous().is_ok());
        let second = launch(&format!("{step} SLURM_PROCID=1 SLURM_NODEID=1")).unwrap();
        let message = second.rendezvous().err().unwrap().to_string();
        assert!(
            message.contains("MASTER_ADDR is \"localhost\""),
            "{message}"
        );
    }

    #[test]
    fn errors_name_the_variables() {
        for (text, expected) in [
            ("", "Set MASTER_ADDR and MASTER_PORT"),
            ("LOCAL_WORLD_SIZE=2", "Set MASTER_ADDR and MASTER_PORT"),
            ("MASTER_ADDR=m", "MASTER_PORT is not"),
            ("MASTER_PORT=1", "MASTER_ADDR is not"),
            ("MASTER_ADDR=m MASTER_PORT=0", "MASTER_PORT is \"0\""),
            (
                "MASTER_ADDR=m MASTER_PORT=65536",
                "MASTER_PORT is \"65536\"",
            ),
            ("MASTER_ADDR=m:1 MASTER_PORT=1", "MASTER_ADDR is \"m:1\""),
            (
                "NCCL_RS_RENDEZVOUS=etcd://a:1",
                "NCCL_RS_RENDEZVOUS is \"etcd://a:1\"",
            ),
            ("NCCL_RS_RENDEZVOUS=torch", "MASTER_ADDR is not"),
        ] {
            let message = launch(&format!("{PLAIN} {text}"))
                .unwrap()
                .rendezvous()
                .err()
                .unwrap()
                .to_string();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }
}
