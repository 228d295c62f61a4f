//! What a person at a terminal waits for.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{Model, text};
use qwen_testkit::pty::Terminal;
use qwen_testkit::{Sandbox, eventually};
use serde_json::{Map, Value, json};

use crate::model::{self, ANSWER};
use crate::programs::Program;
use crate::wide::Figures;
use crate::{installed, median, ms, sandbox};

pub fn first_keystroke(program: Program, sandbox: &mut Sandbox, mut servers: Map<String, Value>) -> f64 {
    const KEY: &str = "§";
    servers.insert("hung".into(), Mock::new().on("initialize", json!({"silence": true})).stdio(sandbox).entry());
    program.configure(sandbox, &model::serve(Vec::new(), || {}).0, &servers);
    let args: &[&str] = if program == Program::Floor { &["floor"] } else { &[] };
    let terminal = Terminal::start(sandbox, program.path(sandbox), args, (120, 40));
    let drawn = AtomicBool::new(false);
    let took = thread::scope(|scope| {
        // Until the terminal is raw, it would echo the key itself. Some programs drop early keys, so it is repeated.
        scope.spawn(|| {
            while !drawn.load(Ordering::Relaxed) && terminal.started.elapsed() < Duration::from_secs(60) {
                if terminal.is_raw() {
                    terminal.press(KEY);
                }
                thread::sleep(terminal.started.elapsed() / 50);
            }
        });
        let took = terminal.see(KEY).started.elapsed();
        drawn.store(true, Ordering::Relaxed);
        took
    });
    sandbox.shell(&format!("kill -s KILL -- -{}", terminal.pid())).ok();
    eventually("the program has ended", || !qwen_testkit::is_running(terminal.pid()));
    ms(took)
}

fn open(sandbox: &mut Sandbox, model: &Model) -> Terminal {
    let terminal = Terminal::start(sandbox.use_model(&model.url()), &sandbox.binary.clone(), &[], (120, 40));
    terminal.see("test-model");
    terminal
}

pub fn answer(lines: usize) -> Figures {
    let line = |number: usize| match number % 50 {
        0 => format!("## Part {number}\n"),
        20 => "```rust\n".into(),
        21..40 => format!("let value_{number} = compute(\"text\", {number}); // a note\n"),
        40 => "```\n".into(),
        _ => format!("- Item **{number}** with `code` and some more words to fill the line\n"),
    };
    let model = Model::script([(0..lines)
        .fold(text(""), |reply, number| reply.text(line(number)))
        .text(format!("\n{ANSWER}"))]);
    let mut sandbox = sandbox();
    let terminal = open(&mut sandbox, &model);
    let started = Instant::now();
    terminal.enter("hello").see(ANSWER);
    vec![("From Enter to the last line (ms)", ms(started.elapsed()))]
}

/// Types `query` key by key, once the first list has shown `first`.
fn complete(terminal: &Terminal, (start, first): (&str, &str), query: &str, found: &str) -> Figures {
    let started = Instant::now();
    terminal.press(start).see(first);
    let opened = ms(started.elapsed());
    let key = |(place, key): (usize, char)| {
        let started = Instant::now();
        terminal.press(key.to_string()).see(&format!("{start}{}", &query[..=place]));
        let took = ms(started.elapsed());
        thread::sleep(Duration::from_millis(60));
        took
    };
    let keys: Vec<_> = query.char_indices().map(key).collect();
    terminal.see(found);
    vec![
        ("The first list (ms)", opened),
        ("Each key, median (ms)", median(keys.clone())),
        ("Each key, worst (ms)", keys.into_iter().fold(0.0, f64::max)),
    ]
}

pub fn resources(count: usize) -> Figures {
    let mut sandbox = sandbox();
    let listed: Value = (0..count)
        .map(|number| json!({"uri": format!("db://tables/orders/{number}/rows"), "name": format!("Order {number}")}))
        .collect();
    sandbox.settings(json!({"mcpServers": {"s": Mock::new().set("resources", listed).stdio(&sandbox).entry()}}));
    let terminal = open(&mut sandbox, &Model::script([]));
    terminal.see_no("MCP servers ready");
    complete(&terminal, ("@s:", "/rows"), "orders/987", "orders/987/rows")
}

pub fn files(count: usize) -> Figures {
    let mut sandbox = sandbox();
    sandbox.project = installed(&format!("trees/names-{count}"));
    let name = |number: usize| format!("pkg{}/src/module_{number}.rs", number % 200);
    if !sandbox.path(&name(count - 1)).exists() {
        (0..count).for_each(|number| drop(sandbox.write(&name(number), "")));
    }
    complete(&open(&mut sandbox, &Model::script([])), ("@m", ".rs"), "odule_9876", "module_9876.rs")
}
