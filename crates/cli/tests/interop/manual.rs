//! The manual's samples, as they stand on its pages. A fence that says `skip` needs an account or another program.

use std::path::PathBuf;

use qwen_testkit::model::{Model, text};
use serde_json::Value;

use crate::programs::{installed, repository, sandbox};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = std::fs::read_dir(repository("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .chain([repository("README.md")]);
    pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

fn samples<'a>(page: &'a str, languages: &[&str]) -> Vec<&'a str> {
    let fenced = page.split("\n```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    fenced.filter(|(language, _)| languages.contains(language)).map(|(_, code)| code).collect()
}

#[test]
fn each_pages_commands_work_in_order() {
    let model = Model::with(|_| text("done"));
    let mut ran = 0;
    for (path, page) in pages() {
        let mut sandbox = sandbox();
        // `npx` finds the pinned packages here, and so needs no network.
        std::os::unix::fs::symlink(installed("node_modules"), sandbox.path("node_modules")).unwrap();
        sandbox.use_model(&model.url()).set("npm_config_offline", true).set("npm_config_update_notifier", false);
        for sample in samples(&page, &["sh"]) {
            let output = sandbox.shell(sample);
            assert!(
                output.code == Some(0) && !output.stderr.contains("warning"),
                "{}:\n{sample}\n{output:#?}",
                path.display()
            );
            ran += 1;
        }
    }
    assert!(ran > 15, "{ran}");
}

#[test]
fn each_settings_sample_loads_and_fits_the_published_schema() {
    let sandbox = sandbox();
    let schema = sandbox.run(&["generate", "schema"]).ok();
    let published = std::fs::read_to_string(repository("docs/settings.schema.json")).unwrap();
    assert!(schema.stdout == published, "run `qwen generate schema > docs/settings.schema.json`");
    let (schema, pages) = (schema.json(), pages());
    let samples: Vec<_> = pages.iter().flat_map(|(_, page)| samples(page, &["json", "jsonc"])).collect();
    assert!(samples.len() > 4);
    for sample in samples {
        let settings: Value = jsonc_parser::parse_to_serde_value(sample, &Default::default()).unwrap();
        jsonschema::validate(&schema, &settings).unwrap();
        assert!(settings.as_object().unwrap().keys().all(|key| schema["properties"].get(key).is_some()), "{sample}");
        sandbox.write("~/.qwen/settings.json", sample);
        sandbox.run(&["/permissions", "--allowed-mcp-server-names", "none"]).ok().hides("warning");
        for name in settings["mcpServers"].as_object().into_iter().flat_map(|servers| servers.keys()) {
            sandbox.run(&["mcp", "get", name]).ok().hides("Not started").hides("is ignored");
        }
    }
}

#[test]
fn each_link_leads_somewhere() {
    for (path, page) in pages() {
        let targets = page.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for target in targets.filter(|target| !target.starts_with("http")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            assert!(file.exists(), "{}: {target}", path.display());
            let slug = |heading: &str| {
                heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-").replace('`', "")
            };
            assert!(
                anchor.is_empty() || std::fs::read_to_string(file).unwrap().lines().any(|line| slug(line) == anchor),
                "{}: {target}",
                path.display()
            );
        }
    }
}
