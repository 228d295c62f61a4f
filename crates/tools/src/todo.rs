//! `todo_write`. The list lives in the conversation; front ends show the latest.

use qwen_platform::text::count;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Access, Builtin, Display, Output, Prepared, ToolKind, field, object, parse};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Todo {
    #[serde(default)]
    pub id: String,
    pub content: String,
    pub status: TodoStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TodoStatus {
    Pending,
    InProgress,
    Completed,
}

pub const WRITE: Builtin = Builtin {
    name: "todo_write",
    kind: ToolKind::Other,
    description: "Show the user your plan for a task of several steps. Send the whole list each time it changes.",
    schema: || {
        let status = json!({"type": "string", "enum": ["pending", "in_progress", "completed"]});
        let todo = object(
            &["content", "status"],
            json!({"id": field("string", ""), "content": field("string", ""), "status": status}),
        );
        object(&["todos"], json!({"todos": {"type": "array", "items": todo}}))
    },
    prepare: |_, arguments| {
        #[derive(Deserialize)]
        struct Arguments {
            todos: Vec<Todo>,
        }
        let Arguments { todos } = parse(arguments)?;
        let done = todos.iter().filter(|todo| todo.status == TodoStatus::Completed).count();
        let title = format!("{done} of {} done", count(todos.len(), "step"));
        let output = Output { display: Some(Display::Todos(todos)), ..Output::text(format!("Plan updated: {title}.")) };
        Ok(Prepared::new(Access::None, &title, async |_| Ok(output)))
    },
};
