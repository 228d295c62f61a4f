//! A request from start to result: timeouts, progress, rounds of input, tasks, logins and safe retries.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::FutureExt;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use crate::connection::{Connection, Extras};
use crate::decode::{self, items, take};
use crate::error::{Fault, INTERNAL_ERROR, RpcError};
use crate::listing::Kind;
use crate::supervisor::{MAX_LOGINS, Supervisor};
use crate::{Error, Progress, Server, Tool, serve};

const MAX_ROUNDS: u32 = 100;
const MAX_INPUTS_PER_ROUND: usize = 32;
/// The filesystem server checks its roots in the background and refuses every path until then. Nothing says when it is done.
const ROOTS_SETTLE: Duration = Duration::from_millis(100);
const HEADER_MISMATCH: i64 = -32020;
const URL_ELICITATION_REQUIRED: i64 = -32042;

pub const CALL_TOOL: &str = "tools/call";

impl Supervisor {
    pub async fn request(
        &self,
        method: &str,
        mut params: Value,
        on_progress: &mut (dyn FnMut(Progress) + Send),
    ) -> Result<Value, Error> {
        let _user = self.users.enter();
        let (mut retries, mut may_replay) = (2, true);
        loop {
            let connection = self.connection().await?;
            let roots_apply = crate::lock(&self.context.roots_given).map(|given| given + ROOTS_SETTLE);
            if let Some(then) = roots_apply.filter(|&then| then > Instant::now()) {
                sleep_until(then).await;
            }
            let mut server = self.view();
            let name = params["name"].as_str().filter(|_| method == CALL_TOOL).map(str::to_owned);
            if name.as_ref().is_some_and(|name| server.tool(name).is_none()) {
                self.settled().await;
                server = self.view();
            }
            let tool = name.map(|name| offered(&server, name)).transpose()?;
            let outcome = self.timed(&connection, &server, tool, (method, &mut params), on_progress).await?;
            let is_repeatable = tool.is_none_or(|tool| server.is_trusted() && (tool.read_only || tool.idempotent));
            match outcome {
                Ok(result) => {
                    self.has_served.store(true, Ordering::Relaxed);
                    return Ok(result);
                }
                Err(Fault::Unsent(_) | Fault::SessionExpired) if retries > 0 => retries -= 1,
                Err(fault) if fault.code() == Some(HEADER_MISMATCH) && connection.mirrors_headers() && retries > 0 => {
                    retries = 0;
                    self.context.mark_stale(&[Kind::Tools]);
                    self.refreshed().await;
                }
                Err(Fault::Lost(_) | Fault::Http(500.., _)) if is_repeatable && may_replay => may_replay = false,
                Err(fault) => return Err(self.report(fault, &connection).await),
            }
            if let Some(params) = params.as_object_mut() {
                params.retain(|key, _| !["_meta", "task", "inputResponses", "requestState"].contains(&key.as_str()));
            }
        }
    }

    async fn timed(
        &self,
        connection: &Arc<Connection>,
        server: &Server,
        tool: Option<&Tool>,
        (method, params): (&str, &mut Value),
        on_progress: &mut (dyn FnMut(Progress) + Send),
    ) -> Result<Result<Value, Fault>, Error> {
        let context = &self.context;
        let expire = |limit, setting| {
            let error = Error::Timeout { server: context.name.clone(), limit, setting };
            context.paused.countdown(limit).map(|()| Err(error))
        };
        let mut timeout =
            pin!(expire(server.config.entry().unwrap_or(&context.launch.entry).call_timeout(), "timeout"));
        let idle_limit = context.options().tool_idle_timeout.filter(|_| tool.is_some());
        let (progress, mut reports) = mpsc::channel(256);
        let call = Call { supervisor: self, connection, tool, progress };
        let mut work = pin!(call.run(method, params));
        loop {
            tokio::select! {
                biased;
                outcome = &mut work => {
                    std::iter::from_fn(|| reports.try_recv().ok()).for_each(&mut *on_progress);
                    return Ok(outcome);
                }
                expired = &mut timeout => return expired,
                Some(report) = reports.recv() => on_progress(report),
                expired = async { expire(idle_limit.unwrap_or_default(), "mcp.toolIdleTimeoutMs").await }, if idle_limit.is_some() => return expired,
            }
        }
    }

