//! `tagweave completions` and `man-pages`, which are made from the definition of the command line.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use tagweave::{Error, Result};

use crate::{Arguments, print};

#[derive(clap::Args)]
pub(crate) struct Completions {
    /// The shell that will read it
    shell: Shell,
}

#[derive(clap::Args)]
pub(crate) struct ManPages {
    /// Where to write them, such as ~/.local/share/man/man1
    #[arg(value_hint = clap::ValueHint::DirPath)]
    folder: PathBuf,
}

impl Completions {
    pub fn run(self) -> Result<ExitCode> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut public_command(), "tagweave", &mut script);
        print::line(String::from_utf8_lossy(&script).trim_end())?;
        Ok(ExitCode::SUCCESS)
    }
}

impl ManPages {
    pub fn run(self) -> Result<ExitCode> {
        let failed =
            |cause| Error::system(format_args!("write to {}", self.folder.display()), cause);
        fs::create_dir_all(&self.folder).map_err(failed)?;
        let mut whole = public_command();
        whole.build();
        for command in whole.get_subcommands().chain([&whole]) {
            let page =
                Man::new(command.clone()).source(concat!("tagweave ", env!("CARGO_PKG_VERSION")));
            page.generate_to(&self.folder).map_err(failed)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The command without its hidden subcommands, which the generators would offer too.
fn public_command() -> Command {
    let whole = Arguments::command();
    Command::new("tagweave")
        .about(whole.get_about().cloned().unwrap_or_default())
        .after_help(whole.get_after_help().cloned().unwrap_or_default())
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .disable_help_subcommand(true)
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned())
}
