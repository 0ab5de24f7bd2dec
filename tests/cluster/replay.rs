//! Training a study's runs again in this process, where nothing fails.

use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use willis_collective::{Alone, Collective, Membership, Ring};
use willis_dataset::{CaseCache, CaseVoxels, Outcome, Preparation, Survey};
use willis_engine::{Compute, Network, Role, Share, State, Trainer};
use willis_report::Stretch;
use willis_store::{Folder, Roots, read_file};
use willis_study::{Origin, PreparedCase, RunHome, RunSpec, Samples, Study, StudyFile};

/// Each run's weights must be, bit for bit, those of taking steps 1 to the last once each and in
/// order. All that is taken from its history is how each step's batch was divided, which decides
/// the rounding.
pub async fn check_weights(study_file: &Path, result: &Value) {
    let file = StudyFile::parse(&Origin::read(study_file).unwrap()).unwrap();
    let mut study = Study::resolve(&file, &Roots::default()).await.unwrap();
    let (settled, scratch) = (study.preview().await.unwrap(), tempfile::tempdir().unwrap());
    let (store, dataset) =
        (Folder::open(scratch.path().to_str().unwrap()).unwrap(), &study.dataset);
    assert_eq!(result["runs"].as_array().unwrap().len(), settled.runs.len());
    for (index, (id, model)) in study.runs().enumerate() {
        let (pipeline, fold) = (settled.pipelines[&model.name].clone(), &study.folds[id.fold]);
        let (mut training, mut voxels) = (Vec::new(), Vec::new());
        for case in &fold.train {
            let files = dataset.files(dataset.case(case).unwrap(), &pipeline.channels).unwrap();
            let Survey { content, summary, mask_digest, .. } =
                done(Survey::through(&store, &dataset.folder, files.clone()).await);
            let preparation =
                Preparation { files, content, preprocessing: pipeline.preprocessing.clone() };
            let prepared = done(preparation.run(&dataset.folder, &store).await);
            voxels.push(CaseCache::new(store.clone(), 0).get(&prepared.voxels).await.unwrap());
            training.push((
                case.clone(),
                PreparedCase {
                    voxels: prepared.voxels,
                    placement: prepared.placement,
                    summary,
                    mask_digest,
                },
            ));
        }
        let (settings, steps) = (model.settings.clone(), settled.runs[index].budget.steps);
        let (home, roots) = (RunHome::default(), Roots::default());
        let run = RunSpec {
            home,
            roots,
            id,
            settings,
            pipeline,
            pretrained: None,
            steps,
            training,
            selection: Vec::new(),
            watched: Vec::new(),
        };

        let reported = &result["runs"][index];
        let stretches: Vec<Stretch> =
            serde_json::from_value(reported["generations"].clone()).unwrap();
        let network = Arc::new(Network::new(run.pipeline.network.clone()));
        let initial = State::initial(&network, run.settings.optimiser, run.id.seed);
        let last = stretches
            .iter()
            .fold(initial, |state, stretch| retrace(&run, &network, &voxels, state, stretch));
        let weights = read_file(reported["weights"].as_str().unwrap()).await.unwrap();
        assert!(
            last.step == steps
                && network.parameters().encode(&[("", &last.values)], None) == weights,
            "{}",
            run.id
        );
        assert!(reported["cases"].as_object().unwrap().keys().eq(fold.scored()));
    }
}

fn done<T>(outcome: willis_store::Result<Outcome<T>>) -> T {
    let Ok(Outcome::Now(result) | Outcome::Earlier(result)) = outcome else {
        panic!("a case is unusable")
    };
    result
}

fn retrace(
    run: &RunSpec,
    network: &Arc<Network>,
    voxels: &[CaseVoxels],
    state: State,
    stretch: &Stretch,
) -> State {
    let listeners: Vec<_> =
        stretch.slots.iter().map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let peers: Vec<_> = listeners.iter().map(|own| own.local_addr().unwrap().to_string()).collect();
    let (samples, settings, labelling) =
        (Samples::new(run).unwrap(), run.settings.clone(), run.pipeline.labelling.clone());
    let role = Role { settings, labelling, steps: run.steps, key: run.id.key() };
    let member = |rank: usize| {
        let membership = Membership { rank, peers: peers.clone(), secret: String::new() };
        let mut gang: Box<dyn Collective> = match peers.len() {
            1 => Box::new(Alone),
            _ => Box::new(Ring::form(&listeners[rank], &membership, Default::default()).unwrap()),
        };
        let (mut trainer, first) = (
            Trainer::new(Compute::cpu(), network.clone(), role.clone(), state.clone()),
            stretch.slots[..rank].iter().sum(),
        );
        for step in state.step..stretch.to_step {
            let cut = |slot| samples.cut(step, slot, &voxels[samples.case(step, slot)]);
            let batch =
                trainer.upload(&Vec::from_iter((first..first + stretch.slots[rank]).map(cut)));
            trainer.step(Share::new(&batch, first), &mut *gang).unwrap();
        }
        trainer.state().unwrap()
    };
    std::thread::scope(|scope| {
        (1..peers.len()).for_each(|rank| drop(scope.spawn(move || member(rank))));
        member(0)
    })
}
