//! The `tagweave` command as a library, so that another crate can build it with more in it.

mod bench;
mod info;
mod job;
mod manual;
mod print;
pub mod run;
mod settings;
mod spelling;
mod steer;
mod validate;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tagweave::Registry;

pub use settings::Settings;

const FIRST_STEPS: &str = "\
`tagweave run -n 4 ./program` launches four ranks, and `tagweave info` shows what this machine has.
`make install` and the binary archive put the manual in PREFIX/share/doc/tagweave.";

/// Tagged messages between the processes of a parallel job
#[derive(Parser)]
#[command(name = "tagweave", version, after_help = FIRST_STEPS)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Launch a job on this machine
    Run(run::Arguments),
    /// List the processes of your elastic jobs
    Ps(steer::Ps),
    /// Add processes to an elastic job
    Grow(steer::Grow),
    /// Take processes from an elastic job
    Shrink(steer::Shrink),
    /// Run a program, such as a monitor, that can visit an elastic job
    Attach(steer::Attach),
    /// Show the providers, devices and parameters of this machine
    Info(info::Arguments),
    /// Time messages between two ranks
    Bench(bench::Arguments),
    /// Run the conformance suite
    Validate(validate::Arguments),
    /// Print the script with which a shell completes this command
    Completions(manual::Completions),
    /// Write this command's man pages to a folder
    ManPages(manual::ManPages),
    #[command(name = run::GUARD, hide = true)]
    Guard(run::Guard),
}

/// Does what the process's arguments say, with the providers of `registry`.
pub fn main(registry: &Registry) -> ExitCode {
    let outcome = match spelling::parse::<Arguments>(std::env::args_os()).command {
        Command::Run(arguments) => arguments.run(registry),
        Command::Ps(arguments) => arguments.run(),
        Command::Grow(arguments) => arguments.run(),
        Command::Shrink(arguments) => arguments.run(),
        Command::Attach(arguments) => arguments.run(),
        Command::Info(arguments) => arguments.run(registry),
        Command::Bench(arguments) => arguments.run(registry),
        Command::Validate(arguments) => arguments.run(registry),
        Command::Completions(arguments) => arguments.run(),
        Command::ManPages(arguments) => arguments.run(),
        Command::Guard(guard) => Ok(guard.run()),
    };
    outcome.unwrap_or_else(|error| {
        // There is nowhere to say that standard error is closed.
        let _ = writeln!(std::io::stderr(), "error: {error}");
        ExitCode::FAILURE
    })
}
