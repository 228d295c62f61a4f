//! What a person at a terminal waits for.

use std::thread;
use std::time::{Duration, Instant};

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{Gate, Model, text};
use qwen_testkit::pty::{BACKSPACE, Terminal, ctrl};
use qwen_testkit::{Sandbox, eventually};
use serde_json::{Map, Value, json};

use crate::model;
use crate::programs::Program;
use crate::wide::Figures;
use crate::{installed, median, ms, sandbox};

pub fn first_keystroke(program: Program, sandbox: &mut Sandbox, mut servers: Map<String, Value>) -> f64 {
    const KEY: &str = "§";
    servers.insert("hung".into(), Mock::new().on("initialize", json!({"silence": true})).stdio(sandbox).entry());
    program.configure(sandbox, &model::serve(Vec::new(), || {}).0, &servers);
    let args: &[&str] = if program == Program::Floor { &["floor"] } else { &[] };
    let terminal = Terminal::start(sandbox, program.path(sandbox), args, (120, 40));
    let mut next_press = Duration::ZERO;
    while !terminal.raw().contains(KEY) {
        let now = terminal.started.elapsed();
        assert!(now < Duration::from_secs(60), "{}", terminal.screen());
        // Until the terminal is raw, it would echo the key itself. Some programs drop early keys, so it is repeated.
        if now >= next_press && terminal.is_raw() {
            terminal.press(KEY);
            next_press = now.mul_f64(1.05) + Duration::from_millis(5);
        }
        thread::sleep(now / 100);
    }
    let took = terminal.started.elapsed();
    terminal.see(KEY);
    sandbox.shell(&format!("kill -s KILL -- -{}", terminal.pid())).ok();
    eventually("the program has ended", || !qwen_testkit::is_running(terminal.pid()));
    ms(took)
}

fn open(sandbox: &mut Sandbox, model: &Model) -> Terminal {
    sandbox.use_model(&model.url());
    let terminal = Terminal::start(sandbox, &sandbox.binary, &[], (120, 40));
    terminal.see("test-model");
    terminal
}

/// The answer comes in bursts, and a key is typed into each.
pub fn answer(lines: usize) -> Figures {
    const BURST: usize = 50;
    let line = |number: usize| match number % BURST {
        0 => format!("## Part {number}\n"),
        20 => "```rust\n".into(),
        21..40 => format!("let value_{number} = compute(\"text\", {number}); // a note\n"),
        40 => "```\n".into(),
        _ => format!("- Item **{number}** with `code` and some more words to fill the line\n"),
    };
    let gates: Vec<_> = (0..lines / BURST).map(|_| Gate::default()).collect();
    let model = Model::script([(0..lines).fold(text(""), |reply, number| {
        if number % BURST == 0 { reply.wait(&gates[number / BURST]) } else { reply }.text(line(number))
    })]);
    let mut sandbox = sandbox();
    let terminal = open(&mut sandbox, &model);
    terminal.enter("hello").see("Working");
    let burst = |(number, gate): (usize, &Gate)| {
        let started = Instant::now();
        gate.open();
        terminal.press(format!("{}key{number}.", ctrl('u'))).see(&format!("key{number}."));
        let key = ms(started.elapsed());
        terminal.see(&format!("Item {} with", (number + 1) * BURST - 1));
        (key, ms(started.elapsed()))
    };
    let (keys, bursts): (Vec<_>, Vec<_>) = gates.iter().enumerate().map(burst).unzip();
    terminal.see_no("Working");
    thread::sleep(Duration::from_secs(1));
    let busy = cpu_ms(terminal.pid());
    thread::sleep(Duration::from_secs(1));
    vec![
        ("A key drawn meanwhile, worst (ms)", keys.into_iter().fold(0.0, f64::max)),
        ("A burst of 50 lines drawn, median of the last 5 (ms)", median(bursts.into_iter().rev().take(5))),
        ("CPU time in an idle second afterwards (ms)", cpu_ms(terminal.pid()) - busy),
    ]
}

fn cpu_ms(pid: u32) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let stats = threads.map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).unwrap());
    stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e6).sum()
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
    // The list follows the key, so it is timed by a key that must bring another first item.
    let chosen = |name: &str| {
        terminal.until(name, |screen| screen.lines().any(|line| line.starts_with('›') && line.contains(name)));
    };
    chosen(found);
    terminal.press(format!("{BACKSPACE}{BACKSPACE}5")).see_no(found);
    thread::sleep(Duration::from_millis(60));
    let started = Instant::now();
    terminal.press("4");
    chosen(&found.replace("76", "54"));
    vec![
        ("The first list (ms)", opened),
        ("A key drawn, worst (ms)", keys.into_iter().fold(0.0, f64::max)),
        ("From a key to its list (ms)", ms(started.elapsed())),
    ]
}

pub fn resources(count: usize) -> Figures {
    let mut sandbox = sandbox();
    let listed: Value = (0..count)
        .map(|number| json!({"uri": format!("db://tables/orders/{number:04}/rows"), "name": format!("Order {number}")}))
        .collect();
    sandbox.settings(json!({"mcpServers": {"s": Mock::new().set("resources", listed).stdio(&sandbox).entry()}}));
    let terminal = open(&mut sandbox, &Model::script([]));
    terminal.see_no("MCP servers ready");
    complete(&terminal, ("@s:", "/rows"), "orders/0976", "0976/rows")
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
