//! What a shell line would run, as far as that can be told without running it.

use std::path::{Path, PathBuf};

use brush_parser::{Token, TokenizerOptions, uncached_tokenize_str};
use qwen_platform::file;

/// Past these, a line is not parsed and simply asks. The tokenizer recurses on each substitution.
const MAX_BYTES: usize = 64 << 10;
const MAX_SUBSTITUTIONS: usize = 32;

/// Commands and keywords that run the words after them.
const WRAPPERS: &[&str] = &[
    "!", "{", "bash", "builtin", "busybox", "command", "coproc", "dash", "do", "doas", "elif", "else", "env", "eval",
    "exec", "find", "if", "ionice", "nice", "nohup", "setsid", "sh", "stdbuf", "sudo", "then", "time", "timeout",
    "until", "watch", "while", "xargs", "zsh",
];

#[derive(Debug, Default, PartialEq)]
pub struct ShellLine {
    /// The words of each simple command, without their quotes.
    pub commands: Vec<Vec<String>>,
    /// Files that redirections write to.
    pub written: Vec<String>,
    /// Whether the line does more than run `commands`, by substitution, redirection or what we cannot parse.
    pub opaque: bool,
}

impl ShellLine {
    pub fn parse(line: &str) -> Self {
        let parsable = line.len() <= MAX_BYTES && nesting(line) <= MAX_SUBSTITUTIONS;
        let tokens = parsable.then(|| uncached_tokenize_str(line, &TokenizerOptions::default()).ok()).flatten();
        let Some(tokens) = tokens else { return Self { opaque: true, ..Self::default() } };
        // cmd.exe has other rules, so there no line counts as understood.
        let mut parsed = Self { opaque: cfg!(windows), ..Self::default() };
        let mut words: Vec<String> = Vec::new();
        let mut word_end = None;
        let mut tokens = tokens.iter();
        while let Some(token) = tokens.next() {
            match token {
                Token::Word(word, place) => {
                    parsed.opaque |= substitutes(word);
                    words.push(unquoted(word));
                    word_end = Some(place.end.index);
                }
                Token::Operator(operator, place) if operator.contains(['<', '>']) => {
                    let is_descriptor = |word: &str| word.bytes().all(|byte| byte.is_ascii_digit());
                    words.pop_if(|word| word_end == Some(place.start.index) && is_descriptor(word));
                    let target = tokens.next().map(|target| unquoted(target.to_str())).unwrap_or_default();
                    let harmless = (target == "/dev/null" && !operator.starts_with("<<"))
                        || (operator == ">&" && is_descriptor(&target));
                    parsed.opaque |= !harmless;
                    if !harmless && operator.contains('>') {
                        parsed.written.push(target);
                    }
                }
                Token::Operator(operator, _) => {
                    parsed.opaque |= !["&&", "||", ";", "|", "\n"].contains(&operator.as_str());
                    parsed.commands.push(std::mem::take(&mut words));
                }
            }
        }
        parsed.commands.push(words);
        parsed.commands.retain(|words| !words.is_empty());
        parsed
    }

    /// Every command that the line might run, erring towards too many. Rules that forbid are tried on these.
    pub fn suspects(&self, line: &str) -> Vec<Vec<String>> {
        const MAX_WRAPPER_WORDS: usize = 16;
        let wraps = |word: &String| WRAPPERS.contains(&program(word)) || word.contains('=');
        let mut commands = self.commands.clone();
        if self.opaque || commands.iter().any(|words| wraps(&words[0])) {
            // Quotes may hold code here, so they hide nothing.
            let pieces = line.split([';', '&', '|', '(', ')', '`', '\n', '<', '>']);
            let words = |piece: &str| {
                piece.replace(['"', '\'', '\\'], "").split_whitespace().map(str::to_owned).collect::<Vec<_>>()
            };
            commands.extend(pieces.map(words).filter(|words| !words.is_empty()));
        }
        let mut suspects = Vec::new();
        for words in commands {
            for start in 0..if wraps(&words[0]) { words.len().min(MAX_WRAPPER_WORDS) } else { 1 } {
                let mut suspect = words[start..].to_vec();
                suspects.push(suspect.clone());
                suspect[0] = program(&words[start]).to_owned();
                // Options and their values may stand before a subcommand, as in `git -C repo push`.
                let is_option = |place: usize| suspect[place].starts_with('-');
                let skipped =
                    (1..suspect.len().min(MAX_WRAPPER_WORDS)).take_while(|&at| is_option(at) || is_option(at - 1));
                suspects.extend(skipped.map(|last| [&suspect[..1], &suspect[last + 1..]].concat()));
                suspects.push(suspect);
            }
        }
        suspects
    }

