//! CSV and TSV files as spreadsheets save them.

use anyhow::{Context, bail, ensure};

use crate::text::{check_legible, decode_text, folded, meant};

/// Spreadsheets write semicolons where the comma is the decimal sign.
const DELIMITERS: [u8; 3] = *b",;\t";
/// What stands for an empty cell in BIDS, R, pandas and Excel.
const BLANKS: [&str; 5] = ["", "n/a", "na", "nan", "#n/a"];

/// The rows below a header, without the empty ones.
#[derive(Clone, Debug)]
pub(crate) struct Table {
    /// Its cells are in the form of [`column_name`].
    pub header: Row,
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug)]
pub(crate) struct Row {
    /// Where it starts, from 1.
    pub line: usize,
    pub cells: Vec<String>,
}

/// Whether a file's name is that of a table.
pub(crate) fn is_table(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name.ends_with(".csv") || name.ends_with(".tsv")
}

/// In lower case, with `_` between its words.
pub(crate) fn column_name(written: &str) -> String {
    folded(&written.replace(['_', '-', '.'], " ")).replace(' ', "_")
}

impl Row {
    /// `None` if the cell is blank.
    pub fn get(&self, column: usize) -> anyhow::Result<Option<&str>> {
        let cell = self.cells.get(column).filter(|cell| !BLANKS.contains(&&*cell.to_lowercase()));
        cell.map(|cell| check_legible(cell).with_context(|| format!("line {}", self.line)))
            .transpose()
    }
}

impl Table {
    /// The header is the row with the most known names, under the delimiter that gives it the most.
    /// Rows above it are titles.
    pub fn parse(file: &[u8], is_known: impl Fn(&str) -> bool) -> anyhow::Result<Self> {
        let text = decode_text(file).replace("\r\n", "\n").replace('\r', "\n");
        let known = |row: &Row| row.cells.iter().filter(|own| is_known(&column_name(own))).count();
        let mut readings = Vec::new();
        for delimiter in DELIMITERS {
            let rows = split(&text, delimiter)?;
            let header = (0..rows.len()).rev().max_by_key(|&index| known(&rows[index]));
            readings.extend(header.map(|header| (delimiter, header, rows)));
        }
        let (delimiter, header, mut rows) = (readings.into_iter().rev())
            .max_by_key(|(_, header, rows)| (known(&rows[*header]), rows[*header].cells.len()))
            .context("it is empty")?;
        let mut header = rows.drain(..=header).next_back().expect("the header is a row");
        header.cells.iter_mut().for_each(|cell| *cell = column_name(cell));
        let columns = header.cells.len();
        for Row { line, cells } in &rows {
            ensure!(
                cells.iter().skip(columns).all(String::is_empty),
                "line {line} has more cells than the header"
            );
            let is_row = |own: &str| own.matches(char::from(delimiter)).count() + 1 >= columns;
            ensure!(
                !cells.iter().any(|cell| cell.lines().skip(1).any(is_row)),
                "line {line} opens a quote that takes in the rows after it"
            );
        }
        Ok(Self { header, rows })
    }

    /// The column of the first of these names that the header has.
    pub fn find(&self, names: &[&str]) -> anyhow::Result<Option<usize>> {
        let Row { line, cells } = &self.header;
        for name in names {
            let mut own = (0..cells.len()).filter(|&column| cells[column] == *name);
            if let Some(column) = own.next() {
                ensure!(own.next().is_none(), "line {line} has two columns {name:?}");
                return Ok(Some(column));
            }
        }
        Ok(None)
    }

    /// As [`Self::find`], for a column that must be there.
    pub fn require(&self, names: &[&str]) -> anyhow::Result<usize> {
        if let Some(column) = self.find(names)? {
            return Ok(column);
        }
        self.refuse_slips(names)?;
        let Row { line, cells } = &self.header;
        bail!("line {line} has no column {:?}, only {cells:?}", names[0])
    }

