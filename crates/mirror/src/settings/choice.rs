//! Parses a setting that has a fixed set of values.

use coldlog_common::{
    error::{Result, bail},
    units::suggestion,
};

/// Returns the choice whose name is `text`, ignoring case.
pub fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T> {
    match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
        Some((_, choice)) => Ok(*choice),
        None => bail!(Config, "{text:?} is unknown; {}", suggestion(text, choices.iter().map(|(name, _)| *name))),
    }
}
