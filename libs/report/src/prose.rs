//! The sentences of a report.

use std::collections::{BTreeMap, BTreeSet};

use willis_scoring::Metric;
use willis_scoring::statistics::Verdict;

use crate::comparison::{Comparison, DICE_VARIANTS, LabelResults, Paired, RowResults};
use crate::tables::{interval, p_value, signed};
use crate::{Evaluation, Findings, Role, Stretch, TrainedModel};

/// Budgets within this factor count as equal: an epoch of slices differs from fold to fold.
const SAME_BUDGET: f64 = 1.05;

fn list<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

impl TrainedModel {
    pub(crate) fn stretches(&self) -> impl Iterator<Item = &Stretch> {
        self.runs.iter().flat_map(|run| &run.history.stretches)
    }

    /// The mean over its runs.
    pub(crate) fn steps(&self) -> u64 {
        self.runs.iter().map(|run| run.steps).sum::<u64>() / self.runs.len() as u64
    }

    pub(crate) fn samples_seen(&self) -> u64 {
        self.steps() * self.batch as u64
    }

    fn describe(&self) -> String {
        let Self { name, architecture, recipe, batch, .. } = self;
        let start = if self.is_pretrained { "pretrained" } else { "random" };
        let mut text = format!(
            "{name} is {architecture} under the {recipe} recipe on {}, trained from {start} weights for {} steps of \
             {batch} samples of {}, with seeds {}",
            list(&self.channels, " and "),
            self.steps(),
            list(&self.size, "×"),
            list(&self.seeds, ", "),
        );
        if !self.departures.is_empty() {
            let departures = self.departures.iter().map(|(key, value)| format!("{key} = {value}"));
            text += &format!("; it departs from the recipe in {}", list(departures, ", "));
        }
        if self.stretches().any(|own| own.is_rounded) {
            text += "; gradients were rounded to bf16 between workers";
        }
        if self.is_post_processed {
            text += "; small components were removed by rules that its other folds chose";
        }
        if !self.test_folds.is_empty() {
            let folds = list(self.test_folds.iter().map(|folds| list(folds, ", ")), " or ");
            text += &format!("; the test set was predicted by the ensemble of folds {folds}");
        }
        text + "."
    }
}

fn externals(findings: &Findings) -> BTreeSet<&str> {
    let rows = findings.evaluations.iter().flat_map(|own| &own.rows);
    rows.filter(|row| row.role == Role::External).map(|row| &*row.name).collect()
}

pub(crate) fn methods(findings: &Findings) -> String {
    let Findings { version, data, data_digest, split, .. } = findings;
    let data_digest = &data_digest[..16];
    let mut sentences = vec![format!(
        "Models were compared with Willis {version} on {data} (digest of the channels and masks used: {data_digest}), {split}."
    )];
    let scored = |own: &Evaluation| {
        format!("{}: {} subjects were scored.", own.title, own.by_subject(|_| true).len())
    };
    sentences.extend(findings.evaluations.iter().map(scored));
    sentences.extend(findings.models.iter().map(TrainedModel::describe));
    sentences.extend(
        externals(findings).iter().map(|name| format!("{name} is another tool's predictions.")),
    );
    sentences.push(format!(
        "Predictions were scored on each scan's own grid. A case or slice that is empty in truth and prediction has Dice 1. \
         Surface distances follow MONAI's definitions, in millimetres; ASD runs from prediction to truth. They are infinite \
         where one mask is empty and undefined where both are; means leave those subjects out, and tables count them. Lesions \
         are {}-connected components, matched as in ISLES 2022. Each subject's values were averaged over their cases and the \
         seeds. Intervals are 95% t intervals over subjects, widened by the variance between runs where there are several \
         seeds. Models were compared by two-sided Wilcoxon signed-rank tests, in which infinite distances rank worst, with \
         Holm's correction over all pairs and labels of a metric. A model is called better only if its mean lead also exceeds \
         the standard deviation between seeds, and what subjects and runs could produce by chance.",
        u8::from(findings.connectivity)
    ));
    sentences.join(" ")
}

/// How the models differ in more than their networks.
pub(crate) fn unequal_terms(findings: &Findings) -> Vec<String> {
    let models = &findings.models;
    let differ = |subject: &str, value: fn(&TrainedModel) -> String| {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        models.iter().for_each(|model| groups.entry(value(model)).or_default().push(&model.name));
        let each = groups.iter().map(|(value, names)| format!("{value} for {}", list(names, ", ")));
        (groups.len() > 1).then(|| format!("The models differ in {subject}: {}.", list(each, "; ")))
    };
    let is_unequal = |amount: fn(&TrainedModel) -> u64| {
        models
            .iter()
            .any(|a| models.iter().any(|b| amount(a) as f64 > SAME_BUDGET * amount(b) as f64))
    };
    let budget = differ("budget", |own| format!("{} steps of {}", own.steps(), own.batch))
        .filter(|_| is_unequal(TrainedModel::steps) || is_unequal(TrainedModel::samples_seen));
    let notes = [
        budget,
        differ("recipe", |own| own.recipe.clone()),
        differ("pretraining", |own| {
            if own.is_pretrained { "pretrained" } else { "random weights" }.into()
        }),
        differ("input", |own| list(&own.channels, "+")),
        mixed_builds(models),
    ];
    let unknown = externals(findings).into_iter().map(|name| {
        format!("{name} was trained elsewhere: its budget, and whether it had seen these cases, are not known here.")
    });
    notes.into_iter().flatten().chain(unknown).collect()
}