    async fn report(&self, fault: Fault, connection: &Connection) -> Error {
        let (server, log) = (self.context.name.clone(), &self.context.log);
        match fault {
            Fault::Rpc(mut error) => {
                if error.code == URL_ELICITATION_REQUIRED {
                    for request in items(&mut error.data.clone(), "elicitations").take(MAX_INPUTS_PER_ROUND) {
                        serve::elicit(&self.context, request).await.ok();
                    }
                    error.message += " (call again once the user has finished in the browser)";
                }
                Error::Rpc { server, code: error.code, message: log.mask(&error.text()) }
            }
            Fault::BadReply(reason) => Error::BadReply { server, reason: log.mask(&reason) },
            Fault::Challenge(mut challenge) => {
                if !challenge.lacks_scope {
                    challenge.is_spent = true;
                    connection.inbox.retire(Fault::Challenge(challenge.clone()));
                }
                Error::NeedsLogin { server, failure: log.mask_failure(challenge.failure) }
            }
            Fault::Lost(failure) | Fault::Http(500.., failure) => {
                Error::OutcomeUnknown { server, failure: log.mask_failure(failure) }
            }
            fault => Error::Unavailable { server, failure: log.mask_failure(fault.failure()) },
        }
    }
}

fn offered(server: &Server, name: String) -> Result<&Tool, Error> {
    server.tool(&name).ok_or_else(|| server.unknown_tool(name))
}

impl Server {
    /// The error for a tool that is not among [`Self::tools`].
    pub fn unknown_tool(&self, name: String) -> Error {
        let server = self.name().to_owned();
        if self.hidden_tools.iter().any(|tool| tool.name == name) {
            return Error::HiddenTool { server, name };
        }
        Error::UnknownTool { server, name, known: self.tools.iter().map(|tool| tool.name.clone()).collect() }
    }
}

struct Call<'a> {
    supervisor: &'a Supervisor,
    connection: &'a Arc<Connection>,
    tool: Option<&'a Tool>,
    progress: mpsc::Sender<Progress>,
}

