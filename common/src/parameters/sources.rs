//! Reads parameters from files and the environment, the weakest source first.

use std::env;
use std::path::{Path, PathBuf};

use super::{Origin, Parameters};
use crate::{Error, Result};

/// What the environment variable of a parameter starts with.
pub const ENVIRONMENT_PREFIX: &str = "TAGWEAVE_MCA_";

/// What it starts with for the Open MPI component.
pub const OPEN_MPI_PREFIX: &str = "OMPI_MCA_pml_tagweave_";

/// The environment variable in which `--tune FILE` reaches the ranks.
pub const TUNE_VARIABLE: &str = "TAGWEAVE_TUNE";

impl Parameters {
    /// Applies the user's file, then `tune` or the file in [`TUNE_VARIABLE`], then the
    /// `OMPI_MCA_` variables whose names are known, then the `TAGWEAVE_MCA_` ones.
    pub fn load(&mut self, tune: Option<&Path>) -> Result<()> {
        let inherited = env::var_os(TUNE_VARIABLE).map(PathBuf::from);
        let user = user_file().filter(|file| file.exists());
        for file in user.as_deref().into_iter().chain(tune.or(inherited.as_deref())) {
            let text = std::fs::read_to_string(file).map_err(|cause| {
                Error::Parameter(
                    format!("cannot read the parameter file {}: {cause}", file.display()).into(),
                )
            })?;
            self.load_text(&text, file)?;
        }
        let variables: Vec<(String, String)> = env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
            .collect();
        self.load_variables(&variables)
    }

    /// Applies the text of a parameter file: lines of `NAME = VALUE` or `--mca NAME VALUE`, and
    /// comments after `#`.
    pub fn load_text(&mut self, text: &str, file: &Path) -> Result<()> {
        let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
        for (number, line) in (1..).zip(lines) {
            let line = line.split('#').next().unwrap_or_default().trim();
            if line.is_empty() {
                continue;
            }
            let origin = Origin::File(file.into(), number);
            let setting = match line.strip_prefix("--mca").or_else(|| line.strip_prefix("-mca")) {
                Some(rest) => rest.trim_start().split_once(char::is_whitespace),
                None => line.split_once('='),
            };
            let Some((name, value)) = setting else {
                return Err(Error::Parameter(
                    format!("{origin}: expected `NAME = VALUE`, found `{line}`").into(),
                ));
            };
            self.set(name, value, origin)?;
        }
        Ok(())
    }

    fn load_variables(&mut self, variables: &[(String, String)]) -> Result<()> {
        // Open MPI has many parameters that are none of ours, so only our own prefix is strict.
        for (prefix, strict) in
            [("OMPI_MCA_", false), (OPEN_MPI_PREFIX, false), (ENVIRONMENT_PREFIX, true)]
        {
            for (variable, value) in variables {
                if let Some(name) = variable.strip_prefix(prefix)
                    && (strict || self.settings.contains_key(name))
                {
                    self.set(name, value, Origin::Environment(variable.clone()))?;
                }
            }
        }
        Ok(())
    }
}

fn user_file() -> Option<PathBuf> {
    let configured = env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty());
    let folder =
        configured.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".config")))?;
    Some(folder.join("tagweave/mca-params.conf"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Parameter;
    use crate::parameters::NameFilter;

    static LIMIT: Parameter<usize> = Parameter::size("eager_limit", 1, 1 << 20, "4k", "");
    static PML: Parameter<NameFilter> = Parameter::filter("pml", "");

    fn read(text: &str) -> Result<Parameters> {
        let mut parameters = Parameters::new([&LIMIT.spec, &PML.spec]);
        parameters.load_text(text, Path::new("tune.conf")).map(|()| parameters)
    }

    #[test]
    fn a_file_as_people_type_it_reads_like_a_clean_one() {
        for text in [
            "eager_limit=65536\npml=^ucx,ofi",
            "\u{feff}# mine\r\n\r\n EAGER_LIMIT = \"64 KiB\" # why\r\npml = '^UCX, ofi,'\r\n",
            "# mine\reager_limit=64k\rpml=^ucx,ofi\r",
            "--mca eager_limit\t64k\n-mca pml ^ucx,ofi\n",
        ] {
            let parameters = read(text).unwrap();
            assert_eq!(parameters.get(&LIMIT), 65536);
            let filter = parameters.get(&PML);
            assert!(filter.allows("shm") && !filter.allows("ucx") && !filter.allows("ofi"));
        }
    }

    #[test]
    fn a_mistake_names_its_line_and_the_remedy() {
        for (text, expected) in [
            (
                "\neager_limt = 1",
                "unknown parameter `eager_limt`; the nearest is `eager_limit` (set by tune.conf:2)",
            ),
            ("eager_limit = 2m", "it takes a whole number from 1 to 1048576"),
            ("eager_limit = 1.5k", "cannot be `1.5k`"),
            ("pml = ucx,^ofi", "^a,b to leave those out"),
            ("pml ucx", "tune.conf:1: expected `NAME = VALUE`"),
        ] {
            let message = read(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn our_variables_beat_open_mpis_and_only_ours_must_be_known() {
        let variables = |pairs: &[(&str, &str)]| -> Vec<_> {
            pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
        };
        let mut parameters = read("").unwrap();
        let mixed = [
            ("TAGWEAVE_MCA_eager_limit", "7"),
            ("OMPI_MCA_eager_limit", "9"),
            ("OMPI_MCA_btl", "self"),
        ];
        parameters.load_variables(&variables(&mixed)).unwrap();
        assert_eq!(parameters.get(&LIMIT), 7);
        assert!(parameters.load_variables(&variables(&[("TAGWEAVE_MCA_btl", "self")])).is_err());
    }
}
