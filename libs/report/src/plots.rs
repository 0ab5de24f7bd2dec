//! Plots as inline SVG. They take their colours from the page's style.

use maud::{Html, html};

use crate::{Run, TrainedModel};

/// As many as `style.css` has.
const SERIES_COLOURS: usize = 8;
/// Of a row in an interval plot, and of a character in its labels; in pixels.
const ROW_HEIGHT: f64 = 26.0;
const CHARACTER_WIDTH: f64 = 7.0;
/// The area within the axes of a curve or a histogram.
const AREA: [[f64; 2]; 2] = [[52.0, 330.0], [170.0, 10.0]];

/// A linear map from values to pixels, whose ends are round numbers.
struct Axis {
    ticks: Vec<f64>,
    decimals: usize,
    pixels: [f64; 2],
}

impl Axis {
    fn around(values: impl IntoIterator<Item = f64>, pixels: [f64; 2]) -> Self {
        let range =
            values.into_iter().map(|own| [own; 2]).reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])]);
        let [low, high] = range.unwrap_or([0.0, 1.0]);
        let rough = (high - low).max(1e-4 * high.abs().max(1.0)) / 5.0;
        let power = 10f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|own| own * power)
            .into_iter()
            .find(|&step| step >= rough)
            .unwrap_or(10.0 * power);
        let first = (low / step).floor() as i64;
        let ticks = (first..=((high / step).ceil() as i64).max(first + 1))
            .map(|tick| tick as f64 * step)
            .collect();
        Self { ticks, decimals: (-step.log10() - 1e-9).ceil() as usize, pixels }
    }

    fn at(&self, value: f64) -> f64 {
        let share = (value - self.ticks[0]) / (self.ticks[self.ticks.len() - 1] - self.ticks[0]);
        (10.0 * (self.pixels[0] + share * (self.pixels[1] - self.pixels[0]))).round() / 10.0
    }

    /// As the horizontal axis of an area from `bottom` to `top`.
    fn below(&self, [bottom, top]: [f64; 2], title: &str) -> Html {
        html! {
            @for &tick in &self.ticks {
                line.grid x1=(self.at(tick)) x2=(self.at(tick)) y1=(top) y2=(bottom) {}
                text x=(self.at(tick)) y=(bottom + 15.0) text-anchor="middle" { (format!("{tick:.*}", self.decimals)) }
            }
            text x=((self.pixels[0] + self.pixels[1]) / 2.0) y=(bottom + 33.0) text-anchor="middle" { (title) }
        }
    }
}

fn figure(caption: &str, [width, height]: [f64; 2], content: Html) -> Html {
    html! {
        figure.plot {
            figcaption { (caption) }
            svg width=(width) viewBox={ "0 0 " (width) " " (height) } role="img" aria-label=(caption) { (content) }
        }
    }
}

/// Horizontal lines across [`AREA`], each at a pixel and with a label.
fn levels(levels: impl Iterator<Item = (f64, String)>) -> Html {
    html! {
        @for (y, label) in levels {
            line.grid x1=(AREA[0][0]) x2=(AREA[0][1]) y1=(y) y2=(y) {}
            text x=(AREA[0][0] - 6.0) y=(y + 4.0) text-anchor="end" { (label) }
        }
    }
}

/// A label, a mean and its interval.
pub(crate) type Interval = (String, f64, Option<[f64; 2]>);

