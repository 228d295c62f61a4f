//! The interface, with real servers and in a real terminal.

use qwen_testkit::model::{Gate, Model, Reply, call, text};
use qwen_testkit::pty::{ENTER, Terminal, UP};
use qwen_testkit::{Sandbox, eventually, picture};
use serde_json::{Value, json};

use crate::programs::{repository, sandbox};

const CHOOSING: &str = "Enter to select";

/// A project in the home folder, with three real servers.
fn project() -> Sandbox {
    let mut sandbox = sandbox();
    sandbox.project =
        sandbox.write("~/shop/orders.csv", "id,item,total\n1,tea,12\n2,kettle,48\n3,tea,24\n").parent().unwrap().into();
    let entry = |command: &str, args: &[&str]| json!({"command": command, "args": args, "discoveryTimeoutMs": 120_000});
    sandbox.settings(json!({"mcpServers": {
        "everything": entry("mcp-server-everything", &[]),
        "files": entry("mcp-server-filesystem", &["."]),
        "memory": entry("mcp-server-memory", &[]),
    }}));
    let memory = sandbox.path("~/memory.jsonl");
    sandbox.set("MEMORY_FILE_PATH", memory.display());
    sandbox
}

fn everything(tool: &str, arguments: Value) -> Reply {
    call(&format!("mcp__everything__{tool}"), arguments)
}

#[test]
fn elicitation_sampling_roots_and_progress_of_server_everything_work() {
    let model = Model::script([
        everything("trigger-elicitation-request", json!({})),
        everything("trigger-sampling-request", json!({"prompt": "Name a tree"})),
        text("An oak"),
        everything("get-roots-list", json!({})),
        everything("trigger-url-elicitation", json!({"url": "http://127.0.0.1/consent"})),
        everything("trigger-long-running-operation", json!({"duration": 300, "steps": 300})),
    ]);
    let mut sandbox = project();
    let terminal = Terminal::open(sandbox.use_model(&model.url()), &["-y"]);
    terminal
        .see("Ask anything")
        .enter("/mcp")
        .until("three servers", |screen| screen.matches("✓ connected").count() == 3);
    terminal.press(qwen_testkit::pty::ESC).see("Ask anything").enter("go");

    terminal
        .see("everything asks")
        .see("Esc to cancel")
        .press("Ada Lovelace")
        .press(UP)
        .press(UP)
        .see("› Submit")
        .press(ENTER);
    assert!(model.request(1).last_result().contains("Name: Ada Lovelace"));
    terminal.see("Name a tree").see(CHOOSING).press(ENTER);
    assert!(model.request(3).last_result().contains("An oak"));
    assert!(model.request(4).last_result().contains(&format!("file://{}", sandbox.project.display())));
    terminal.see("visit a page").see(CHOOSING).press(ENTER);
    assert!(model.request(5).last_result().contains("accept"), "{}", model.request(5).last_result());
    terminal.see("░ 1%").press(qwen_testkit::pty::ESC).see("Say what to do instead");
}

#[test]
fn the_first_run_starts_a_real_local_model() {
    let build = std::process::Command::new(repository("interop/model/build")).output().unwrap();
    let mut sandbox = sandbox();
    std::os::unix::fs::symlink(String::from_utf8(build.stdout).unwrap().trim(), sandbox.path("tiny.gguf")).unwrap();
    sandbox.set("LLAMA_ARG_CTX_SIZE", 1024).set("LLAMA_ARG_THREADS", 1).set("LLAMA_ARG_N_PREDICT", 16);
    let terminal =
        Terminal::open(&sandbox, &["--core-tools", "none", "--system-prompt", "Be brief.", "-i", "Say hello."]);
    terminal.see(CHOOSING).press("3").see("GGUF").press(qwen_testkit::pty::ctrl('u')).enter("tiny.gguf");
    terminal.see("qwen --local tiny.gguf").see("> Say hello.").see("\n● ").see("· tiny");
}

/// A tmux server of this test's own, which ends with it.
struct Tmux<'a>(&'a Sandbox);

impl Tmux<'_> {
    fn run(&self, args: &[&str]) -> String {
        let mut tmux = self.0.program("tmux");
        let output = tmux.args(["-u", "-f", "/dev/null", "-S"]).arg(self.0.path("~/tmux")).args(args).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    }

    fn see(&self, text: &str) -> String {
        let history = || self.run(&["capture-pane", "-p", "-S", "-"]);
        eventually(text, || history().contains(text));
        history()
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.run(&["kill-server"]);
    }
}

#[test]
fn a_terminal_that_wraps_its_rows_again_keeps_each_line_once() {
    let gate = Gate::default();
    let rows: String = (0..50).map(|n| format!("row {n}\n")).collect();
    let model = Model::script([text(&rows).text("unfinished words ".repeat(4)).wait(&gate).text("\nthe end")]);
    let mut sandbox = sandbox();
    let tmux = Tmux(sandbox.use_model(&model.url()));
    tmux.run(&["new-session", "-d", "-x", "100", "-y", "24", tmux.0.binary.to_str().unwrap(), "-i", "go"]);
    tmux.see("unfinished words");
    for width in [60, 45, 120] {
        tmux.run(&["resize-window", "-x", &width.to_string()]);
        tmux.see(&format!(")\n\n{}\n> Ask", "─".repeat(width - 1)));
    }
    gate.open();
    let history = tmux.see("the end\n\n─");
    let shown: String =
        history.lines().filter_map(|line| Some(format!("row{}\n", line.split_once("row")?.1))).collect();
    assert_eq!(shown, rows);
    assert_eq!([history.matches("unfinished").count(), history.matches("Ask anything").count()], [4, 1], "{history}");
}

#[test]
#[ignore = "rewrites docs/screenshot.png"]
fn screenshot() {
    let answer = "Tea sells most often, and the kettle brings in the most:\n\n| Item | Orders | Total |\n|---|--:|--:|\n\
        | kettle | 1 | 48 |\n| tea | 2 | 36 |\n\nI will keep that in **memory**.";
    let entities = json!({"entities": [{"name": "kettle", "entityType": "item", "observations": ["top by revenue"]}]});
    let model = Model::script([
        call("mcp__files__read_text_file", json!({"path": "orders.csv"})),
        everything("get-sum", json!({"a": 12, "b": 24})),
        text(answer).call("mcp__memory__create_entities", entities),
        text("Saved. Ask me about it any time."),
    ]);
    let mut sandbox = project();
    sandbox.use_model(&model.url()).set("OPENAI_MODEL", "scripted-model");
    let terminal = Terminal::start(&sandbox, &sandbox.binary, &["-y"], (92, 50));
    terminal.see("% context").see_no("servers ready").enter("What sells best in orders.csv? Remember the answer.");
    terminal.see("any time.").see_no("Esc to interrupt").enter("/mcp").see(CHOOSING);
    picture::save(&terminal, picture::DARK, &repository("docs/screenshot.png"));
}
