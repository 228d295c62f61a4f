//! A JavaScript program in a QuickJS of its own, whose only way out is to ask for a tool call.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rquickjs::{CatchResultExt, CaughtError, Context, Ctx, Function, Object, Runtime};
use tokio::sync::mpsc;

const MAX_MEMORY: usize = 256 << 20;
const MAX_STACK: usize = 1 << 20;
/// Time spent waiting for tools or for the user does not count.
const MAX_COMPUTING: Duration = Duration::from_secs(10);
const MAX_CALLS: u32 = 1000;
const MAX_SENT: usize = 64 << 20;
const MAX_OUTPUT: usize = 16 << 20;

/// Gives the program `tools` and `console`, and us a way to start it and to answer its calls.
const PRELUDE: &str = include_str!("prelude.js");

pub enum Step {
    /// To be answered with the same `id`.
    Call { id: u32, name: String, arguments: String },
    /// What the program printed and returned, or how it failed.
    Done(Result<String, String>),
}

pub struct Data {
    pub text: String,
    /// Other text is parsed only if it is an object or an array.
    pub is_json: bool,
}

pub type Answer = (u32, Result<Data, String>);

/// Runs `code` on a thread, which ends soon after the receiver is dropped. [`MAX_CALLS`] bounds both channels.
pub fn start(code: String) -> std::io::Result<(mpsc::UnboundedReceiver<Step>, mpsc::UnboundedSender<Answer>)> {
    let (steps, step_receiver) = mpsc::unbounded_channel();
    let (answer_sender, answers) = mpsc::unbounded_channel();
    std::thread::Builder::new().stack_size(MAX_STACK * 8).spawn(move || {
        let printed = Rc::default();
        let outcome = run(&code, &steps, answers, &printed);
        let printed = printed.take();
        steps
            .send(Step::Done(
                outcome.map(|value| format!("{printed}{value}")).map_err(|error| format!("{printed}{error}")),
            ))
            .ok();
    })?;
    Ok((step_receiver, answer_sender))
}

fn run(
    code: &str,
    steps: &mpsc::UnboundedSender<Step>,
    mut answers: mpsc::UnboundedReceiver<Answer>,
    printed: &Rc<RefCell<String>>,
) -> Result<String, String> {
    let runtime = Runtime::new().map_err(|error| error.to_string())?;
    runtime.set_memory_limit(MAX_MEMORY);
    runtime.set_max_stack_size(MAX_STACK);
    let deadline = Rc::new(Cell::new(Instant::now() + MAX_COMPUTING));
    let must_stop = {
        let (deadline, steps) = (deadline.clone(), steps.clone());
        move || Instant::now() > deadline.get() || steps.is_closed()
    };
    runtime.set_interrupt_handler(Some(Box::new(must_stop.clone())));
    runtime.set_host_promise_rejection_tracker(Some(Box::new(|ctx, promise, error, is_handled| {
        let track = ctx.globals().get::<_, Function>("onrejection");
        track.and_then(|track| track.call::<_, ()>((promise, error, is_handled))).ok();
    })));
    let context = Context::full(&runtime).map_err(|error| error.to_string())?;
    let (calls, outcome) = (Rc::new(Cell::new(0)), Rc::new(RefCell::new(None)));

    let request = {
        let (steps, calls) = (steps.clone(), calls.clone());
        // What waits to be sent lies outside the engine's own limit on memory.
        let sent = Cell::new(0);
        move |ctx: Ctx, name: String, arguments: String| {
            let id = calls.get();
            sent.set(sent.get() + name.len() + arguments.len());
            if id == MAX_CALLS || sent.get() > MAX_SENT {
                let limits = format!("a program may make at most {MAX_CALLS} calls, with 64 MiB of arguments in all");
                return Err(rquickjs::Exception::throw_message(&ctx, &limits));
            }
            calls.set(id + 1);
            steps.send(Step::Call { id, name, arguments }).ok();
            Ok(id)
        }
    };
    let print = {
        let printed = printed.clone();
        move |ctx: Ctx, line: String| {
            if printed.borrow().len() + line.len() > MAX_OUTPUT {
                return Err(rquickjs::Exception::throw_message(&ctx, "a program may print at most 16 MiB"));
            }
            printed.borrow_mut().extend([line.as_str(), "\n"]);
            Ok(())
        }
    };
    let finish = {
        let outcome = outcome.clone();
        move |ok: bool, text: String| *outcome.borrow_mut() = Some(if ok { Ok(text) } else { Err(text) })
    };

    let driven = context.with(|ctx| {
        let drive = || {
            let natives = (
                Function::new(ctx.clone(), request)?,
                Function::new(ctx.clone(), print)?,
                Function::new(ctx.clone(), finish)?,
            );
            let program: Object = ctx.eval::<Function, _>(PRELUDE)?.call(natives)?;
            program.get::<_, Function>("start")?.call::<_, ()>((code,))?;
            // Calls that the program did not wait for are still seen through, so that none has an unknown outcome.
            for answered in 0.. {
                while !must_stop() && ctx.drain_jobs().is_err() {}
                let paused = Instant::now();
                let Some((id, answer)) =
                    (answered < calls.get() && !must_stop()).then(|| answers.blocking_recv()).flatten()
                else {
                    break;
                };
                deadline.set(deadline.get() + paused.elapsed());
                let ok = answer.is_ok();
                let Data { text, is_json } = answer.unwrap_or_else(|text| Data { text, is_json: false });
                program.get::<_, Function>("settle")?.call::<_, ()>((id, ok, text, is_json))?;
            }
            // An error in a function that was not awaited fails the program too.
            program.get::<_, Function>("end")?.call::<_, ()>(())
        };
        drive().catch(&ctx).map_err(|error: CaughtError| error.to_string())
    });
    if must_stop() {
        return Err(format!("the program was stopped after {} s of computing", MAX_COMPUTING.as_secs()));
    }
    driven?;
    outcome.take().unwrap_or_else(|| Err("the program waits for a promise that nothing will settle".into()))
}