    /// Every folder that the line might be in when it names a file, erring towards too many.
    pub fn folders(&self, start: &Path, home: &Path) -> Vec<PathBuf> {
        const MAX_MOVES: usize = 16;
        let moves = self.commands.iter().filter(|words| ["cd", "pushd"].contains(&words[0].as_str()));
        let mut folders = vec![start.to_owned()];
        for words in moves.take(MAX_MOVES) {
            let to = words[1..].last().map_or_else(|| home.to_owned(), |word| path_of(word, home));
            // An earlier move may have ended with its subshell.
            folders.extend([start.join(&to), folders[folders.len() - 1].join(&to)]);
        }
        folders.dedup();
        folders
    }

    /// Rules that would allow this line and others like it. There are none for a line that we do not understand.
    pub fn rules(&self) -> Vec<String> {
        const WITH_SUBCOMMANDS: &[&str] = &[
            "apt", "brew", "bun", "cargo", "docker", "gh", "git", "go", "kubectl", "make", "npm", "npx", "pip", "pnpm",
            "uv", "uvx", "yarn",
        ];
        // With any arguments, these are any program at all, or undo anything.
        const EXACT: &[&str] = &["awk", "dd", "node", "perl", "python", "python3", "rm", "ruby", "ssh"];
        let rule = |words: &Vec<String>| {
            let name = program(&words[0]);
            let named = 1 + usize::from(WITH_SUBCOMMANDS.contains(&name));
            let exact = EXACT.contains(&name)
                || WRAPPERS.contains(&name)
                || words[0].contains('=')
                || words.get(named - 1).is_none_or(|word| word.starts_with('-'));
            let fixed = if exact { words.join(" ") } else { words[..named].join(" ") };
            (!fixed.contains(['*', '$'])).then(|| format!("Bash({fixed}{})", if exact { "" } else { " *" }))
        };
        let mut rules: Vec<_> =
            self.commands.iter().map(rule).collect::<Option<_>>().filter(|_| !self.opaque).unwrap_or_default();
        rules.sort();
        rules.dedup();
        rules
    }
}

/// `word` as a path, with the home folder put in however it is spelt.
pub fn path_of(word: &str, home: &Path) -> PathBuf {
    file::expand_home(&word.replace("${HOME}", "~").replace("$HOME", "~"), home)
}

/// `rm` for `/bin/rm`.
fn program(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

fn nesting(line: &str) -> usize {
    ["$(", "${", "$["].iter().map(|opener| line.matches(opener).count()).sum()
}

fn unquoted(word: &str) -> String {
    // A leading `#` here is part of a word, not a comment.
    shlex::split(&format!("''{word}")).map_or_else(|| word.to_owned(), |words| words.join(" "))
}

/// Whether a word holds any expansion but that of a plain `$NAME`.
fn substitutes(word: &str) -> bool {
    let mut quote = None;
    let mut chars = word.chars().peekable();
    while let Some(c) = chars.next() {
        match (quote, c) {
            (Some(open), _) if c == open => quote = None,
            (Some('\''), _) => {}
            (None, '\'' | '"') => quote = Some(c),
            (_, '\\') => drop(chars.next()),
            (_, '`') | (None, '(') => return true,
            (_, '$') if matches!(chars.peek(), Some('(' | '{' | '[')) => return true,
            (None, '$') if matches!(chars.peek(), Some('\'' | '"')) => return true,
            _ => {}
        }
    }
    false
}
