//! The handle through which a program uses its servers.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;

use crate::busy::Busy;
use crate::context::{Context, Shared};
use crate::decode::{items, take};
use crate::error::METHOD_NOT_FOUND;
use crate::supervisor::{Order, Supervisor};
use crate::transport::Remote;
use crate::{
    Catalog, Content, Error, Failure, HostOptions, Message, Progress, Server, ServerConfig, Status, ToolResult, call,
    lock, log,
};

/// Runs a set of servers. Clones share them, and dropping the last one stops them.
#[derive(Clone)]
pub struct Host(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    catalog: watch::Sender<Arc<Catalog>>,
    supervisors: Mutex<HashMap<String, Arc<Supervisor>>>,
    tasks: Busy,
}

/// What [`Host::complete`] suggests values for.
#[derive(Clone, Copy, Debug)]
pub enum Completing<'a> {
    Prompt(&'a str),
    Template(&'a str),
}

impl Host {
    /// Starts the servers in the background, and returns at once. It needs a Tokio runtime.
    pub fn start(configs: Vec<ServerConfig>, options: HostOptions) -> Self {
        let shared = Shared {
            options,
            login_turn: Default::default(),
            farewells: Busy::default(),
            refreshes: Busy::default(),
            tokens: Mutex::default(),
        };
        let host = Self(Arc::new(Inner {
            shared: Arc::new(shared),
            catalog: watch::Sender::default(),
            supervisors: Mutex::default(),
            tasks: Busy::default(),
        }));
        host.reconfigure(configs);
        host
    }

    /// Starts, stops or restarts only the servers that were added, removed or changed. A change to `trust`,
    /// `timeout`, `description`, `alwaysLoadTools` or the tool filters needs no restart.
    pub fn reconfigure(&self, configs: Vec<ServerConfig>) {
        let configs: Vec<_> = configs.into_iter().map(Arc::new).collect();
        let mut supervisors = lock(&self.0.supervisors);
        let mut old = std::mem::take(&mut *supervisors);
        for config in &configs {
            let (Ok(launch), false) = (&config.launch, supervisors.contains_key(&config.name)) else { continue };
            let supervisor = match old.remove(&config.name) {
                Some(running) if running.adopt(config) => running,
                replaced => {
                    let replaced = replaced.inspect(|replaced| replaced.stop.cancel());
                    let processes = replaced.map(|replaced| replaced.context.processes.clone()).unwrap_or_default();
                    let context = Context::new(config, launch.clone(), self.0.shared.clone(), processes);
                    Supervisor::spawn(config.clone(), context, self.0.catalog.clone(), &self.0.tasks)
                }
            };
            supervisors.insert(config.name.clone(), supervisor);
        }
        old.values().for_each(|removed| removed.stop.cancel());
        self.0.catalog.send_modify(|catalog| {
            let view = |config: Arc<ServerConfig>| match config.launch.as_ref().err().cloned() {
                Some(blocked) => Arc::new(Server::new(config, Status::Blocked(blocked))),
                None => supervisors[&config.name].view(),
            };
            *catalog = Arc::new(Catalog { servers: configs.into_iter().map(view).collect() });
        });
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.0.catalog.borrow().clone()
    }

    /// Changes whenever a server's status or lists do.
    pub fn watch(&self) -> watch::Receiver<Arc<Catalog>> {
        self.0.catalog.subscribe()
    }

    pub fn server(&self, name: &str) -> Result<Arc<Server>, Error> {
        let catalog = self.catalog();
        catalog.server(name).cloned().ok_or_else(|| Error::UnknownServer {
            name: name.to_owned(),
            known: catalog.servers.iter().map(|server| server.name().to_owned()).collect(),
        })
    }

    fn supervisor(&self, name: &str) -> Result<Arc<Supervisor>, Error> {
        if let Some(supervisor) = lock(&self.0.supervisors).get(name) {
            return Ok(supervisor.clone());
        }
        Err(Error::Blocked { server: name.to_owned(), reason: self.server(name)?.status.trouble().unwrap_or_default() })
    }

    fn supervisors(&self) -> Vec<Arc<Supervisor>> {
        lock(&self.0.supervisors).values().cloned().collect()
    }

    /// Waits until each server has been listed, has failed, or waits for a login; and for [`Self::refreshed`].
    pub async fn settled(&self) {
        for supervisor in self.supervisors() {
            supervisor.settled().await;
        }
    }

    /// Waits until the catalog reflects the changes that servers have announced, but not for servers that are starting.
    pub async fn refreshed(&self) {
        for supervisor in self.supervisors() {
            supervisor.refreshed().await;
        }
    }

    /// Starts the server if it is idle, and waits for its lists, through a login if one is under way.
    pub async fn connect(&self, name: &str) -> Result<Arc<Server>, Error> {
        let supervisor = self.supervisor(name)?;
        supervisor.connection().await?;
        supervisor.settled().await;
        Ok(supervisor.view())
    }

    /// Stops the server if it runs, and then does as [`Self::connect`].
    pub async fn reconnect(&self, name: &str) -> Result<Arc<Server>, Error> {
        self.supervisor(name)?.order(Order::Reconnect).await;
        self.connect(name).await
    }

    /// Calls a tool with an object of arguments. Dropping the future cancels the call.
    ///
    /// A call that may have run is repeated only if its server is trusted and calls the tool read-only or idempotent.
    pub async fn call_tool(
        &self,
        server: &str,
        tool: &str,
        arguments: Value,
        mut on_progress: impl FnMut(Progress) + Send,
    ) -> Result<ToolResult, Error> {
        let mut params = json!({ "name": tool });
        params["arguments"] = if arguments.is_null() { json!({}) } else { arguments };
        self.supervisor(server)?.request(call::CALL_TOOL, params, &mut on_progress).await.map(ToolResult::decode)
    }

    async fn request(&self, server: &str, method: &str, params: Value) -> Result<Value, Error> {
        self.supervisor(server)?.request(method, params, &mut |_| {}).await
    }

    pub async fn get_prompt(
        &self,
        server: &str,
        prompt: &str,
        arguments: &BTreeMap<String, String>,
    ) -> Result<Vec<Message>, Error> {
        let mut result = self.request(server, "prompts/get", json!({ "name": prompt, "arguments": arguments })).await?;
        Ok(Message::decode_all(&mut result))
    }

    /// Reads any URI, listed or not. Each item is a [`Content::Resource`], unless it is malformed.
    pub async fn read_resource(&self, server: &str, uri: &str) -> Result<Vec<Content>, Error> {
        let mut result = self.request(server, "resources/read", json!({ "uri": uri })).await?;
        Ok(items(&mut result, "contents").map(Content::decode_resource).collect())
    }

    /// The server's suggestions for `argument`, of which `typed` is there so far. A server without any gives none.
    pub async fn complete(
        &self,
        server: &str,
        subject: Completing<'_>,
        argument: &str,
        typed: &str,
        other_arguments: &BTreeMap<String, String>,
    ) -> Result<Vec<String>, Error> {
        let subject = match subject {
            Completing::Prompt(name) => json!({ "type": "ref/prompt", "name": name }),
            Completing::Template(uri) => json!({ "type": "ref/resource", "uri": uri }),
        };
        let argument = json!({ "name": argument, "value": typed });
        let params = json!({ "ref": subject, "argument": argument, "context": { "arguments": other_arguments } });
        let mut result = match self.request(server, "completion/complete", params).await {
            Err(Error::Rpc { code: METHOD_NOT_FOUND, .. }) => Value::Null,
            result => result?,
        };
        let values = items(&mut take(&mut result, "completion"), "values");
        Ok(values.filter_map(|value| value.as_str().map(str::to_owned)).collect())
    }

    fn remote(&self, name: &str) -> Result<(Arc<Supervisor>, Arc<Remote>), Error> {
        let supervisor = self.supervisor(name)?;
        let local = || Failure::new("it is a local server, which has no login").hint("pass it credentials in `env`");
        let remote = supervisor.remote.clone().and_then(|remote| remote.ok_or_else(local));
        Ok((supervisor, remote.map_err(|failure| Error::Login { server: name.to_owned(), failure })?))
    }

    /// Logs in afresh, whatever [`Abilities::login`](crate::Abilities) says, and connects with the new token.
    pub async fn login(&self, name: &str) -> Result<Arc<Server>, Error> {
        let (_, remote) = self.remote(name)?;
        Box::pin(remote.auth.login_afresh())
            .await
            .map_err(|failure| Error::Login { server: name.to_owned(), failure })?;
        self.reconnect(name).await
    }

    /// Forgets the server's login, and disconnects. Returns whether there was one.
    pub async fn logout(&self, name: &str) -> Result<bool, Error> {
        let (supervisor, remote) = self.remote(name)?;
        let had_login =
            remote.auth.logout().await.map_err(|failure| Error::Login { server: name.to_owned(), failure })?;
        if had_login {
            supervisor.order(Order::LoggedOut).await;
        }
        Ok(had_login)
    }

    /// The tokens that the host has obtained, and those that lie in clear in its file, to keep out of what is saved.
    pub fn tokens(&self) -> Vec<String> {
        let mut tokens = lock(&self.0.shared.tokens).clone();
        tokens.extend(self.0.shared.options.tokens.iter().flat_map(crate::auth::secrets_in_clear));
        tokens.into_iter().filter(|token| token.len() >= log::SHORTEST_TOKEN).collect()
    }

    /// The server's log, from this process and others, oldest line first. The text may come from the server.
    pub fn logs(&self, name: &str) -> Result<String, Error> {
        Ok(self.log_file(name)?.map(|path| log::read(&path)).unwrap_or_default())
    }

    /// The file that the log grows in. When it is full, it is renamed and a new one begins.
    pub fn log_file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        let server = self.server(name)?;
        Ok(self.0.shared.options.state_dir.as_deref().map(|dir| log::path(dir, &server.config)))
    }

    /// Stops every server without waiting for it to end, which happens even if this process exits next.
    ///
    /// It gives cancellations a moment to go out, and up to 10 s to a token refresh that is under way.
    pub async fn shutdown(&self) {
        const MOMENT: Duration = Duration::from_millis(50);
        let shared = &self.0.shared;
        self.0.stop_all();
        self.0.tasks.idle().await;
        tokio::time::timeout(MOMENT, shared.farewells.idle()).await.ok();
        tokio::time::timeout(Duration::from_secs(10), shared.refreshes.idle()).await.ok();
    }
}

impl Inner {
    fn stop_all(&self) {
        lock(&self.supervisors).values().for_each(|supervisor| supervisor.stop.cancel());
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.stop_all();
    }
}
