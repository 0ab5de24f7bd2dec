//! Stores and bundles that each format version wrote. `tests/formats/README.md` says how.

use std::process::Command;

use crate::dashboard::Web;
use crate::harness::Cluster;
use crate::support::Lab;

#[test]
fn every_format_version_opens_whole() {
    let versions =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats")).unwrap();
    let versions: Vec<_> =
        versions.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(!versions.is_empty());
    for version in versions {
        let lab = Lab::new();
        assert!(
            Command::new("cp")
                .arg("-R")
                .arg(version.join("."))
                .arg(lab.path(""))
                .status()
                .unwrap()
                .success()
        );
        lab.json("report done --store store --out report");
        for (index, model) in ["bundle", "store/studies/done"].into_iter().enumerate() {
            lab.json(&format!(
                "predict --model {model} --out masks{index} data/imagesTr/phantom_0001_0000.nii.gz"
            ));
            let [found, expected] = [&format!("masks{index}"), "expected"]
                .map(|folder| lab.scan(format!("{folder}/phantom_0001.nii.gz")));
            assert!(
                found.frames().eq(expected.frames())
                    && found.frames().flatten().any(|&label| label > 0.0)
            );
        }

        let mut cluster = Cluster::plan(lab);
        let web = Web::of(&mut cluster);
        for study in ["done", "halted"] {
            let view = web.json(&format!("studies/{study}"), &cluster.token);
            assert!(view["runs"][0]["points"][0]["loss"].is_f64(), "{view}");
        }
        assert_eq!(web.json("studies/done/comparison", &cluster.token)["is_final"], true);
        assert_eq!(cluster.json("status halted")["state"], "cancelled");
        assert_eq!(cluster.json("status done")["runs"][0]["state"], "finished");
        assert!(cluster.text("logs halted").contains("saved at step"));
        cluster.json("export done --out exported");
        let _worker = cluster.worker("a");
        let resumed = cluster.json("submit halted.toml --wait");
        assert!(
            resumed["runs"][0]["resumed_from"].as_u64() > Some(0) && resumed["prepared_cases"] == 0
        );

        let page = std::fs::read_to_string(crate::support::path_in(&resumed["report"])).unwrap();
        let builds = [0, 1].map(|index| &resumed["runs"][0]["generations"][index]["build"]);
        assert_eq!(page.contains("Different builds"), builds[0] != builds[1]);

        cluster.token = cluster.token_for("admin --user root");
        assert_eq!(cluster.json("token list")["tokens"][0]["is_revoked"], true);
        let _drained = cluster.worker("lent");
        crate::harness::eventually("it is drained", || {
            (cluster.json("status")["workers"][1]["state"] == "drained").then_some(())
        });
    }
}
