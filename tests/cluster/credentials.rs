//! A bucket without keys. Every address that the client knows is a socket of the test's own.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use crate::harness::{Cluster, SECRET};
use crate::support::{Lab, assert_refused};

fn without_keys(lab: &Lab, arguments: &str, mock: &TcpListener) -> Command {
    let (mut command, url) =
        (lab.command(arguments), format!("http://{}", mock.local_addr().unwrap()));
    command.env_clear().env("WILLIS_SECRET", SECRET).env("AWS_ALLOW_HTTP", "true");
    command.env("AWS_METADATA_ENDPOINT", &url).env("AWS_ENDPOINT", &url);
    command
}

#[test]
fn missing_credentials_are_named_and_not_waited_for() {
    // It takes calls and never answers.
    let (lab, silent) = (Lab::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut inspect = without_keys(&lab, "inspect s3://lab/data", &silent);
    let inspecting = std::thread::spawn(move || {
        assert_refused(&mut inspect, &["s3://lab/data", "AWS_ACCESS_KEY_ID"]);
    });

    // A server waits out outages, and this is none.
    let arguments =
        "coordinator --store s3://lab/store --data-root s3://lab/data --listen 127.0.0.1:0";
    let mut command = without_keys(&lab, arguments, &silent);
    let cluster = Cluster::plan(lab);
    assert_eq!(cluster.spawn(&mut command, "coordinator").end().code(), Some(1));
    assert!(cluster.log("coordinator").contains("AWS_ACCESS_KEY_ID"));
    inspecting.join().unwrap();
}

#[test]
fn a_role_stands_in_for_keys() {
    let (lab, mock) = (Lab::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut inspect = without_keys(&lab, "inspect s3://lab/data", &mock);
    std::thread::spawn(move || {
        for mut stream in mock.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head = String::from_iter(lines.take_while(|line| !line.is_empty()));
            let role = r#"{"AccessKeyId": "lent", "SecretAccessKey": "s", "Token": "t", "Expiration": "2999-01-01T00:00:00Z"}"#;
            let (status, body) = match head.split(' ').nth(1).unwrap() {
                "/latest/meta-data/iam/security-credentials/word" => (200, role),
                path if path.starts_with("/latest/") => (200, "word"),
                _ if head.contains("Credential=lent/") => (400, "signed with the role"),
                _ => (400, "signed otherwise"),
            };
            write!(stream, "HTTP/1.0 {status} -\r\ncontent-length: {}\r\n\r\n{body}", body.len())
                .unwrap();
        }
    });
    assert_refused(&mut inspect, &["signed with the role"]);
}
