//! One of the editor's sessions: its events go out as updates and permission requests.

use std::collections::HashSet;
use std::sync::Arc;

use agent_client_protocol::Error;
use agent_client_protocol::v1::Responder;
use qwen_core::{Approval, Decision, Event, Input, Question, Session, Stop};
use qwen_settings::{Mode, Scope};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::editor::Editor;
use super::{failed, updates};
use crate::headless::server_troubles;

const MAX_WAITING_PROMPTS: usize = 64;

pub struct Conversation {
    pub session: Arc<Session>,
    /// That of the opening request, then one for each prompt, in order.
    responders: mpsc::Sender<Responder>,
    relay: JoinSet<Result<(), Error>>,
}

impl Conversation {
    pub fn start(session: Session, events: mpsc::Receiver<Event>, replay: Vec<Event>, editor: Arc<Editor>) -> Self {
        let session = Arc::new(session);
        let (responders, waiting) = mpsc::channel(MAX_WAITING_PROMPTS);
        let mode = session.state().mode;
        let state = Relay {
            session: session.clone(),
            editor,
            waiting,
            said: HashSet::new(),
            mode,
            commands: Value::Null,
            truncated: false,
            questions: JoinSet::new(),
        };
        let mut relay = JoinSet::new();
        relay.spawn(state.run(events, replay));
        Self { session, responders, relay }
    }

    pub fn respond_when_open(&self, responder: Responder) -> Result<(), Error> {
        self.responders.try_send(responder).map_err(failed)
    }

    pub fn prompt(&self, input: Input, responder: Responder) -> Result<(), Error> {
        let Ok(place) = self.responders.try_reserve() else {
            return responder.respond_with_error(failed("too many prompts are waiting; wait for one to end"));
        };
        place.send(responder);
        self.session.prompt(input);
        Ok(())
    }

    pub async fn close(mut self) {
        self.session.close().await;
        self.relay.shutdown().await;
    }
}

struct Relay {
    session: Arc<Session>,
    editor: Arc<Editor>,
    waiting: mpsc::Receiver<Responder>,
    /// Warnings that the user has seen.
    said: HashSet<String>,
    /// What the editor was last told of these.
    mode: Mode,
    commands: Value,
    /// Whether the output limit ended the last reply.
    truncated: bool,
    questions: JoinSet<()>,
}

impl Relay {
    async fn run(mut self, mut events: mpsc::Receiver<Event>, replay: Vec<Event>) -> Result<(), Error> {
        for update in replay.iter().flat_map(updates::replayed) {
            self.editor.update(update).await?;
        }
        self.respond(Ok(updates::session(&self.session))).await?;
        let mut catalog = self.session.host().watch();
        catalog.mark_changed();
        loop {
            tokio::select! {
                Ok(()) = catalog.changed() => self.offer_commands().await?,
                Some(event) = events.recv() => self.relay(event).await?,
                else => return Ok(()),
            }
        }
    }

    async fn respond(&mut self, response: Result<Value, Error>) -> Result<(), Error> {
        self.waiting.recv().await.map_or(Ok(()), |responder| responder.respond_with_result(response))
    }

    async fn offer_commands(&mut self) -> Result<(), Error> {
        let commands = updates::commands(&self.session);
        if std::mem::replace(&mut self.commands, commands.clone()) == commands {
            Ok(())
        } else {
            self.editor.update(commands).await
        }
    }

    async fn relay(&mut self, event: Event) -> Result<(), Error> {
        for update in updates::live(&event) {
            self.editor.update(update).await?;
        }
        match event {
            // Nobody reads an agent's stderr in an editor.
            Event::User(_) => {
                for trouble in server_troubles(&self.session.host().catalog())
                    .into_iter()
                    .chain(self.session.settings().held_notice())
                {
                    if self.said.insert(trouble.clone()) {
                        self.editor.update(updates::notice(&trouble)).await?;
                    }
                }
            }
            Event::Reply(reply, _) => {
                self.truncated = reply.truncated;
                let state = self.session.state();
                self.editor.update(json!({"sessionUpdate": "usage_update", "used": state.context_used, "size": state.context_window})).await?;
            }
            Event::Ask(Question::Approval(approval)) => drop(self.questions.spawn(ask(self.editor.clone(), approval))),
            Event::TurnEnded(outcome) => {
                self.questions.shutdown().await;
                let mode = self.session.state().mode;
                if std::mem::replace(&mut self.mode, mode) != mode {
                    self.editor
                        .update(json!({"sessionUpdate": "current_mode_update", "currentModeId": mode.name()}))
                        .await?;
                }
                let reason = match (outcome, std::mem::take(&mut self.truncated)) {
                    (Ok(_), false) => Ok("end_turn"),
                    (Ok(_), true) => Ok("max_tokens"),
                    (Err(Stop::Interrupted), _) => Ok("cancelled"),
                    (Err(Stop::RequestLimit(_) | Stop::CallLimit(_)), _) => Ok("max_turn_requests"),
                    (Err(stop), _) => Err(failed(stop)),
                };
                self.respond(reason.map(|reason| json!({"stopReason": reason}))).await?;
            }
            _ => {}
        }
        Ok(())
    }
}

async fn ask(editor: Arc<Editor>, approval: Approval) {
    let rules = approval.rules.join(", ");
    let mut choices = vec![
        ("proceed_once", "allow_once", "Allow".to_owned(), Decision::Once),
        (
            "proceed_always_project",
            "allow_always",
            format!("Always allow {rules} in this project"),
            Decision::Always(Scope::Project),
        ),
        ("proceed_always_user", "allow_always", format!("Always allow {rules} for me"), Decision::Always(Scope::User)),
        ("cancel", "reject_once", "Reject".to_owned(), Decision::Deny(String::new())),
    ];
    choices.retain(|(_, kind, ..)| *kind != "allow_always" || !rules.is_empty());
    let options: Vec<_> =
        choices.iter().map(|(id, kind, name, _)| json!({"optionId": id, "kind": kind, "name": name})).collect();
    let answer = editor
        .request("session/request_permission", json!({"toolCall": updates::asked(&approval), "options": options}))
        .await;
    let chosen =
        choices.into_iter().find(|(id, ..)| answer.as_ref().is_ok_and(|answer| answer["outcome"]["optionId"] == *id));
    if let Some((.., decision)) = chosen {
        approval.reply.send(decision).ok();
    }
}
