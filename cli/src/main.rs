//! The `tagweave` command.

fn main() -> std::process::ExitCode {
    tagweave_cli::main(&tagweave::Registry::default())
}
