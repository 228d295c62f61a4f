//! One task for each server, which starts it, brings it back and publishes what it offers.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::busy::Busy;
use crate::connection::Connection;
use crate::context::Context;
use crate::error::Fault;
use crate::listing::List;
use crate::memory::{Lists, essence};
use crate::session::End;
use crate::transport::Remote;
use crate::{Catalog, Error, Failure, Launch, Server, ServerConfig, Status, Tool};

/// After this many failures in a row, a server starts again only when it is used.
const MAX_RESTARTS: u32 = 5;
/// A server that stays up this long, or answers a call, has a clean record again.
const STABLE_AFTER: Duration = Duration::from_secs(10);
/// For one start or call: a login, and one more for wider scopes.
pub const MAX_LOGINS: u32 = 2;

pub struct Supervisor {
    pub context: Arc<Context>,
    pub remote: Result<Option<Arc<Remote>>, Failure>,
    /// Calls under way.
    pub users: Busy,
    pub has_served: AtomicBool,
    pub stop: CancellationToken,
    state: watch::Sender<State>,
    catalog: watch::Sender<Arc<Catalog>>,
    orders: mpsc::Sender<(Order, oneshot::Sender<()>)>,
}

pub struct State {
    view: Arc<Server>,
    connection: Option<Arc<Connection>>,
    /// The server has had lists, so it is worth starting again for a call.
    is_listed: bool,
    /// No first start, or start on request, is under way.
    pub is_settled: bool,
    /// A caller waits for a connection.
    is_wanted: bool,
    /// Why the last start failed, and how many have.
    error: Option<Error>,
    failed_starts: u64,
}

impl State {
    pub fn become_ready(&mut self, connection: Arc<Connection>) {
        (self.connection, self.error, self.is_listed, self.is_wanted) = (Some(connection), None, true, false);
    }
}

pub enum Order {
    Reconnect,
    /// Stop until someone logs in.
    LoggedOut,
}

#[derive(Clone, Copy)]
enum Start {
    After(Duration),
    WhenWanted,
}

const NOW: Start = Start::After(Duration::ZERO);

/// How the server has behaved lately.
#[derive(Default)]
struct Record {
    failures: u32,
    logins: u32,
    /// It died while it was asked for lists that it had not declared.
    is_fragile: bool,
}

impl Supervisor {
    /// The task counts in `tasks` until `stop` ends it.
    pub fn spawn(
        config: Arc<ServerConfig>,
        context: Context,
        catalog: watch::Sender<Arc<Catalog>>,
        tasks: &Busy,
    ) -> Arc<Self> {
        let context = Arc::new(context);
        let mut view = Server::new(config, Status::Idle);
        let cached = is_lazy(&context).then(|| context.memory.lists()).flatten();
        let is_listed = cached.map(|lists| view.restore(lists)).is_some();
        let waits = is_listed || context.options().on_demand;
        if !waits {
            view.status = Status::Starting;
        }
        let state = State {
            view: Arc::new(view),
            connection: None,
            is_listed,
            is_settled: waits,
            is_wanted: false,
            error: None,
            failed_starts: 0,
        };
        let (orders, received) = mpsc::channel(8);
        let supervisor = Arc::new(Self {
            remote: context.launch.entry.is_remote().then(|| Remote::new(&context).map(Arc::new)).transpose(),
            context,
            users: Busy::default(),
            has_served: AtomicBool::new(false),
            stop: CancellationToken::new(),
            state: watch::Sender::new(state),
            catalog,
            orders,
        });
        let run = supervisor.clone().run(if waits { Start::WhenWanted } else { NOW }, received);
        tasks.spawn(supervisor.stop.clone().run_until_cancelled_owned(run));
        supervisor
    }

    pub fn view(&self) -> Arc<Server> {
        self.state.borrow().view.clone()
    }

    /// Changes the state and the catalog as one.
    pub fn update(&self, change: impl FnOnce(&mut State, &mut Server)) {
        self.catalog.send_modify(|catalog| {
            self.state.send_modify(|state| {
                let mut view = Server::clone(&state.view);
                change(state, &mut view);
                let notes = view.config.launch.iter().flat_map(|launch| launch.notes.iter().cloned());
                let filters = if state.is_listed { view.filter_warnings() } else { Vec::new() };
                view.warnings = notes.chain(self.context.warnings().clone()).chain(filters).collect();
                let old = std::mem::replace(&mut state.view, Arc::new(view));
                if let Some(index) = catalog.servers.iter().position(|server| Arc::ptr_eq(server, &old)) {
                    Arc::make_mut(catalog).servers[index] = state.view.clone();
                }
            });
        });
    }

