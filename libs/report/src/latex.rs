//! The tables as LaTeX, for a document that loads `graphicx`.

use std::ops::Range;

use crate::{Comparison, Table};

const MOST_ROWS: usize = 45;
/// Shrinks the box after it to the line, unless it fits.
const FIT: &str = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}";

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

/// In parts that fit a page.
fn table(table: &Table) -> String {
    let starts = (0..table.rows.len()).step_by(MOST_ROWS);
    starts.map(|start| part(table, start..table.rows.len().min(start + MOST_ROWS))).collect()
}

fn part(table: &Table, rows: Range<usize>) -> String {
    let caption = format!("{}{}", table.caption, if rows.start > 0 { " (continued)" } else { "" });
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
    let rows: String = rows.map(|row| line(&table.rows[row], Some(row))).collect();
    format!(
        "\\begin{{table*}}\n\\centering\\footnotesize\n\\caption{{{}.}}\n{FIT}{{\\begin{{tabular}}{{{columns}}}\n\\hline\n{}\\hline\n{rows}\\hline\n\\end{{tabular}}}}\n\\end{{table*}}\n\n",
        escaped(&caption),
        line(&table.header, None),
    )
}

pub(crate) fn tables(comparison: &Comparison) -> String {
    let mut text = format!(
        "% Needs \\usepackage{{graphicx}}.\n\\paragraph{{Methods.}} {}\n\n",
        escaped(&comparison.methods)
    );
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
