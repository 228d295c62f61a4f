//! What servers ask of a host.

use serde_json::{Value, json};
use url::Url;

use crate::context::Context;
use crate::decode::{items, text};
use crate::error::{INVALID_PARAMS, METHOD_NOT_FOUND, RpcError};
use crate::{Answer, Form, HostOptions, Message, Question, Sampling};

const REJECTED: i64 = -1;
const MAX_FIELDS: usize = 200;

pub fn capabilities(options: &HostOptions) -> Value {
    let abilities = options.abilities;
    let mut capabilities = json!({});
    if !options.roots.is_empty() {
        capabilities["roots"] = json!({});
    }
    if abilities.sampling {
        capabilities["sampling"] = json!({});
    }
    for (mode, _) in [("form", abilities.forms), ("url", abilities.urls)].iter().filter(|(_, is_served)| *is_served) {
        capabilities["elicitation"][mode] = json!({});
    }
    capabilities
}

pub async fn answer(context: &Context, method: &str, params: Value) -> Result<Value, RpcError> {
    let options = context.options();
    match method {
        "ping" => Ok(json!({})),
        "roots/list" => {
            crate::lock(&context.roots_given).get_or_insert_with(tokio::time::Instant::now);
            let root = |path: &std::path::PathBuf| {
                let name = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy();
                Some(json!({ "uri": Url::from_file_path(path).ok()?, "name": name }))
            };
            Ok(json!({ "roots": options.roots.iter().filter_map(root).collect::<Vec<_>>() }))
        }
        "elicitation/create" => elicit(context, params).await,
        "sampling/createMessage" if options.abilities.sampling => sample(context, params).await,
        _ => Err(RpcError::new(METHOD_NOT_FOUND, format!("this client does not serve {method}"))),
    }
}

pub async fn elicit(context: &Context, mut params: Value) -> Result<Value, RpcError> {
    let options = context.options();
    let message = text(&mut params, "message").unwrap_or_default();
    let answer = if params["mode"] == "url" {
        let url = params["url"].as_str().and_then(qwen_platform::http::web_url);
        let url = url.ok_or_else(|| RpcError::new(INVALID_PARAMS, "only http and https URLs are opened"))?;
        let question = Question::Url { message, url: url.to_string() };
        let answer = if options.abilities.urls { context.ask(question).await } else { Answer::Decline };
        if answer == Answer::Open {
            qwen_platform::process::open_browser(&url, &options.env);
            return Ok(json!({ "action": "accept" }));
        }
        answer
    } else {
        let schema = &params["requestedSchema"];
        if schema["properties"].as_object().is_some_and(|fields| fields.len() > MAX_FIELDS) {
            return Err(RpcError::new(INVALID_PARAMS, format!("a form may have at most {MAX_FIELDS} fields")));
        }
        let form = Form::new(message, schema);
        let question = Question::Form(form.clone());
        let answer = if options.abilities.forms { context.ask(question).await } else { Answer::Decline };
        if let Answer::Form(values) = &answer {
            match form.fill(values) {
                Ok(content) => return Ok(json!({ "action": "accept", "content": content })),
                Err(error) => context.log.event(&format!("declined a form, because {error}")),
            }
        }
        answer
    };
    Ok(json!({ "action": if answer == Answer::Cancel { "cancel" } else { "decline" } }))
}

async fn sample(context: &Context, mut params: Value) -> Result<Value, RpcError> {
    if params["tools"].as_array().is_some_and(|tools| !tools.is_empty()) {
        return Err(RpcError::new(INVALID_PARAMS, "this client does not sample with tools"));
    }
    let sampling = Sampling {
        system: text(&mut params, "systemPrompt"),
        messages: Message::decode_all(&mut params),
        max_tokens: params["maxTokens"].as_u64(),
        temperature: params["temperature"].as_f64(),
        stop: items(&mut params, "stopSequences").filter_map(|stop| stop.as_str().map(str::to_owned)).collect(),
    };
    match context.ask(Question::Sample(sampling)).await {
        Answer::Sampled { model, text } => {
            Ok(json!({ "role": "assistant", "content": { "type": "text", "text": text }, "model": model }))
        }
        _ => Err(RpcError::new(REJECTED, "the user declined the request for sampling")),
    }
}
