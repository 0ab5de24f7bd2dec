//! The dashboard's JSON API, and who may use it. `tests/dashboard` has its pages and its feeds.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use serde_json::{Value, json};

use crate::harness::{Cluster, ENDLESS, eventually};
use crate::support::{Lab, TINY, weights_file};

/// A coordinator's HTTP server.
pub struct Web(SocketAddr);

impl Web {
    /// Restarts the coordinator with one.
    pub fn of(cluster: &mut Cluster) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        cluster.flags += &format!(" --http {address}");
        cluster.restart();
        Self(address)
    }

    /// The status and the body. `request` is a method and a path, and each of `headers` ends its line.
    pub fn ask(&self, request: &str, headers: &str) -> (u16, String) {
        let (mut stream, mut answer) = (TcpStream::connect(self.0).unwrap(), String::new());
        stream.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n").as_bytes()).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
    }

    pub fn json(&self, path: &str, token: &str) -> Value {
        let (status, body) = self.ask(&format!("GET /api/v1/{path}"), &bearer(token));
        assert_eq!(status, 200, "{path}: {body}");
        serde_json::from_str(&body).unwrap()
    }
}

fn bearer(token: &str) -> String {
    format!("Authorization: Bearer {token}\r\n")
}

#[test]
fn every_view_and_action_needs_a_token_that_allows_it() {
    let mut cluster = Cluster::plan(Lab::with_data("isles"));
    let web = Web::of(&mut cluster);
    cluster.submit("s", ENDLESS);
    std::fs::create_dir(cluster.lab.path("data/other")).unwrap();
    let elsewhere = "viewer --user far --data-root data/other";
    let [viewer, stranger, elsewhere] = ["viewer --user ada", "submitter --user other", elsewhere]
        .map(|own| cluster.token_for(own));
    let status = |request: &str, token: &str| web.ask(request, &bearer(token)).0;

    let parts =
        ["", "/comparison", "/runs/unet-2d/0/1", "/cases", "/cases/0/a", "/cases/0/a/axial/0"];
    for (form, part) in ["api/v1", "pages"].iter().flat_map(|form| parts.map(|part| (form, part))) {
        let request = &format!("GET /{form}/studies/s{part}");
        assert_eq!(web.ask(request, "").0, 401, "{request}");
        let found =
            ["wrong", &cluster.worker_token, &elsewhere, &viewer].map(|own| status(request, own));
        assert_eq!(
            found,
            [401, 403, 403, if part.contains("/a") { 404 } else { 200 }],
            "{request}"
        );
    }
    assert_eq!(web.ask("GET /api/v1/cluster", "").0, 401);
    assert_eq!(web.json("cluster", &viewer)["queue"][0]["first"], "unet-2d fold 0 seed 1");
    assert_eq!(web.json("cluster", &elsewhere)["queue"], json!([]));
    assert_eq!(status("GET /api/v1/studies/s/runs/unet-2d/first/1", &viewer), 400);
    assert_eq!(status("POST /api/v1/studies/s", &cluster.token), 405);

    let (cancel, from_afar) =
        ("POST /actions/s/cancel", bearer(&cluster.token) + "Sec-Fetch-Site: cross-site\r\n");
    assert_eq!([web.ask(cancel, "").0, web.ask(cancel, &from_afar).0], [401, 403]);
    assert_eq!([status(cancel, &viewer), status(cancel, &stranger)], [403, 403]);
    assert_eq!(status("GET /actions/s/cancel", &cluster.token), 405);
    assert_eq!(cluster.json("status s")["state"], "preparing");
    assert_eq!(status(cancel, &cluster.token), 204);
    assert_eq!(cluster.json("status s")["state"], "cancelled");

    // A session cannot renew itself, and ends with its token.
    let signed_in: Value =
        serde_json::from_str(&web.ask("POST /session", &bearer(&viewer)).1).unwrap();
    let session = signed_in["session"].as_str().unwrap();
    assert_eq!(
        [status("GET /api/v1/cluster", session), status("POST /session", session)],
        [200, 401]
    );
    cluster.token = cluster.token_for("admin --user root");
    cluster.json("token revoke ada-viewer");
    assert_eq!(status("GET /api/v1/cluster", session), 401);
}

