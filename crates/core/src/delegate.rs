//! What servers ask of us: questions go to the front end, and sampling to the model once the user agrees.

use std::sync::Arc;

use futures::StreamExt;
use qwen_llm::{Message, Model, Part, Request};
use qwen_mcp_host::{Abilities, Answer, Ask, HostOptions, Role};
use qwen_settings::Settings;
use tokio::sync::{mpsc, oneshot};

use crate::permission::Policy;
use crate::shared::Shared;
use crate::tools::parts_of;
use crate::{Event, Options, Question, Sampling};

const MAX_OPEN_QUESTIONS: usize = 64;

pub fn host_options(settings: &Settings, options: &Options, policy: &Policy) -> (HostOptions, mpsc::Receiver<Ask>) {
    let (delegate, asks) = mpsc::channel(MAX_OPEN_QUESTIONS);
    let person = options.interactive;
    let host_options = HostOptions {
        roots: policy.workspace.clone(),
        abilities: Abilities { forms: person, urls: person, sampling: person, login: person },
        delegate: person.then_some(delegate),
        heeds_declined_logins: true,
        ..settings.host_options()
    };
    (host_options, asks)
}

pub async fn serve(shared: Arc<Shared>, mut asks: mpsc::Receiver<Ask>) {
    let shared = &*shared;
    let answer = async |ask: Ask| {
        let Ask { server, question: qwen_mcp_host::Question::Sample(request), mut reply } = ask else {
            return shared.emit(Event::Ask(Question::Server(ask))).await;
        };
        let sampled = tokio::select! {
            sampled = sample(shared, server, request) => sampled,
            () = reply.closed() => return,
        };
        reply.send(sampled.unwrap_or(Answer::Decline)).ok();
    };
    futures::stream::poll_fn(|context| asks.poll_recv(context)).for_each_concurrent(MAX_OPEN_QUESTIONS, answer).await;
}

pub fn message_of(message: qwen_mcp_host::Message) -> Message {
    let parts = parts_of(message.content);
    match message.role {
        Role::User => Message::User { parts },
        Role::Assistant => Message::assistant(parts.iter().filter_map(Part::as_text).collect::<Vec<_>>().join("\n")),
    }
}

async fn sample(shared: &Shared, server: String, request: qwen_mcp_host::Sampling) -> Option<Answer> {
    let mut config = shared.model().ok()?.config().clone();
    let messages: Vec<_> = request.messages.into_iter().map(message_of).collect();
    let system = request.system.unwrap_or_default();
    let text = format!("{system}\n\n{}", crate::compact::transcript(&messages, usize::MAX)).trim().to_owned();
    let (reply, approved) = oneshot::channel();
    shared.emit(Event::Ask(Question::Sampling(Sampling { server: server.clone(), text, reply }))).await;
    approved.await.ok().filter(|&approved| approved)?;

    let sampling = &mut config.generation.sampling_params;
    sampling.extend(request.max_tokens.map(|limit| ("max_tokens".into(), limit.into())));
    sampling.extend(request.temperature.map(|temperature| ("temperature".into(), temperature.into())));
    let model = Model::new(config, shared.settings().http.clone());
    match model.complete(Request { system: &system, tools: &[], messages: &messages }, |_| std::future::ready(())).await
    {
        Ok(reply) => {
            shared.state.send_modify(|state| state.usage += reply.usage);
            let end = request.stop.iter().filter_map(|stop| reply.message.text.find(stop)).min();
            let text = reply.message.text[..end.unwrap_or(reply.message.text.len())].to_owned();
            Some(Answer::Sampled { model: model.config().model.clone(), text })
        }
        Err(error) => {
            shared.notice(format!("the model could not answer \"{server}\": {error}")).await;
            None
        }
    }
}
