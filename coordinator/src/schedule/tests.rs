use willis_random::Key;
use willis_study::DeviceKind;

use super::*;

/// Workers are numbered from 0.
#[derive(Default)]
struct Lab {
    workers: Vec<(Offer, f64)>,
    claims: Vec<Claim>,
    turns: Turns,
}

impl Lab {
    fn with(workers: usize) -> Self {
        let mut lab = Self::default();
        for _ in 0..workers {
            lab.join(1.0);
        }
        lab
    }

    fn join(&mut self, speed: f64) -> &mut Offer {
        let offer =
            Offer { device: "cpu".into(), precisions: vec!["f32".into()], ..Offer::default() };
        self.workers.push((offer, speed));
        &mut self.workers.last_mut().unwrap().0
    }

    /// Runs of 24 slots.
    fn submit(&mut self, user: &str, runs: usize, change: impl FnOnce(&mut Needs)) {
        let mut needs = Needs { min_workers: 1, max_workers: usize::MAX, ..Needs::default() };
        change(&mut needs);
        let (user, needs) = (user.into(), needs.into());
        let wants = Wants {
            user,
            needs,
            precision: Precision::F32,
            avoid: BTreeSet::new(),
            is_finishing: false,
        };
        self.claims.extend(vec![Claim::new(wants, 24); runs]);
    }

    /// The claims' numbers of members.
    fn decide(&mut self) -> Vec<usize> {
        let hands = (0..).zip(&self.workers).map(|(id, (offer, speed))| {
            (
                id,
                Hand {
                    offer,
                    memory_mib: 1000,
                    speed: *speed,
                    is_solitary: offer.name == "solitary",
                },
            )
        });
        decide(&hands.collect(), &mut Vec::from_iter(&mut self.claims), &mut self.turns);
        self.claims.iter().map(|claim| claim.members.len()).collect()
    }

    fn reason(&self, claim: usize) -> String {
        self.claims[claim].wants.explain(self.claims[claim].wait).to_string()
    }
}

#[test]
fn runs_go_side_by_side_before_gangs_widen() {
    let mut lab = Lab::with(4);
    lab.submit("ada", 1, |_| {});
    assert_eq!(lab.decide(), [4]);
    lab.submit("ada", 1, |_| {});
    assert_eq!(lab.decide(), [2, 2]);
    lab.submit("ada", 3, |_| {});
    assert_eq!(lab.decide(), [1, 1, 1, 1, 0]);
    assert!(lab.reason(4).contains("busy"));
}

#[test]
fn users_get_equal_shares_and_take_turns() {
    let mut lab = Lab::with(4);
    lab.submit("ada", 5, |_| {});
    lab.decide();
    lab.submit("bo", 3, |_| {});
    assert_eq!(lab.decide(), [1, 1, 0, 0, 0, 1, 1, 0]);

    let (mut lab, mut order) = (Lab::with(1), String::new());
    lab.submit("a", 3, |_| {});
    lab.submit("b", 3, |_| {});
    while let Some(running) = lab.decide().iter().position(|&members| members == 1) {
        order += &lab.claims.remove(running).wants.user;
    }
    assert_eq!(order, "ababab");
}

#[test]
fn a_higher_priority_takes_spare_workers_before_it_displaces() {
    let mut lab = Lab::with(3);
    lab.submit("ada", 2, |_| {});
    assert_eq!(lab.decide(), [2, 1]);
    lab.submit("ada", 1, |needs| needs.priority = 1);
    assert_eq!(lab.decide(), [1, 1, 1]);
    lab.submit("bo", 1, |needs| needs.priority = 1);
    assert_eq!(lab.decide(), [1, 0, 1, 1]);
    lab.submit("cy", 1, |needs| needs.priority = -1);
    assert_eq!(lab.decide(), [1, 0, 1, 1, 0]);
}

