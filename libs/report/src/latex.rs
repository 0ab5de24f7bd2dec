//! The tables as LaTeX that needs no package.

use crate::{Comparison, Table};

fn escaped(text: &str) -> String {
    let of_char = |c: char| match c {
        '#' | '$' | '%' | '&' | '_' | '{' | '}' => format!("\\{c}"),
        '\\' => "\\textbackslash{}".into(),
        '~' => "\\textasciitilde{}".into(),
        '^' => "\\textasciicircum{}".into(),
        '<' => "\\textless{}".into(),
        '>' => "\\textgreater{}".into(),
        '|' => "\\textbar{}".into(),
        _ if c.is_control() => " ".into(),
        _ => c.into(),
    };
    text.chars().map(of_char).collect()
}

fn table(table: &Table) -> String {
    // Braces keep a leading `[` or `*` from being read as an option of the line break before it.
    let line = |cells: &[String], row: Option<usize>| {
        let cell = |(column, text): (usize, &String)| {
            let is_best = row.is_some_and(|row| table.best.contains(&[row, column]));
            format!("{}{{{}}}", if is_best { "\\textbf" } else { "" }, escaped(text))
        };
        cells.iter().enumerate().map(cell).collect::<Vec<_>>().join(" & ") + " \\\\\n"
    };
    let columns =
        "l".repeat(table.text_columns) + &"r".repeat(table.header.len() - table.text_columns);
    let rows: String =
        table.rows.iter().enumerate().map(|(row, cells)| line(cells, Some(row))).collect();
    format!(
        "\\begin{{table*}}\n\\centering\\footnotesize\n\\caption{{{}.}}\n\\begin{{tabular}}{{{columns}}}\n\\hline\n{}\\hline\n{rows}\\hline\n\\end{{tabular}}\n\\end{{table*}}\n\n",
        escaped(&table.caption),
        line(&table.header, None),
    )
}

pub(crate) fn tables(comparison: &Comparison) -> String {
    let mut text = format!("\\paragraph{{Methods.}} {}\n\n", escaped(&comparison.methods));
    for results in &comparison.evaluations {
        text.extend(results.labels_table().iter().map(table));
        for label in &results.labels {
            text.extend(
                label
                    .score_tables(results)
                    .iter()
                    .chain(&label.statistics_tables(results))
                    .map(table),
            );
            // LaTeX holds only so many tables back.
            text += "\\clearpage\n\n";
        }
    }
    text.extend(comparison.findings.cost_table().iter().map(table));
    text
}
