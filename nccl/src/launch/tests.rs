//! What the unit tests of this folder share.

use super::detect::Launch;
use super::variables::Variables;
use crate::types::launch_error::LaunchError;

pub fn variables(assignments: &str) -> Variables {
    Variables::parse(assignments.split(' '))
}

pub fn launch(assignments: &str) -> Result<Launch, LaunchError> {
    Launch::read(variables(assignments), Vec::new)
}
