//! The options that set parameters, which every subcommand takes.

use std::ffi::OsString;
use std::path::{self, PathBuf};

use tagweave::{Registry, Session};
use tagweave_common::parameters::{ENVIRONMENT_PREFIX, OPEN_MPI_PREFIX, Origin, TUNE_VARIABLE};
use tagweave_common::{Parameters, Result};
use tagweave_pml::parameters::PML;
use tagweave_pml::select::provider_filter;

/// `--mca` and `--tune`.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Settings {
    /// Set a parameter; `tagweave info --params` lists them
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    pub mca: Vec<String>,
    /// Read parameters from a file of `NAME = VALUE` lines
    #[arg(long, value_name = "FILE")]
    pub tune: Option<PathBuf>,
}

impl Settings {
    /// Every parameter, from all its sources. A wrong name or value is an error.
    pub fn parameters(&self, registry: &Registry) -> Result<Parameters> {
        let mut parameters = Parameters::new(Session::builder().registry(registry.clone()).specs());
        parameters.load(self.tune.as_deref())?;
        for [name, value] in self.mca.as_chunks().0 {
            parameters.set(name, value, Origin::CommandLine)?;
        }
        provider_filter(registry, &parameters)?;
        Ok(parameters)
    }

    /// The environment variables that hand these options on to ranks.
    pub(crate) fn variables(&self, parameters: &Parameters) -> Vec<(OsString, OsString)> {
        let (mut variables, component) = (Vec::new(), Registry::default().specs());
        for setting in parameters.iter().filter(|setting| setting.origin == Origin::CommandLine) {
            let name = setting.spec.name;
            variables.push((format!("{ENVIRONMENT_PREFIX}{name}").into(), (&setting.text).into()));
            if component.iter().any(|spec| spec.name == name) {
                variables.push((format!("{OPEN_MPI_PREFIX}{name}").into(), (&setting.text).into()));
            }
            // An Open MPI program must not run on its stock PML in silence when a provider was named.
            if name == PML.spec.name {
                variables.push(("OMPI_MCA_pml".into(), "tagweave".into()));
            }
        }
        if let Some(file) = &self.tune {
            // A rank may change its working folder before it reads the file.
            let file = path::absolute(file).unwrap_or_else(|_| file.clone());
            variables.push((TUNE_VARIABLE.into(), file.into()));
        }
        variables
    }
}
