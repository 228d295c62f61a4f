//! The one loop: take what has happened, then draw a frame. While nothing happens, nothing runs.

use std::collections::{HashSet, VecDeque};
use std::error::Error;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use qwen_core::mcp::{Catalog, Status};
use qwen_core::settings::Settings;
use qwen_core::{Event, Options, Question, Resume, Saved, Session, State, Stop, llm};
use qwen_platform::Env;
use tokio::sync::{mpsc, watch};

use crate::composer::{Composer, History};
use crate::dialogs::Dialog;
use crate::footer::{announce, footer};
use crate::input::{Key, Keyboard, typed_ahead};
use crate::keys::KEYS;
use crate::line::{DIM, Line, PLAIN, View, line};
use crate::terminal::{Terminal, catch_panics};
use crate::transcript::{TICK, Transcript, banner};

/// The least time between frames that no key has caused.
const FRAME: Duration = Duration::from_millis(8);
/// The most time that events may take before keys and the screen get their turn.
const EVENT_BUDGET: Duration = Duration::from_millis(3);
/// How long the prompt of `-i` waits for servers that are starting.
const FIRST_PROMPT_PATIENCE: Duration = Duration::from_secs(5);

/// How the interface starts.
#[derive(Default)]
pub struct Opening {
    /// Sent once the opening questions are answered.
    pub prompt: Option<String>,
    pub picks_conversation: bool,
    /// Whether nothing is shown until discovery has settled.
    pub waits_for_servers: bool,
}

type Then = Box<dyn FnOnce(&mut App)>;

pub struct App {
    pub session: Rc<Session>,
    pub options: Options,
    pub local_model: Option<llm::local::Server>,
    events: mpsc::Receiver<Event>,
    catalog: Arc<Catalog>,
    state: State,
    folder: String,

    pub terminal: Terminal,
    pub keyboard: Keyboard,
    pub ending: Pin<Box<dyn Future<Output = u8>>>,
    pub exit: Option<u8>,
    tasks: FuturesUnordered<LocalBoxFuture<'static, Then>>,

    pub transcript: Transcript,
    pub composer: Composer,
    pub typed_at: Option<Instant>,
    /// What stands in the footer until the next key, with the key that it asks for again.
    pub hint: Option<(String, Option<Key>)>,
    pub shows_keys: bool,
    /// What was sent and the agent has not taken up, and the last that it took.
    pub waiting: Vec<String>,
    taken: Option<String>,
    /// What Ctrl+Y sends after a model error.
    pub retry: Option<String>,

    pub dialogs: Vec<Dialog>,
    pub questions: VecDeque<Question>,
    /// What has been asked or shown that must not come up twice.
    pub asked: HashSet<String>,
    pub picks_conversation: bool,
    pub first_prompt: Option<String>,
    first_prompt_due: Option<Instant>,
    is_restarting: bool,
}

/// Runs the interface until the user leaves, and returns the exit code.
pub async fn run(settings: Settings, options: Options, opening: Opening) -> Result<u8, Box<dyn Error + Send + Sync>> {
    let mut ending: Pin<Box<dyn Future<Output = u8>>> = Box::pin(qwen_platform::terminal::ending()?);
    let mut panics = catch_panics();
    let env = settings.invocation.env.clone();
    let saves = options.record.or(settings.values.general.chat_recording).unwrap_or(true);
    let (history, folder) = (History::new(&settings, saves), settings.paths.short(&settings.paths.cwd));
    let mut composer = Composer::new(history);
    let early = (!opening.waits_for_servers).then(|| first_frame(&env, &mut composer)).transpose()?;
    let (session, events) = Session::start(settings, options.clone())?;
    let (terminal, typed_ahead) = match early {
        Some(early) => early,
        None => tokio::select! {
            () = session.host().settled() => (Terminal::open(&env)?, Vec::new()),
            code = &mut ending => return Ok(code),
        },
    };
    let mut app = App {
        catalog: session.host().catalog(),
        state: session.state(),
        session: Rc::new(session),
        options,
        local_model: None,
        events,
        folder,
        transcript: Transcript::new(terminal.room().width, terminal.colours),
        terminal,
        keyboard: Keyboard::default(),
        ending,
        exit: None,
        tasks: FuturesUnordered::new(),
        composer,
        typed_at: None,
        hint: None,
        shows_keys: false,
        waiting: opening.prompt.iter().cloned().collect(),
        taken: None,
        retry: None,
        dialogs: Vec::new(),
        questions: VecDeque::new(),
        asked: HashSet::new(),
        picks_conversation: opening.picks_conversation,
        first_prompt: opening.prompt,
        first_prompt_due: None,
        is_restarting: false,
    };

    app.follow_session();
    let outcome = app.serve(typed_ahead, &mut panics).await;
    app.say_goodbye();
    let session = app.session.clone();
    drop(app);
    session.close().await;
    Ok(outcome?)
}