    /// Takes on a new config without a restart, if it differs only in what the server cannot see.
    pub fn adopt(&self, config: &Arc<ServerConfig>) -> bool {
        let (old, Ok(new)) = (&self.context.launch, &config.launch) else { return false };
        let seen = |launch: &Launch| (essence(&launch.entry), launch.cwd.clone(), launch.in_process.clone());
        if seen(old) != seen(new) || old.env != new.env {
            return false;
        }
        if self.view().config != *config {
            self.update(|_, view| {
                view.config = config.clone();
                view.take_list(List::Tools(view.all_tools().into_iter().cloned().collect()));
            });
        }
        true
    }

    pub async fn order(&self, order: Order) {
        let (done, obeyed) = oneshot::channel();
        self.orders.send((order, done)).await.ok();
        obeyed.await.ok();
    }

    /// The live connection, for which all callers share one start.
    pub async fn connection(&self) -> Result<Arc<Connection>, Error> {
        let mut changes = self.state.subscribe();
        let failed_before = changes.borrow().failed_starts;
        loop {
            let mut outcome = None;
            self.state.send_if_modified(|state| {
                let is_final = state.failed_starts != failed_before || !state.is_listed;
                let live = state.connection.clone().filter(|connection| !connection.is_closed());
                outcome = live.map(Ok).or_else(|| state.error.clone().filter(|_| is_final).map(Err));
                outcome.is_none() && !std::mem::replace(&mut state.is_wanted, true)
            });
            if let Some(outcome) = outcome {
                return outcome;
            }
            if self.stop.run_until_cancelled(changes.changed()).await.is_none() {
                return Err(Error::Unavailable {
                    server: self.context.name.clone(),
                    failure: Failure::new("it was stopped"),
                });
            }
        }
    }

    pub async fn settled(&self) {
        let mut state = self.state.subscribe();
        self.stop.run_until_cancelled(async { state.wait_for(|state| state.is_settled).await.is_ok() }).await;
        self.refreshed().await;
    }

    /// Waits until the lists reflect the changes announced so far, unless the server is still starting.
    pub async fn refreshed(&self) {
        let mut changes = self.context.changes.subscribe();
        let announced = changes.borrow().announced;
        let is_up = |state: &State| state.is_settled && state.connection.is_some();
        if is_up(&self.state.borrow()) {
            self.stop
                .run_until_cancelled(async { changes.wait_for(|now| now.applied >= announced).await.is_ok() })
                .await;
        }
    }

    async fn run(self: Arc<Self>, mut start: Start, mut orders: mpsc::Receiver<(Order, oneshot::Sender<()>)>) {
        let mut record = Record::default();
        loop {
            tokio::select! {
                biased;
                Some((order, done)) = orders.recv() => {
                    record = Record::default();
                    start = self.obey(order);
                    done.send(()).ok();
                }
                next = AssertUnwindSafe(Box::pin(self.live(start, &mut record))).catch_unwind() => start = next.unwrap_or_else(|_| {
                    self.context.drop_changes();
                    self.fail(Status::Failed, Failure::new("a bug in qwen stopped it").hint("please report the panic"), true);
                    Start::WhenWanted
                }),
            }
        }
    }

    fn obey(&self, order: Order) -> Start {
        self.context.drop_changes();
        match order {
            Order::Reconnect => {
                self.context.log.event("reconnecting on request");
                self.update(|state, view| {
                    (state.connection, state.error, state.is_settled, view.status) =
                        (None, None, false, Status::Starting);
                });
                NOW
            }
            Order::LoggedOut => {
                self.update(|state, view| {
                    state.is_listed = false;
                    *view = Server::new(view.config.clone(), Status::Idle);
                });
                self.fail(Status::NeedsLogin, self.context.advise_login(Failure::new("you have logged out")), true);
                Start::WhenWanted
            }
        }
    }

