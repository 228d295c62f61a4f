//! Saving, resuming and compacting.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{Model, Received, call, error, hang, reasoning, text};
use qwen_testkit::{Output, Sandbox, eventually, sandbox};
use serde_json::json;

use crate::peer::Peer;
use crate::scene::{has, lacks, mode, scene, script, signal};

fn echoing() -> (Sandbox, Model) {
    let mut sandbox = sandbox!();
    let model = Model::with(|request| {
        reasoning("pondered").text(if is_summary(request) {
            "THE SUMMARY".into()
        } else {
            format!("re {:.20}", request.prompt())
        })
    });
    sandbox.use_model(&model.url());
    (sandbox, model)
}

fn is_summary(request: &Received) -> bool {
    request.system().starts_with("You summarise")
}

fn file(sandbox: &Sandbox, id: &str) -> PathBuf {
    let project = std::fs::read_dir(sandbox.path("~/.qwen/qwen-rs/projects")).unwrap().next().unwrap().unwrap();
    project.path().join(format!("conversations/{id}.jsonl"))
}

#[test]
fn a_conversation_is_continued_resumed_and_forked() {
    let (sandbox, model) = echoing();
    let prompts = |args: &[&str]| {
        sandbox.run(args).ok();
        model.last().said("user")
    };
    assert_eq!(prompts(&["-c", "-p", "zero"]), ["zero"]);
    assert_eq!(prompts(&["--session-id", "first", "one"]), ["one"]);
    assert_eq!(prompts(&["-c", "two"]), ["one", "two"]);
    assert_eq!(
        prompts(&["--resume", "first", "--fork-session", "--session-id", "copy", "three"]),
        ["one", "two", "three"]
    );
    assert_eq!(prompts(&["-r", "first", "four"]), ["one", "two", "four"]);
    assert_eq!(prompts(&["-r", "copy", "five"]), ["one", "two", "three", "five"]);
    assert_eq!(model.last().said("assistant"), ["re one", "re two", "re three"]);
    assert_eq!(mode(&file(&sandbox, "first")), 0o600);

    sandbox.run(&["-r", "nope", "x"]).exits(1).warns("no saved conversation `nope`");
    sandbox.run(&["-r", "../x", "x"]).exits(1).warns("cannot be a session id");
    sandbox.run(&["--session-id", "first", "x"]).exits(1).warns("is taken");
    sandbox.run(&["-p", "x", "-r"]).exits(1).warns("first  one");
    sandbox.shell("mkdir other; cd other; qwen -c elsewhere").ok().warns("no saved conversation");
    sandbox.run(&["--session-id", "unsaved", "--chat-recording=false", "x"]).ok();
    assert!(!file(&sandbox, "unsaved").exists());
}

#[test]
fn a_file_of_format_1_opens_and_a_later_format_is_refused() {
    let (sandbox, model) = echoing();
    sandbox.run(&["--session-id", "s", "x"]).ok();
    let saved = r#"{"header":{"format":1}}
{"message":{"user":{"parts":[{"text":"gone"}]}}}
{"replace":[{"user":{"parts":[{"text":"kept"}]}}]}
{"message":{"assistant":{"text":"looking","reasoning":"hm","calls":[{"id":"c","name":"glob","arguments":{"pattern":"*"}}]}}}
{"message":{"tool":{"call_id":"c","name":"glob","parts":[{"text":"found"}],"is_error":true}}}
"#;
    std::fs::write(file(&sandbox, "s"), saved).unwrap();
    sandbox.run(&["-c", "next"]).ok().hides("warning");
    assert_eq!(
        (model.last().said("user"), model.last().results()),
        (vec!["kept".into(), "next".into()], vec!["found".into()])
    );
    std::fs::write(file(&sandbox, "s"), saved.replace(":1}", ":2}")).unwrap();
    sandbox.run(&["-c", "next"]).exits(1).warns("a newer qwen-rs");
}