fn mixed_builds(models: &[TrainedModel]) -> Option<String> {
    const MOST_NAMED: usize = 5;
    let mut runs: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for (model, run) in
        models.iter().flat_map(|model| model.runs.iter().map(move |run| (model, run)))
    {
        for stretch in &run.history.stretches {
            let name = format!("{} fold {} seed {}", model.name, run.fold, run.seed);
            runs.entry(&stretch.build).or_default().insert(name);
        }
    }
    let each = runs.iter().map(|(build, names)| match names.len() {
        ..=MOST_NAMED => format!("{build} for {}", list(names, ", ")),
        count => format!("{build} for {count} runs"),
    });
    (runs.len() > 1)
        .then(|| format!("Different builds of Willis trained the runs: {}.", list(each, "; ")))
}

/// Where the ways of averaging Dice disagree, or flatter an empty prediction, which is the last row.
pub(crate) fn dice_notes(rows: &[RowResults]) -> Vec<String> {
    let (nothing, mut notes) = (rows.last().expect("a row predicts nothing"), Vec::new());
    let (mut orders, mut leads) = (Vec::<(String, Vec<_>)>::new(), BTreeSet::new());
    for [key, title] in &DICE_VARIANTS[..4] {
        let (dice, title) = (
            |row: &RowResults| row.dice[key].unwrap_or(1.0),
            title.to_lowercase().replace(',', ""),
        );
        let mut ranked: Vec<_> = rows.iter().filter(|row| row.role != Role::Reference).collect();
        ranked.sort_by(|a, b| dice(b).total_cmp(&dice(a)));
        let beaten: Vec<_> =
            ranked.iter().filter(|row| dice(row) < dice(nothing)).map(|row| row.model).collect();
        if !beaten.is_empty() {
            notes.push(format!(
                "Predicting nothing beats {} in Dice ({title}).",
                list(beaten, ", ")
            ));
        }
        let ties = ranked.chunk_by(|a, b| dice(a) == dice(b));
        let order = list(ties.map(|tied| list(tied.iter().map(|row| row.model), " = ")), " > ");
        for (place, first) in ranked.iter().enumerate() {
            leads.extend(
                ranked[place..]
                    .iter()
                    .filter(|row| dice(row) < dice(first))
                    .map(|row| [first.model, row.model]),
            );
        }
        match orders.iter_mut().find(|(own, _)| *own == order) {
            Some((_, titles)) => titles.push(title),
            None => orders.push((order, vec![title])),
        }
    }
    if leads.iter().any(|&[first, second]| leads.contains(&[second, first])) {
        let each = orders.iter().map(|(order, titles)| format!("{order} ({})", list(titles, ", ")));
        notes.push(format!("The Dice variants rank the models differently: {}.", list(each, "; ")));
    }
    notes
}

impl Paired<'_> {
    fn sentence(&self) -> String {
        let (Self { first, second, .. }, own) = (self, &self.difference);
        let verdict = match own.verdict {
            Verdict::CannotTell => format!(
                "{first} against {second}: cannot tell, as {}",
                own.reason.unwrap_or_default()
            ),
            verdict => format!("{first} is {verdict} than {second}"),
        };
        let scope = if own.these_weights_only {
            " With one seed, this concerns those weights only."
        } else {
            ""
        };
        let (difference, interval, p) =
            (signed(own.difference), interval(own.interval), p_value(own.p_holm));
        format!(
            "{verdict} (volume Dice {difference}, 95% interval {interval}, corrected p {p}).{scope}"
        )
    }
}

impl LabelResults<'_> {
    /// The verdicts in Dice, and the notes.
    pub(crate) fn conclusions(&self) -> Vec<String> {
        let verdicts = self.comparisons.iter().filter(|own| own.metric == Metric::Dice);
        verdicts.map(Paired::sentence).chain(self.notes.clone()).collect()
    }
}

impl Comparison<'_> {
    /// What a reader of the main table must know.
    pub(crate) fn legend(&self) -> String {
        let has_one_seed = self
            .findings
            .evaluations
            .iter()
            .flat_map(|own| &own.rows)
            .any(|row| row.role != Role::Reference && row.trials.len() == 1);
        format!(
            "A slice or case that is empty in both masks is null, and has Dice 1. Lesions are {}-connected.\n{}",
            u8::from(self.connectivity),
            if has_one_seed {
                "The interval of a model with one seed concerns those weights only.\n"
            } else {
                ""
            }
        )
    }

    /// For a terminal: the main table and the conclusions of each label, and the notes.
    pub fn summary(&self, draw: impl Fn(&crate::Table) -> String) -> String {
        let mut text = String::new();
        for (results, label) in
            self.evaluations.iter().flat_map(|own| own.labels.iter().map(move |label| (own, label)))
        {
            let table = label.main_table(results);
            text += &format!("{}\n\n{}\n\n", table.caption, draw(&table));
            text.extend(label.conclusions().into_iter().map(|line| line + "\n"));
            text = text.trim_end().to_owned() + "\n\n";
        }
        text += &self.legend();
        text + &self.notes.iter().map(|note| format!("{note}\n")).collect::<String>()
    }
}