/// Shows the composer with what was typed ahead, before starting servers takes the processors. Returns those keys.
fn first_frame(env: &Env, composer: &mut Composer) -> std::io::Result<(Terminal, Vec<Key>)> {
    let mut terminal = Terminal::open(env)?;
    let keys = typed_ahead();
    composer.set(&keys.iter().map_while(|key| if let Key::Char(c) = key { Some(c) } else { None }).collect::<String>());
    let mut view = View { rows: vec![banner(), Line::default()], caret: None };
    view.append(composer.view(terminal.room()));
    composer.set("");
    terminal.draw(&[], view).map(|()| (terminal, keys))
}

impl App {
    async fn serve(&mut self, mut keys: Vec<Key>, panics: &mut mpsc::Receiver<String>) -> std::io::Result<u8> {
        // The opening questions come first, so that they can tell these keys from answers.
        self.advance();
        let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
        loop {
            for key in keys {
                self.close_settled();
                self.key(key)?;
            }
            if let Some(code) = self.exit {
                return Ok(code);
            }
            let mut due = self.advance();
            self.draw()?;
            let (next_frame, mut has_changed) = (Instant::now() + FRAME, false);
            let next = std::future::poll_fn(|context| {
                if let Poll::Ready(code) = self.ending.as_mut().poll(context) {
                    self.exit = Some(code);
                    return Poll::Ready(Some(Vec::new()));
                }
                if let Poll::Ready(keys) = self.keyboard.poll(context) {
                    return Poll::Ready(keys);
                }
                while let Poll::Ready(Some(panic)) = panics.poll_recv(context) {
                    self.transcript
                        .error(&format!("qwen {panic}\nhint: this is a bug; quit, and go on with `qwen --continue`"));
                }
                if self.composer.poll(context, &self.session).is_ready() {
                    return Poll::Ready(Some(Vec::new()));
                }
                if self.take_news(context) && !std::mem::replace(&mut has_changed, true) {
                    due = Some(next_frame);
                }
                let Some(due) = due else { return Poll::Pending };
                timer.as_mut().reset(due.into());
                if due <= Instant::now() || timer.as_mut().poll(context).is_ready() {
                    Poll::Ready(Some(Vec::new()))
                } else {
                    Poll::Pending
                }
            });
            // With no terminal left, end as its hang-up would have us.
            let Some(next) = next.await else { return Ok(129) };
            keys = next;
        }
    }

    /// Takes in what the session and the tasks have for us, and returns whether there was anything.
    fn take_news(&mut self, context: &mut Context) -> bool {
        let (started, mut has_changed) = (Instant::now(), false);
        self.transcript.width = self.terminal.room().width;
        while let Poll::Ready(Some(event)) = self.events.poll_recv(context) {
            has_changed = true;
            self.event(event);
            if started.elapsed() > EVENT_BUDGET {
                context.waker().wake_by_ref();
                break;
            }
        }
        while let Poll::Ready(Some(then)) = self.tasks.poll_next_unpin(context) {
            has_changed = true;
            then(self);
        }
        has_changed | self.poll_settled(context) | self.transcript.poll(context).is_ready()
    }

    fn event(&mut self, event: Event) {
        match &event {
            Event::User(text) => {
                self.waiting.iter().position(|waiting| waiting == text).map(|place| self.waiting.remove(place));
                (self.taken, self.retry) = (Some(text.clone()), None);
            }
            Event::TurnEnded(outcome) => {
                let failed = self.taken.take().filter(|_| matches!(outcome, Err(Stop::Model(_))));
                // A prompt stays in the conversation. Sent twice, it would have the model do its work twice.
                self.retry = failed.map(|text| if text.starts_with("/compress") { text } else { "Go on.".into() });
                self.hint = self.retry.as_ref().map(|_| ("Press Ctrl+Y to try again".into(), None));
                self.composer.forget_files();
            }
            Event::Reset => drop(self.terminal.clear()),
            _ => {}
        }
        match event {
            Event::Ask(question) => self.questions.push_back(question),
            event => self.transcript.show(event),
        }
    }

    fn follow_session(&mut self) {
        self.session.take_replay().into_iter().for_each(|event| self.transcript.show(event));
        self.follow(self.session.host().watch(), |app, catalog| {
            announce(&app.catalog, &catalog, &mut app.transcript);
            app.catalog = catalog;
            app.refresh_dialogs();
            app.composer.refresh(&app.session);
        });
        self.follow(self.session.watch_state(), |app, state| app.state = state);
        self.follow_job();
    }

    fn follow_job(&mut self) {
        self.spawn(qwen_platform::terminal::continued(), |app, ()| {
            app.terminal.reclaim().ok();
            app.follow_job();
        });
    }

