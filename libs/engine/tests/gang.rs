//! A gang of any size computes the whole batch's loss and gradient.

use std::net::TcpListener;
use std::sync::Arc;

use burn::tensor::activation::log_softmax;
use burn::tensor::{Device, Int, Tensor, TensorData};
use willis_collective::{Alone, Collective, Membership, Ring, Wire, share};
use willis_dataset::Sample;
use willis_dataset::slices::Plane;
use willis_engine::{Batch, Compute, Network, Role, Share, State, StepError, Trainer};
use willis_imaging::Labelling;
use willis_kernels::Kernels;
use willis_models::Pass;
use willis_random::Key;
use willis_study::{Architecture, Optimiser, Recipe, Settings};

const BATCH: usize = 5;
const SIZE: [usize; 2] = [16, 24];
const CLASSES: usize = 3;

fn settings() -> Settings {
    let channels = vec!["a".into(), "b".into()];
    let defaults = Recipe::Slices.defaults(Architecture::Unet2d, channels, vec![Plane::Axial]);
    Settings { width: 6, size: SIZE.into(), batch: BATCH, ..defaults }
}

fn network() -> Arc<Network> {
    Arc::new(Network::new(settings().network(CLASSES)))
}

fn role(settings: &Settings) -> Role {
    Role {
        settings: settings.clone(),
        labelling: Labelling::numbered(&["a", "b"]),
        steps: 10,
        key: Key::new(2),
    }
}

fn trainer(settings: &Settings) -> Trainer {
    let network = Arc::new(Network::new(settings.network(CLASSES)));
    let state = State::initial(&network, settings.optimiser, 1);
    Trainer::new(Compute::cpu(), network, role(settings), state)
}

/// Only the first two samples hold lesions, so some members see none.
fn samples(settings: &Settings) -> Vec<Sample> {
    let (mut stream, pixels) = (Key::new(5).stream(), settings.size.iter().product::<usize>());
    let sample = |slot| Sample {
        image: (0..2 * pixels).map(|_| stream.normal()).collect(),
        classes: (0..pixels)
            .map(|_| stream.below(if slot < 2 { CLASSES } else { 1 }) as u8)
            .collect(),
    };
    (0..settings.batch).map(sample).collect()
}

fn uploaded(settings: &Settings, samples: &[Sample]) -> Batch {
    Compute::cpu().upload(samples, &settings.network(CLASSES))
}

fn batch(settings: &Settings) -> Batch {
    uploaded(settings, &samples(settings))
}

/// What each member returns, given its trainer, its samples and its ring.
fn in_gang<T: Send>(
    settings: &Settings,
    size: usize,
    work: impl Fn(Trainer, Share, &mut dyn Collective) -> T + Sync,
) -> Vec<T> {
    let listeners: Vec<_> = (0..size).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let peers: Vec<_> =
        listeners.iter().map(|listener| listener.local_addr().unwrap().to_string()).collect();
    let member = |rank: usize| {
        let membership = Membership { rank, peers: peers.clone(), secret: "secret".into() };
        let mut ring = Ring::form(&listeners[rank], &membership, Default::default()).unwrap();
        let (group, batch) = (settings.slot_group(), settings.batch);
        let groups = share(batch.div_ceil(group), size, rank);
        let slots = groups.start * group..batch.min(groups.end * group);
        work(
            trainer(settings),
            Share::new(&uploaded(settings, &samples(settings)[slots.clone()]), slots.start),
            &mut ring,
        )
    };
    std::thread::scope(|scope| {
        let members: Vec<_> = (0..size).map(|rank| scope.spawn(move || member(rank))).collect();
        members.into_iter().map(|member| member.join().unwrap()).collect()
    })
}