    /// Refuses a column whose name is nearly one of these, none of which the header has.
    pub fn refuse_slips(&self, names: &[&str]) -> anyhow::Result<()> {
        let Row { line, cells } = &self.header;
        for cell in cells {
            if let Some(name) = meant(cell, names.iter().copied()) {
                bail!("line {line}: unknown column {cell:?}; the nearest valid name is {name:?}");
            }
        }
        Ok(())
    }
}

/// The rows that are not empty, with their cells trimmed.
fn split(text: &str, delimiter: u8) -> csv::Result<Vec<Row>> {
    // TSV has no quoting, and a lone quote must not swallow the rows after it. R writes quotes all the same.
    let quoting = delimiter != b'\t';
    let mut reader = csv::ReaderBuilder::new();
    reader.delimiter(delimiter).quoting(quoting).has_headers(false).flexible(true);
    let mut rows = Vec::new();
    for record in reader.from_reader(text.as_bytes()).into_records() {
        let record = record?;
        // A record's position lies before the empty lines that the reader passed over.
        let start = record.position().expect("it was read from a file");
        let empty_lines = text[start.byte() as usize..].bytes().take_while(|&own| own == b'\n');
        let cells: Vec<String> =
            record.iter().map(|cell| cell.trim().trim_matches('"').trim().into()).collect();
        if cells.iter().any(|cell| !cell.is_empty()) {
            rows.push(Row { line: start.line() as usize + empty_lines.count(), cells });
        }
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(text: &str) -> anyhow::Result<Table> {
        Table::parse(text.as_bytes(), |name| ["subject_id", "site"].contains(&name))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_sheet_reads_the_same_however_it_is_saved(
            delimiter in prop::sample::select(&DELIMITERS[..]),
            newline in prop::sample::select(&["\n", "\r\n", "\r"][..]),
            title in prop::sample::select(&["", "\u{feff}", "sep=;\n", "Cases, 2024; by site\n\n"][..]),
            gap in prop::sample::select(&["", "\n", "|\n", " \n\n"][..]),
            rows in prop::collection::vec(prop::array::uniform2("[a-zü][a-z ,;^]{0,6}[0-9]"), 1..5),
        ) {
            let (mut text, mut lines) = (format!("{title}Subject ID| SITE \n"), Vec::new());
            for [subject, site] in &rows {
                text += gap;
                lines.push(text.lines().count() + 1);
                text += &format!("\"{subject}\"|\"{site}\"\n");
            }
            let text = text.replace('|', &char::from(delimiter).to_string()).replace('\n', newline);
            let table = parse(&text).unwrap();
            prop_assert_eq!(table.header.cells, ["subject_id", "site"]);
            prop_assert!(table.rows.iter().map(|row| row.line).eq(lines));
            prop_assert_eq!(Vec::from_iter(table.rows.into_iter().map(|row| row.cells)), rows);
        }
    }

    #[test]
    fn what_could_be_misread_is_refused_with_its_line() {
        for (text, cause) in [
            ("subject_id,site\na,Bern, Insel\n", "line 2 has more cells"),
            ("subject_id,site\na,\"Bern\nb,Munich\n", "line 2 opens a quote"),
            ("\nsubject_id,site,Site\n", "line 2 has two columns"),
            (
                "subject_id,stie\n",
                "line 1: unknown column \"stie\"; the nearest valid name is \"site\"",
            ),
            ("\n,\n", "no column"),
            ("", "empty"),
        ] {
            let error = parse(text).and_then(|table| table.require(&["site"])).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }

    #[test]
    fn another_encoding_matters_only_in_the_cells_that_are_read() {
        let table = Table::parse(b"site,town\nA,Z\xfcrich", |name| name == "site").unwrap();
        assert_eq!(table.rows[0].get(0).unwrap(), Some("A"));
        assert!(format!("{:#}", table.rows[0].get(1).unwrap_err()).contains("UTF-8"));
    }
}
