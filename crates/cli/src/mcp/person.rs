//! Answers to what servers ask, from `--answer` or from whoever is at the terminal.

use std::io::{self, Write};

use anyhow::{Context, anyhow};
use qwen_mcp_host::{Answer, Ask, Field, FieldKind, Form, Question};
use qwen_platform::text::printable;
use serde_json::{Map, Value};
use tokio::sync::mpsc;

pub struct Person {
    answer: Option<Map<String, Value>>,
    /// Read by a thread, once something is asked, so that a question can be withdrawn without losing a line.
    lines: Option<mpsc::Receiver<String>>,
}

fn show(text: &str) {
    io::stderr().write_all(printable(text).as_bytes()).ok();
}

impl Person {
    pub fn new(answer: Option<Map<String, Value>>) -> Self {
        Self { answer, lines: None }
    }

    /// Ends only if `--answer` does not fit a form.
    pub async fn attend(mut self, mut asks: mpsc::Receiver<Ask>) -> anyhow::Error {
        while let Some(Ask { server, question, mut reply }) = asks.recv().await {
            tokio::select! {
                biased;
                answer = self.consider(&server, question) => match answer {
                    Ok(answer) => drop(reply.send(answer)),
                    Err(error) => return error,
                },
                () = reply.closed() => show("\n"),
            }
        }
        anyhow!("the servers were stopped")
    }

    async fn consider(&mut self, server: &str, question: Question) -> anyhow::Result<Answer> {
        Ok(match question {
            Question::Form(form) => match &self.answer {
                Some(values) => {
                    let unfit = || format!("--answer does not fit the form \"{}\"", form.message);
                    Answer::Form(form.fill(values).with_context(unfit)?)
                }
                None => self.fill(server, &form).await.unwrap_or(Answer::Cancel),
            },
            Question::Url { message, url } => {
                show(&format!("{server} asks: {message}\n  {url}\n"));
                match self.agrees("Open this address?").await {
                    Some(true) => Answer::Open,
                    Some(false) => Answer::Decline,
                    None => Answer::Cancel,
                }
            }
            Question::Login { url, note } => {
                show(&format!("To log in to {server}, open this address:\n\n{url}\n\n"));
                show(&note.map_or_else(
                    || "If the browser is on another machine, paste the address that it ends on.\n".into(),
                    |note| note + "\n",
                ));
                loop {
                    match self.line().await {
                        Some(pasted) if pasted.trim().is_empty() => {}
                        Some(pasted) => break Answer::Redirect(pasted),
                        // With no input, the browser may still come back.
                        None => std::future::pending().await,
                    }
                }
            }
            Question::Sample(_) => Answer::Decline,
        })
    }

    /// `None` if the input ends.
    async fn fill(&mut self, server: &str, form: &Form) -> Option<Answer> {
        show(&format!("{server} asks: {}\n", form.message));
        if !self.agrees(if form.fields.is_empty() { "Accept?" } else { "Answer?" }).await? {
            return Some(Answer::Decline);
        }
        let mut values = Map::new();
        for field in &form.fields {
            loop {
                show(&prompt(field));
                match field.parse(&self.line().await?) {
                    Ok(value) => break values.extend(value.map(|value| (field.name.clone(), value))),
                    Err(error) => show(&format!("It {}.\n", error.rule)),
                }
            }
        }
        Some(Answer::Form(values))
    }

    async fn agrees(&mut self, question: &str) -> Option<bool> {
        show(&format!("{question} [y/N] "));
        Some(matches!(self.line().await?.trim().to_lowercase().as_str(), "y" | "yes"))
    }

    async fn line(&mut self) -> Option<String> {
        let start_reading = || {
            let (sender, lines) = mpsc::channel(1);
            std::thread::spawn(move || {
                io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.blocking_send(line))
            });
            lines
        };
        self.lines.get_or_insert_with(start_reading).recv().await
    }
}

fn prompt(field: &Field) -> String {
    let choices = match &field.kind {
        FieldKind::OneOf(choices) | FieldKind::ManyOf(choices) => {
            format!(" ({})", choices.iter().map(|choice| choice.label.as_str()).collect::<Vec<_>>().join(", "))
        }
        FieldKind::Boolean => " (yes, no)".into(),
        _ => String::new(),
    };
    let description = if field.description.is_empty() { String::new() } else { format!(" - {}", field.description) };
    let default = field.default.as_ref().map(|value| format!(" [{value}]")).unwrap_or_default();
    format!("{}{description}{choices}{default}: ", field.label)
}
