//! Reading and editing JSON as people save it: with comments, trailing commas and a byte-order mark.

use std::io;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE};
use jsonc_parser::cst::{CstInputValue, CstObject, CstObjectProp, CstRootNode};
use jsonc_parser::errors::ParseError;
use jsonc_parser::{CollectOptions, ParseOptions, ast};
use qwen_platform::file::{self, Visibility};
use serde_json::{Map, Value};

use crate::{Error, Paths};

pub type Object = Map<String, Value>;

/// `~/.claude.json`, which we import from, keeps history and grows to tens of megabytes.
const MAX_FILE_BYTES: u64 = 128 << 20;

const SYNTAX: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

#[derive(Default)]
pub struct Text {
    pub content: String,
    /// The encoding that the byte-order mark named.
    mark: Option<&'static Encoding>,
}

impl Text {
    /// `None` if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>, Error> {
        let bytes = match file::read_bounded(path, MAX_FILE_BYTES) {
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            other => other.map_err(|cause| Error::Read { path: path.to_owned(), cause })?,
        };
        let (content, _, damaged) = UTF_8.decode(&bytes);
        if let Some(place) = content.find(|c| c == '\0' || (damaged && c == char::REPLACEMENT_CHARACTER)) {
            let problem = "this is not UTF-8 text; save the file with the encoding UTF-8";
            return Err(syntax_error(&path.display().to_string(), &content, place, problem.into()));
        }
        Ok(Some(Self { content: content.into_owned(), mark: Encoding::for_bom(&bytes).map(|(encoding, _)| encoding) }))
    }

    /// `content` in the encoding that this text came in.
    fn encode(&self, content: String) -> Vec<u8> {
        let Some(encoding) = self.mark else { return content.into_bytes() };
        let marked = format!("\u{feff}{content}");
        if encoding == UTF_8 {
            return marked.into_bytes();
        }
        marked.encode_utf16().flat_map(if encoding == UTF_16BE { u16::to_be_bytes } else { u16::to_le_bytes }).collect()
    }
}

/// The object in a file; an empty one if the file is missing or blank.
pub fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Object, Error> {
    parse(&Text::read(path)?.unwrap_or_default().content, &path.display().to_string(), warnings)
}

pub fn parse(text: &str, origin: &str, warnings: &mut Vec<String>) -> Result<Object, Error> {
    let parsed = jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &SYNTAX);
    let Some(root) = parsed.map_err(|error| explain(origin, text, &error))?.value else { return Ok(Object::new()) };
    find_repeated_keys(&root, &mut |key| {
        warnings
            .push(format!("{origin}: \"{key}\" stands twice in one object and only the last counts; merge the two"));
    });
    match root.into() {
        Value::Object(object) => Ok(object),
        _ => Err(Error::Invalid { origin: origin.into(), problem: "it must hold one JSON object, in { and }".into() }),
    }
}

fn find_repeated_keys(value: &ast::Value, found: &mut dyn FnMut(&str)) {
    let ast::Value::Object(object) = value else { return };
    let mut seen = std::collections::HashSet::new();
    for property in &object.properties {
        if !seen.insert(property.name.as_str()) {
            found(property.name.as_str());
        }
        find_repeated_keys(&property.value, found);
    }
}

fn explain(origin: &str, text: &str, error: &ParseError) -> Error {
    let place = error.range().start;
    let mut problem = error.kind().to_string();
    match text.get(place..).and_then(|rest| rest.chars().next()) {
        Some(c @ ('“' | '”' | '‘' | '’')) => problem += &format!(": {c} is a curly quote, and JSON needs \""),
        Some(c @ ('，' | '：' | '｛' | '｝')) => {
            problem += &format!(": {c} is full-width, and JSON needs the ASCII form")
        }
        _ if problem.contains("escape") => problem += r": write each \ of a Windows path as \\",
        _ => {}
    }
    syntax_error(origin, text, place, problem)
}

pub fn syntax_error(origin: &str, text: &str, place: usize, problem: String) -> Error {
    let before = &text[..text.floor_char_boundary(place)];
    let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
    Error::Syntax { origin: origin.into(), line: before.matches('\n').count() + 1, column, problem }
}

/// A file being edited. All that an edit does not name stays as it was.
pub struct Document {
    root: CstRootNode,
    origin: String,
    /// What the file held before the edit.
    pub before: Value,
}

