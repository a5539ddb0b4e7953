//! Results, as Markdown.

/// Whether it holds, and what it is.
pub type Target = (bool, String);

/// The first `texts` columns are set to the left, and the rest to the right.
pub fn print_table<const N: usize>(headings: [&str; N], texts: usize, rows: impl IntoIterator<Item = [String; N]>) {
    println!("| {} |", headings.join(" | "));
    println!("|{}{}", "---|".repeat(texts), "--:|".repeat(N - texts));
    rows.into_iter().for_each(|row| println!("| {} |", row.join(" | ")));
    println!();
}

pub fn figure(value: Option<f64>, decimals: usize) -> String {
    value.map_or("–".into(), |value| format!("{value:.decimals$}"))
}
