//! The benchmark. It panics if a program did not really do the work.

mod compare;
mod floor;
mod interface;
mod job;
mod model;
mod programs;
mod wide;

use std::path::PathBuf;
use std::time::Duration;

use qwen_testkit::Sandbox;

const RUNS: usize = 5;

fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    match args.first().map(String::as_str) {
        Some("floor") => floor::main(&args[1..]),
        Some("peers") => compare::print(),
        Some("wide") => wide::print(args.get(1).map_or("", String::as_str)),
        _ => {
            compare::print();
            wide::print("");
        }
    }
}

fn sandbox() -> Sandbox {
    Sandbox::new(std::env::current_exe().unwrap().with_file_name("qwen"))
}

fn installed(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("QWEN_INTEROP_DIR").expect("start this through bench/run")).join(path)
}

fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// To about three digits.
fn show(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}
