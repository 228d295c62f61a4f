//! Tool names that every provider accepts.

use std::borrow::Cow;

/// `name` if providers accept it; else a stable alias, made by Qwen Code's rule so that saved permissions still match.
pub fn wire_name(name: &str) -> Cow<'_, str> {
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphabetic());
    if starts_well && name.len() <= 63 && name.bytes().all(is_plain) {
        return name.into();
    }
    let plain = |unit: u16| u8::try_from(unit).ok().filter(|&byte| is_plain(byte)).map_or('_', char::from);
    let prefix = if starts_well { "" } else { "tool_" };
    let mut alias: String = prefix.chars().chain(name.encode_utf16().map(plain)).take(55).collect();
    let hash =
        name.encode_utf16().fold(0x811c_9dc5_u32, |hash, unit| (hash ^ u32::from(unit)).wrapping_mul(0x0100_0193));
    alias.push('_');
    alias.extend((0..7).rev().filter_map(|place| char::from_digit(hash / 36_u32.pow(place) % 36, 36)));
    alias.into()
}

fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')
}

#[cfg(test)]
mod tests {
    use super::wire_name;

    #[test]
    fn aliases_match_those_of_qwen_code() {
        assert_eq!(wire_name("mcp__p__echo"), "mcp__p__echo");
        assert_eq!(wire_name("mcp__p__a.b/c d"), "mcp__p__a_b_c_d_09219ja");
        assert_eq!(wire_name(&"x".repeat(200)).len(), 63);
    }
}
