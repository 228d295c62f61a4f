//! Syntax colours from the terminal's palette. A thread does the work, and starts with the first block of code.

use std::sync::mpsc;
use std::task::{Context, Poll};

use syntect::easy::ScopeRegionIterator;
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxSet};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::line::{BLUE, CYAN, DIM, GREEN, Line, MAGENTA, PLAIN, RED, Style, line};

/// Some grammars take very long over minified text.
const LONGEST_LINE: usize = 1000;

const STYLES: &[(&str, Style)] = &[
    ("comment", DIM),
    ("string", GREEN),
    ("constant", CYAN),
    ("keyword.operator", PLAIN),
    ("keyword", MAGENTA),
    ("storage", MAGENTA),
    ("entity.name", BLUE),
    ("support.function", BLUE),
    ("variable.function", BLUE),
    ("support.type", CYAN),
    ("markup.inserted", GREEN),
    ("markup.deleted", RED),
];

pub struct Highlighter {
    /// A line of code, with its language if it is the first of a block.
    jobs: mpsc::Sender<(Option<String>, String)>,
    done: UnboundedReceiver<Line>,
}

impl Highlighter {
    pub fn start() -> Self {
        let ((jobs, queue), (results, done)) = (mpsc::channel::<(Option<String>, String)>(), unbounded_channel());
        std::thread::spawn(move || {
            let syntaxes = two_face::syntax::extra_newlines();
            let styles: Vec<_> =
                STYLES.iter().filter_map(|(name, style)| Some((Scope::new(name).ok()?, *style))).collect();
            let mut block = None;
            for (language, text) in queue {
                if let Some(language) = language {
                    let token = if ["shell", "console"].contains(&language.as_str()) { "sh" } else { &language };
                    block =
                        syntaxes.find_syntax_by_token(token).map(|syntax| (ParseState::new(syntax), ScopeStack::new()));
                }
                let block = block.as_mut().filter(|_| text.len() <= LONGEST_LINE);
                let coloured = block.and_then(|block| colour(&text, block, &syntaxes, &styles));
                results.send(coloured.unwrap_or_else(|| line(&text, PLAIN))).ok();
            }
        });
        Self { jobs, done }
    }

    pub fn send(&self, language: Option<String>, text: String) {
        self.jobs.send((language, text)).ok();
    }

    /// The lines, in the order that they were sent. `None` if the thread has died.
    pub fn poll(&mut self, context: &mut Context) -> Poll<Option<Line>> {
        self.done.poll_recv(context)
    }
}

fn colour(
    text: &str,
    (state, stack): &mut (ParseState, ScopeStack),
    syntaxes: &SyntaxSet,
    styles: &[(Scope, Style)],
) -> Option<Line> {
    let (text, mut coloured) = (format!("{text}\n"), Line::default());
    let operations = state.parse_line(&text, syntaxes).ok()?;
    for (piece, operation) in ScopeRegionIterator::new(&operations, &text) {
        stack.apply(operation).ok()?;
        let mut scopes = stack.as_slice().iter().rev();
        let style = scopes.find_map(|&scope| styles.iter().find(|(known, _)| known.is_prefix_of(scope)));
        coloured.push(piece.trim_end_matches('\n'), style.map_or(PLAIN, |(_, style)| *style));
    }
    Some(coloured)
}
