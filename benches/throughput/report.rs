//! Prints results as Markdown.

/// A flag that is true if the target was met, and the target's description.
pub type Target = (bool, String);

/// Prints a table. The first `texts` columns are aligned left, and the rest are aligned right.
pub fn print_table<const N: usize>(headings: [&str; N], texts: usize, rows: impl IntoIterator<Item = [String; N]>) {
    println!("| {} |", headings.join(" | "));
    println!("|{}{}", "---|".repeat(texts), "--:|".repeat(N - texts));
    rows.into_iter().for_each(|row| println!("| {} |", row.join(" | ")));
    println!();
}

pub fn figure(value: Option<f64>, decimals: usize) -> String {
    value.map_or("–".into(), |value| format!("{value:.decimals$}"))
}
