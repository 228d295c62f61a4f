//! `run_code`.

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{Reply, call, text};
use qwen_testkit::{Output, eventually};
use serde_json::{Value, json};

use crate::many_tools::filler;
use crate::scene::{has, scene, signal};

fn code(code: &str) -> Reply {
    call("run_code", json!({"code": code}))
}

#[test]
fn a_program_filters_one_tools_result_into_another_without_the_model_seeing_it() {
    let rows: Vec<_> =
        (0..20_000).map(|id| json!({"id": id, "late": id % 5000 == 0, "note": "n".repeat(70)})).collect();
    let mock = filler(200)
        .tool("orders", json!({"text": json!(rows).to_string()}))
        .tool("flag", json!({"result": {"content": [], "structuredContent": {"ok": true}}}));
    let program = "const late = (await tools.mcp__demo__orders()).filter(row => row.late).map(row => row.id);
        console.log('late:', late); return (await Promise.all(late.map(id => tools['mcp__demo__flag']({id})))).every(reply => reply.ok)";
    let (sandbox, server, model) = scene(mock, [code(program)]);
    let messages = sandbox.run(&["go", "--allowed-tools", "mcp__demo", "-o", "json"]).ok().json();
    assert!(model.request(0).tool_names().contains(&"run_code"));
    assert_eq!(
        model.last().last_result(),
        "late: [0,5000,10000,15000]\ntrue\n[Calls: mcp__demo__orders ×1, mcp__demo__flag ×4]"
    );
    assert_eq!(server.calls().len(), 5);
    let inner = |message: &&Value| message["type"] == "assistant" && !message["parent_tool_use_id"].is_null();
    assert_eq!(messages.as_array().unwrap().iter().filter(inner).count(), 5);
}

#[test]
fn a_64_bit_id_passes_through_a_program_unchanged() {
    let row =
        json!({"id": 1_234_567_890_123_456_789_u64, "share": 0.123_456_789_012_345_67, "code": "1234567890123456789"});
    let program = "const row = await tools.mcp__demo__row(); await tools.mcp__demo__echo(row); return row";
    let (sandbox, server, model) =
        scene(Mock::new().echo().tool("row", json!({"text": row.to_string()})), [code(program)]);
    sandbox.run(&["go", "-y"]).ok();
    assert_eq!(server.calls()[1]["arguments"], row);
    has(&model.last().last_result(), &row.to_string());
}

#[test]
fn a_program_that_goes_wrong_ends_cleanly() {
    let cases = [
        (
            "for (const n of [1, 2]) (async () => { for (;;) try { await 0; for (;;); } catch {} })(); await new Promise(() => {})",
            "stopped after 10 s",
        ),
        ("const all = []; for (;;) all.push(new Uint8Array(1 << 24))", "out of memory"),
        ("const f = () => f() + 1; f()", "stack"),
        ("await new Promise(() => {})", "nothing will settle"),
        ("return (", "SyntaxError"),
        ("async function main() {\n  await 0; null.x }\nmain()", "of null (line 2)"),
        ("const late = Promise.reject(1); await 0; return late.catch(() => 'caught')", "caught"),
        ("await tools.mcp__demo__echo({id: 1234567890123456789})", "may have been rounded"),
        ("await tools.mcp__demo__echo({})", "This call was denied"),
        ("await tools.run_shell_command({command: 'true'})", "not an MCP tool"),
        (
            "for (;;) await tools.nope().catch(error => { if (/at most/.test(error)) throw error })",
            "at most 1000 calls",
        ),
        (
            "return [typeof require, typeof fetch, typeof process, typeof std, typeof os, await import('os').catch(() => 'undefined')].join('')",
            &"undefined".repeat(6),
        ),
    ];
    let (sandbox, server, model) = scene(
        Mock::new().echo(),
        [cases.iter().fold(text(""), |reply, (program, _)| reply.call("run_code", json!({"code": program})))],
    );
    sandbox.run(&["go"]).ok().prints("done").warns("--allowed-tools mcp__demo__echo");
    cases.iter().zip(model.last().results()).for_each(|((_, expected), result)| has(&result, expected));
    assert!(server.calls().is_empty());
}

#[test]
fn an_interrupt_cancels_a_programs_call() {
    let (sandbox, server, _) =
        scene(Mock::new().tool("slow", json!({"silence": true})), [code("await tools.mcp__demo__slow()")]);
    let child = sandbox.command(&["go", "-y"]).spawn().unwrap();
    eventually("the call is under way", || !server.calls().is_empty());
    signal(child.id(), "INT");
    Output::of(child).exits(130);
    eventually("the server hears of it", || !server.received("notifications/cancelled").is_empty());
}

#[test]
fn calls_that_wait_cannot_fill_the_memory() {
    let program = "const name = 'x'.repeat(65 << 20); await tools[name]()";
    let (sandbox, _server, model) = scene(filler(200), [code(program)]);
    sandbox.run(&["go"]).ok();
    has(&model.last().last_result(), "64 MiB of arguments in all");
}

#[test]
fn a_program_gets_values_in_the_shape_that_the_model_sees() {
    let wrapped = |text: &str, value: Value| json!({"result": {"content": [{"type": "text", "text": text}], "structuredContent": {"result": value}}});
    let mock = Mock::new()
        .tool("list", wrapped("[1]", json!([1])))
        .tool("word", wrapped("12", json!("12")))
        .tool("flag", wrapped("false", json!(false)));
    let program = "return Promise.all(['list', 'word', 'flag'].map(name => tools['mcp__demo__' + name]()))";
    let (sandbox, _server, model) = scene(mock, [code(program)]);
    sandbox.run(&["go", "-y"]).ok();
    has(&model.last().last_result(), r#"[[1],"12",false]"#);
}
