//! The statistics against SciPy 1.17, and in simulation.

use serde_json::Value;
use willis_random::{Key, Stream};
use willis_scoring::Metric;
use willis_scoring::statistics::{Observations, Subject, Verdict, compare, holm};

fn observed(metric: Metric, subjects: impl IntoIterator<Item = Vec<f64>>) -> Observations {
    Observations {
        metric,
        subjects: subjects.into_iter().map(|by_seed| Subject { fold: 0, by_seed }).collect(),
    }
}

/// `benches/references/scipy_statistics.py` writes the cases.
#[test]
fn tests_and_intervals_match_scipy() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("scipy.json")).unwrap();
    assert_eq!(cases.len(), 14);
    for case in cases {
        let numbers = |key: &str| serde_json::from_value::<Vec<f64>>(case[key].clone()).unwrap();
        let [first, second] = ["first", "second"]
            .map(|key| observed(Metric::Dice, numbers(key).into_iter().map(|own| vec![own])));
        let (estimate, difference) = (first.estimate(), compare(&[[&first, &second]]).remove(0));
        let found = [
            [estimate.sd.unwrap(), difference.p],
            estimate.interval.unwrap(),
            difference.interval.unwrap(),
        ]
        .concat();
        let expected = [
            ["sd", "p"].map(|key| case[key].as_f64().unwrap()).into(),
            numbers("interval"),
            numbers("difference_interval"),
        ]
        .concat();
        assert!(
            found.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-7),
            "{found:?} is not {expected:?}"
        );
        assert!(difference.these_weights_only);
    }
}

#[test]
fn holm_never_lets_a_larger_p_value_overtake() {
    assert_eq!(holm(&[0.5, 0.0625, 0.125, 0.140625]), [0.5, 0.25, 0.375, 0.375]);
    assert_eq!(holm(&[0.75, 0.875]), [1.0, 1.0]);
}

#[test]
fn missing_the_hard_cases_does_not_pay() {
    // The second model is a little closer on the easy subjects, and misses all the others.
    let steady = observed(
        Metric::Hd95,
        (0..40).map(|i| vec![if i % 2 == 0 { 2.0 } else { 9.0 + f64::from(i) }]),
    );
    let shy =
        observed(Metric::Hd95, (0..40).map(|i| vec![if i % 2 == 0 { 1.9 } else { f64::INFINITY }]));
    assert!(shy.estimate().mean < steady.estimate().mean && shy.estimate().infinite == 20);
    let found = compare(&[[&shy, &steady], [&steady, &shy], [&shy, &shy]]);
    assert_eq!(
        found.iter().map(|own| own.verdict).collect::<Vec<_>>(),
        [Verdict::Worse, Verdict::Better, Verdict::CannotTell]
    );
    assert_eq!((found[0].finite, found[0].not_finite), (20, 20));

    let [near, lost] =
        [1.0, f64::INFINITY].map(|value| observed(Metric::Hd95, vec![vec![value]; 12]));
    assert_eq!(compare(&[[&near, &lost]])[0].verdict, Verdict::Better);

    // Where there is no lesion, silence is perfect and a false one infinitely far.
    let [silent, noisy] =
        [f64::NAN, f64::INFINITY].map(|value| observed(Metric::Hd95, vec![vec![value]; 10]));
    assert_eq!(compare(&[[&silent, &noisy]])[0].verdict, Verdict::Better);
    assert_eq!((silent.estimate().undefined, silent.estimate().mean), (10, None));
}

#[test]
fn the_number_of_seeds_makes_no_difference_by_itself() {
    let [one, three] = [1, 3].map(|seeds| observed(Metric::LesionF1, vec![vec![0.8; seeds]; 30]));
    assert_eq!(compare(&[[&one, &three]])[0].p, 1.0);
}

#[test]
fn a_lucky_seed_is_not_a_better_model() {
    let with_luck = |luck: [f64; 3]| {
        observed(Metric::Dice, (0..60).map(|i| luck.map(|own| own + f64::from(i) / 100.0).into()))
    };
    let (lucky, plain, good) =
        (with_luck([0.06, 0.0, 0.0]), with_luck([0.0; 3]), with_luck([0.05, 0.06, 0.055]));
    let found = compare(&[[&lucky, &plain], [&good, &plain]]);
    assert!(found[0].p_holm < 1e-6 && !found[0].these_weights_only);
    assert_eq!([found[0].verdict, found[1].verdict], [Verdict::CannotTell, Verdict::Better]);
}

/// Skewed like Dice on stroke scans: most subjects near 0.8, with a long tail to 0.
fn dice(ease: f64) -> f64 {
    0.95 / (1.0 + (-ease).exp())
}

/// `luck` is the deviation of a run's effect on the ease of its subjects.
fn simulate(
    eases: &[f64],
    [folds, seeds]: [usize; 2],
    luck: f64,
    stream: &mut Stream,
) -> Observations {
    let runs: Vec<_> = (0..folds * seeds).map(|_| luck * f64::from(stream.normal())).collect();
    let subject = |(index, ease): (usize, &f64)| {
        let fold = index % folds;
        let by_seed = runs[fold * seeds..][..seeds]
            .iter()
            .map(|run| dice(ease + run + 0.4 * f64::from(stream.normal())));
        Subject { fold, by_seed: by_seed.collect() }
    };
    Observations { metric: Metric::Dice, subjects: eases.iter().enumerate().map(subject).collect() }
}

#[test]
fn intervals_cover_and_equal_models_are_seldom_called_different() {
    const STUDIES: usize = 3000;
    let stream = &mut Key::new(1).stream();
    let draw_eases = |count, stream: &mut Stream| {
        Vec::from_iter((0..count).map(|_| 1.3 + 1.6 * f64::from(stream.normal())))
    };
    for (design, luck) in [
        ([5, 3], 0.0),
        ([5, 3], 0.15),
        ([5, 3], 0.4),
        ([1, 3], 0.15),
        ([1, 5], 0.15),
        ([5, 1], 0.0),
    ] {
        let truth = simulate(&draw_eases(1_000_000, stream), [1_000_000, 1], luck, stream)
            .estimate()
            .mean
            .unwrap();
        for subjects in [50, 250] {
            let (mut covered, mut covered_difference, mut called) = (0, 0, [0; 2]);
            for _ in 0..STUDIES {
                let eases = draw_eases(subjects, stream);
                let [a, b, c] = [(); 3].map(|()| simulate(&eases, design, luck, stream));
                let differences = compare(&[[&a, &b], [&a, &c], [&b, &c]]);
                let covers =
                    |[low, high]: [f64; 2], value| usize::from((low..=high).contains(&value));
                covered += covers(a.estimate().interval.unwrap(), truth);
                covered_difference += covers(differences[0].interval.unwrap(), 0.0);
                // One pair alone, and any of three.
                for (called, family) in called.iter_mut().zip([compare(&[[&a, &b]]), differences]) {
                    *called +=
                        usize::from(family.iter().any(|own| own.verdict != Verdict::CannotTell));
                }
            }
            let [covered, covered_difference, called] =
                [covered, covered_difference, called[0].max(called[1])]
                    .map(|count| 100.0 * count as f64 / STUDIES as f64);
            println!(
                "{design:?}, luck {luck}, {subjects} subjects: {covered:.1}% and {covered_difference:.1}% covered, {called:.1}% called"
            );
            assert!(
                [covered, covered_difference].iter().all(|own| (93.0..=97.0).contains(own))
                    && called <= 6.0
            );
        }
    }
}