    /// One start, and the life that follows. Says when the next one is due.
    async fn live(&self, start: Start, record: &mut Record) -> Start {
        match start {
            Start::After(Duration::ZERO) => {}
            Start::After(delay) => sleep(delay).await,
            Start::WhenWanted => {
                self.state.subscribe().wait_for(|state| state.is_wanted).await.ok();
                self.update(|state, view| {
                    (state.error, state.is_settled, view.status) = (None, false, Status::Starting)
                });
            }
        }
        // Its predecessor may still hold a port or a lock.
        self.context.processes.idle().await;
        self.has_served.store(false, Ordering::Relaxed);
        *crate::lock(&self.context.roots_given) = None;
        let born = Instant::now();
        let end = self.session(record.is_fragile).await;
        self.context.drop_changes();
        let (fault, was_ready) = match end {
            End::Idle => {
                self.context.log.event("stopped, because it is idle");
                self.update(|state, view| (state.connection, view.status) = (None, Status::Idle));
                return Start::WhenWanted;
            }
            End::DiedOfUndeclaredList => {
                record.is_fragile = true;
                self.update(|state, _| state.connection = None);
                return NOW;
            }
            End::NeverReady(fault) => (fault, false),
            End::Lost(fault) => (fault, true),
        };
        if was_ready {
            record.logins = 0;
            if self.has_served.load(Ordering::Relaxed) || born.elapsed() > STABLE_AFTER {
                record.failures = 0;
            }
        }
        record.failures = (record.failures + 1).min(MAX_RESTARTS + 1);
        // A server that does not start when first asked is misconfigured, and trying again would only hide that.
        let has_worked = matches!(self.view().status, Status::Ready | Status::Restarting(_));
        match fault {
            Fault::Challenge(challenge) => self.meet(*challenge, record).await,
            Fault::SessionExpired if was_ready && record.failures < MAX_RESTARTS => {
                self.context.log.event("its session expired, and is being renewed");
                self.update(|state, _| state.connection = None);
                NOW
            }
            fault if was_ready && is_lazy(&self.context) => {
                self.context.log.event(&fault.failure().reason);
                self.update(|state, view| {
                    (state.connection, state.is_settled, view.status) = (None, true, Status::Idle)
                });
                Start::WhenWanted
            }
            fault if record.failures > MAX_RESTARTS || !has_worked => {
                let failure = if has_worked || was_ready { fault.failure() } else { self.explain(fault) };
                self.fail(Status::Failed, failure, !was_ready);
                Start::WhenWanted
            }
            fault => {
                self.fail(Status::Restarting, fault.failure(), !was_ready);
                Start::After(Duration::from_millis(200 * ((1 << (record.failures - 1)) - 1)))
            }
        }
    }

    async fn meet(&self, challenge: crate::auth::Challenge, record: &mut Record) -> Start {
        let mut failure = challenge.failure.clone();
        if let Ok(Some(remote)) = &self.remote
            && remote.auth.may_start_login()
            && record.logins < MAX_LOGINS
            && !challenge.is_spent
        {
            record.logins += 1;
            self.fail(Status::NeedsLogin, failure, false);
            match remote.auth.login(&challenge).await {
                Ok(()) => {
                    self.update(|state, view| (state.is_settled, view.status) = (false, Status::Starting));
                    return NOW;
                }
                Err(refusal) => failure = refusal,
            }
        }
        *record = Record::default();
        self.fail(Status::NeedsLogin, failure, true);
        Start::WhenWanted
    }

    /// A failure to start, with what else may explain it.
    fn explain(&self, fault: Fault) -> Failure {
        let has_run = !matches!(fault, Fault::Unsent(_));
        let mut failure = fault.failure();
        let withheld = &self.context.launch.withheld;
        if !withheld.is_empty() && has_run && !self.context.launch.entry.is_remote() {
            let names = withheld.join(", ");
            let advice = format!(
                "these variables were withheld from it: {names}; if it needs one, add it to the entry, as in \
                 \"env\": {{\"NAME\": \"$NAME\"}}"
            );
            failure.hint = Some(failure.hint.map_or_else(|| advice.clone(), |hint| format!("{hint}; {advice}")));
        }
        failure
    }

    /// `ends_start` also fails the callers that wait for this start.
    fn fail(&self, status: fn(Failure) -> Status, failure: Failure, ends_start: bool) {
        let failure = self.context.log.mask_failure(failure);
        self.context.log.event(&failure.reason);
        let server = self.context.name.clone();
        self.update(|state, view| {
            view.status = status(failure.clone());
            (state.connection, state.is_settled, state.error) = (None, true, None);
            if ends_start {
                (state.is_wanted, state.failed_starts) = (false, state.failed_starts + 1);
                state.error = Some(match view.status {
                    Status::NeedsLogin(_) => Error::NeedsLogin { server, failure },
                    _ => Error::Unavailable { server, failure },
                });
            }
        });
    }
}

pub fn is_lazy(context: &Context) -> bool {
    context.launch.in_process.is_none() && context.launch.entry.lazy == Some(true)
}

impl Server {
    pub(crate) fn lists(&self) -> Lists {
        Lists {
            instructions: self.instructions.as_deref().map(str::to_owned),
            tools: self.all_tools().into_iter().map(|tool| tool.raw.clone()).collect(),
            prompts: self.prompts.to_vec(),
            resources: self.resources.to_vec(),
            templates: self.templates.to_vec(),
        }
    }

    fn restore(&mut self, lists: Lists) {
        let tools =
            lists.tools.iter().enumerate().filter_map(|(position, raw)| Tool::decode(raw, position, false).ok());
        self.take_list(List::Tools(tools.collect()));
        self.instructions = lists.instructions.map(Arc::from);
        (self.prompts, self.resources, self.templates) =
            (lists.prompts.into(), lists.resources.into(), lists.templates.into());
    }
}