/// The loss as it is published, on the whole batch, with Burn's own operations and autodiff.
fn plain_loss_and_gradient() -> (f64, Vec<f32>) {
    let (network, device, batch) = (network(), Device::flex(), samples(&settings()));
    let weights = Tensor::from_data(&network.parameters().initial_values(1)[..], &device);
    let pass = Pass::evaluation(network.parameters(), &weights, Kernels::Plain).tracked();
    let images: Vec<f32> = batch.iter().flat_map(|sample| sample.image.clone()).collect();
    let images =
        Tensor::from_data(TensorData::new(images, [BATCH, 1, SIZE[0], SIZE[1], 2]), &device);
    let classes: Vec<i32> =
        batch.iter().flat_map(|sample| &sample.classes).map(|&c| c.into()).collect();
    let truth =
        Tensor::<1, Int>::from_data(&classes[..], &device).one_hot::<2>(CLASSES).float().autodiff();

    let log_p =
        log_softmax(network.forward(&pass, images.autodiff()).remove(0).flatten::<2>(0, 3), 1);
    let p = log_p.clone().exp();
    let overlap = (p.clone() * truth.clone()).sum_dim(0) * 2.0 + 1e-5;
    let dice = (overlap / ((p.square() + truth.clone()).sum_dim(0) + 1e-5)).mean_dim(1);
    let cross_entropy = -(log_p * truth).sum_dim(1).mean_dim(0);
    let loss = ((-dice + 1.0) * 0.6 + cross_entropy * 0.4).reshape([1]);
    (loss.clone().into_scalar(), pass.gradient(loss).try_into_vec_as().unwrap())
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

#[test]
fn the_summed_gradient_is_the_plain_whole_batch_gradient() {
    let (loss, gradient) = plain_loss_and_gradient();
    let norm = distance(&gradient, &vec![0.0; gradient.len()]);
    for size in 1..=3 {
        let members = in_gang(&settings(), size, |trainer, share, gang| {
            trainer.differentiate(share, gang).unwrap()
        });
        assert!(
            members
                .iter()
                .all(|member| member.gradient().unwrap() == members[0].gradient().unwrap())
        );
        assert!((members[0].loss - loss).abs() < 1e-6, "{size} members");
        let error = distance(&members[0].gradient().unwrap(), &gradient) / norm;
        assert!(error < 1e-5, "{size} members: relative error {error}");
    }
}

#[test]
fn clipping_limits_the_first_update() {
    let settings =
        Settings { clip_norm: 0.01, weight_decay: 0.0, learning_rate: 10.0, ..settings() };
    let moved = in_gang(&settings, 2, |mut trainer, share, gang| {
        let before = trainer.values().unwrap();
        trainer.step(share, gang).unwrap();
        distance(&trainer.values().unwrap(), &before)
    });
    assert_eq!(moved[0], moved[1]);
    assert!((moved[0] - 0.1).abs() < 1e-4, "{moved:?}");
}

#[test]
fn a_checkpoint_holds_all_that_the_next_step_needs() {
    for optimiser in [Optimiser::Sgd, Optimiser::Nesterov, Optimiser::AdamW] {
        let settings = Settings { optimiser, ..settings() };
        let mut unbroken = trainer(&settings);
        unbroken.step(Share::new(&batch(&settings), 0), &mut Alone).unwrap();
        unbroken.keep_if_best(0.1 + 0.2).unwrap();
        let file = unbroken.state().unwrap().encode(&network());
        let state = State::decode(&network(), optimiser, 1, &file).unwrap();
        let mut resumed = Trainer::new(Compute::cpu(), network(), role(&settings), state);
        for trainer in [&mut unbroken, &mut resumed] {
            trainer.step(Share::new(&batch(&settings), 0), &mut Alone).unwrap();
        }
        assert!(resumed.state().unwrap() == unbroken.state().unwrap(), "{optimiser:?}");
    }
}

#[test]
fn one_bad_sample_stops_every_member_before_the_update() {
    let outcomes = in_gang(&settings(), 2, |mut trainer, share, gang| {
        let mut samples = samples(&settings())[share.first_slot..][..share.batch.slots()].to_vec();
        let before = trainer.state().unwrap();
        if samples.len() == 2 {
            samples[0].image[0] = f32::NAN;
        }
        let refused = matches!(
            trainer.step(Share { batch: &trainer.upload(&samples), ..share }, gang),
            Err(StepError::NotFinite(_))
        );
        refused && trainer.state().unwrap() == before
    });
    assert_eq!(outcomes, [true; 2]);
}

#[test]
fn the_best_validation_wins_and_ties_go_to_the_earlier() {
    let (mut trainer, mut values) = (trainer(&settings()), Vec::new());
    for score in [0.5, 0.7, 0.7, 0.6] {
        trainer.step(Share::new(&batch(&settings()), 0), &mut Alone).unwrap();
        trainer.keep_if_best(score).unwrap();
        values.push(trainer.values().unwrap());
    }
    assert!(trainer.outcome().unwrap() == (2, values.swap_remove(1)));
}

#[test]
fn dropout_and_batch_norm_do_not_depend_on_the_division() {
    let networks: [(_, _, &[usize]); 6] = [
        (Architecture::Unet3d, 4, &[8, 16, 16]),
        (Architecture::DaeFormer, 16, &[32, 48]),
        (Architecture::Fct, 4, &[32, 64]),
        (Architecture::Lka, 12, &[64, 96]),
        (Architecture::DLka, 12, &[64, 64]),
        (Architecture::CatsV2, 12, &[32, 32, 64]),
    ];
    for (architecture, width, size) in networks {
        let defaults = Recipe::for_axes(size.len()).defaults(
            architecture,
            settings().channels,
            vec![Plane::Axial],
        );
        // Groups of two, and a last one of one.
        let settings = Settings {
            width,
            size: size.into(),
            batch: BATCH,
            norm_group: defaults.norm_group.map(|_| 2),
            ..defaults
        };
        // Members, and the groups in a piece.
        let [alone, others @ ..] =
            [(1, BATCH), (3, BATCH), (1, 1), (2, 1)].map(|(size, groups)| {
                in_gang(&settings, size, |trainer, share, gang| {
                    trainer
                        .differentiate(
                            Share { piece: groups * settings.slot_group(), ..share },
                            gang,
                        )
                        .unwrap()
                })
                .remove(0)
            });
        assert_eq!(alone.statistics.is_empty(), settings.norm_group.is_none());
        for divided in others {
            assert!((alone.loss - divided.loss).abs() < 1e-6, "{architecture}");
            for (found, expected) in [
                (divided.gradient().unwrap(), &alone.gradient().unwrap()),
                (divided.statistics, &alone.statistics),
            ] {
                let (error, norm) =
                    (distance(&found, expected), distance(expected, &vec![0.0; expected.len()]));
                assert!(error <= 1e-5 * norm, "{architecture}: error {error} of {norm}");
            }
        }
    }
}

#[test]
fn a_gradient_of_many_buckets_is_summed_whole_on_either_wire() {
    let settings = Settings { width: 48, size: vec![32, 32], ..settings() };
    let gradients = |size, wire| {
        in_gang(&settings, size, |trainer, share, gang| {
            trainer.differentiate(Share { wire, ..share }, gang).unwrap().gradient().unwrap()
        })
    };
    let alone = gradients(1, Wire::F32).remove(0);
    assert!(alone.len() > 2 << 20);
    for (wire, errors) in [(Wire::F32, 0.0..1e-5), (Wire::Bf16, 1e-4..1e-2)] {
        let members = gradients(3, wire);
        assert!(members.iter().all(|member| member == &members[0]));
        let error = distance(&members[0], &alone) / distance(&alone, &vec![0.0; alone.len()]);
        assert!(errors.contains(&error), "{wire:?}: {error}");
    }
}

#[test]
fn a_newcomer_gets_the_whole_state() {
    let settings = Settings { optimiser: Optimiser::AdamW, ..settings() };
    let states = in_gang(&settings, 3, |mut trainer, share, gang| {
        trainer.step(share, gang).unwrap();
        trainer.keep_if_best(0.3).unwrap();
        trainer.step(share, gang).unwrap();
        let (own, is_root) = (trainer.state().unwrap(), share.first_slot == 2);
        let sent = State::from_member(
            is_root.then(|| own.clone()),
            1,
            (&network(), Optimiser::AdamW),
            gang,
        );
        sent.unwrap() == own
    });
    assert_eq!(states, [true; 3]);
}

#[test]
fn running_statistics_move_a_tenth_of_the_way_each_step() {
    let defaults =
        Recipe::Slices.defaults(Architecture::Lka, settings().channels, vec![Plane::Axial]);
    let settings = Settings { width: 12, size: vec![64, 64], batch: 2, ..defaults };
    let mut trainer = trainer(&settings);
    let (before, found) = (
        trainer.values().unwrap(),
        trainer.differentiate(Share::new(&batch(&settings), 0), &mut Alone).unwrap(),
    );
    assert!(trainer.values().unwrap() == before);
    trainer.step(Share::new(&batch(&settings), 0), &mut Alone).unwrap();
    let learned = found.gradient().unwrap().len();
    let expected: Vec<_> = before[learned..]
        .iter()
        .zip(found.statistics)
        .map(|(old, new)| 0.9 * old + 0.1 * new)
        .collect();
    assert!(distance(&trainer.values().unwrap()[learned..], &expected) < 1e-4);
}
