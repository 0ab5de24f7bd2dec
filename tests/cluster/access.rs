//! Tokens, TLS and data roots.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus};
use willis_proto::coordinator_client::CoordinatorClient;

use crate::harness::{Cluster, ENDLESS, SECRET, eventually};
use crate::support::{Lab, assert_refused, isles_file};

#[test]
fn each_role_does_its_own_and_no_more() {
    let mut cluster = Cluster::start();
    cluster.submit("s", ENDLESS);
    cluster.write_study("t", ENDLESS);
    for (flags, allowed, refused) in [
        (
            "viewer --user vi",
            &["status", "status s", "logs s"][..],
            &["submit t.toml", "cancel s", "gc", "token list"][..],
        ),
        (
            "submitter --user bo",
            &["submit s.toml", "submit t.toml", "cancel t"],
            &["cancel s", "delete s", "resume s", "gc"],
        ),
        ("worker --user lab", &[], &["status", "logs s", "submit t.toml", "export s --out out"]),
        ("admin --user root", &["cancel s", "delete t", "gc", "token list"], &[]),
    ] {
        cluster.token = cluster.token_for(flags);
        allowed.iter().for_each(|command| drop(cluster.text(command)));
        refused.iter().for_each(|command| {
            cluster.refuses(
                command,
                &[if flags.starts_with("sub") && *command != "gc" { "ada's" } else { "role" }],
            )
        });
    }
    cluster.refuses("worker", &["role admin"]);
    cluster.token = cluster.token_for("submitter --user bo");
    cluster.write_study("s", &format!("{ENDLESS}\nseeds = [2]"));
    cluster.refuses("submit s.toml", &["ada has a study"]);
    cluster.write_study("local", "steps = 1");
    cluster.lab.json("train local.toml --store store");
    cluster.refuses("submit local.toml", &["only an admin can take over"]);
}

#[tokio::test]
async fn only_health_needs_no_token() {
    let mut cluster = Cluster::plan(Lab::with_data("isles"));
    let http = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    cluster.flags += &format!(" --http {http}");
    cluster.restart();
    let channel =
        tonic::transport::Endpoint::new(cluster.url.clone()).unwrap().connect().await.unwrap();
    let health =
        HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(health.get_ref().status(), ServingStatus::Serving);
    let overview =
        CoordinatorClient::new(channel.clone()).get_overview(willis_proto::Empty {}).await;
    let welcome = willis_proto::workers_client::WorkersClient::new(channel)
        .introduce(willis_proto::Empty {})
        .await;
    assert_eq!(
        [overview.unwrap_err().code(), welcome.unwrap_err().code()],
        [tonic::Code::Unauthenticated; 2]
    );

    let (mut probe, mut answer) = (std::net::TcpStream::connect(http).unwrap(), String::new());
    probe.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
    probe.read_to_string(&mut answer).unwrap();
    assert!(answer.contains("200 OK") && answer.ends_with("\r\n\r\nok\n"));

    // An admin's claims under a submitter's signature.
    let admin = cluster.token_for("admin --user ada");
    cluster.token = format!(
        "{}.{}",
        admin.rsplit_once('.').unwrap().0,
        cluster.token.rsplit_once('.').unwrap().1
    );
    cluster.refuses("status", &["not made with this coordinator's secret"]);
    assert_refused(cluster.command("status").env_remove("WILLIS_TOKEN"), &["WILLIS_TOKEN"]);
}

#[test]
fn a_revoked_token_stays_refused_and_its_worker_ends() {
    let mut cluster = Cluster::start();
    let worker = cluster.worker("a");
    eventually("it joins", || cluster.json("status")["workers"].get(0).cloned());
    let (ada, unused) = (cluster.token.clone(), cluster.token_for("viewer --user ada"));
    cluster.token = cluster.token_for("admin --user root");
    cluster.json("token revoke lab-worker");
    cluster.json("token revoke --user ada");
    assert!(!worker.end().success() && cluster.log("a").contains("lab-worker was revoked"));
    cluster.restart();
    let listing = cluster
        .command("token list --json")
        .env_remove("WILLIS_TOKEN")
        .env("WILLIS_SECRET", SECRET)
        .output();
    let listed: Value = serde_json::from_slice(&listing.unwrap().stdout).unwrap();
    let states: Vec<_> = listed["tokens"]
        .as_array()
        .unwrap()
        .iter()
        .map(|own| json!([own["name"], own["is_revoked"]]))
        .collect();
    assert_eq!(
        json!(states),
        json!([["ada-submitter", true], ["lab-worker", true], ["root-admin", false]])
    );
    for token in [ada, unused] {
        cluster.token = token;
        cluster.refuses("status", &["revoked"]);
    }
    cluster.token = cluster.token_for("submitter --user ada");
    cluster.json("status");
}

