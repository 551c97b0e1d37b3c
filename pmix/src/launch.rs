//! Reads from the environment how this process was started, and says how it should have been.

use std::env;
use std::ffi::OsStr;
use std::fmt::Display;

use tagweave_common::{Error, Result};

/// The variables in which launchers say how many tasks they have started.
const TASK_COUNTS: [&str; 3] = ["SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"];

/// Whether a launcher has left the address of a PMIx server in the environment. One that has
/// started several tasks and left none is an error, since each would take itself for the whole job.
pub fn is_launched() -> Result<bool> {
    if env::var_os("PMIX_NAMESPACE").is_some() {
        return Ok(true);
    }
    let several = |name: &&str| task_count(name).is_some_and(|count| count > 1);
    let name = TASK_COUNTS.into_iter().find(several).unwrap_or("PMIX_RANK");
    match env::var(name) {
        Ok(value) => Err(with_remedy(format_args!(
            "this process is one of several tasks ({name}={value}), but its launcher offers no PMIx"
        ))),
        Err(_) => Ok(false),
    }
}

/// Adds the launch line that works to the reason why this one does not.
pub(crate) fn with_remedy(problem: impl Display) -> Error {
    let in_slurm = env::var_os("SLURM_STEP_NUM_TASKS").is_some();
    let launcher = if in_slurm { "srun --mpi=pmix" } else { "tagweave run" };
    let tasks =
        TASK_COUNTS.into_iter().find_map(task_count).map_or("N".into(), |count| count.to_string());
    let program = shell_words(env::args_os());
    Error::unavailable(format_args!(
        "{problem}\nstart the job with: {launcher} -n {tasks} {program}"
    ))
}

fn task_count(variable: &str) -> Option<u32> {
    env::var(variable).ok()?.trim().parse().ok()
}

/// `words` as one line that a shell reads back as the same words.
pub fn shell_words(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let quote = |word: &OsStr| {
        let word = word.to_string_lossy();
        shlex::try_quote(&word).map_or_else(|_| word.to_string(), Into::into)
    };
    words.into_iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}
