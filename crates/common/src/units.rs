//! Parses sizes, rates, durations and other values as operators write them in flags and settings.

use std::time::Duration;

use crate::error::{Error, Kind, Result, bail};

/// The longest value that any timeout setting may have.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

/// Parses a size in bytes. `KB`, `MB` and so on are powers of 1000; `KiB` and a bare `K` are powers of 1024.
pub fn size(text: &str) -> Result<u64> {
    let wrong = || Error::new(Kind::Config, format!("{text:?} is not a size; write one like \"512MiB\" or \"10 GB\""));
    let (number, unit) = split(text).ok_or_else(wrong)?;
    let mut letters = unit.chars();
    let power = letters.next().and_then(|letter| "kmgtp".find(letter)).map(|at| at as i32 + 1);
    let scale = match (unit.as_str(), power, letters.as_str()) {
        ("" | "b" | "byte" | "bytes", ..) => 1.0,
        (_, Some(power), "b") => 1000f64.powi(power),
        (_, Some(power), "" | "i" | "ib") => 1024f64.powi(power),
        _ => return Err(wrong()),
    };
    Some(number * scale).filter(|bytes| *bytes < i64::MAX as f64).map(|bytes| bytes as u64).ok_or_else(wrong)
}

/// Parses a rate in bytes per second, with or without `/s`.
pub fn rate(text: &str) -> Result<u64> {
    size(text.strip_suffix("/s").unwrap_or(text).trim_end())
}

/// Parses a rate limit in bytes per second. 0 means no limit. A limit too low to upload a segment is refused.
pub fn rate_limit(text: &str) -> Result<u64> {
    if ["none", "unlimited"].contains(&text.to_lowercase().as_str()) {
        return Ok(0);
    }
    match rate(text)? {
        bytes @ 1..100_000 => {
            bail!(Config, "{text:?} is {bytes} bytes a second, and the minimum is \"100KB/s\"; for no limit, write 0")
        }
        bytes => Ok(bytes),
    }
}

/// Parses a percentage such as `10%`, and returns a number from 0 to 100.
pub fn percentage(text: &str) -> Result<f64> {
    let number = split(text).filter(|(number, unit)| *number <= 100.0 && (unit == "%" || text == "0"));
    number
        .map(|(number, _)| number)
        .ok_or_else(|| Error::new(Kind::Config, format!("{text:?} should be from \"0%\" to \"100%\"")))
}

/// Parses a price, which is a plain number.
pub fn price(text: &str) -> Result<f64> {
    let price = text.replace('_', "").parse().ok().filter(|price| (0.0..1e9).contains(price));
    price.ok_or_else(|| Error::new(Kind::Config, format!("{text:?} should be a plain number, such as 0.023")))
}

/// Parses a duration. A year is 366 days, so that data kept "for 7 years" is never deleted early.
pub fn duration(text: &str) -> Result<Duration> {
    const DAY: f64 = 86_400.0;
    let wrong =
        || Error::new(Kind::Config, format!("{text:?} is not a time; write one like \"30s\", \"12h\" or \"7 days\""));
    let (number, unit) = split(text).ok_or_else(wrong)?;
    let seconds = match unit.as_str() {
        "" if number == 0.0 => 0.0,
        "m" if text.ends_with('M') => return Err(minutes_or_months(text)),
        "ms" | "millisecond" | "milliseconds" => 0.001,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => DAY,
        "w" | "week" | "weeks" => 7.0 * DAY,
        "y" | "yr" | "yrs" | "year" | "years" => 366.0 * DAY,
        _ => return Err(wrong()),
    };
    Some(number * seconds)
        .filter(|total| *total < 10_000.0 * 366.0 * DAY)
        .map(Duration::from_secs_f64)
        .ok_or_else(wrong)
}

/// Returns the error for a duration whose unit could mean minutes or months.
pub fn minutes_or_months(text: &str) -> Error {
    Error::new(Kind::Config, format!("{text:?} could be minutes or months; write \"min\", or days"))
}

/// Parses a duration that is above zero and at most [`MAX_TIMEOUT`].
pub fn timeout(text: &str) -> Result<Duration> {
    match duration(text)? {
        time if time.is_zero() || time > MAX_TIMEOUT => {
            bail!(Config, "{text:?} should be between 1ms and 6h")
        }
        time => Ok(time),
    }
}

/// Parses a whole number from 1 to `max`.
pub fn count(text: &str, max: usize) -> Result<usize> {
    let count = text.replace('_', "").parse().ok().filter(|count| (1..=max).contains(count));
    count.ok_or_else(|| Error::new(Kind::Config, format!("{text:?} should be a whole number from 1 to {max}")))
}

/// Parses `true` or `false`. It also accepts `yes`, `no`, `on` and `off`.
pub fn boolean(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => bail!(Config, "{text:?} should be true or false"),
    }
}

/// Returns a suggestion for a misspelled word: the most similar choice, or else the list of all choices.
pub fn suggestion<'c>(wrong: &str, choices: impl IntoIterator<Item = &'c str>) -> String {
    let choices: Vec<&str> = choices.into_iter().collect();
    let similarity = |choice: &str| strsim::jaro_winkler(&wrong.to_lowercase(), &choice.to_lowercase());
    match choices.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b))) {
        Some(nearest) if similarity(nearest) > 0.75 => format!("did you mean `{nearest}`?"),
        Some(_) => format!("the choices are `{}`", choices.join("`, `")),
        None => "there are none to choose from".into(),
    }
}

/// Splits text into its leading number and its unit in lowercase.
fn split(text: &str) -> Option<(f64, String)> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && !"._".contains(c)).unwrap_or(text.len()));
    Some((number.replace('_', "").parse().ok()?, unit.trim().to_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_write_them() {
        let good = [("0", 0), ("10GB", 10_000_000_000), ("10 GiB", 10 << 30), ("1.5g", 3 << 29), ("256Mi", 256 << 20)];
        good.iter().for_each(|(text, bytes)| assert_eq!(size(text).unwrap(), *bytes, "{text}"));
        ["", "GB", "-1", "1,5GB", "10 gigs", "99999999PB", "1é"]
            .iter()
            .for_each(|text| assert!(size(text).is_err(), "{text}"));
    }

    #[test]
    fn times_parse_as_people_write_them() {
        let good = [("0", 0), ("500ms", 500), ("15m", 900_000), ("7d", 604_800_000), ("7 Days", 604_800_000)];
        good.iter().for_each(|(text, ms)| assert_eq!(duration(text).unwrap().as_millis(), *ms, "{text}"));
        ["30", "6M", "1 month", "-1d", "1e99y"].iter().for_each(|text| assert!(duration(text).is_err(), "{text}"));
    }
}