#[test]
fn a_study_reads_only_below_its_data_roots() {
    let lab = Lab::with_data("isles");
    for folder in ["private", "other/set"] {
        lab.json(&format!("phantom {folder} --cases 3 --shape 20x24x16 --seed 1"));
    }
    let mut cluster = Cluster::plan(lab);
    cluster.flags += " --data-root other";
    cluster.restart();
    let _worker = cluster.worker("a");
    for (from, to) in [
        ("'data'", "'private'"),
        ("'data'", "'data/../private'"),
        ("'data'", "'data'\ndata.test = 'private'"),
        ("folds = 3", "file = 'private/splits.json'"),
        ("[train]", "[train]\ninit = 'private/weights.safetensors'"),
        ("[[model]]", "[[model]]\nname = 'theirs'\npredictions = 'private'\n[[model]]"),
    ] {
        cluster.write_study("s", "steps = 1");
        cluster.edit_study("s", from, to);
        cluster.refuses("submit s.toml", &["outside the data roots"]);
    }
    let scan = isles_file(1, "dwi");
    std::fs::remove_file(cluster.lab.path(&scan)).unwrap();
    cluster.lab.link(&scan, cluster.lab.path(scan.replacen("data", "private", 1)));
    cluster.write_study("s", "steps = 1");
    cluster.refuses("submit s.toml --wait", &["strokecase0001", "outside the data roots"]);

    cluster.token = cluster.token_for("submitter --user ada --data-root other/set");
    cluster.refuses("logs s", &["outside this token's data roots"]);
    cluster.write_study("t", "steps = 1");
    cluster.refuses("submit t.toml", &["outside the data roots"]);
    cluster.edit_study("t", "'data'", "'other/set'");
    cluster.json("submit t.toml --wait");
}

#[test]
fn beyond_loopback_there_is_tls_and_no_secret_shows() {
    let mut cluster = Cluster::plan(Lab::with_data("isles"));
    cluster.listen = "0.0.0.0:0".into();
    cluster.restart();
    cluster.url = cluster.url.replace("0.0.0.0", "127.0.0.1");
    assert!(cluster.url.starts_with("https://"));
    cluster.environment.push(("WILLIS_LOG", "debug".into()));
    let _worker = cluster.worker("a");
    cluster.write_study("s", "steps = 2");
    cluster.json("submit s.toml --wait");
    cluster.refuses(
        &format!("status --coordinator {}", cluster.url.replace("https", "http")),
        &["https://"],
    );
    cluster.refuses("status --coordinator http://0.0.0.0:1", &["unencrypted"]);

    let secrets = [
        SECRET,
        cluster.token.rsplit('.').next().unwrap(),
        cluster.worker_token.rsplit('.').next().unwrap(),
    ];
    let found = Command::new("grep")
        .args(secrets.map(|own| format!("--regexp={own}")))
        .arg("-rlF")
        .arg(cluster.lab.path(""))
        .output();
    assert_eq!(found.unwrap().status.code(), Some(1));

    // A token of another cluster is not even sent.
    cluster.token = cluster.lab.text("token create --role admin --user ada");
    cluster.refuses("status", &["does not have the secret"]);
}

#[test]
fn a_secret_is_made_on_first_start_and_kept_out_of_the_store() {
    let mut cluster = Cluster::plan(Lab::with_data("isles"));
    let start = "coordinator --store store --data-root . --listen 127.0.0.1:0";
    cluster.lab.refuses(&format!("{start} --secret-file store/secret"), &["in the store"]);
    assert_refused(cluster.lab.command(start).env("WILLIS_SECRET", "short"), &["too easy"]);
    let serve = |cluster: &mut Cluster, store: &str| {
        cluster.coordinator = Some(
            cluster.spawn(&mut cluster.lab.command(&start.replace("store store", store)), store),
        );
        cluster.url = eventually("it listens", || {
            Some(cluster.log(store).split_once("listening on ")?.1.split_once(',')?.0.into())
        });
    };
    serve(&mut cluster, "store store");
    assert_eq!(
        cluster.lab.path("config/willis/secret").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    cluster.token = cluster.lab.text("token create --role submitter --user ada");
    for file in ["config/willis/secret", "store/cluster/terms/1.json"] {
        cluster.write_study("s", &format!("init = '{file}'"));
        cluster.refuses("submit s.toml", &["without the coordinator's store and secret"]);
    }
    cluster.lab.json(&format!("token revoke --user ada --coordinator {}", cluster.url));
    serve(&mut cluster, "store mistyped");
    cluster.refuses("status", &["revoked"]);
}

#[test]
#[ignore = "needs grpcurl"]
fn grpcurl_submits_a_study_over_tls() {
    let mut cluster = Cluster::plan(Lab::with_data("isles"));
    cluster.listen = "0.0.0.0:0".into();
    cluster.restart();
    cluster.url = cluster.url.replace("0.0.0.0", "127.0.0.1");
    let certificate = cluster
        .lab
        .command("token certificate")
        .env("WILLIS_SECRET", SECRET)
        .output()
        .unwrap()
        .stdout;
    cluster.lab.write("willis.pem", certificate);
    let grpcurl = |token: &str, data: Value, method: &str| {
        let mut command = Command::new("grpcurl");
        command.arg("-cacert").arg(cluster.lab.path("willis.pem")).args([
            "-servername",
            "willis",
            "-expand-headers",
        ]);
        command
            .args(["-H", "authorization: Bearer ${WILLIS_TOKEN}", "-d", &data.to_string()])
            .env("WILLIS_TOKEN", token);
        command.args([&cluster.url["https://".len()..], method]).output().unwrap()
    };
    let study = "name = 's'\ndata.path = '.'\n[[model]]\narchitecture = 'unet-2d'\nrecipe = 'slices'\nwidth = 4\nsize = [16, 16]\nsteps = 1";
    assert!(
        !grpcurl("none", json!({ "toml": study }), "willis.v1.Coordinator/Submit").status.success()
    );
    let answer = grpcurl(&cluster.token, json!({ "toml": study }), "willis.v1.Coordinator/Submit");
    assert!(answer.status.success(), "{}", String::from_utf8_lossy(&answer.stderr));
    assert_eq!(serde_json::from_slice::<Value>(&answer.stdout).unwrap()["owner"], "ada");
    let _worker = cluster.worker("a");
    assert_eq!(cluster.json("status s --watch")["finished_runs"], 5);
}