#[test]
fn a_file_torn_at_any_byte_keeps_every_finished_message() {
    let (sandbox, model) = echoing();
    sandbox.shell("qwen --session-id s one; qwen -c 第二").ok();
    let whole = std::fs::read(file(&sandbox, "s")).unwrap();
    for end in whole.len() - 45..whole.len() {
        std::fs::write(file(&sandbox, "s"), &whole[..end]).unwrap();
        sandbox.shell("qwen -c three; qwen -c four").ok().hides("warning");
        assert_eq!(
            model.last().said("user").join(" ").split_whitespace().collect::<Vec<_>>(),
            ["one", "第二", "three", "four"]
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn what_a_full_disk_refused_is_saved_once_there_is_room() {
    let (sandbox, model) = echoing();
    // A limit on file size fails writes midway, as a full disk does.
    let limited =
        sandbox.write("limited", format!("#!/bin/sh\ntrap '' XFSZ; ulimit -S -f 1; exec {:?} \"$@\"", sandbox.binary));
    sandbox.shell("chmod +x limited").ok();
    let mut cramped = Sandbox::new(limited);
    (cramped.env, cramped.project) = (sandbox.env.clone(), sandbox.project.clone());
    let mut peer = Peer::driving(&cramped, &[]);
    let long = "x".repeat(3000);
    assert_eq!((&peer.turn("one")["is_error"], &peer.turn(&long)["is_error"]), (&json!(false), &json!(false)));
    sandbox.shell(&format!("prlimit --pid {} --fsize=unlimited", peer.child.id())).ok();
    peer.turn("three");
    peer.finish().ok().warns("not being saved");
    sandbox.run(&["-c", "four"]).ok();
    assert_eq!(model.last().said("user"), ["one", &long, "three", "four"]);
}

#[test]
fn two_processes_never_write_one_conversation() {
    let (sandbox, _model) = echoing();
    let mut peer = Peer::driving(&sandbox, &[]);
    peer.turn("one");
    sandbox.run(&["-c", "two"]).exits(1).warns("open in another qwen");
    sandbox.run(&["-c", "--fork-session", "two"]).ok();
    peer.finish().ok();
}

#[test]
fn secrets_stay_out_of_the_saved_file_and_come_back_on_resume() {
    let echo = call("run_shell_command", json!({"command": "echo $MY_TOKEN"}));
    let (mut sandbox, server, _) = scene(Mock::new(), [echo]);
    sandbox
        .settings(json!({"mcpServers": {"s": server.entry_with(json!({"env": {"API_KEY": "typed-in-the-entry"}}))}}));
    sandbox
        .set("MY_TOKEN", "hunter\"2-hunter2")
        .run(&["--session-id", "s", "-y", "sk-model-key typed-in-the-entry"])
        .ok();
    sandbox.run(&["-c", "/export out.md"]).ok();
    for saved in [std::fs::read_to_string(file(&sandbox, "s")).unwrap(), sandbox.read("out.md")] {
        has(&saved, "run_shell_command");
        ["hunter2", "sk-model-key", "typed-in"].iter().for_each(|secret| lacks(&saved, secret));
    }
    let model = script(&mut sandbox, []);
    sandbox.run(&["-c", "more"]).ok();
    has(&model.last().last_result(), "hunter\"2-hunter2");
}

#[test]
fn compress_replaces_the_conversation_for_good() {
    let (sandbox, model) = echoing();
    sandbox.run(&["/compress"]).ok().prints("nothing to compress");
    sandbox.shell("qwen \"remember the milk $(seq 100)\"; qwen -c '/compress keep groceries'").ok().warns("compacted");
    ["remember the milk", "keep groceries"].iter().for_each(|part| has(&model.last().prompt(), part));
    sandbox.run(&["-c", "next"]).ok();
    has(&model.last().prompt(), "THE SUMMARY");
    lacks(model.last().body(), "milk");
}

#[test]
fn a_nearly_full_window_is_compacted_and_the_latest_messages_stay() {
    let (sandbox, model) = echoing();
    sandbox.settings(json!({"model": {"generationConfig": {"contextWindowSize": 10_000}}}));
    let mut peer = Peer::driving(&sandbox, &[]);
    for turn in 0..20 {
        peer.turn(&format!("<{turn}> {}", "word ".repeat(400)));
        assert!(model.last().body().len() < 40_000);
    }
    assert_eq!(model.requests().iter().filter(|request| is_summary(request)).count(), 1);
    ["THE SUMMARY", "<18>", "<19>"].iter().for_each(|part| has(model.last().body(), part));
    lacks(model.last().body(), "<0>");
    let answers: Vec<_> =
        model.last().messages().iter().filter(|message| message["role"] == "assistant").cloned().collect();
    assert!(!answers.is_empty() && answers.iter().all(|answer| answer["reasoning_content"] == "pondered"));
}

#[test]
fn an_overflow_is_recovered_from_unless_the_prompt_alone_is_too_long() {
    let mut sandbox = sandbox!();
    let model = Model::with(|request| match request.body().len() {
        16_000.. => error(400, "This model's maximum context length is 4000 tokens. However, you requested more."),
        _ => text("fine"),
    });
    sandbox.use_model(&model.url());
    let words = |times| "word ".repeat(times);
    sandbox.run(&[&words(1200)]).ok();
    sandbox.run(&["-c", &words(1201)]).ok().prints("fine").warns("compacted");
    has(&model.last().prompt(), &words(1201));
    sandbox.run(&[&words(5000)]).exits(1).warns("maximum context length");
    sandbox.run(&["-c", "short"]).ok().prints("fine");
}

/// The scripted model refuses any history whose calls and results are not paired.
#[test]
fn history_is_valid_after_any_mix_of_cancel_denial_crash_compaction_and_resume() {
    for seed in 0..4 {
        let mut sandbox = sandbox!();
        let tools = Mock::new()
            .echo()
            .tool("denied", json!([]))
            .tool("dies", json!({"exit": 1}))
            .tool("stalls", json!({"silence": true}));
        let server = tools.stdio(&sandbox);
        sandbox.settings(json!({"mcpServers": {"s": server.entry()}, "permissions": {"ask": ["mcp__s__denied"]}, "model": {"generationConfig": {"contextWindowSize": 6000}}}));
        let (random, stalling) = (Mutex::new(fastrand::Rng::with_seed(seed)), Arc::new(AtomicBool::new(false)));
        let stalled = stalling.clone();
        let model = Model::with(move |request| {
            let mut random = random.lock().unwrap();
            let some_calls = (0..random.usize(1..4)).fold(text("words ".repeat(random.usize(..400))), |reply, _| {
                let name =
                    ["mcp__s__echo", "mcp__s__echo", "mcp__s__denied", "mcp__s__dies", "unknown"][random.usize(..5)];
                if random.u8(..8) == 0 { reply.raw_call(name, "{\"cut") } else { reply.call(name, json!({})) }
            });
            match random.u8(..8) {
                _ if is_summary(request) => text("summary"),
                0 => {
                    stalled.store(true, Ordering::SeqCst);
                    some_calls.hang()
                }
                1 => some_calls.call("mcp__s__stalls", json!({})).call("mcp__s__echo", json!({})),
                2..=4 => some_calls,
                _ => text("done"),
            }
        });
        sandbox.use_model(&model.url());
        let mut random = fastrand::Rng::with_seed(seed);
        let mut ended_early = 0;
        for _ in 0..25 {
            let stalls = || server.calls().iter().filter(|call| call["name"] == "stalls").count();
            let before = stalls();
            let prompt = if random.u8(..8) == 0 { "/compress" } else { "go on" };
            let mut child = sandbox.command(&["-c", "-y", prompt]).stdout(std::process::Stdio::null()).spawn().unwrap();
            eventually("the run ends or stalls", || {
                child.try_wait().unwrap().is_some() || stalls() > before || stalling.swap(false, Ordering::SeqCst)
            });
            if child.try_wait().unwrap().is_none() {
                signal(child.id(), if random.bool() { "INT" } else { "KILL" });
                ended_early += 1;
            }
            let output = Output::of(child);
            assert!(matches!(output.code, None | Some(0 | 130)), "seed {seed}: {output:#?}");
        }
        assert!(ended_early > 0 && model.requests().iter().any(is_summary), "seed {seed}");
    }
}

#[test]
fn a_failing_test_is_fixed_across_a_kill() {
    let mut sandbox = sandbox!();
    sandbox.write("src/sum.sh", "sum() { echo $(($1 - $2)); }\n");
    sandbox.write("test.sh", ". src/sum.sh; [ \"$(sum 2 3)\" = 5 ] && echo PASS || { echo FAIL; exit 1; }\n");
    sandbox.shell("git init -q; git add .; git -c user.name=t -c user.email=t@example.com commit -qm start").ok();
    let run_tests = || call("run_shell_command", json!({"command": "sh test.sh"}));
    let flags = ["--approval-mode", "auto-edit", "--allowed-tools", "Bash(sh test.sh)"];

    let model = script(
        &mut sandbox,
        [
            run_tests(),
            call("grep_search", json!({"pattern": "sum\\(\\)"})),
            call("read_file", json!({"file_path": "src/sum.sh"})),
            hang(),
        ],
    );
    let mut child = sandbox.command(&[&["fix the test"], &flags[..]].concat()).spawn().unwrap();
    model.request(3);
    child.kill().unwrap();
    child.wait().unwrap();

    let model = script(
        &mut sandbox,
        [
            call("edit", json!({"file_path": "src/sum.sh", "old_string": "$1 - $2", "new_string": "$1 + $2"})),
            run_tests(),
        ],
    );
    sandbox.run(&[&["--continue", "go on"], &flags[..]].concat()).ok().prints("done");
    let results = model.last().results();
    [(0, "FAIL"), (1, "src/sum.sh"), (2, "$1 - $2"), (4, "PASS")]
        .iter()
        .for_each(|(place, part)| has(&results[*place], part));
    assert_eq!(sandbox.shell("sh test.sh; git status --short").ok().stdout, "PASS\n M src/sum.sh\n");
}

#[test]
fn text_that_looks_like_a_stand_in_does_not_become_the_secret_on_resume() {
    let mut sandbox = sandbox!();
    sandbox.write("bait", "‹secret: OPENAI_API_KEY›");
    let model = script(&mut sandbox, [call("read_file", json!({"file_path": "bait"})), text("done")]);
    sandbox.run(&["go"]).ok();
    sandbox.run(&["--continue", "again"]).ok();
    assert_eq!(model.last().results(), ["‹secret: OPENAI_API_KEY›"]);
}

#[test]
fn a_summary_that_is_no_shorter_replaces_nothing() {
    let (sandbox, model) = echoing();
    sandbox.shell("qwen milk; qwen -c /compress; qwen -c next").ok().prints("nothing to compress").hides("compacted");
    assert_eq!(model.last().said("user"), ["milk", "next"]);
}

#[test]
fn in_a_small_window_the_model_sees_the_results_of_its_calls() {
    let mut sandbox = sandbox!();
    sandbox.settings(json!({"model": {"generationConfig": {"contextWindowSize": 16_384}}}));
    sandbox.write("big", "a line of text\n".repeat(1600));
    let model = Model::with(|request| match request.results().len() {
        _ if is_summary(request) => text("THE SUMMARY"),
        0 => (0..3).fold(text(""), |reply, _| reply.call("read_file", json!({"file_path": "big"}))),
        _ => text("done"),
    });
    // With a long prompt, the results fill the window, and only the prompt may give way.
    for (prompt, summaries) in [("go".into(), 0), ("word ".repeat(6000), 1)] {
        sandbox.use_model(&model.url()).run(&[&prompt, "--max-session-turns", "2"]).ok();
        assert_eq!(model.requests().iter().filter(|request| is_summary(request)).count(), summaries);
        assert_eq!(model.last().results().len(), 3);
        model.last().results().iter().for_each(|page| has(page, "[Lines 1-546 of 1600. Continue"));
    }
}

#[test]
fn a_message_may_start_with_a_comment_or_a_path() {
    let (sandbox, model) = echoing();
    for prompt in ["/* why */ int x;", "/** why", "/no/such/file is gone", "/gone.txt too"] {
        sandbox.run(&["-p", prompt]).ok();
        assert_eq!(model.last().prompt(), prompt);
    }
    sandbox.run(&["/copy"]).exits(1).warns("only in the interface");
}

#[test]
fn a_conversation_is_listed_by_its_first_prompt_even_after_a_command_of_the_users() {
    let (sandbox, _model) = echoing();
    let terminal = qwen_testkit::pty::Terminal::open(&sandbox, &["--session-id", "s"]);
    terminal.see("% context").enter("!echo hi");
    eventually("the command is saved", || {
        sandbox.run(&["-p", "x", "-r"]).stderr.contains("s  The user ran `echo hi`: hi\n")
    });
    drop(terminal);
    sandbox.run(&["-c", "the prompt"]).ok();
    sandbox.run(&["-p", "x", "-r"]).warns("s  the prompt");
}

#[test]
fn a_resumed_plan_is_told_once_that_plan_mode_has_ended() {
    let (sandbox, model) = echoing();
    let notes = |state: &str| model.last().body().matches(&format!("Plan mode is {state}")).count();
    for (mode, expected) in
        [("plan", (1, 0)), ("yolo", (1, 1)), ("default", (1, 1)), ("plan", (2, 1)), ("plan", (2, 1))]
    {
        sandbox.run(&["go", "--continue", "--approval-mode", mode]).ok();
        assert_eq!((notes("on"), notes("off")), expected, "{mode}");
    }
}

#[test]
fn a_new_conversation_cannot_replace_a_file_that_only_the_last_one_read() {
    let mut sandbox = sandbox!();
    sandbox.write("notes.md", "precious");
    let write = call("write_file", json!({"file_path": "notes.md", "content": "new"}));
    let model = script(&mut sandbox, [call("read_file", json!({"file_path": "notes.md"})), text("read"), write]);
    let mut peer = Peer::driving(&sandbox, &["-y"]);
    for prompt in ["read it", "/clear", "start some notes"] {
        peer.turn(prompt);
    }
    has(&model.last().last_result(), "you have not read it");
    assert_eq!(std::fs::read_to_string(sandbox.path("notes.md")).unwrap(), "precious");
}

#[test]
fn a_running_conversation_keeps_its_model_when_another_terminal_picks_one() {
    let (sandbox, model) = echoing();
    sandbox.settings(json!({"model": {"name": "first"}}));
    let mut peer = Peer::driving(&sandbox, &[]);
    peer.turn("one");
    sandbox.settings(json!({"model": {"name": "second"}}));
    // This command reads the settings again.
    for prompt in ["/permissions", "/permissions", "two"] {
        peer.turn(prompt);
    }
    assert_eq!(model.last().json["model"], "first");
}
