//! What a model's name and address let us guess, where the settings are silent.

use qwen_platform::http::is_loopback;
use url::{Host, Url};

/// The first entry that is part of the name wins. Too large a guess is corrected by the first overflow error.
const WINDOWS: &[(&str, u64)] = &[
    ("qwen3-coder-plus", 1_000_000),
    ("qwen3-coder-flash", 1_000_000),
    ("qwen3.5-plus", 1_000_000),
    ("qwen3.6-plus", 1_000_000),
    ("qwen3", 262_144),
    ("claude", 200_000),
    ("gemini", 1_000_000),
    ("gpt-5", 272_000),
    ("gpt-4.1", 1_000_000),
    ("kimi-k2", 262_144),
];

pub fn context_window(name: &str) -> u64 {
    WINDOWS.iter().find(|(family, _)| name.contains(family)).map_or(128_000, |(_, window)| *window)
}

fn is_any(name: &str, families: &[&str]) -> bool {
    families.iter().any(|family| name.contains(family))
}

/// An unknown model gets images, since a refusal is recovered from and a needless placeholder is not.
pub fn sees_images(name: &str) -> bool {
    const TEXT_ONLY: &[&str] =
        &["coder", "qwen3-", "qwen3:", "qwen2", "qwen-max", "qwen-plus", "qwen-turbo", "qwq", "deepseek", "gpt-oss"];
    is_any(name, &["vl", "omni", "vision"]) || !is_any(name, TEXT_ONLY)
}

pub fn hears_audio(name: &str) -> bool {
    is_any(name, &["omni", "audio", "gemini"])
}

pub fn reads_pdf(name: &str) -> bool {
    is_any(name, &["claude", "gpt-4o", "gpt-4.1", "gpt-5"])
}

/// Whether the chat template writes `<think>` itself, so that a reply has only the closing tag.
pub fn starts_in_thought(name: &str) -> bool {
    is_any(name, &["-thinking", "qwq", "deepseek-r1"])
}

/// Whether the server is on this machine or its network, where a long prompt can take many minutes.
pub fn is_local(url: &Url) -> bool {
    is_loopback(url)
        || match url.host() {
            Some(Host::Domain(name)) => {
                !name.contains('.') || [".local", ".lan", ".internal", ".ts.net"].iter().any(|end| name.ends_with(end))
            }
            Some(Host::Ipv4(address)) => {
                let is_tailnet = matches!(address.octets(), [100, 64..128, ..]);
                address.is_private() || address.is_unspecified() || is_tailnet
            }
            Some(Host::Ipv6(address)) => address.is_unique_local(),
            None => false,
        }
}
