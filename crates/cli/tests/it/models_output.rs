//! What models really send: unreliable deltas, calls and thinking in the text, and broken arguments.

use qwen_testkit::model::{Model, Reply, error, events, reasoning, status, text};
use serde_json::{Value, json};

use crate::models::{APIS, ask, read, set_up};

const XML_CALL: &str =
    "<function=read_file>\n<parameter=file_path>\na.txt\n</parameter>\n<parameter=limit>\n5\n</parameter>\n</function>";

/// Index, id, name and arguments.
type Fragment<'a> = (Option<u8>, &'a str, &'a str, &'a str);

fn deltas(deltas: impl IntoIterator<Item = Value>) -> Reply {
    let chunks = deltas.into_iter().map(|delta| json!({"choices": [{"delta": delta}]}));
    events(chunks.chain([json!({"choices": [{"delta": {}, "finish_reason": "stop"}]})]))
}

fn letter_by_letter(content: &str) -> Reply {
    content.chars().fold(Reply::default(), Reply::text)
}

#[test]
fn call_fragments_are_joined_whatever_their_ids_and_indexes() {
    let (name, open, a, b) = ("read_file", r#"{"file_path":"#, r#""a.txt"}"#, r#""b.txt"}"#);
    let (whole_a, whole_b) = (&*format!("{open}{a}"), &*format!("{open}{b}"));
    let streams: [&[Fragment]; 7] = [
        &[(Some(0), "x", name, open), (Some(0), "", "", a), (Some(1), "y", name, open), (Some(1), "", "", b)],
        &[(Some(0), "", name, whole_a), (Some(0), "", name, whole_b)],
        &[(Some(0), "x", name, open), (Some(1), "y", name, open), (Some(0), "", "", a), (Some(1), "", "", b)],
        &[(None, "x", name, open), (None, "y", name, open), (None, "x", "", a), (None, "y", "", b)],
        &[(Some(0), "x", name, whole_a), (Some(1), "x", name, whole_b)],
        &[(Some(0), "x", name, open), (Some(0), "x", name, a), (Some(0), "y", name, whole_b), (Some(0), "y", name, "")],
        &[(Some(0), "x", name, open), (Some(0), "z", "", a), (Some(1), "y", "", open), (Some(1), "", name, b)],
    ];
    for stream in streams {
        let fragment = |&(index, id, name, arguments): &Fragment| json!({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]});
        let model = Model::script([deltas(stream.iter().map(fragment)), text("done")]);
        ask("openai", &model).ok();
        assert_eq!(model.last().results(), ["alpha", "beta"], "{stream:?}");
    }
}

#[test]
fn a_gateway_that_does_not_stream_still_works() {
    let whole = json!({"choices": [{"message": {"content": "whole"}, "finish_reason": "stop"}]});
    ask("openai", &Model::script([status(200, whole.to_string()).header("content-type", "application/json")]))
        .ok()
        .prints("whole");
}