/// Changes a file under the lock, and writes it only if `change` succeeds and makes a difference.
pub fn edit<T>(
    paths: &Paths,
    path: &Path,
    visibility: Visibility,
    change: impl FnOnce(&Document) -> Result<T, Error>,
) -> Result<T, Error> {
    let _lock = file::lock(&paths.lock()).map_err(|cause| Error::Write { path: paths.lock(), cause })?;
    let text = Text::read(path)?.unwrap_or_default();
    let origin = path.display().to_string();
    let before = parse(&text.content, &origin, &mut Vec::new())?.into();
    let root = CstRootNode::parse(&text.content, &SYNTAX).map_err(|error| explain(&origin, &text.content, &error))?;
    let document = Document { root, origin, before };
    let outcome = change(&document)?;
    let content = document.root.to_string();
    if content != text.content {
        let written = if path.metadata().is_ok_and(|metadata| metadata.permissions().readonly()) {
            Err(io::Error::other("it is read-only"))
        } else {
            file::write_atomic(path, &text.encode(content), visibility)
        };
        written.map_err(|cause| Error::Write { path: path.to_owned(), cause })?;
    }
    Ok(outcome)
}

impl Document {
    pub fn after(&self) -> Value {
        self.root.to_serde_value().unwrap_or_default()
    }

    pub fn set(&self, parents: &[&str], key: &str, value: Value) -> Result<(), Error> {
        let parent = self.object(parents)?;
        match named(&parent, key).next_back() {
            Some(property) => property.set_value(input(value)),
            None => drop(parent.append(key, input(value))),
        }
        Ok(())
    }

    pub fn remove(&self, parents: &[&str], key: &str) -> Result<(), Error> {
        named(&self.object(parents)?, key).for_each(CstObjectProp::remove);
        Ok(())
    }

    /// Makes the list at `key` hold `item`, or not hold it.
    pub fn set_member(&self, parents: &[&str], key: &str, item: &str, member: bool) -> Result<(), Error> {
        let listed = parents.iter().fold(&self.before, |value, key| &value[key])[key].as_array();
        if listed.is_some_and(|list| list.iter().any(|listed| listed == item)) == member {
            return Ok(());
        }
        self.replace_where(parents, key, |listed| listed == item, member.then(|| item.into()))
    }

    /// Takes the items that are `outdated` off the list at `key`, and appends `new`.
    pub fn replace_where(
        &self,
        parents: &[&str],
        key: &str,
        outdated: impl Fn(&Value) -> bool,
        new: Option<Value>,
    ) -> Result<(), Error> {
        let parent = self.object(parents)?;
        let property = named(&parent, key).next_back().unwrap_or_else(|| parent.append(key, CstInputValue::Null));
        let list = is_null(&property).then(|| property.array_value_or_set()).or_else(|| property.array_value());
        let list = list.ok_or_else(|| self.wrong_type(key, "a list"))?;
        let items = list.elements().into_iter();
        items.filter(|item| item.to_serde_value().is_some_and(|item| outdated(&item))).for_each(|item| item.remove());
        if let Some(new) = new {
            list.append(input(new));
        }
        Ok(())
    }

    fn object(&self, keys: &[&str]) -> Result<CstObject, Error> {
        keys.iter().try_fold(self.root.object_value_or_set(), |parent, key| {
            let property = named(&parent, key).next_back().unwrap_or_else(|| parent.append(key, CstInputValue::Null));
            let object = is_null(&property).then(|| property.object_value_or_set()).or_else(|| property.object_value());
            object.ok_or_else(|| self.wrong_type(key, "an object"))
        })
    }

    fn wrong_type(&self, key: &str, wanted: &str) -> Error {
        Error::Invalid {
            origin: self.origin.clone(),
            problem: format!("`{key}` must be {wanted}; nothing was changed"),
        }
    }
}

fn named(object: &CstObject, key: &str) -> impl DoubleEndedIterator<Item = CstObjectProp> {
    object.properties().into_iter().filter(move |property| property.decoded_name().as_deref() == Some(key))
}

fn is_null(property: &CstObjectProp) -> bool {
    property.value().is_none_or(|value| value.as_null_keyword().is_some())
}

fn input(value: Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(flag) => flag.into(),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => text.into(),
        Value::Array(items) => CstInputValue::Array(items.into_iter().map(input).collect()),
        Value::Object(fields) => {
            CstInputValue::Object(fields.into_iter().map(|(key, value)| (key, input(value))).collect())
        }
    }
}