/// `mark` is a value that is always in view, with a line.
pub(crate) fn intervals(caption: &str, title: &str, rows: &[Interval], mark: Option<f64>) -> Html {
    let left = 24.0
        + CHARACTER_WIDTH * rows.iter().map(|row| row.0.chars().count()).max().unwrap_or(0) as f64;
    let values = rows.iter().flat_map(|&(_, mean, ends)| ends.unwrap_or([mean; 2]));
    let (axis, bottom) =
        (Axis::around(values.chain(mark), [left, left + 280.0]), ROW_HEIGHT * rows.len() as f64);
    let content = html! {
        (axis.below([bottom, 0.0], title))
        @if let Some(mark) = mark { line.mark x1=(axis.at(mark)) x2=(axis.at(mark)) y1="0" y2=(bottom) {} }
        @for (index, (label, mean, ends)) in rows.iter().enumerate() {
            @let y = ROW_HEIGHT * (index as f64 + 0.5);
            text x=(left - 16.0) y=(y + 4.0) text-anchor="end" { (label) }
            @if let Some([low, high]) = ends { line.data x1=(axis.at(*low)) x2=(axis.at(*high)) y1=(y) y2=(y) {} }
            circle cx=(axis.at(*mean)) cy=(y) r="4" {}
        }
    };
    figure(caption, [left + 305.0, bottom + 40.0], content)
}

/// A line in a plot over the steps of training.
pub struct Curve {
    /// Shown when it is pointed at.
    pub title: String,
    /// Curves of one series have one colour.
    pub series: usize,
    /// Steps and values.
    pub points: Vec<[f64; 2]>,
}

/// The style class that gives a series its colour.
pub fn series_class(series: usize) -> String {
    format!("series-{}", series % SERIES_COLOURS)
}

/// Overlaid curves, on axes that start at 0.
pub fn curves(caption: &str, curves: &[Curve]) -> Html {
    let points = || curves.iter().flat_map(|curve| &curve.points).chain([&[0.0; 2]]);
    let [x, y] = [0, 1].map(|axis| Axis::around(points().map(|point| point[axis]), AREA[axis]));
    let content = html! {
        (x.below(AREA[1], "step"))
        (levels(y.ticks.iter().map(|&tick| (y.at(tick), format!("{tick:.*}", y.decimals)))))
        @for Curve { title, series, points } in curves {
            @if let [[step, value]] = points[..] {
                circle class=(series_class(*series)) cx=(x.at(step)) cy=(y.at(value)) r="2" { title { (title) } }
            } @else {
                @let points = points.iter().map(|&[step, value]| format!("{},{} ", x.at(step), y.at(value)));
                polyline class=(series_class(*series)) points=(points.collect::<String>()) { title { (title) } }
            }
        }
    };
    figure(caption, [355.0, 210.0], content)
}

/// A line for each run.
pub(crate) fn losses(model: &TrainedModel) -> Html {
    let curve = |run: &Run| Curve {
        title: format!("fold {}, seed {}", run.fold, run.seed),
        series: 0,
        points: run.history.points().iter().map(|own| [own.step as f64, own.loss]).collect(),
    };
    curves(
        &format!("{}: training loss of each run", model.name),
        &Vec::from_iter(model.runs.iter().map(curve)),
    )
}

/// On a logarithmic scale, since most slices hold no lesion.
pub(crate) fn histogram(counts: &[usize]) -> Html {
    let ([left, right], [bottom, top]) = (AREA[0], AREA[1]);
    let decades = counts.iter().max().map_or(1, |&most| most.max(1).ilog10() + 1);
    // The scale starts half a decade below 1, so that a single slice shows.
    let y =
        |count: f64| bottom + (top - bottom) * (count.log10() + 0.5) / (f64::from(decades) + 0.5);
    let width = (right - left) / counts.len() as f64;
    let content = html! {
        (levels((0..=decades).map(|decade| 10u64.pow(decade)).map(|count| (y(count as f64), count.to_string()))))
        @for (index, &count) in counts.iter().enumerate() {
            @let x = left + width * index as f64;
            @if count > 0 {
                rect x=(x + 0.1 * width) width=(0.8 * width) y=(y(count as f64)) height=(bottom - y(count as f64)) {
                    title { (count) " slices" }
                }
            }
            @if index.is_multiple_of(counts.len().div_ceil(12)) {
                text x=(x + width / 2.0) y=(bottom + 15.0) text-anchor="middle" { (index) }
            }
        }
        text x=((left + right) / 2.0) y=(bottom + 33.0) text-anchor="middle" { "8-connected components in the true mask" }
    };
    figure("The dataset's axial slices", [355.0, 210.0], content)
}
