//! The life of one connection: the handshake, the lists, and keeping them current.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep};

use crate::connection::Connection;
use crate::error::{Fault, show};
use crate::handshake::{Dialer, Greeting};
use crate::listing::{Kind, List};
use crate::supervisor::{Supervisor, is_lazy};
use crate::{Failure, Server, Status};

/// A server that never answers what it did not declare must not hold up discovery.
const UNDECLARED_PATIENCE: Duration = Duration::from_secs(2);
/// Bounds the work that a server can cause by announcing changes without end.
const RELIST_PAUSE: Duration = Duration::from_millis(50);

pub enum End {
    NeverReady(Fault),
    Lost(Fault),
    DiedOfUndeclaredList,
    Idle,
}

impl Supervisor {
    pub async fn session(&self, only_declared: bool) -> End {
        let context = &self.context;
        let remote = match &self.remote {
            Ok(remote) => remote.as_ref(),
            Err(failure) => return End::NeverReady(Fault::Unsent(failure.clone())),
        };
        context.warnings().clear();
        self.update(|_, view| view.steps.clear());
        let began = Instant::now();
        if let Some(remote) = remote {
            context.log.event("connecting");
            if let Err(fault) = remote.auth.reload().await {
                return End::NeverReady(fault);
            }
            self.update(|_, view| view.steps.push(("credentials", began.elapsed())));
        }

        let dialing = Instant::now();
        let deadline = context.paused.countdown(context.launch.entry.discovery_timeout()).boxed().shared();
        let mut dialer = Dialer { context, remote, connection: None };
        let dialed = tokio::select! {
            biased;
            dialed = Box::pin(dialer.dial()) => dialed,
            () = deadline.clone() => Err(self.too_slow("the handshake")),
        };
        let with_stderr = |fault| match (fault, &dialer.connection) {
            (fault, Some(owned)) if remote.is_none() => {
                Fault::Lost(Failure { stderr: owned.0.stderr(), ..Fault::failure(fault) })
            }
            (fault, _) => fault,
        };
        let (connection, greeting) = match dialed {
            Ok(dialed) => dialed,
            Err(fault) => return End::NeverReady(with_stderr(fault)),
        };
        self.update(|_, view| {
            view.steps.push(("handshake", dialing.elapsed()));
            view.transport = Some(connection.transport);
            view.protocol_version = Some(greeting.version.clone());
            view.instructions = greeting.instructions.as_deref().map(Arc::from);
        });
        match self.list_all(&connection, &greeting, only_declared, began, deadline).await {
            Ok(()) => {}
            Err(End::NeverReady(fault)) => return End::NeverReady(with_stderr(fault)),
            Err(end) => return end,
        }

        let idle_limit = Duration::from_millis(context.launch.entry.idle_timeout_ms.unwrap_or(600_000));
        tokio::select! {
            fault = connection.inbox.ended() => End::Lost(fault),
            never = self.follow_changes(&connection) => match never {},
            () = self.users.idle_for(idle_limit), if is_lazy(context) => End::Idle,
        }
    }

    fn too_slow(&self, step: &str) -> Fault {
        let limit = show(self.context.launch.entry.discovery_timeout());
        let failure = Failure::new(format!("it did not answer {step} within {limit}"));
        Fault::Lost(failure.hint("if it is only slow, raise `discoveryTimeoutMs` in its entry"))
    }

    /// The server is ready as soon as its tools are listed, and settled when the other lists are in.
    async fn list_all(
        &self,
        connection: &Arc<Connection>,
        greeting: &Greeting,
        only_declared: bool,
        began: Instant,
        deadline: impl Future<Output = ()> + Clone,
    ) -> Result<(), End> {
        let declares_nothing = !Kind::ALL.iter().any(|kind| greeting.declares(kind.capability()));
        let is_declared =
            |kind: Kind| greeting.declares(kind.capability()) || (declares_nothing && kind == Kind::Tools);
        let fetch = |kind: Kind| {
            let deadline = deadline.clone();
            async move {
                let outcome = tokio::select! {
                    biased;
                    () = std::future::ready(()), if only_declared && !is_declared(kind) => Ok(None),
                    list = kind.fetch(connection) => list.map(Some),
                    () = deadline => Err(self.too_slow(kind.method())),
                    () = sleep(UNDECLARED_PATIENCE), if !is_declared(kind) => Ok(None),
                };
                (kind, outcome)
            }
        };
        let listing = Instant::now();
        let mut lists: FuturesUnordered<_> = Kind::ALL.into_iter().rev().map(fetch).collect();
        let mut is_ready = false;
        while let Some((kind, outcome)) = lists.next().await {
            let list = match outcome {
                Ok(list) => list,
                Err(_) if connection.is_closed() && !only_declared && !Kind::ALL.into_iter().all(is_declared) => {
                    return Err(End::DiedOfUndeclaredList);
                }
                Err(fault) if connection.is_closed() => {
                    return Err(if is_ready { End::Lost(fault) } else { End::NeverReady(fault) });
                }
                Err(fault @ Fault::Challenge(_)) if kind == Kind::Tools => return Err(End::NeverReady(fault)),
                Err(_) if !is_declared(kind) => None,
                Err(fault @ (Fault::Lost(_) | Fault::Http(..))) if kind == Kind::Tools => {
                    return Err(End::NeverReady(fault));
                }
                Err(fault) => self.note_failed(kind, fault),
            };
            is_ready |= kind == Kind::Tools;
            self.update(|state, view| {
                view.steps.extend(is_declared(kind).then(|| (kind.method(), listing.elapsed())));
                view.take_some(list);
                if kind == Kind::Tools {
                    (view.status, view.startup) = (Status::Ready, Some(began.elapsed()));
                    state.become_ready(connection.clone());
                }
            });
        }
        self.remember_lists();
        let (transport, version, tools) = (connection.transport, &greeting.version, self.view().tools.len());
        let tools = qwen_platform::text::count(tools, "tool");
        self.context
            .log
            .event(&format!("ready in {}: {transport}, revision {version}, {tools}", show(began.elapsed())));
        self.update(|state, _| state.is_settled = true);
        Ok(())
    }

    fn note_failed(&self, kind: Kind, fault: Fault) -> Option<List> {
        self.context.warn(&format!("{} failed: {}", kind.method(), fault.failure()));
        None
    }

    fn remember_lists(&self) {
        if is_lazy(&self.context) {
            self.context.memory.save_lists(&self.view().lists());
        }
    }

    async fn follow_changes(&self, connection: &Arc<Connection>) -> std::convert::Infallible {
        let context = &self.context;
        let mut changes = context.changes.subscribe();
        loop {
            changes.wait_for(|changes| changes.applied < changes.announced).await.ok();
            let (mut stale, mut announced) = (Vec::new(), 0);
            context
                .changes
                .send_modify(|changes| (stale, announced) = (std::mem::take(&mut changes.stale), changes.announced));
            let relist = async |kind: Kind| {
                let outcome = tokio::select! {
                    list = kind.fetch(connection) => list,
                    () = context.paused.countdown(context.launch.entry.discovery_timeout()) => Err(self.too_slow(kind.method())),
                };
                let list = outcome.map_or_else(|fault| self.note_failed(kind, fault), Some);
                self.update(|_, view| view.take_some(list));
            };
            futures::future::join_all(stale.into_iter().map(relist)).await;
            self.remember_lists();
            context.changes.send_modify(|changes| changes.applied = announced);
            sleep(RELIST_PAUSE).await;
        }
    }
}

impl Server {
    fn take_some(&mut self, list: Option<List>) {
        if let Some(list) = list {
            self.take_list(list);
        }
    }
}
