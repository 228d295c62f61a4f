//! `qwen trust`.

use std::process::ExitCode;

use qwen_settings::{Invocation, Paths, Settings};

use crate::output::say;

pub fn run(revoke: bool, invocation: Invocation) -> anyhow::Result<ExitCode> {
    if revoke {
        let paths = Paths::new(&invocation.env, &invocation.cwd)?;
        paths.store_trust(false)?;
        say(format_args!(
            "Distrusted {}: its settings are ignored and its servers never start.",
            paths.project.display()
        ))?;
    } else {
        say(Settings::load(Invocation { trust_folder: false, ..invocation })?.trust_folder()?)?;
    }
    Ok(ExitCode::SUCCESS)
}
