//! Transfers beyond the libraries' default limits on size and time.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::time::Duration;

use willis_proto::workers_client::WorkersClient;
use willis_proto::{Address, JobDone};

use crate::harness::Cluster;
use crate::support::{Lab, tensors, weights_file};

const GRPC_DEFAULT_LIMIT: usize = 4 << 20;

#[tokio::test]
async fn a_mask_and_a_model_may_be_larger_than_grpc_allows_by_default() {
    let cluster = Cluster::start();
    let address = Address::new(&cluster.url, &cluster.worker_token.parse().unwrap()).unwrap();
    let mask = JobDone { file: vec![7; GRPC_DEFAULT_LIMIT + 1], ..JobDone::default() };
    WorkersClient::new(address.connection()).deliver(mask).await.unwrap();

    let _worker = cluster.worker("a");
    cluster.write_study("s", "steps = 1");
    cluster.edit_study("s", "width = 4", "width = 96");
    let run = &cluster.json("submit s.toml --wait")["runs"][0];
    assert!(weights_file(run).len() > GRPC_DEFAULT_LIMIT);
    cluster.json("export s --out out");
    let exported = walkdir::WalkDir::new(cluster.lab.path("out/models"))
        .into_iter()
        .map(|entry| entry.unwrap().into_path())
        .find(|path| path.extension().is_some_and(|own| own == "safetensors"));
    assert!(tensors(&serde_json::json!({ "weights": exported.unwrap() })) == tensors(run));
}

#[test]
#[ignore = "waits for 35 s"]
fn a_slow_download_is_not_cut_off_and_a_broken_one_goes_on_where_it_was() {
    const SECONDS: usize = 35;
    let (lab, bucket) = (Lab::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let description = br#"{"channel_names": {"0": "T1"}, "labels": {"background": 0, "lesion": 1}, "numTraining": 5, "file_ending": ".nii.gz"}"#;
    lab.write("f.json", include_bytes!("../nnunet/plans/tiny_dataset.fingerprint.json"));
    let mut plan =
        lab.command("plan --fingerprint f.json --dataset-json s3://lab/task/dataset.json");
    plan.env("AWS_ENDPOINT", format!("http://{}", bucket.local_addr().unwrap())).envs([
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_ACCESS_KEY_ID", "a"),
        ("AWS_SECRET_ACCESS_KEY", "b"),
    ]);
    let (sender, requests) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let (len, tag) =
            (description.len(), "etag: \"1\"\r\nlast-modified: Mon, 04 Jan 2027 00:00:00 GMT");
        for (index, mut stream) in bucket.incoming().map(Result::unwrap).enumerate() {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            sender.send(String::from_iter(lines.take_while(|line| !line.is_empty()))).unwrap();
            if index == 0 {
                write!(stream, "HTTP/1.1 200 -\r\n{tag}\r\ncontent-length: {len}\r\n\r\n").unwrap();
                for byte in &description[..SECONDS] {
                    stream.write_all(&[*byte]).unwrap();
                    std::thread::sleep(Duration::from_secs(1));
                }
            } else {
                let range = format!("content-range: bytes {SECONDS}-{}/{len}", len - 1);
                let rest = len - SECONDS;
                write!(
                    stream,
                    "HTTP/1.1 206 -\r\n{tag}\r\n{range}\r\ncontent-length: {rest}\r\n\r\n"
                )
                .unwrap();
                stream.write_all(&description[SECONDS..]).unwrap();
            }
        }
    });
    let output = plan.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let requests = Vec::from_iter(requests.try_iter());
    assert!(
        requests.len() == 2 && requests[1].contains(&format!("bytes={SECONDS}-")),
        "{requests:?}"
    );
}