#[test]
fn calls_that_leak_into_text_or_reasoning_run_and_are_stored_as_calls() {
    for reply in [
        letter_by_letter(&format!("Let me look.\n<tool_call>\n{XML_CALL}\n</tool_call>")),
        letter_by_letter(&format!("{XML_CALL}\n</tool_call>")),
        text(r#"<tool_call>{"name": "read_file", "arguments": {"file_path": "a.txt"}}</tool_call>"#),
        text(format!("我来读取文件：<tool_call>\n{XML_CALL}\n</tool_call>")),
        text(r#"<invoke name="read_file"><parameter name="file_path">a.txt</parameter></invoke>"#),
        reasoning(format!("I need the file.\n<tool_call>\n{XML_CALL}\n</tool_call>")),
        text(format!("<think>I need the file.\n<tool_call>\n{XML_CALL}\n</tool_call></think>")),
    ] {
        let model = Model::script([reply, text("done")]);
        ask("openai", &model).ok().hides("<");
        assert_eq!(model.last().results(), ["alpha"]);
        assert!(!model.last().messages()[2].to_string().contains('<'));
    }
}

#[test]
fn a_leaked_call_needs_approval_like_any_other() {
    let model = Model::script([text(XML_CALL.replace("a.txt", "~/outside.txt")), text("done")]);
    let sandbox = set_up("openai", &model, json!({}));
    sandbox.write("~/outside.txt", "gamma");
    sandbox.run(&["-p", "go"]).ok().warns("--allowed-tools");
    assert!(!model.last().last_result().contains("gamma"));
}

#[test]
fn markup_that_is_quoted_discussed_or_repeated_does_not_run() {
    for (prompt, answer) in [
        ("go", format!("Like this:\n```xml\n{XML_CALL}\n```")),
        ("go", format!("{XML_CALL}\nis how a call looks.")),
        ("go", XML_CALL.replace("read_file", "unknown_tool")),
        (&*format!("Repeat: {XML_CALL}"), XML_CALL.to_owned()),
    ] {
        let model = Model::script([letter_by_letter(&answer)]);
        assert_eq!(set_up("openai", &model, json!({})).run(&["-y", "-p", prompt]).ok().stdout.trim_end(), answer);
    }
}

#[test]
fn reasoning_goes_back_in_the_field_that_it_came_in() {
    let call = json!({"tool_calls": [{"function": {"name": "read_file", "arguments": {"file_path": "a.txt"}}}]});
    for (delta, field) in [
        (json!({"reasoning_content": "ponder"}), "reasoning_content"),
        (json!({"reasoning": "ponder"}), "reasoning"),
        (json!({"content": "<think>ponder</think>"}), "reasoning_content"),
    ] {
        let model = Model::script([deltas([delta, call.clone()]), text("done")]);
        assert_eq!(ask("openai", &model).ok().stdout, "done\n");
        assert_eq!(model.last().messages()[2][field], "ponder");
    }
}

#[test]
fn thinking_with_no_opener_is_split_off_and_expected_from_then_on() {
    let first = text("ponder\n</think>\n").call("read_file", json!({"file_path": "a.txt"}));
    let model = Model::script([first, letter_by_letter("muse</think>\n\ndone")]);
    ask("openai", &model).ok().prints("done").hides("muse").hides("think>");
    assert_eq!(model.last().messages()[2]["reasoning_content"], "ponder\n");
}

#[test]
fn reasoning_is_sent_or_withheld_as_the_server_demands() {
    let thought = || reasoning("ponder").call("read_file", json!({"file_path": "a.txt"}));
    let model = Model::script([thought(), error(400, "property 'reasoning_content' is unsupported"), text("ok")]);
    ask("openai", &model).ok();
    assert!(!model.last().body().contains("ponder"));

    let model = Model::script([read("a.txt"), error(400, "Missing `reasoning_content` field at index 2"), text("ok")]);
    ask("openai", &model).ok();
    assert_eq!(model.last().messages()[2]["reasoning_content"], "");
}

#[test]
fn a_turn_never_ends_showing_nothing() {
    ask("openai", &Model::script([reasoning("It is 42.")])).ok().prints("It is 42.");
    ask("openai", &Model::script([text("")])).warns("empty answer");
    ask("openai", &Model::script([reasoning("First,").truncated(), text("")])).warns("output limit");
}

#[test]
fn geminis_thought_signature_goes_back_with_its_call() {
    let signature = json!({"google": {"thought_signature": "c2ln"}});
    let function = json!({"name": "read_file", "arguments": r#"{"file_path":"a.txt"}"#});
    let model = Model::script([
        deltas([json!({"tool_calls": [{"function": function, "extra_content": signature}]})]),
        text("ok"),
    ]);
    ask("openai", &model).ok();
    assert_eq!(model.last().messages()[2]["tool_calls"][0]["extra_content"], signature);
}

#[test]
fn a_call_that_was_cut_off_never_runs() {
    let write = |arguments| Reply::default().raw_call("write_file", arguments);
    for api in APIS {
        for reply in [
            write(r#"{"file_path": "c.txt", "content": "fn main() {}"#),
            write(r#"{"file_path": "c.txt", "content": "half"}"#).truncated(),
            text("<tool_call>\n<function=write_file>\n<parameter=file_path>c.txt</parameter><parameter=content>ha")
                .truncated(),
        ] {
            let model = Model::script([reply, text("done")]);
            let sandbox = set_up(api, &model, json!({}));
            sandbox.run(&["-y", "-p", "go"]).ok();
            assert!(model.last().last_result().contains("Split the work"));
            assert!(!sandbox.path("c.txt").exists());
        }
    }
}

#[test]
fn complete_but_sloppy_arguments_are_repaired_and_stored_as_json() {
    for arguments in ["{'file_path': 'a.txt'}", r#"{file_path: "a.txt",}"#, r#""{\"file_path\": \"a.txt\"}""#] {
        let model = Model::script([Reply::default().raw_call("read_file", arguments), text("done")]);
        ask("openai", &model).ok();
        assert_eq!(model.last().results(), ["alpha"]);
        assert_eq!(model.last().messages()[2]["tool_calls"][0]["function"]["arguments"], r#"{"file_path":"a.txt"}"#);
    }
}

#[test]
fn a_name_that_providers_refuse_is_replayed_under_an_alias() {
    let model = Model::script([Reply::default().raw_call("mcp__p__a.b/c d", "{}"), text("done")]);
    ask("openai", &model).ok();
    assert_eq!(model.last().messages()[2]["tool_calls"][0]["function"]["name"], "mcp__p__a_b_c_d_09219ja");
}

#[test]
fn a_reply_is_the_same_wherever_its_stream_is_cut() {
    let pieces = ["a", " ", "\n", "字", "😀", "\"", "\\", "{", "}", "<", "`", "<b>", "<tool", "</thin", "data: x"];
    let mut random = fastrand::Rng::with_seed(6);
    let mut words =
        || (0..random.usize(..12)).fold("w".to_owned(), |all, _| all + pieces[random.usize(..pieces.len())]) + "w";
    let mut random = fastrand::Rng::with_seed(7);
    let cut = |whole: &str, random: &mut fastrand::Rng| -> Vec<String> {
        let letters: Vec<_> = whole.chars().collect();
        letters.chunk_by(|_, _| random.u8(..3) > 0).map(String::from_iter).collect()
    };
    let (mut replies, mut expected) = (Vec::new(), Vec::new());
    for _ in 0..60 {
        let (thought, said) = (words(), words());
        let arguments: Vec<_> = (0..random.usize(1..4)).map(|_| json!({"a": {"b": words()}, "c": words()})).collect();
        let mut stream: Vec<_> = match random.bool() {
            true => cut(&format!("<think>{thought}</think>\n{said}"), &mut random)
                .iter()
                .map(|part| json!({"content": part}))
                .collect(),
            false => [("reasoning_content", &thought), ("content", &said)]
                .iter()
                .flat_map(|&(field, whole)| cut(whole, &mut random).into_iter().map(move |part| json!({field: part})))
                .collect(),
        };
        // Servers differ in whether a fragment has its call's index, id and name.
        let (indexed, identified, repeats_name) = (random.bool(), random.bool(), random.bool());
        for (place, arguments) in arguments.iter().enumerate() {
            for (step, part) in cut(&arguments.to_string(), &mut random).into_iter().enumerate() {
                let id = if identified && step == 0 { format!("id{place}") } else { String::new() };
                let function = json!({"name": if step == 0 || repeats_name { "t" } else { "" }, "arguments": part});
                stream.push(
                    json!({"tool_calls": [{"index": if indexed { place } else { 0 }, "id": id, "function": function}]}),
                );
            }
        }
        replies.push(deltas(stream));
        expected.push((thought, said, arguments));
    }
    let model = Model::script(replies.into_iter().chain([text("done")]));
    ask("openai", &model).ok();
    let request = model.last();
    let assembled = request.messages().iter().filter(|message| message["role"] == "assistant").map(|message| {
        let word = |value: &Value| value.as_str().unwrap().to_owned();
        let calls = message["tool_calls"].as_array().unwrap().iter();
        let arguments: Vec<Value> = calls.map(|call| word(&call["function"]["arguments"]).parse().unwrap()).collect();
        (word(&message["reasoning_content"]), word(&message["content"]), arguments)
    });
    assert_eq!(assembled.collect::<Vec<_>>(), expected);
}

#[test]
fn an_emoji_that_is_split_between_events_is_joined_and_half_of_one_is_replaced() {
    let event = |content| format!("data: {{\"choices\":[{{\"delta\":{{\"content\":\"{content}\"}}}}]}}\n\n");
    let reply =
        [r"a\ud83d", r"\ude00b\ud83d", r"\ude01 \ud83d \ude00"].map(event).into_iter().fold(text(""), Reply::raw);
    assert_eq!(ask("openai", &Model::script([reply])).ok().stdout, "a😀b😁 \u{fffd} \u{fffd}\n");

    let model = Model::script([text("").raw_call("read_file", r#"{"file_path": "a\ud83d"}"#), text("done")]);
    ask("openai", &model).ok();
    crate::scene::has(&model.last().last_result(), "no file at a\u{fffd}");
}
