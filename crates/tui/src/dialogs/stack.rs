//! Which dialogs are open, when a question may open one, and which keys count as its answer.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use qwen_core::Session;
use tokio::sync::oneshot;

use super::{Dialog, Kind, Menu, Page, Reply, model, pickers, questions, trust};
use crate::app::App;
use crate::input::{ESC, Key};
use crate::line::{DIM, lines};
use crate::transcript::TICK;

/// A question waits for such a pause in the typing, and then takes no keys for a moment.
const TYPING_PAUSE: Duration = Duration::from_millis(1000);
const DEAF_TIME: Duration = Duration::from_millis(300);

impl App {
    /// Opens what waits to be asked, and returns when to look again.
    pub fn advance_dialogs(&mut self, now: Instant) -> Option<Instant> {
        self.close_settled();
        let is_at_work = !self.composer.is_empty() || !self.dialogs.is_empty();
        let pause = self.typed_at.map(|typed| typed + TYPING_PAUSE).filter(|&pause| pause > now && is_at_work);
        if pause.is_none()
            && !self.dialogs.iter().any(|dialog| dialog.is_unasked)
            && let Some(dialog) = self.next_question()
        {
            self.open(Dialog { deaf_until: Some(now + DEAF_TIME), is_unasked: true, ..dialog });
        }
        self.transcript.hold(self.dialogs.iter().any(|dialog| dialog.is_unasked && dialog.question.is_some()));
        let Some(dialog) = self.dialogs.last_mut() else { return pause };
        dialog.deaf_until.take_if(|until| *until <= now);
        let mut tick = None;
        if let Kind::Menu(menu @ Menu { ticks: true, .. }) = &mut dialog.kind {
            menu.refresh(&self.session);
            tick = Some(now + TICK);
        }
        [pause, dialog.deaf_until, tick].into_iter().flatten().min()
    }

    fn next_question(&mut self) -> Option<Dialog> {
        if let Some(dialog) = trust::next(self) {
            return Some(dialog);
        }
        if self.asked.insert("the model".into()) && self.session.check_model().is_err() {
            return Some(model::setup(self));
        }
        if std::mem::take(&mut self.picks_conversation) {
            return Some(pickers::conversations(self, true));
        }
        while let Some(question) = self.questions.pop_front() {
            let dialog = questions::dialog(question, self);
            if let Some(dialog) = dialog.filter(|dialog| !dialog.is_settled(&mut Context::from_waker(Waker::noop()))) {
                return Some(dialog);
            }
        }
        None
    }

    pub fn dialog_key(&mut self, key: &Key) {
        let (Some(dialog), now) = (self.dialogs.last_mut(), Instant::now()) else { return };
        // Whoever writes a sentence has not seen the question, so neither its digits nor its Enter are an answer.
        let is_writing = dialog.deaf_until.is_some() && self.typed_at.is_some_and(|typed| now < typed + TYPING_PAUSE);
        let is_text = matches!(key, Key::Paste(_)) || matches!(key, Key::Char(c) if is_writing || !c.is_ascii_digit());
        if dialog.is_unasked && is_text && !dialog.takes_text() {
            (dialog.deaf_until, self.typed_at) = (Some(now + TYPING_PAUSE), Some(now));
            self.composer.key(key, &self.session);
            return;
        }
        if let Some(until) = &mut dialog.deaf_until {
            *until = (now + DEAF_TIME).max(*until);
            return;
        }
        self.typed_at = (!dialog.is_unasked && dialog.question.is_none()).then_some(now);
        let action = match *key {
            ESC | Key::Ctrl('c') => {
                let action = dialog.on_escape.clone();
                self.close();
                action
            }
            _ => dialog.key(key),
        };
        action.inspect(|action| action(self));
    }

    /// As [`Self::spawn`], with a dialog that shows `status` meanwhile, and in which Esc cancels the work.
    pub fn wait<T: 'static>(
        &mut self,
        title: &str,
        status: Rc<RefCell<String>>,
        work: impl Future<Output = T> + 'static,
        then: impl FnOnce(&mut Self, T) + 'static,
    ) {
        let ((sender, closed), title) = (oneshot::channel::<()>(), title.to_owned());
        let page = move |_: &Session| Page {
            escape: Some("cancel"),
            ..Page::new(&title, lines(&status.borrow(), DIM), Vec::new())
        };
        let mut menu = Menu::live(&self.session, page);
        menu.ticks = true;
        self.open(Dialog::from(menu).answering(&Reply::new(sender)));
        let outcome = async move {
            tokio::select! {
                outcome = work => Some(outcome),
                _ = closed => None,
            }
        };
        self.spawn(outcome, |app, outcome| {
            app.close_settled();
            if let Some(outcome) = outcome {
                then(app, outcome);
            }
        });
    }

    pub fn open(&mut self, dialog: impl Into<Dialog>) {
        self.dialogs.push(dialog.into());
    }

    pub fn close(&mut self) {
        self.dialogs.pop();
    }

    /// Closes all but the questions that wait for an answer.
    pub fn close_all(&mut self) {
        self.dialogs.retain(|dialog| dialog.question.is_some());
    }

    /// Closes those that are answered or withdrawn.
    pub fn close_settled(&mut self) {
        self.poll_settled(&mut Context::from_waker(Waker::noop()));
    }

    /// The same, with a wake-up when another is. Returns whether any closed.
    pub fn poll_settled(&mut self, context: &mut Context) -> bool {
        let before = self.dialogs.len();
        self.dialogs.retain(|dialog| !dialog.is_settled(context));
        self.dialogs.len() < before
    }

    pub fn refresh_dialogs(&mut self) {
        for dialog in &mut self.dialogs {
            if let Kind::Menu(menu) = &mut dialog.kind {
                menu.refresh(&self.session);
            }
        }
    }

    /// Shows an error in the open form, where it can be mended, or else in the transcript.
    pub fn fail(&mut self, error: String) {
        match self.dialogs.last_mut() {
            Some(Dialog { kind: Kind::Form(form), question: None, .. }) => form.fail(error),
            _ => self.transcript.error(&error),
        }
    }

    /// Has the session read the settings again after this change to them, or says why it failed.
    pub fn changed<T>(&mut self, change: Result<T, qwen_core::settings::Error>) -> Option<T> {
        let outcome = change.map_err(|error| error.to_string()).and_then(|value| self.session.reload().map(|()| value));
        outcome.map_err(|error| self.fail(error)).ok()
    }
}