#[test]
fn a_gang_s_curves_and_cases_agree_with_the_result() {
    let mut cluster = Cluster::plan(Lab::with_data("isles"));
    let (web, _workers) = (Web::of(&mut cluster), ["a", "b"].map(|name| cluster.worker(name)));
    cluster.write_study("s", "steps = 400\nmin_workers = 2");
    let result = cluster.json("submit s.toml --wait")["runs"][0].take();
    let view = |path: &str| web.json(&format!("studies/s{path}"), &cluster.token);

    let run = view("/runs/unet-2d/0/1");
    let points = run["points"].as_array().unwrap();
    assert_eq!(
        (&run["generations"], &run["points"]),
        (&result["generations"], &view("")["runs"][0]["points"])
    );
    assert!(points.iter().map(|own| own["step"].as_u64().unwrap()).eq((2..=400).step_by(2)));
    assert!(points.iter().all(|own| own["all_reduce_seconds"].as_f64() > Some(0.0)));
    assert_eq!(points[0]["learning_rate"], 0.05);
    // The fold has so few cases that the quick validation takes them all, one on each worker.
    let [quick, scored] = [&points[199]["validation_dice"], &result["dataset"]["1"]["volume_dice"]]
        .map(|own| own.as_f64().unwrap());
    assert!(scored > 0.0 && (quick - scored).abs() < 1e-6, "{quick} and {scored}");

    let cases = view("/cases")["cases"].take();
    let dice = |case: &Value| case["predictions"][0]["dice"].as_f64().unwrap();
    let id = cases[0]["case"].as_str().unwrap();
    assert!(dice(&cases[0]) <= dice(&cases[1]));
    assert_eq!(dice(&cases[0]), result["cases"][id]["labels"]["1"]["dice"]);
    assert_eq!(view(&format!("/cases/0/{id}/coronal/23"))["size"], json!([20, 16]));
    let beyond =
        web.ask(&format!("GET /api/v1/studies/s/cases/0/{id}/coronal/24"), &bearer(&cluster.token));
    assert!(beyond.0 == 404 && beyond.1.contains("slices 0 to 23"), "{beyond:?}");
    assert_eq!(view("/comparison")["standings"][0]["table"]["rows"][1][0], "predict nothing");

    cluster.token = cluster.token_for("admin --user root");
    cluster.json("gc");
    let events = cluster.lab.path("store/studies/s/runs/unet-2d/seed-1/fold-0/events");
    assert!(std::fs::read_dir(events).unwrap().count() > 0);
}

#[test]
fn a_cancelled_run_keeps_its_curves_through_a_restart() {
    let mut cluster = Cluster::plan(Lab::with_data("isles"));
    let (web, _worker) = (Web::of(&mut cluster), cluster.worker("a"));
    cluster.submit("s", ENDLESS);
    let token = cluster.token.clone();
    let last_step = || web.json("studies/s", &token)["runs"][0]["points"][0]["step"].as_u64();
    let live = eventually("it has a curve", || last_step().filter(|&step| step > 1));
    cluster.json("cancel s");
    cluster.restart();
    eventually("the store has as much", || (last_step() >= Some(live)).then_some(()));
}

#[test]
fn the_quick_validation_changes_no_weight() {
    let lab = Lab::with_data("isles");
    let [with, without] = [4, 0].map(|cases| {
        lab.study(&format!("{TINY}steps = 120\nquick_validation = {cases}"));
        let run = lab.train(&format!("store{cases}"), 2);
        let result =
            lab.path(format!("store{cases}/studies/test/runs/unet-2d/seed-1/fold-0/result.json"));
        let result: Value = serde_json::from_slice(&std::fs::read(result).unwrap()).unwrap();
        assert_eq!(result["body"]["history"]["details"][119]["dice"].is_number(), cases > 0);
        weights_file(&run)
    });
    assert!(with == without);
    lab.refuses("train study.toml --store store --mlflow file:mlruns", &["--mlflow", "http://"]);
}
