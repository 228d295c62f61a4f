//! Setting up a model, and choosing among those that are set up.

use std::cell::RefCell;
use std::rc::Rc;

use qwen_core::llm::{Api, GenerationConfig, Message, Model, ModelConfig, Request, local};
use qwen_core::mcp::{Choice, Field, FieldKind};
use serde_json::Value;

use super::form::Values;
use super::{Dialog, Form, Item, Page, text_field};
use crate::app::App;
use crate::line::{DIM, lines};

const DASHSCOPE: [(&str, &str); 2] = [
    ("China", "https://dashscope.aliyuncs.com/compatible-mode/v1"),
    ("International", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"),
];
const APIS: [(&str, &str); 3] = [("Chat Completions", "chat"), ("Responses", "responses"), ("Anthropic", "anthropic")];
const ADDRESS: &str = "Address";
const API: &str = "API";
const KEY: &str = "API key";
const MODEL: &str = "Model";

pub fn setup(app: &App) -> Dialog {
    let problem = app.session.check_model().err().filter(|problem| !problem.starts_with("no model is configured"));
    let items = vec![
        Item::new("DashScope", |app| {
            let region = Field { label: "Region".into(), ..one_of(ADDRESS, &DASHSCOPE) };
            let model = Field { default: Some("qwen3-coder-plus".into()), ..text_field(MODEL, "", true) };
            app.open(Form::new("DashScope", Vec::new(), vec![region, key(true), model], check));
        })
        .detail("Qwen models from Alibaba Cloud"),
        Item::new("Another endpoint", |app| {
            let address = text_field(ADDRESS, "Such as http://localhost:11434/v1", true);
            let fields =
                vec![address, one_of(API, &APIS), key(false), text_field(MODEL, "Its name at that address", true)];
            app.open(Form::new("Another endpoint", Vec::new(), fields, check));
        })
        .detail("OpenAI, Anthropic, Ollama, vLLM"),
        Item::new("A local model", |app| {
            let field = text_field(MODEL, "A GGUF file, or a name on Hugging Face, which is downloaded.", true);
            let fields = vec![Field { default: Some(local::DEFAULT_MODEL.into()), ..field }];
            app.open(Form::new("A local model", Vec::new(), fields, start_local));
        })
        .detail("Runs here, with llama-server"),
        Item::new("Skip", App::close).detail("/mcp works without a model"),
    ];
    let body = problem.map(|problem| lines(&problem, DIM)).unwrap_or_default();
    Page { escape: Some("skip"), ..Page::new("Which model do you want to use?", body, items) }.into()
}

fn one_of(name: &str, choices: &[(&str, &str)]) -> Field {
    let choices: Vec<_> =
        choices.iter().map(|&(label, value)| Choice { value: value.into(), label: label.into() }).collect();
    Field { default: Some(choices[0].value.clone()), kind: FieldKind::OneOf(choices), ..text_field(name, "", true) }
}

fn key(required: bool) -> Field {
    let field = text_field(KEY, "It is saved in a file that only you can read.", required);
    Field { kind: FieldKind::Text { format: Some("password".into()) }, ..field }
}

fn text(values: &Values, name: &str) -> Option<String> {
    Some(values.get(name).and_then(Value::as_str)?.trim().into())
}

/// Saves the model once it has answered a request.
fn check(app: &mut App, values: &Values) {
    let config = ModelConfig {
        api: values.get(API).and_then(|api| serde_json::from_value(api.clone()).ok()).unwrap_or(Api::Chat),
        base_url: text(values, ADDRESS).unwrap_or_default(),
        api_key: text(values, KEY),
        model: text(values, MODEL).unwrap_or_default(),
        generation: GenerationConfig { max_retries: Some(0), ..GenerationConfig::default() },
    };
    let model = Model::new(config.clone(), app.session.settings().http.clone());
    let answer = async move {
        let request = Request { system: "", tools: &[], messages: &[Message::user("Reply with the word OK.")] };
        model.complete(request, |_| std::future::ready(())).await
    };
    app.wait(&format!("Checking {}…", config.model), Rc::default(), answer, move |app, answer| {
        let saved = answer.map_err(|error| error.to_string());
        let saved = saved.and_then(|_| app.session.settings().save_model(&config).map_err(|error| error.to_string()));
        match saved.and_then(|()| app.session.reload()).and_then(|()| app.session.set_model(&config.model)) {
            Ok(()) => {
                app.close_all();
                app.transcript.note(&format!("{} answers, and is saved as your model.", config.model));
            }
            Err(error) => app.fail(error),
        }
    });
}

fn start_local(app: &mut App, values: &Values) {
    let (name, settings, status) =
        (text(values, MODEL).unwrap_or_default(), app.session.settings(), Rc::<RefCell<String>>::default());
    let (progress, again) = (status.clone(), format!("Next time, start it with: qwen --local {name}"));
    let started = async move {
        let (env, show) = (settings.shell_env(), |line: &str| drop(progress.replace(line.into())));
        local::start(Some(&name), &env, &settings.paths.cwd, &settings.http, show).await
    };
    app.wait("Starting the model…", status, started, move |app, started| match started {
        Ok((server, config)) => {
            app.close_all();
            (app.local_model, app.options.model) = (Some(server), Some(config));
            app.restart(None);
            app.transcript.note(&again);
        }
        Err(error) => app.fail(error.to_string()),
    });
}

pub fn choose(app: &App) -> Dialog {
    let (current, choices) = (app.session.state().model, app.session.settings().model_choices());
    let selected = choices.iter().position(|choice| Some(&choice.id) == current.as_ref());
    let pick = |app: &mut App, name: &str| {
        let picked = app.session.set_model(name);
        match picked.and_then(|()| app.session.settings().save_model_name(name).map_err(|error| error.to_string())) {
            Ok(()) => {
                app.close_all();
                app.transcript.note(&format!("The model is {name}."));
            }
            Err(error) => app.fail(error),
        }
    };
    let listed = choices.into_iter().map(|choice| {
        let detail = if choice.label == choice.id { String::new() } else { choice.id.clone() };
        Item::new(&choice.label, move |app| pick(app, &choice.id)).detail(detail)
    });
    let by_name = Item::new("Another model at this address…", move |app| {
        let submit = move |app: &mut App, values: &Values| pick(app, &text(values, MODEL).unwrap_or_default());
        app.open(Form::new("Another model", Vec::new(), vec![text_field(MODEL, "", true)], submit));
    });
    let items = listed
        .chain(current.as_ref().map(|_| by_name))
        .chain([Item::new("Another provider…", |app| app.open(setup(app)))]);
    let title = current.map_or_else(|| "There is no model yet".into(), |model| format!("The model is {model}"));
    Page { selected: selected.unwrap_or(0), ..Page::list(title, items.collect()) }.into()
}