impl Call<'_> {
    async fn run(&self, method: &str, params: &mut Value) -> Result<Value, Fault> {
        let starts_task = self.tool.is_some_and(|tool| tool.needs_task) && !self.connection.is_modern();
        if starts_task {
            params["task"] = json!({});
        }
        let result = self.send(method, params).await?;
        // From here on the server has begun, so nothing that goes wrong makes the call safe to repeat.
        let begun = |fault| match fault {
            Fault::Unsent(_) | Fault::SessionExpired => Fault::Lost(fault.failure()),
            other => other,
        };
        match result["resultType"].as_str() {
            Some("input_required" | "task") => Box::pin(self.finish(method, params, result)).await.map_err(begun),
            _ if starts_task && result["task"].is_object() => {
                let task = Task::new(self.connection, &result["task"]);
                let result = self.send("tasks/result", &mut task.params()).await.map_err(begun);
                task.ended(result)
            }
            _ => Ok(result),
        }
    }

    async fn send(&self, method: &str, params: &mut Value) -> Result<Value, Fault> {
        let is_call = method == CALL_TOOL;
        let mirrored = self.tool.filter(|_| is_call).map_or(&[][..], |tool| &tool.mirrored);
        let extras = Extras { progress: is_call.then_some(&self.progress), mirrored };
        let mut logins = MAX_LOGINS;
        loop {
            match (self.connection.exchange(method, params, extras).await, &self.supervisor.remote) {
                (Err(Fault::Challenge(mut challenge)), Ok(Some(remote)))
                    if logins > 0 && remote.auth.may_start_login() =>
                {
                    logins -= 1;
                    if let Err(failure) = Box::pin(remote.auth.login(&challenge)).await {
                        challenge.failure = failure;
                        return Err(Fault::Challenge(challenge));
                    }
                }
                (reply, _) => return decode::value(&reply?).map_err(Fault::BadReply),
            }
        }
    }

    async fn finish(&self, method: &str, params: &mut Value, mut result: Value) -> Result<Value, Fault> {
        for round in 0..MAX_ROUNDS {
            match result["resultType"].as_str() {
                Some("input_required") => {}
                Some("task") => return self.poll(result).await,
                _ => return Ok(result),
            }
            let responses = self.respond(take(&mut result, "inputRequests"), &mut HashSet::new()).await?;
            if responses.is_empty() {
                // It waits for something that happens elsewhere, such as in the browser.
                sleep(Duration::from_millis(50 << round.min(6))).await;
            }
            let responses = if responses.is_empty() { Value::Null } else { responses.into() };
            for (key, value) in [("inputResponses", responses), ("requestState", take(&mut result, "requestState"))] {
                match (params.as_object_mut(), value) {
                    (Some(params), Value::Null) => drop(params.remove(key)),
                    (_, value) => params[key] = value,
                }
            }
            result = self.send(method, params).await?;
        }
        Err(Fault::BadReply(format!("it asked for input more than {MAX_ROUNDS} times")))
    }

    /// Answers the requests whose keys are not yet in `answered`.
    async fn respond(&self, requests: Value, answered: &mut HashSet<String>) -> Result<Map<String, Value>, Fault> {
        let requests = if let Value::Object(requests) = requests { requests } else { Map::new() };
        if requests.len() > MAX_INPUTS_PER_ROUND {
            return Err(Fault::BadReply(format!("it asked more than {MAX_INPUTS_PER_ROUND} questions at once")));
        }
        let mut responses = Map::new();
        for (key, mut request) in requests.into_iter().filter(|(key, _)| answered.insert(key.clone())) {
            let method = decode::text(&mut request, "method").unwrap_or_default();
            let answer = serve::answer(&self.supervisor.context, &method, take(&mut request, "params")).await;
            let unanswered = |error: RpcError| Fault::BadReply(format!("it needs {method}, but {}", error.message));
            responses.insert(key, answer.map_err(unanswered)?);
        }
        Ok(responses)
    }

    async fn poll(&self, mut state: Value) -> Result<Value, Fault> {
        let task = Task::new(self.connection, &state);
        let (mut answered, mut last_message, mut misses) = (HashSet::new(), None, 0);
        for polls in 0.. {
            let message = decode::text(&mut state, "statusMessage");
            match state["status"].as_str() {
                Some("completed") if state.get("result").is_some() => {
                    return task.ended(Ok(take(&mut state, "result")));
                }
                Some("failed") if polls > 0 => {
                    let error =
                        state.get("error").cloned().unwrap_or(message.unwrap_or("the task failed".into()).into());
                    return task.ended(Err(Fault::Rpc(RpcError::decode(error))));
                }
                Some("cancelled") => {
                    return task.ended(Err(Fault::Rpc(RpcError::new(INTERNAL_ERROR, "the task was cancelled"))));
                }
                _ => {}
            }
            if message.is_some() && message != last_message {
                self.progress.try_send(Progress { done: polls.into(), total: None, message: message.clone() }).ok();
                last_message = message;
            }
            let responses = self.respond(take(&mut state, "inputRequests"), &mut answered).await?;
            if !responses.is_empty() {
                let mut update = task.params();
                update["inputResponses"] = responses.into();
                self.send("tasks/update", &mut update).await?;
            }
            sleep(Duration::from_millis(state["pollIntervalMs"].as_u64().unwrap_or(500).clamp(20, 60_000))).await;
            match self.send("tasks/get", &mut task.params()).await {
                Ok(now) => (state, misses) = (now, 0),
                Err(Fault::Lost(_) | Fault::Http(429 | 500.., _)) if misses < 3 => misses += 1,
                Err(fault) => return Err(fault),
            }
        }
        Err(Fault::lost("the task never ended"))
    }
}

/// Cancels the task when dropped before it has ended.
struct Task<'a> {
    connection: &'a Arc<Connection>,
    id: Value,
}

impl<'a> Task<'a> {
    fn new(connection: &'a Arc<Connection>, state: &Value) -> Self {
        Self { connection, id: state["taskId"].clone() }
    }

    fn params(&self) -> Value {
        json!({ "taskId": self.id })
    }

    fn ended<T>(mut self, outcome: T) -> T {
        self.id = Value::Null;
        outcome
    }
}

impl Drop for Task<'_> {
    fn drop(&mut self) {
        if !self.id.is_null() {
            let (connection, params) = (self.connection.clone(), self.params());
            self.connection.part_with(async move { drop(connection.request("tasks/cancel", params).await) });
        }
    }
}
