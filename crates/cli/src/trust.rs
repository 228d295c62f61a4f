//! `qwen trust`.

use std::process::ExitCode;

use qwen_settings::{Invocation, Paths, Settings};

pub fn run(revoke: bool, invocation: Invocation) -> anyhow::Result<ExitCode> {
    let report = if revoke {
        Paths::new(&invocation.env, &invocation.cwd)?.distrust_folder()?
    } else {
        Settings::load(Invocation { trust_folder: false, ..invocation })?.trust_folder()?
    };
    crate::output::say(report)?;
    Ok(ExitCode::SUCCESS)
}