#[test]
fn a_wide_run_is_not_starved_by_narrow_ones() {
    let mut lab = Lab::with(2);
    lab.submit("ada", 2, |needs| needs.max_workers = 1);
    lab.submit("ada", 1, |needs| needs.min_workers = 2);
    lab.submit("ada", 1, |_| {});
    assert_eq!(lab.decide(), [1, 1, 0, 0]);
    lab.claims.remove(0);
    assert_eq!(lab.decide(), [1, 0, 0]);
    assert!(lab.reason(2).contains("being gathered"));
    lab.claims.remove(0);
    assert_eq!(lab.decide(), [2, 0]);
    lab.workers.pop();
    assert_eq!(lab.decide(), [0, 1]);
    assert!(lab.reason(0).contains("needs 2 workers"));
}

#[test]
fn a_run_waits_for_what_it_needs_and_holds_up_no_other() {
    let mut lab = Lab::default();
    lab.submit("ada", 1, |needs| needs.device = Some(DeviceKind::Cuda));
    lab.submit("ada", 1, |needs| needs.gpu = Some("a100".into()));
    lab.submit("ada", 1, |needs| needs.memory_mib = 2000);
    lab.submit("ada", 1, |needs| needs.build = Some("2".into()));
    lab.submit("ada", 1, |needs| needs.device = Some(DeviceKind::Cpu));
    lab.decide();
    assert!(lab.reason(0).contains("no worker is available"));
    lab.join(1.0);
    assert_eq!(lab.decide(), [0, 0, 0, 0, 1]);
    for (claim, word) in ["cuda", "a100", "2000 MiB", "build"].into_iter().enumerate() {
        assert!(lab.reason(claim).contains(word), "{}", lab.reason(claim));
    }
    for model in ["NVIDIA A100-SXM4-40GB", "NVIDIA L4"].into_iter().rev() {
        let offer = lab.join(1.0);
        (offer.device, offer.model) = ("cuda".into(), model.into());
    }
    assert_eq!(lab.decide(), [1, 1, 0, 0, 1]);
}

#[test]
fn a_gang_has_one_build_and_no_member_that_slows_it() {
    let mut lab = Lab::with(2);
    lab.join(0.9).build = "other".into();
    lab.join(0.9).name = "solitary".into();
    lab.join(0.01);
    lab.submit("ada", 1, |_| {});
    lab.decide();
    assert_eq!(lab.claims[0].members, [0, 1]);
    lab.claims[0].exchange = 13.0;
    assert_eq!(lab.decide(), [1]);
}

#[test]
fn any_cluster_comes_to_rest_within_its_limits() {
    for seed in 0..400 {
        let (mut lab, mut stream) = (Lab::default(), Key::new(seed).stream());
        for _ in 0..12 {
            match stream.below(4) {
                0 => {
                    let (priority, least, extra) =
                        (stream.below(2) as i8, 1 + stream.below(3), stream.below(5));
                    lab.submit(["a", "b", "c"][stream.below(3)], 1 + stream.below(3), |needs| {
                        (needs.priority, needs.min_workers, needs.max_workers) =
                            (priority, least, least + extra);
                    });
                }
                1 if !lab.claims.is_empty() => {
                    drop(lab.claims.remove(stream.below(lab.claims.len())))
                }
                _ => {
                    lab.join(0.5 * (1 + stream.below(4)) as f64).build =
                        (stream.below(5) / 4).to_string()
                }
            }
            let mut history = Vec::new();
            for _ in 0..8 {
                lab.decide();
                history.push(Vec::from_iter(lab.claims.iter().map(|claim| claim.members.clone())));
                let all: Vec<_> = lab.claims.iter().flat_map(|claim| &claim.members).collect();
                assert_eq!(all.len(), BTreeSet::from_iter(&all).len(), "seed {seed}");
                for claim in lab.claims.iter().filter(|claim| !claim.members.is_empty()) {
                    let builds = BTreeSet::from_iter(
                        claim.members.iter().map(|&id| &lab.workers[id as usize].0.build),
                    );
                    assert!(
                        builds.len() == 1
                            && (claim.least()..=claim.most()).contains(&claim.members.len()),
                        "seed {seed}"
                    );
                }
            }
            assert_eq!(history[6], history[7], "seed {seed}");
        }
    }
}
