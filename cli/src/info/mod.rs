//! `tagweave info`: what this machine has, and which provider a job on it would get.

mod host;
mod providers;

use std::process::ExitCode;

use serde::Serialize;
use serde_json::json;
use tagweave::provider::{Capabilities, Context, Parameters};
use tagweave::{Registry, Result};
use tagweave_pml::select::Selection;

pub(crate) use self::host::Host;
use self::providers::Trial;
pub(crate) use self::providers::{Details, details};
use crate::{Settings, print};

/// The command line of `tagweave info`.
#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// List the parameters instead, with each value and where it came from
    #[arg(long)]
    params: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Serialize)]
struct ParameterRow<'a> {
    name: &'a str,
    value: &'a str,
    source: String,
    default: &'a str,
    help: &'a str,
}

impl Arguments {
    pub fn run(self, registry: &Registry) -> Result<ExitCode> {
        let parameters = self.settings.parameters(registry)?;
        let text = if self.params {
            self.parameters(&parameters)
        } else {
            self.machine(registry, &parameters)?
        };
        print::line(text).map(|()| ExitCode::SUCCESS)
    }

    fn machine(&self, registry: &Registry, parameters: &Parameters) -> Result<String> {
        let devices = &registry.devices(parameters, 0);
        let context = Context { devices, ..Context::alone(parameters) };
        let host = Host::here(parameters, devices);
        let trials: Vec<_> = registry.components().map(|it| Trial::of(it, &context)).collect();
        let selection = Selection::new(registry, &context, Capabilities::empty())?;
        let chosen = selection.choose().ok().map(|opened| opened.name);
        if self.json {
            return Ok(print::json(
                &json!({ "host": host, "providers": trials, "chosen": chosen }),
            ));
        }
        let choice = match chosen {
            Some(name) => {
                format!("A job on this machine uses {name}; `--mca pml NAME` picks another.")
            }
            None => "None of the providers that `pml` allows can be used.".into(),
        };
        let trials: Vec<_> = trials.iter().map(Trial::to_string).collect();
        Ok(format!("{host}\n{}\n{choice}", trials.join("\n")))
    }

    fn parameters(&self, parameters: &Parameters) -> String {
        let rows = parameters.iter().map(|setting| ParameterRow {
            name: setting.spec.name,
            value: &setting.text,
            source: setting.origin.to_string(),
            default: setting.spec.default,
            help: setting.spec.help,
        });
        if self.json {
            return print::json(&json!({ "parameters": rows.collect::<Vec<_>>() }));
        }
        let entry = |ParameterRow { name, value, source, help, .. }| {
            let value = if str::is_empty(value) { "\"\"" } else { value };
            format!("{name} = {value} ({source})\n    {help}")
        };
        rows.map(entry).collect::<Vec<_>>().join("\n")
    }
}

/// One indented line of a name and a value.
fn fact(f: &mut std::fmt::Formatter<'_>, name: &str, value: impl ToString) -> std::fmt::Result {
    writeln!(f, "  {name:<22} {}", value.to_string().replace('\n', &format!("\n{:25}", "")))
}
