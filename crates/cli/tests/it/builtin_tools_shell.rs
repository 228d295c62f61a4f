//! The built-in tools that reach outside: the shell and the web.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use qwen_testkit::model::{Model, call, text};
use qwen_testkit::{Output, Sandbox, eventually, http, is_running, sandbox};
use serde_json::json;

use crate::builtin_tools::{results, says, shell};

const WITH_A_CHILD: &str = "sleep 300 & echo $! > pid.new; mv pid.new pid; wait";

fn child_ends(sandbox: &Sandbox) {
    let pid = sandbox.read("pid").trim().parse().unwrap();
    eventually("the command's child ends", || !is_running(pid));
}

#[test]
fn a_command_gives_both_streams_and_its_exit_code() {
    let mut sandbox = sandbox!();
    sandbox.write("sub/here", "");
    let [failed, silent, elsewhere, killed] = results(
        &mut sandbox,
        [
            shell(r"printf '\033[31mred\033[0m\n'; echo 错 >&2; echo after; exit 3"),
            shell("cat"),
            ("run_shell_command", json!({"command": "ls", "directory": "sub"})),
            shell("kill -9 $$"),
        ],
    );
    assert_eq!(failed, "red\n错\nafter\n[Exit code 3]");
    assert_eq!([silent, elsewhere], ["[Exit code 0]", "here\n"]);
    says(&killed, "SIGKILL");
}

#[test]
fn a_command_does_not_get_the_models_key() {
    let [environment] = results(sandbox!().set("COLOUR", "teal"), [shell("env")]);
    says(&environment, "COLOUR=teal");
    assert!(!environment.contains("OPENAI_API_KEY"));
}

#[test]
fn a_timeout_ends_even_a_command_that_never_stops_printing() {
    let mut sandbox = sandbox!();
    let endless = json!({"command": "while :; do echo more; sleep 0.01; done", "timeout": 300});
    let [result] = results(&mut sandbox, [("run_shell_command", endless)]);
    says(&result, "timeout of 300ms");
}

#[test]
fn what_a_command_leaves_running_neither_blocks_nor_stays() {
    let mut sandbox = sandbox!();
    for start in ["sleep 300", "nohup sleep 300 > log 2>&1"] {
        let [result] = results(&mut sandbox, [shell(&format!("{start} & echo $! > pid; echo started"))]);
        says(&result, "started");
        says(&result, "is_background");
        child_ends(&sandbox);
    }
}

#[test]
fn a_job_lasts_as_long_as_what_it_started() {
    let job = "(until [ -e go ]; do sleep 0.02; done; touch answered) > log 2>&1 & echo $$ > pid";
    let ask = "until [ -s pid ] && ! kill -0 $(cat pid); do sleep 0.02; done 2> /dev/null; touch go
        until [ -e answered ]; do sleep 0.02; done; echo alive";
    let job = ("run_shell_command", json!({"command": job, "is_background": true}));
    assert_eq!(results(&mut sandbox!(), [job, shell(ask)])[1], "alive\n");
}

#[test]
fn an_interrupt_ends_the_whole_process_group() {
    let model = Model::script([call("run_shell_command", json!({"command": WITH_A_CHILD}))]);
    let mut sandbox = sandbox!();
    let qwen = sandbox.use_model(&model.url()).command(&["-y", "-p", "go"]).spawn().unwrap();
    eventually("the command starts", || sandbox.path("pid").exists());
    sandbox.shell(&format!("kill -INT {}", qwen.id())).ok();
    Output::of(qwen).exits(130);
    child_ends(&sandbox);
}

#[test]
fn a_background_job_logs_to_a_file_and_ends_with_the_run() {
    let model = Model::with(|request| match &request.results()[..] {
        [] => call(
            "run_shell_command",
            json!({"command": format!("echo serving; {WITH_A_CHILD}"), "is_background": true}),
        ),
        [started] => {
            let log = started.rsplit(' ').next().unwrap();
            let wait = format!("until [ -s {log} -a -f pid ]; do sleep 0.05; done; kill -0 $(cat pid) && cat {log}");
            call("run_shell_command", json!({"command": wait}))
        }
        _ => text("done"),
    });
    let mut sandbox = sandbox!();
    sandbox.use_model(&model.url()).run(&["-y", "-p", "go"]).ok();
    assert_eq!(model.last().last_result(), "serving\n");
    child_ends(&sandbox);
}

#[test]
fn a_page_comes_as_text_and_a_redirect_to_another_site_is_only_reported() {
    let visited = Arc::new(AtomicBool::new(false));
    let witness = visited.clone();
    let other = http::serve(move |_, response| {
        witness.store(true, Ordering::SeqCst);
        response.send(200, &[], "");
    });
    let target = other.clone();
    let site = http::serve(move |request, response| match request.path() {
        "/moved" => response.send(301, &[("location", "/page")], ""),
        "/away" => response.send(302, &[("location", &target)], ""),
        "/loop" => response.send(302, &[("location", "/loop")], ""),
        "/page" => response.send(
            200,
            &[("content-type", "text/html; charset=GBK")],
            b"<script>x()</script><h1>\xc4\xe3\xba\xc3</h1>",
        ),
        "/table" => response.send(
            200,
            &[("content-type", "text/html")],
            b"<meta charset='gbk'><table><tr><th>\xc4\xe3</th><th>n</th><tr><td>b<td><tr><td>c<td>3</table>",
        ),
        _ => response.send(404, &[], "no such page"),
    });
    let fetch = |url: String| ("web_fetch", json!({"url": url, "prompt": "what is it?"}));
    let urls = ["moved", "table", "away", "loop", "gone"].map(|path| format!("{site}/{path}"));
    let [page, table, away, circle, gone] = results(&mut sandbox!(), urls.map(fetch));
    assert_eq!(page, "# 你好\n");
    assert_eq!(table, "你│n\nb│\nc│3\n");
    says(&away, &format!("redirects to another site: {other}"));
    assert!(!visited.load(Ordering::SeqCst));
    says(&circle, "more than 10 times");
    says(&gone, "404");
    says(&results(&mut sandbox!(), [fetch("file:///notes.txt".into())])[0], "http://");
}

#[test]
fn a_page_that_comes_packed_unasked_is_unpacked() {
    let mut sandbox = sandbox!();
    sandbox.shell("printf packed | gzip > body").ok();
    let packed = std::fs::read(sandbox.path("body")).unwrap();
    let site = http::serve(move |_, response| response.send(200, &[("content-encoding", "gzip")], &packed));
    assert_eq!(results(&mut sandbox, [("web_fetch", json!({"url": site}))]), ["packed"]);
}
