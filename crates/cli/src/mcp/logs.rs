//! `qwen mcp logs`.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::time::Duration;

use anyhow::Context;
use qwen_mcp_host::Host;
use qwen_platform::text::decode;

use super::emit;
use crate::output::tell;

pub async fn run(host: &Host, name: &str, follows: bool) -> anyhow::Result<bool> {
    let path = host.log_file(name)?.context("no logs are kept")?;
    let mut open = File::open(&path).ok();
    open.as_mut().map(|file| file.seek(SeekFrom::End(0))).transpose()?;
    let log = host.logs(name)?;
    if log.is_empty() {
        tell("note", format_args!("nothing has been logged for {name} yet"));
    }
    emit(&log)?;
    if !follows {
        return Ok(true);
    }
    loop {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let length = path.metadata().map_or(0, |metadata| metadata.len());
        let Some(file) = &mut open else {
            open = File::open(&path).ok();
            continue;
        };
        let mut news = Vec::new();
        file.read_to_end(&mut news)?;
        emit(&decode(&news))?;
        // A file that is shorter than ours has taken its place.
        if length < file.stream_position()? - news.len() as u64 {
            open = None;
        }
    }
}
