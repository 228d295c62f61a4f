//! The built-in tools for reading, writing and searching files.

use std::os::unix::fs::{PermissionsExt, symlink};

use qwen_testkit::model::{Model, call, text};
use qwen_testkit::{Sandbox, sandbox};
use serde_json::{Value, json};

pub type Call = (&'static str, Value);

/// Makes the calls one after another, and returns what the model got for each.
pub fn results<const N: usize>(sandbox: &mut Sandbox, calls: [Call; N]) -> [String; N] {
    let model = Model::script(calls.into_iter().map(|(name, arguments)| call(name, arguments)).chain([text("done")]));
    sandbox.use_model(&model.url()).run(&["-y", "-p", "go"]).ok();
    model.last().results().try_into().unwrap()
}

#[track_caller]
pub fn says(result: &str, words: &str) {
    assert!(result.contains(words), "no {words:?} in {result:?}");
}

pub fn shell(command: &str) -> Call {
    ("run_shell_command", json!({"command": command}))
}

fn read(path: &str) -> Call {
    ("read_file", json!({"file_path": path}))
}

fn write(path: &str, content: &str) -> Call {
    ("write_file", json!({"file_path": path, "content": content}))
}

fn edit(path: &str, old: &str, new: &str) -> Call {
    ("edit", json!({"file_path": path, "old_string": old, "new_string": new}))
}

fn grep(pattern: &str) -> Call {
    ("grep_search", json!({"pattern": pattern}))
}

fn glob(pattern: &str) -> Call {
    ("glob", json!({"pattern": pattern}))
}

#[test]
fn the_nine_tools_are_declared_in_little_space() {
    let model = Model::script([text("ok")]);
    sandbox!().use_model(&model.url()).run(&["-y", "-p", "go"]).ok();
    let request = model.last();
    let names = "read_file write_file edit glob grep_search list_directory run_shell_command web_fetch todo_write";
    let size = |name| {
        let place = request.tool_names().iter().position(|declared| *declared == name).expect(name);
        request.json["tools"][place].to_string().len()
    };
    let total: usize = names.split(' ').map(size).sum();
    assert!(total <= 5500, "{total} bytes");
}

#[test]
fn reading_gives_ranges_and_pages() {
    let mut sandbox = sandbox!();
    sandbox.write("long.txt", (1..=9000).map(|n| format!("line {n}\n")).collect::<String>());
    let range = |offset| ("read_file", json!({"file_path": "long.txt", "offset": offset, "limit": 2}));
    let [middle, end, beyond, first] = results(&mut sandbox, [range(4), range(8999), range(9000), read("long.txt")]);
    assert_eq!(middle, "[Lines 5-6 of 9000. Continue with offset=6.]\nline 5\nline 6\n");
    assert_eq!(end, "[Lines 9000-9000 of 9000.]\nline 9000\n");
    says(&beyond, "it has 9000 lines");
    let last = first.lines().last().unwrap().strip_prefix("line ").unwrap();
    says(&first, &format!("Continue with offset={last}."));
}

#[test]
fn one_huge_line_can_be_searched_and_paged() {
    let mut sandbox = sandbox!();
    let filler = "字".repeat(1_000_000);
    sandbox.write("big.json", format!("{filler}needle-1{filler}needle-2"));
    let at = ("read_file", json!({"file_path": "big.json", "byte_offset": 3_000_000}));
    let [found, start, there] = results(&mut sandbox, [grep("(?-i)needle"), read("big.json"), at]);
    assert!(found.starts_with("big.json:1:[byte_offset=2999868] 字") && found.len() < 1000, "{found}");
    says(&found, "needle-2");
    says(&start, "Continue with byte_offset=24999.");
    says(&there, "]\nneedle-1字");
}

#[test]
fn what_is_not_plain_text_is_decoded_or_explained() {
    let mut sandbox = sandbox!();
    sandbox.write("wide.txt", b"\xff\xfeh\0i\0\r\0\n\0");
    sandbox.write("latin.txt", b"caf\xe9");
    sandbox.write("a.out", b"\x7fELF\0\0");
    sandbox.shell("mkfifo pipe").ok();
    let [wide, latin, binary, pipe, folder, missing] =
        results(&mut sandbox, ["wide.txt", "latin.txt", "a.out", "pipe", ".", "gone"].map(read));
    assert_eq!(wide, "hi\n");
    says(&latin, "not UTF-8");
    says(&binary, "is binary");
    says(&pipe, "not a regular file");
    says(&folder, "list_directory");
    says(&missing, "no file at gone");
}

#[test]
fn writes_keep_the_mark_the_line_ends_the_mode_and_the_link() {
    let mut sandbox = sandbox!();
    let script = sandbox.write("run.sh", "\u{feff}one\r\ntwo\r\nthree\nfour\r\n");
    std::fs::set_permissions(&script, PermissionsExt::from_mode(0o750)).unwrap();
    symlink("run.sh", sandbox.path("link")).unwrap();
    results(&mut sandbox, [edit("link", "one\ntwo", "1\n2\n2.5")]);
    assert_eq!(sandbox.read("run.sh"), "\u{feff}1\r\n2\r\n2.5\r\nthree\nfour\r\n");
    results(
        &mut sandbox,
        [read("run.sh"), write("link", "a\nb\n"), edit("run.sh", "b", "c"), write("new/deep.txt", "x\n")],
    );
    assert_eq!([sandbox.read("run.sh"), sandbox.read("new/deep.txt")], ["\u{feff}a\r\nc\r\n", "x\n"]);
    assert_eq!(script.metadata().unwrap().permissions().mode() & 0o777, 0o750);
    assert!(sandbox.path("link").is_symlink());
}

#[test]
fn an_edit_must_match_exactly_once_unless_told_otherwise() {
    let mut sandbox = sandbox!();
    sandbox.write("f", "\tx = 1\n\tx = 1\naaa\n");
    let all = ("edit", json!({"file_path": "f", "old_string": "1", "new_string": "2", "replace_all": true}));
    let [twice, overlapping, spacing, empty, done] = results(
        &mut sandbox,
        [edit("f", "x = 1", "y"), edit("f", "aa", "b"), edit("f", "  aaa", "b"), edit("f", "", "b"), all],
    );
    says(&twice, "matches 2 times");
    says(&overlapping, "matches 2 times");
    says(&spacing, "at line 3");
    says(&empty, "is empty");
    says(&done, "2 places");
    assert_eq!(sandbox.read("f"), "\tx = 2\n\tx = 2\naaa\n");
}

#[test]
fn a_file_that_is_unread_or_has_changed_is_not_overwritten() {
    let mut sandbox = sandbox!();
    sandbox.write("f", "old\n");
    let calls = [
        edit("f", "old", "new"),
        write("f", "x"),
        read("f"),
        shell("echo user >> f"),
        write("f", "x"),
        edit("f", "new", "x"),
    ];
    let [_, unread, _, _, stale_write, stale_edit] = results(&mut sandbox, calls);
    says(&unread, "you have not read it");
    says(&stale_write, "has changed");
    says(&stale_edit, "has changed");
    assert_eq!(sandbox.read("f"), "new\nuser\n");
}

#[test]
fn a_file_that_is_read_only_or_not_utf8_is_left_alone() {
    let mut sandbox = sandbox!();
    let latin = sandbox.write("latin", b"caf\xe9 old");
    std::fs::set_permissions(sandbox.write("locked", "old"), PermissionsExt::from_mode(0o444)).unwrap();
    let [_, edited, written, locked] = results(
        &mut sandbox,
        [read("latin"), edit("latin", "old", "x"), write("latin", "x"), edit("locked", "old", "x")],
    );
    says(&edited, "not UTF-8");
    says(&written, "not UTF-8");
    says(&locked, "read-only");
    assert_eq!((std::fs::read(latin).unwrap(), sandbox.read("locked")), (b"caf\xe9 old".into(), "old".into()));
}

#[test]
fn searches_skip_ignored_files_and_links_that_lead_out() {
    let mut sandbox = sandbox!();
    for name in ["src/b.rs", "src/a.rs", ".ci/c.rs", "top.md", "target/d.rs", "private/e.rs", ".git/f.rs", "~/out/g.rs"]
    {
        sandbox.write(name, "one\r\nNeedle\r\n");
    }
    sandbox.write(".gitignore", "target/");
    sandbox.write(".qwenignore", "private/");
    symlink(sandbox.path("~/out"), sandbox.path("out")).unwrap();
    symlink(sandbox.path("~/out/g.rs"), sandbox.path("src/link.txt")).unwrap();
    let absolute = format!("{}/src/*.rs", sandbox.project.display());
    let [found, filtered, files, top, by_absolute, listed, refused] = results(
        &mut sandbox,
        [
            grep("^needle$"),
            ("grep_search", json!({"pattern": "needle", "glob": "*.{md,txt}"})),
            glob("**/*.rs"),
            glob("*.md"),
            glob(&absolute),
            ("list_directory", json!({"path": ".", "ignore": [".*"]})),
            read("private/e.rs"),
        ],
    );
    assert_eq!(found, ".ci/c.rs:2:Needle\nsrc/a.rs:2:Needle\nsrc/b.rs:2:Needle\ntop.md:2:Needle");
    assert_eq!(filtered, "top.md:2:Needle");
    assert_eq!(files, ".ci/c.rs\nsrc/a.rs\nsrc/b.rs");
    assert_eq!([top, by_absolute, listed], ["top.md", "src/a.rs\nsrc/b.rs", "out/\nsrc/\ntop.md"]);
    says(&refused, "excluded by .qwenignore");
}

#[test]
fn searches_skip_files_that_a_rule_denies() {
    let mut sandbox = sandbox!();
    sandbox.settings(json!({"permissions": {"deny": ["Read(./secret.txt)"]}}));
    sandbox.write("secret.txt", "needle");
    sandbox.write("open.txt", "needle");
    assert_eq!(results(&mut sandbox, [grep("needle"), glob("*.txt")]), ["open.txt:1:needle", "open.txt"]);
}

#[test]
fn a_search_with_many_matches_gives_the_first_by_path() {
    let mut sandbox = sandbox!();
    for n in 0..300 {
        sandbox.write(&format!("{}/{n:03}", n % 10), "hit\nhit\n");
    }
    let [first, bad, lost] = results(
        &mut sandbox,
        [
            ("grep_search", json!({"pattern": "hit", "limit": 3})),
            grep("hit("),
            ("glob", json!({"pattern": "*", "path": "gone"})),
        ],
    );
    assert_eq!(
        first,
        "0/000:1:hit\n0/000:2:hit\n0/010:1:hit\n[These are the first 3; there are more. Narrow the search.]"
    );
    says(&bad, "not valid");
    says(&lost, "Cannot read gone");
}

#[test]
fn a_plan_is_counted() {
    let todos =
        json!({"todos": [{"id": "1", "content": "a", "status": "completed"}, {"content": "b", "status": "pending"}]});
    assert_eq!(results(&mut sandbox!(), [("todo_write", todos)]), ["Plan updated: 1 of 2 steps done."]);
}

#[test]
fn the_glob_of_a_search_may_be_absolute_or_a_list() {
    let mut sandbox = qwen_testkit::sandbox!();
    sandbox.shell("echo hit | tee a.ts b.js c.rs").ok();
    let grep = |glob: &str| qwen_testkit::model::call("grep_search", json!({"pattern": "hit", "glob": glob}));
    let absolute = sandbox.path("*.rs").display().to_string();
    let model = crate::scene::script(&mut sandbox, [grep("*.ts, *.js"), grep(&absolute)]);
    sandbox.run(&["go"]).ok();
    assert_eq!(model.last().results(), ["a.ts:1:hit\nb.js:1:hit", "c.rs:1:hit"]);
}

#[test]
fn a_file_is_replaced_only_once_all_its_pages_have_been_read() {
    let mut sandbox = sandbox!();
    sandbox.write("f", "1\n2\n3\n");
    let line = |offset| ("read_file", json!({"file_path": "f", "offset": offset, "limit": 1}));
    let replace = || write("f", "x");
    let [_, _, _, edited, _, _, gap, _, whole] = results(
        &mut sandbox,
        [line(0), edit("f", "1", "one"), line(9), replace(), line(2), line(0), replace(), line(1), replace()],
    );
    says(&edited, "only part of f");
    says(&gap, "only part of f");
    assert_eq!(whole, "Wrote f.");
}

#[test]
fn what_is_named_outright_is_searched() {
    let mut sandbox = sandbox!();
    sandbox.shell("mkdir dist src; touch dist/a.js 'src/[id].tsx'; ln -s src lnk; echo dist/ > .gitignore").ok();
    sandbox.write("app.log", "ok\n\0\0\n\0ERROR x");
    let log = ("grep_search", json!({"pattern": "error", "path": "app.log"}));
    assert_eq!(
        results(&mut sandbox, [glob("dist/*.js"), glob("lnk/*.tsx"), glob("src/[id].tsx"), glob("gone/*.js"), log]),
        [
            "dist/a.js",
            "src/[id].tsx",
            "src/[id].tsx",
            "No files match, apart from any ignored ones.",
            "app.log:3:␀ERROR x"
        ]
    );
}