    /// Gives `take` the value as it is now, and after each change.
    fn follow<T: Clone + 'static>(&mut self, mut watched: watch::Receiver<T>, take: fn(&mut Self, T)) {
        let value = watched.borrow_and_update().clone();
        take(self, value);
        let changed = async move { watched.changed().await.map(|()| watched) };
        self.spawn(changed, move |app, watched| watched.into_iter().for_each(|watched| app.follow(watched, take)));
    }

    /// Goes on in a new session with the present options, in this conversation or the one with the id `other`.
    pub fn restart(&mut self, other: Option<String>) {
        let (settings, state) = (self.session.settings(), self.session.state());
        let is_saved = Saved::list(&settings.paths).iter().any(|saved| saved.id == state.id);
        let mut options = Options { mode: Some(state.mode), ..self.options.clone() };
        let replays = other.is_some();
        options.resume = other.or(is_saved.then_some(state.id)).map(Resume::Id);
        if !replays {
            (options.fork, options.session_id) = (false, None);
        }
        let old = self.session.clone();
        self.spawn(async move { old.close().await }, move |app, ()| {
            match Session::start((*settings).clone(), options) {
                Ok((session, events)) => {
                    if !replays {
                        session.take_replay();
                    }
                    app.tasks.clear();
                    app.is_restarting = false;
                    (app.session, app.events, app.transcript.turn) = (Rc::new(session), events, None);
                    app.follow_session();
                }
                Err(error) => {
                    app.transcript.error(&error.to_string());
                    app.exit = Some(1);
                }
            }
        });
        self.is_restarting = true;
    }

    /// Does what has become due, and returns when to look again if nothing else happens.
    fn advance(&mut self) -> Option<Instant> {
        let now = Instant::now();
        let due = [self.advance_dialogs(now), self.send_first_prompt(now)];
        due.into_iter().flatten().chain(self.transcript.is_animated().then(|| now + TICK)).min()
    }

    fn send_first_prompt(&mut self, now: Instant) -> Option<Instant> {
        if self.first_prompt.is_none() || self.is_restarting || !self.dialogs.is_empty() {
            return None;
        }
        let latest = *self.first_prompt_due.get_or_insert(now + FIRST_PROMPT_PATIENCE);
        let is_starting = self.session.host().catalog().servers.iter().any(|server| server.status == Status::Starting);
        let Some(prompt) = self.first_prompt.take_if(|_| !is_starting || latest <= now) else { return Some(latest) };
        self.waiting.retain(|waiting| *waiting != prompt);
        self.run_line(prompt, false);
        None
    }

    fn draw(&mut self) -> std::io::Result<()> {
        let room = self.terminal.room();
        self.transcript.width = room.width;
        let finished = self.transcript.take_finished(false);
        let mut view = View::default();
        let bottom = match self.dialogs.last_mut() {
            Some(dialog) => dialog.view(room),
            None => {
                let mut bottom = self.composer.view(room);
                let hint = self.hint.as_ref().map(|(hint, _)| hint.as_str());
                let hint = hint.or(self.composer.is_shell().then_some("Enter runs this in your shell"));
                let hint = hint.or((!self.questions.is_empty()).then_some("A question waits for you to stop typing"));
                bottom.rows.extend(match self.composer.suggestions(room) {
                    _ if self.shows_keys => KEYS.lines().map(|keys| line("  ", PLAIN).with(keys, DIM)).collect(),
                    suggestions if !suggestions.is_empty() => suggestions,
                    _ => footer(&self.folder, &self.state, &self.catalog, hint, room.width),
                });
                view.rows = self.transcript.status();
                let is_held_up = self.transcript.turn.is_some() || self.first_prompt.is_some();
                let waiting = self.waiting.iter().filter(|_| is_held_up).take(3);
                view.rows.extend(
                    waiting.map(|text| line("  ↳ ", DIM).with(qwen_platform::text::summary(text, room.width), DIM)),
                );
                bottom
            }
        };
        let spare = room.height.saturating_sub(view.rows.len() + bottom.rows.len() + 1);
        view.rows.splice(0..0, self.transcript.live(spare));
        view.rows.push(Line::default());
        view.append(bottom);
        self.terminal.draw(&finished, view)
    }

    fn say_goodbye(&mut self) {
        self.transcript.end_answer();
        let state = self.session.state();
        if state.requests > 0 && Saved::list(&self.session.settings().paths).iter().any(|saved| saved.id == state.id) {
            self.transcript.write([Line::default(), line(format!("To go on: qwen --resume {}", state.id), DIM)]);
        }
        self.terminal.draw(&self.transcript.take_finished(true), View::default()).ok();
    }

    pub fn is_busy(&self) -> bool {
        self.transcript.turn.is_some() || !self.waiting.is_empty()
    }

    pub fn spawn<T: 'static>(
        &mut self,
        work: impl Future<Output = T> + 'static,
        then: impl FnOnce(&mut Self, T) + 'static,
    ) {
        self.tasks.push(work.map(|outcome| Box::new(move |app: &mut Self| then(app, outcome)) as Then).boxed_local());
    }
}
